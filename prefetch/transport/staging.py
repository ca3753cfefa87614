"""Turns a parcel into a batch on the device: one copy, the programs, then `batch_transform=`."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .._options import Options
from .._seeding import OwnDraws, batch_seed, generators_of, key_of
from ..datasets.generated import Generated
from ..epochs.schedule import Task
from ..images.batch import image_places, restyled, takes_images_only
from ..images.packing import Output
from ..images.runner import ImageRunner
from . import tree
from .packing import Manifest, Parcel, Plain
from .ring import Ring
from .stream import NoStream


@dataclass(slots=True)
class Staged:
    parcel: Parcel
    batch: Any = None
    tensors: list[torch.Tensor] = field(default_factory=list)
    done: Any = None  # The event after which the batch is whole.


class Stager:
    def __init__(
        self,
        options: Options,
        device: torch.device,
        stream: NoStream,
        runner: ImageRunner,
        generated: Generated | None,
    ) -> None:
        self._options = options
        self._device = device
        self._stream = stream
        self._runner = runner
        self._generated = generated
        self._generator = torch.Generator(device) if generated is not None else None
        self._restyles = options.dtype is not None or options.memory_format is not None
        self._copied: Any = None

    def stage(self, parcel: Parcel, ring: Ring) -> Staged:
        """Takes over the parcel's slot. An error is kept for the batch's turn."""
        staged = Staged(parcel)
        self._copied = None
        try:
            if parcel.error is None and parcel.task.batches:
                with self._stream.staging():
                    self._fill(staged)
        except Exception as error:
            parcel.error = error
        finally:
            parcel.memory = parcel.manifest = parcel.rebuild = None
            if parcel.slot is not None:
                ring.release(parcel.slot, self._copied)
        return staged

    def _fill(self, staged: Staged) -> None:
        parcel, stream, options = staged.parcel, self._stream, self._options
        manifest, transform, clock = parcel.manifest, options.batch_transform, time.perf_counter()
        rebuild: Any = parcel.rebuild
        tensors: list[Any]
        # With a batch_transform, the images get their dtype and layout after it.
        images = image_places(manifest.leaves) if self._restyles and manifest and transform is None else None
        if manifest is not None and parcel.memory is not None:
            started, copied, tensors = self._unpack(manifest, *parcel.memory, images or [])
        else:
            tensors = list[Any]([] if manifest is None else manifest.leaves)
            stream.follow_caller(tensors)
            started = copied = stream.mark()
            if manifest is None:
                tensors, rebuild = tree.flatten(self._generate(parcel.task))
            tensors = [tensor if tensor.device == self._device else tensor.to(self._device) for tensor in tensors]
        if transform is not None:
            stream.follow_caller(())
            tensors, rebuild = self._transform(transform, parcel.task, tensors, rebuild)
        if self._restyles:
            for place in image_places(tensors) if images is None else images:
                tensors[place] = restyled(tensors[place], options.dtype, options.memory_format)
        staged.batch, staged.tensors, staged.done = rebuild(list(tensors)), tensors, stream.mark()
        stream.note_times(started, copied, staged.done)
        if not stream.is_async:
            stream.times.augment += time.perf_counter() - clock

    def _unpack(
        self, manifest: Manifest, array: np.ndarray, host: torch.Tensor, images: list[int]
    ) -> tuple[Any, Any, list[Any]]:
        """Kernels write the leaves at `images` in the wanted dtype and layout at once."""
        stream = self._stream
        started = stream.mark()
        packed = stream.upload(host[: manifest.size])
        copied = self._copied = stream.mark()
        outputs: list[torch.Tensor] = []
        if manifest.images is not None:
            numbers = {leaf.number for at, leaf in enumerate(manifest.leaves) if at in images and type(leaf) is Output}
            outputs, confirm = self._runner.run(manifest.images, packed, array, numbers)
            if confirm is not None:
                if stream.is_async:
                    stream.mark().synchronize()
                confirm()
        tensors = []
        for leaf in manifest.leaves:
            if isinstance(leaf, Plain):
                tensors.append(leaf.out_of(packed))
            elif isinstance(leaf, Output):
                tensors.append(outputs[leaf.number])
            else:
                stream.follow_caller((leaf,))
                tensors.append(leaf.to(self._device))
        return started, copied, tensors

    def _draws(self, purpose: str, task: Task) -> OwnDraws:
        return OwnDraws(
            batch_seed(key_of(purpose, task.epoch.key), task.number), generators_of(self._device), once=True
        )

    def _generate(self, task: Task) -> Any:
        assert self._generated is not None and self._generator is not None
        self._generator.manual_seed(batch_seed(task.epoch.key, task.number))
        if self._options.seed is None:
            return self._generated.sample(self._generator)
        with self._draws("generated", task):  # For code that ignores its generator, as distributions do.
            return self._generated.sample(self._generator)

    def _transform(
        self, transform: Any, task: Task, tensors: list[Any], rebuild: tree.Rebuild
    ) -> tuple[list[Any], tree.Rebuild]:
        with self._draws("batch_transform", task), torch.no_grad():
            if takes_images_only(transform):
                places = image_places(tensors)
                if not places:
                    raise TypeError("a kornia batch_transform needs images of batch x channels x height x width")
                return [transform(tensor) if at in places else tensor for at, tensor in enumerate(tensors)], rebuild
            batch = transform(rebuild(tensors))
        if batch is None:
            raise TypeError("batch_transform returned None; it must return the batch")
        return tree.flatten(batch)
