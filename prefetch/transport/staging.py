"""Puts a batch on the device: one copy, the programs, then `batch_transform=`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._options import Options
from .._seeding import OwnDraws, batch_seed, generators_of, key_of
from ..epochs.schedule import Task
from ..images.batch import image_places, restyled, takes_images_only
from ..images.packing import Output
from ..images.runner import ImageRunner
from . import tree
from .host_memory import HostMemory
from .packing import Batch, Packed, Plain
from .stream import Stream

if TYPE_CHECKING:
    from .ring import Ring


class Stager:
    def __init__(
        self,
        options: Options,
        device: torch.device,
        stream: Stream,
        runner: ImageRunner,
    ) -> None:
        self._options = options
        self._device = device
        self._stream = stream
        self._runner = runner
        self._host = HostMemory()
        self._restyles = options.dtype is not None or options.memory_format is not None
        self._copied: Any = None

    def stage(self, batch: Batch, ring: Ring | None) -> None:
        """Takes over the batch's slot. An error is kept for the batch's turn."""
        self._copied = None
        try:
            if batch.packed is not None and batch.error is None:
                with self._stream.staging():
                    self._fill(batch, batch.packed)
        except Exception as error:
            batch.error = error
        finally:
            batch.memory = batch.packed = None
            if ring is not None and batch.slot is not None:
                ring.release(batch.slot, self._copied)

    def _fill(self, batch: Batch, contents: Packed) -> None:
        stream, options = self._stream, self._options
        transform, clock = options.batch_transform, time.perf_counter()
        rebuild: Any = batch.rebuild
        tensors: list[Any]
        # With a batch_transform, the images get their dtype and layout after it.
        images = image_places(contents.leaves) if self._restyles and transform is None else None
        if batch.memory is not None:
            started, copied, tensors = self._unpack(contents, *batch.memory, images or [])
        else:
            tensors = list[Any](contents.leaves)
            stream.follow_caller(tensors)
            started = copied = stream.mark()
            tensors = [tensor if tensor.device == self._device else tensor.to(self._device) for tensor in tensors]
        if transform is not None:
            stream.follow_caller(())
            tensors, rebuild = self._transform(transform, batch.task, tensors, rebuild)
        if self._restyles:
            for place in image_places(tensors) if images is None else images:
                tensors[place] = restyled(tensors[place], options.dtype, options.memory_format)
        batch.rebuild, batch.tensors, batch.done = rebuild, tensors, stream.mark()
        stream.note_times(started, copied, batch.done)
        if not stream.is_async:
            stream.times.augment += time.perf_counter() - clock

    def _unpack(
        self, contents: Packed, array: np.ndarray, host: torch.Tensor, images: list[int]
    ) -> tuple[Any, Any, list[Any]]:
        """Kernels write the leaves at `images` in the wanted dtype and layout at once."""
        stream = self._stream
        started = stream.mark()
        packed = stream.upload(host[: contents.size])
        copied = self._copied = stream.mark()
        outputs: list[torch.Tensor] = []
        if contents.images is not None:
            numbers = {leaf.number for at, leaf in enumerate(contents.leaves) if at in images and type(leaf) is Output}
            outputs, confirm = self._runner.run(contents.images, packed, array, numbers)
            if confirm is not None:
                if stream.is_async:
                    stream.mark().synchronize()
                confirm()
        tensors = []
        for leaf in contents.leaves:
            if isinstance(leaf, Plain):
                tensors.append(leaf.out_of(packed, self._host))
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
        return tree.flatten(batch, detached=True)
