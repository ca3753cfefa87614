"""What the hooks share while one loader's batches are read.

The user's code runs as it is. A hooked operation on an image returns a stand-in whose recorded image is one call
longer. Anything else has the pixels computed then and there, and recording starts again from its result. What
reaches the device is therefore the longest recorded tail of each sample's own path.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...monitor.stats import CPU, DEVICE, HELD, BatchStats
from ..recorded import Call, RecordedImage, TooInexact, Unsupported, trimmed
from . import callers
from .active import Suspended, state

if TYPE_CHECKING:
    from ..decode.files import Files

Lowering = Callable[..., RecordedImage]
Names = tuple[str, ...]
# Stacks real tensors for default_collate, or gives None to leave them to torch.
Stack = Callable[[Sequence[torch.Tensor]], torch.Tensor | None]

# Recording that gains nothing costs time, so it stops after this many such samples in a row. Every
# so many batches it is tried again, since a dataset may change its transforms.
_FRUITLESS_SAMPLES = 64
_BATCHES_BETWEEN_TRIES = 256
# With no GPU, recording an image in memory with fewer pixels takes longer than the library's own work.
FEWEST_PIXELS_ON_CPU = 100 * 100
# Each image repeats the steps that it shares with others. Past this many, those are computed once instead.
_MOST_REPEATS_ON_CPU, _MOST_REPEATS_ON_DEVICE = 2, 16
_WORTH_TRIMMING = 1 << 16  # Bytes.


NO_GAIN = "with no GPU, the library's own code is quicker for a tensor or a small image that is already in memory"


class Handle:
    """What a stand-in stands for just now. A change in place gives it another recorded value."""

    names: Names = ()  # Of the transforms that it has been through.
    used_in: object = None  # The batch in which an operation last took it.

    def images(self) -> list[RecordedImage]:
        raise NotImplementedError

    def hold(self, images: Iterator[RecordedImage]) -> None:
        """Take equal values in place of images()."""
        raise NotImplementedError


class Recorder:
    files: Files
    stack: Stack

    def __init__(self, *, off: str, exact: bool, may_rest: bool) -> None:
        """`off` is why nothing is to be recorded, or "". With `exact`, the batch is finished on the CPU."""
        self.stats = BatchStats()
        self.off = off
        self.exact = exact
        self.records = not off
        self.rests = False
        self.has_seen_images = False
        self.is_frugal = exact  # Whether to record only what saves time on the CPU.
        self.is_reading = False  # As opposed to packing what was read.
        self.step: Any = None  # The transform that a Compose is running, unless it only holds others.
        self.composes = 0  # How many have been entered so far.
        self.depth = 0  # How many are running.
        self.cause = ""  # Why this sample's pixels were last computed.
        self.unplaced: Names = ()  # Transforms that have left a real image's pixels alone.
        self.at_sample_end: list[Callable[[], None]] = []
        self.recipes: dict[object, object] = {}  # What usual_recipe.py has learnt in this batch.
        self._may_rest = may_rest
        self._batch = object()
        self._fruitless = self._rested = 0
        self._holding: list[weakref.ref[Handle]] = []
        self._repeats: dict[int, tuple[int, object]] = {}  # By the id of a tuple of steps, which it keeps alive.

    def start_batch(self, stats: BatchStats) -> None:
        last, self.stats, self._batch = self.stats, stats, object()
        self.recipes = {}
        if self._may_rest:
            self.has_seen_images |= bool(last.transforms or last.decoders)
            moved = any((DEVICE, "") in placed for placed in last.transforms.values())
            self._may_rest = not moved and last.decoders <= {"pillow"}
            self._fruitless += last.samples
        self._rested += self._fruitless >= _FRUITLESS_SAMPLES
        self.rests = self._may_rest and self._rested % _BATCHES_BETWEEN_TRIES != 0
        self.records = not self.off and not self.rests

    def end_sample(self) -> None:
        """Let go of pixels that nothing reads any more, so that a batch of large photos stays small."""
        self.cause, self.unplaced = "", ()
        self._repeats.clear()
        while self.at_sample_end:
            self.at_sample_end.pop()()
        if self._holding:
            handles = [handle for reference in self._holding if (handle := reference()) is not None]
            self._holding.clear()
            with Suspended():
                images = iter(trimmed([image for handle in handles for image in handle.images()]))
            for handle in handles:
                handle.hold(images)

    def watch(self, handle: Handle, image: RecordedImage) -> None:
        if image.origin.held > _WORTH_TRIMMING:
            self._holding.append(weakref.ref(handle))

    def is_kept(self, handle: Handle) -> bool:
        """Whether an earlier batch used it too. Its owner means to pay for it once, so it should be computed."""
        kept = handle.used_in is not None and handle.used_in is not self._batch
        handle.used_in = self._batch
        return kept

    suspended = Suspended

    @contextlib.contextmanager
    def always(self) -> Iterator[None]:
        """Record, even if the dataset's own transforms are to stay on the CPU."""
        before = self.off, self.records, self.is_frugal
        self.off, self.records, self.is_frugal = "", True, False
        try:
            yield
        finally:
            self.off, self.records, self.is_frugal = before

    def is_worth_starting(self, pixels: int = 0, *, of_tensor: bool = False) -> bool:
        """For a real image of this size. Most work on tensors would have to be torch's own, to stay exact."""
        if self.is_frugal and (of_tensor or pixels < FEWEST_PIXELS_ON_CPU):
            self.cause = NO_GAIN
            return False
        return True

    def lowered(self, recorded: RecordedImage, lowering: Lowering, call: Call) -> RecordedImage:
        """The image one call further on. Raises Unsupported if the call has to be made for real."""
        state.recorder = None
        try:
            result = recorded.lowered(lowering, call)
        except Unsupported as error:
            self.stats.kept_exact |= isinstance(error, TooInexact)
            raise
        except Exception as error:
            # If the arguments are wrong, the real function is about to say so in its own words.
            raise Unsupported("has arguments that the GPU version does not take") from error
        finally:
            state.recorder = self
        steps = recorded.steps
        if len(steps) > 1 and result.steps is not steps:
            count = self._repeats.get(id(steps), (0,))[0] + 1
            self._repeats[id(steps)] = count, steps
            if count > (_MOST_REPEATS_ON_CPU if self.exact else _MOST_REPEATS_ON_DEVICE):
                raise Unsupported("makes many images of one that is already augmented; crop first, and then augment")
        return result

    def named(self, names: Names, operation: str) -> Names:
        """These names and that of the transform that is running, or else of the operation."""
        transform = self.step if self.step is not None else callers.running_transform()
        name = operation if transform is None else name_of(transform)
        if name in names:
            return names
        if name not in self.stats.transforms:
            self.stats.transforms[name] = set()
        return (*names, name)

    def take_unplaced(self) -> Names:
        names, self.unplaced = self.unplaced, ()
        return names

    def hold_back(self, names: Names, cause: str) -> None:
        """Note that these transforms ran on the CPU, though they could have moved."""
        self.cause = cause
        for name in names:
            self.stats.place(name, CPU if self.exact else HELD, cause)

    def refuse(self, names: Names, operation: str, error: Unsupported) -> None:
        """Note that the running operation cannot be recorded, and so holds back the transforms before it."""
        transform = self.step if self.step is not None else callers.running_transform()
        name = operation if transform is None else name_of(transform)
        if is_torchvisions(transform):
            self.hold_back((*names, name), f"{name} {error}")
        else:
            self.hold_back(names, f"{callers.users_call(operation)} {error}")
            self.stats.place(name, CPU, self.cause)

    def pixels_read(self, names: Names, operation: str, *, of_tensor: bool) -> None:
        """Note that code has asked for the pixels of an image that these transforms made."""
        if not names or not self.records:
            return
        edit = "it on whole batches in batch_transform="
        if is_torchvisions(self.step):
            cause = f"{name_of(self.step)} has no GPU version for this input; put it first, or run {edit}"
        else:
            first = "" if of_tensor else "it before the other transforms, or do "
            cause = f"{callers.users_call(operation)} reads the pixels; do {first}{edit}"
        self.hold_back(names, cause)


def name_of(transform: Any) -> str:
    # A module takes long to find that it lacks an attribute.
    owner = type(transform) if isinstance(transform, torch.nn.Module) else None
    name = vars(owner).get("__name__") if owner else getattr(transform, "__name__", None)
    return name if isinstance(name, str) else type(transform).__name__


def is_torchvisions(transform: Any) -> bool:
    return type(transform).__module__.startswith("torchvision.") and type(transform).__name__ != "Lambda"


_IMMUTABLE = {int, float, bool, str, type(None)}


def frozen(value: Any) -> Any:
    """A copy of an argument, since the caller may change it before the call is replayed."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([item if type(item) in _IMMUTABLE else frozen(item) for item in value])
    if kind is dict:
        return {key: item if type(item) in _IMMUTABLE else frozen(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        with Suspended():
            return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
