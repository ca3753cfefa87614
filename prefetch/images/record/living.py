"""The recordings that are still alive, and the moments at which they let go of their originals."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ...monitor.stats import BatchStats
from ..explain.notes import Names
from ..model.recorded import Calls, RecordedImage
from ..model.source import ImageSource
from ..model.unhooked import Unhooked
from ..run.originals import FOR_LONGER, IN_A_BATCH, Allowance, Lightener, too_heavy

# Of new sources, after which a long sample does not wait for its end: a clip, a collate function or a shuffle buffer.
_MOST_NEW_BYTES = 4 << 20

# Gives an equal value that holds less memory, or None if there is none.
Lighter = Callable[[RecordedImage], RecordedImage | None]


class Recording:
    """What a lazy image or tensor stands for just now. A change in place gives it another recorded value."""

    recorded: Any
    names: Names = ()  # Of the transforms that it has been through.
    used_in: BatchStats | None = None  # Those of the batch in which an operation last took it.

    def images(self) -> list[RecordedImage]:
        raise NotImplementedError

    def hold(self, lighter: Lighter) -> None:
        """Take equal values in place of images(), or if one has none, compute the pixels."""
        raise NotImplementedError


class Living:
    def __init__(self, may_compute: Callable[[Names], bool]) -> None:
        """`may_compute` is asked about the transforms of a recording that has no lighter value."""
        self._may_compute = may_compute
        self._sample: list[weakref.ref[Recording]] = []
        self._batch: list[weakref.ref[Recording]] = []
        self._batch_before: list[weakref.ref[Recording]] = []
        self._new_bytes = 0

    @property
    def has_new(self) -> bool:
        return bool(self._sample)

    def of_this_batch(self) -> Iterator[Recording]:
        return (recording for reference in self._batch if (recording := reference()) is not None)

    def add(self, recording: Recording, images: Iterable[RecordedImage]) -> None:
        self._sample.append(_note_holder(recording, images))

    def before_source(self, source: ImageSource) -> None:
        """A recording is about to start from it, so the last one's calls have probably all been made."""
        if self._new_bytes > _MOST_NEW_BYTES:
            self._sample = self._lighten(self._sample, IN_A_BATCH)
            self._new_bytes = 0
        self._new_bytes += source.held

    def end_sample(self) -> list[Recording]:
        """Gives the sample's that are still alive."""
        if not self._sample:
            return []
        sample, self._sample, self._new_bytes = self._sample, [], 0
        sample = self._lighten(sample, IN_A_BATCH)
        self._batch += sample
        return [recording for reference in sample if (recording := reference()) is not None]

    def start_batch(self) -> None:
        """A generator still holds what it yielded last, so one batch is not yet a long life."""
        old, self._batch_before, self._batch = self._batch_before, self._batch, []
        if old:
            self._lighten(old, FOR_LONGER)

    def _lighten(self, references: list[weakref.ref[Recording]], allowance: Allowance) -> list[weakref.ref[Recording]]:
        """Gives those that are alive."""
        living = {recording: reference for reference in references if (recording := reference()) is not None}
        # A blend is made while collating, of images that have been through this already.
        held = [[image for image in recording.images() if not image.blend] for recording in living]
        if heavy := too_heavy([image for images in held for image in images], allowance):
            with Unhooked():
                lighter = _lighter_values([image for images in held for image in images], heavy)
                for recording, images in zip(living, held):
                    self._hold(recording, lighter, images)
                for source in heavy:
                    source.forget()
        return list(living.values())

    def _hold(
        self, recording: Recording, lighter: dict[int, RecordedImage | None], images: list[RecordedImage]
    ) -> None:
        values = [lighter[id(image)] for image in images if id(image) in lighter]
        names = () if all(image.is_mask for image in images) else recording.names  # plan() is about the images.
        if values and (all(value is not None for value in values) or self._may_compute(names)):
            recording.hold(lambda image: lighter.get(id(image), image))
            _note_holder(recording, recording.images())


def _note_holder(recording: Recording, images: Iterable[RecordedImage]) -> weakref.ref[Recording]:
    reference = weakref.ref(recording)
    holder = reference, id(recording.recorded)
    for image in images:
        if type(image.calls) is Calls:
            image.calls.holders += (holder,)
    return reference


def _lighter_values(images: list[RecordedImage], heavy: dict[ImageSource, float]) -> dict[int, RecordedImage | None]:
    """By the id of each image of those sources, which are decoded one at a time."""
    by_source: dict[ImageSource, dict[int, RecordedImage]] = defaultdict(dict)
    for image in images:
        if image.source in heavy:
            by_source[image.source][id(image)] = image
    lighter: dict[int, RecordedImage | None] = {}
    for source, of_source in by_source.items():
        lighten = Lightener(list(of_source.values()), heavy[source])
        values = {key: lighten(image) for key, image in of_source.items()}
        if all(value is not None for value in values.values()):
            source.forget()
        lighter |= values
    return lighter
