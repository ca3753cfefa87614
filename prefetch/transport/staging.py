"""Puts a batch on the device: one copy and the programs, then `batch_transform=` and the final dtype.

A batch whose images have to hear from the device takes several steps, and next() goes on without it in between.
"""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .._options import Options
from .._seeding import OwnDraws, batch_seed, generators_of, key_of
from ..images import ImageRunner, Output, image_places, restyled, takes_images_only
from . import tree
from .host_memory import HostMemory
from .host_syncs import reads_only_its_batch
from .packing import Batch, Packed, Plain
from .stream import NOTHING, Marks, Stream

if TYPE_CHECKING:
    from .ring import Ring


class Stager:
    """No step raises: an error is kept for the batch's turn."""

    def __init__(self, options: Options, device: torch.device, stream: Stream, runner: ImageRunner) -> None:
        self._options = options
        self._device = device
        self._stream = stream
        self._runner = runner
        self._host = HostMemory()
        self._restyles = options.dtype is not None or options.memory_format is not None
        self._follows_caller = stream.is_async and not reads_only_its_batch(options.batch_transform)
        # Where tensors go from the slot, if the stream's upload has not taken them there.
        self._beyond = None if device.type in ("cpu", "cuda") else device

    def stage(self, batch: Batch, ring: Ring | None, *, finishes: bool) -> None:
        """Takes over the batch's slot. If it `finishes`, it goes on until it has to wait."""
        stream, contents, clock = self._stream, batch.packed, time.perf_counter()
        try:
            if contents is not None and batch.error is None:
                with stream.staging():
                    if batch.memory is None:
                        self._move(batch, contents)
                    else:
                        self._unpack(batch, contents, *batch.memory)
                    if finishes and batch.waits is None:
                        self._finish(batch)
                    else:
                        batch.unfinished = stream.mark()
        except Exception as error:
            batch.error, batch.waits = error, None
        finally:
            batch.memory = batch.packed = None
            if ring is not None and batch.slot is not None:
                ring.release(batch.slot, batch.done.copied)
        if not stream.is_async:
            stream.times.augment += time.perf_counter() - clock

    def finish(self, batch: Batch) -> None:
        """The next step, once the `unfinished` event is complete. It leaves a new event if it was not the last."""
        batch.unfinished = None
        try:
            with self._stream.staging():
                if batch.waits is not None and next(batch.waits, False):
                    batch.unfinished = self._stream.mark()
                else:
                    batch.waits = None
                    self._finish(batch)
        except Exception as error:
            batch.error, batch.waits = error, None

    def _move(self, batch: Batch, contents: Packed) -> None:
        leaves: list[Any] = contents.leaves
        batch.tensors, batch.restyled = self._stream.move(leaves), contents.restyled
        moved = self._stream.mark()
        batch.done = Marks(moved, moved, None)

    def _unpack(self, batch: Batch, contents: Packed, array: np.ndarray, host: torch.Tensor) -> None:
        stream, leaves = self._stream, list[Any](contents.leaves)
        started = stream.mark()
        packed = stream.upload(host[: contents.size])
        batch.done = Marks(started, stream.mark(), None)
        outputs: list[torch.Tensor] = []
        batch.restyled = contents.restyled
        if contents.images is not None:
            outputs, batch.waits = self._runner.run(contents.images, packed, array)
        for leaf in leaves:
            if isinstance(leaf, Plain):
                batch.tensors.append(leaf.out_of(packed, self._host, self._beyond))
            elif isinstance(leaf, Output):
                batch.tensors.append(outputs[leaf.number])
            else:
                batch.tensors += stream.move([leaf])

    def _finish(self, batch: Batch) -> None:
        options = self._options
        if self._beyond is not None:
            batch.tensors = self._stream.move(batch.tensors)
        if options.batch_transform is not None:
            self._transform(options.batch_transform, batch)
        if self._restyles:
            for place in image_places(batch.tensors) if batch.restyled is None else batch.restyled:
                batch.tensors[place] = restyled(batch.tensors[place], options.dtype, options.memory_format)
        batch.done = Marks(batch.done.started, batch.done.copied, self._stream.mark())

    def _transform(self, transform: Any, batch: Batch) -> None:
        assert batch.rebuild is not None
        seed = batch_seed(key_of("batch_transform", batch.task.epoch.key), batch.task.number)
        with (
            OwnDraws(seed, generators_of(self._device), once=True),
            torch.no_grad(),
            self._stream.after_caller("batch_transform") if self._follows_caller else NOTHING,
        ):
            if takes_images_only(transform):
                places = image_places(batch.tensors)
                if not places:
                    raise TypeError("a kornia batch_transform needs images of batch x channels x height x width")
                for place in places:
                    batch.tensors[place] = transform(batch.tensors[place])
                return
            value = transform(batch.rebuild(batch.tensors))
        if value is None:
            raise TypeError("batch_transform returned None; it must return the batch")
        batch.tensors, batch.rebuild = tree.flatten(value, detached=True)
