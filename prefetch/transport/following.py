"""Batches for code that expects them on the CPU. We follow where it takes them, and get the later ones there first.

What always holds:

- Nothing here touches a GPU until the script has moved a batch to it, or the caller has named one.
- Where a batch is finished cannot be seen in its values, since the same steps are exact on both sides.
- Only a few delivered batches have their values on the GPU. Any that the script keeps for longer come back,
  and so do all before a fork.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import Counter, deque
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from .. import _triton
from .._options import Options
from .._stand_ins import CPU, KINDS
from ..epochs.schedule import Kind
from ..images import ImageRunner, Output
from ..monitor.stats import Span, Times
from . import stand_ins
from .feed import Feed
from .host_memory import HostMemory
from .packing import Batch, Packed, Plain, Within
from .pipeline import Pipeline
from .side_stream import SideStream
from .staging import Stager
from .stream import Context, Event, Marks, NoStream, Stream

if TYPE_CHECKING:
    from .ring import Ring

_WORTH_FOLLOWING = 1 << 20  # Bytes, for a tensor with too few dimensions to be an image.
_MOST_KEPT, _MOST_KEPT_IN_ALL = 4, 16  # Delivered batches, of one loader and of all.
# A read on the CPU counts against a kind of tensor, and each batch takes one off. So two reads close together keep it
# on the host, and a look at a batch now and then does not.
_COST_OF_A_READ, _TOO_COSTLY = 6, 8
_BATCHES_BETWEEN_LOOKS = 16  # At a kind that is kept on the host.


class _Use:
    """What the script does with one batch's tensors of one kind."""

    def __init__(self, follower: Follower, kind: Kind) -> None:
        self._follower, self.kind = weakref.ref(follower), kind
        self.was_moved = self.was_read = False
        self._deferred: list[weakref.ref[torch.Tensor]] = []

    def holds(self, tensor: torch.Tensor) -> None:
        self._deferred.append(weakref.ref(tensor))

    def bring_back(self, *, counts: bool) -> None:
        """If it `counts`, the script is to blame."""
        self.was_read |= not counts
        for reference in self._deferred:
            stand_ins.real(reference())

    def moved(self, device: torch.device) -> None:
        self.was_moved = True
        if (follower := self._follower()) is not None:
            follower.destination = follower.destination or device

    def read(self) -> None:
        if not self.was_read and (follower := self._follower()) is not None:
            follower.costs[self.kind] = min(follower.costs[self.kind] + _COST_OF_A_READ, 2 * _TOO_COSTLY)
        self.was_read = True


_on_gpus: deque[set[_Use]] = deque()  # The latest batches of all loaders, since a batch may outlive its own.


def _bring_back(but_for: int = 0) -> None:
    with contextlib.suppress(IndexError):  # Another thread has taken the last.
        while len(_on_gpus) > but_for:
            for use in _on_gpus.popleft():
                use.bring_back(counts=False)


if hasattr(os, "register_at_fork"):  # A child cannot use CUDA, and its dataset may hold batches of ours.
    os.register_at_fork(before=_bring_back, after_in_child=_on_gpus.clear)


class Follower:
    """It is also the engine's Stream, which is a side stream from the first next() after a move."""

    def __init__(self, depth: int, times: Times, *, is_hidden: bool, device: torch.device | None = None) -> None:
        """If it `is_hidden`, nobody asked for us, so errors stay as they are. `device` is where batches will go."""
        self.times, self.is_hidden, self.destination = times, is_hidden, device
        self.costs = Counter[Kind]()
        self.on_host: set[Kind] = set()
        self.has_images = self.pins = False
        self.no_triton: str | None = None  # Until it has been asked.
        self._depth = depth
        self._stream: Stream = NoStream()
        self._batches = 0
        self._delivered: deque[set[_Use]] = deque()
        self._kinds: set[Kind] = set()

    @property
    def is_async(self) -> bool:
        return self._stream.is_async

    def follow(self) -> None:
        """Between batches."""
        if self.destination is None:
            return
        if not self.is_async:
            self._stream = SideStream(self.destination, self._depth)
            self._stream.times = self.times
        if self.has_images and self.no_triton is None:
            self.no_triton = _triton.why_not(self.destination)

    @property
    def runs_kernels(self) -> bool:
        is_all_on_host = bool(self._kinds) and self._kinds <= self.on_host
        return self.is_async and self.no_triton == "" and not is_all_on_host

    @property
    def place(self) -> str:
        """The GPU that finishes images just now, or ""."""
        return str(self.destination) if self.runs_kernels else ""

    @property
    def why_on_host(self) -> str:
        """If a GPU is in use, and does not."""
        if self.no_triton:
            return f"Triton cannot run here ({self.no_triton})"
        return "the batches are read on the CPU" if self.on_host and not self.runs_kernels else ""

    def host_kinds(self) -> frozenset[Kind] | None:
        """For a task."""
        return frozenset(self.on_host) if self.runs_kernels else None

    def wants(self, leaf: Plain) -> bool:
        """Whether a tensor that is finished already is to be copied to the GPU."""
        is_bare = leaf.spread is None and leaf.home is None
        is_bare = is_bare and (leaf.extras is None or (leaf.extras[0] in KINDS and not any(leaf.extras[1:])))
        kind = leaf.dtype, len(leaf.shape)
        return self.is_async and is_bare and _is_followed(leaf.shape, leaf.dtype) and kind not in self.on_host

    def stand_in(self, tensors: list[torch.Tensor], ours: Sequence[int], on_gpu: Container[int], done: Any) -> None:
        """Replaces those that are `on_gpu`, and watches the others of `ours`."""
        uses: dict[Kind, _Use] = {}
        for at in ours:
            tensor = tensors[at]
            kind = tensor.dtype, tensor.ndim
            if at in on_gpu or self._is_to_watch(tensor, kind):
                use = uses.get(kind) or uses.setdefault(kind, _Use(self, kind))
                tensors[at] = stand_ins.deferred(tensor, done, use) if at in on_gpu else stand_ins.watch(tensor, use)
        self._kinds.update(uses)

    def _is_to_watch(self, tensor: torch.Tensor, kind: Kind) -> bool:
        is_bare = type(tensor) in KINDS and tensor.is_cpu and not (vars(tensor) or tensor.requires_grad)
        is_due = kind not in self.on_host or self._batches % _BATCHES_BETWEEN_LOOKS == 0
        return is_bare and is_due and _is_followed(tensor.shape, tensor.dtype)

    def _learn(self) -> None:
        self._batches += 1
        for use in self._delivered[-1] if self._delivered else ():
            if use.was_moved and not use.was_read:
                self.on_host.discard(use.kind)
        for use in self._delivered.popleft() if len(self._delivered) > _MOST_KEPT else ():
            use.bring_back(counts=True)
        self.on_host.update(kind for kind, cost in self.costs.items() if cost > _TOO_COSTLY)
        self.costs -= Counter(self.costs.keys())

    def arrive(self) -> None:
        if self._kinds:
            self._learn()
            _bring_back(_MOST_KEPT_IN_ALL)
        self.follow()
        self._stream.arrive()

    def hand_over(self, marks: Marks, tensors: Sequence[torch.Tensor], *, counted: bool) -> None:
        if self._kinds:
            self._delivered.append(set(filter(None, map(stand_ins.watcher_of, tensors))))
        if marks.done is not None:
            on_gpu = [values for values in map(stand_ins.values_on_gpu, tensors) if values is not None]
            _on_gpus.extend([self._delivered[-1]] if on_gpu else [])
            self._stream.hand_over(marks, on_gpu, counted=counted)

    def guard(self) -> Context:
        return self._stream.guard()

    def staging(self) -> Context:
        return self._stream.staging()

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        return self._stream.upload(host)

    def move(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """They stay where the dataset put them."""
        return list(tensors)

    def mark(self) -> Event | None:
        return self._stream.mark()

    def wait_for(self, event: Event) -> None:
        self._stream.wait_for(event)

    def after_caller(self, name: str) -> Context:
        return self._stream.after_caller(name)

    def is_same_caller(self) -> bool:
        return True

    def settle(self) -> None:
        self._stream.settle()

    def spans(self) -> list[Span]:
        return self._stream.spans()


def _is_followed(shape: Sequence[int], dtype: torch.dtype) -> bool:
    """Labels and the like stay ordinary tensors."""
    return len(shape) >= 3 or dtype.itemsize * int(np.prod(shape)) >= _WORTH_FOLLOWING


class _PinnedMemory(HostMemory):
    """So that torch's pinning of the batch has nothing left to copy."""

    def copy_out(self, tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu", pin_memory=True
        ).copy_(tensor)


class FollowingStager(Stager):
    def __init__(self, options: Options, follower: Follower, runner: ImageRunner) -> None:
        super().__init__(options, CPU, follower, runner)
        self._follower = follower

    def _move(self, batch: Batch, contents: Packed) -> None:
        batch.tensors, batch.ours = list(contents.leaves), contents.made  # type: ignore[arg-type]

    def _unpack(self, batch: Batch, contents: Packed, array: np.ndarray, host: torch.Tensor) -> None:
        follower, leaves, outputs = self._follower, contents.leaves, list[torch.Tensor]()
        batch.ours = [at for at, leaf in enumerate(leaves) if isinstance(leaf, (Plain, Output))]
        batch.on_gpu = {at for at in batch.ours if isinstance(leaf := leaves[at], Output) or follower.wants(leaf)}  # type: ignore[arg-type]
        packed = host = host[: contents.size]
        if batch.on_gpu:
            started, packed = follower.mark(), follower.upload(host)
            batch.done = Marks(started, follower.mark(), None)
        if contents.images is not None:
            outputs, batch.waits = self._runner.run(contents.images, packed, array)
        memory, spans = _PinnedMemory() if follower.pins else self._host, dict[int, torch.Tensor]()
        for at, leaf in enumerate(leaves):
            if isinstance(leaf, Plain):
                batch.tensors.append(leaf.out_of(packed if at in batch.on_gpu else host, memory, leaf.home))
            elif isinstance(leaf, Within):
                if leaf.span.offset not in spans:
                    spans[leaf.span.offset] = leaf.span.out_of(host, self._host, None)
                batch.tensors.append(spans[leaf.span.offset].as_strided(leaf.shape, leaf.strides, leaf.offset).data)
            else:
                batch.tensors.append(outputs[leaf.number] if isinstance(leaf, Output) else leaf)

    def _finish(self, batch: Batch) -> None:
        if self._follower.is_async:  # Even with nothing on the GPU, since its clock times the loop's waits.
            started, copied = batch.done[:2] if batch.on_gpu else [self._follower.mark()] * 2
            batch.done = Marks(started, copied, self._follower.mark())
        if batch.ours and torch.cuda.is_initialized():
            self._follower.stand_in(batch.tensors, batch.ours, batch.on_gpu, batch.done.done)


class FollowingPipeline(Pipeline):
    def __init__(self, feed: Feed, stager: Stager, ring: Ring | None, follower: Follower, ahead: int) -> None:
        """`ahead` counts from the moment at which there is a GPU to be ahead on."""
        super().__init__(feed, stager, ring, follower, 0)
        self._follower, self._later_ahead = follower, ahead
        self._is_following = False

    def pop(self) -> Batch:
        destination = self._follower.destination
        if self._follower.is_async and not self._is_following:
            assert destination is not None and self.ring is not None
            self._is_following, self._ahead = True, self._later_ahead
            self.ring.lock_from_now(destination.index)
        # A batch that is made here and now is made in the caller's modes, as it would be unwrapped.
        if not self._later_ahead and (batch := self._load(True)) is not None:
            self._guarded(lambda: self._stage(batch))
        return super().pop()
