"""Makes a batch safe on every stream that the script uses, as a batch from the CPU would be.

A script that moves its batches on a stream of its own has no reason to make that stream wait, or to tell the allocator
about it. So we do both, for the default stream and each that the script has made current. What always holds: each of
those has waited for every batch that was delivered, and is recorded on the memory of those that are still alive.

Some streams never get here: those entered only in C++, as by `with torch.Stream()`, and another library's, which it may
destroy at any time. side_stream.py does what can be done for them.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import cuda

from .._patching import Hook, Original, hook_for_good
from .._torch_private import STREAM_SWITCHES, current_stream_handle, is_external, outside_all_modes


class _Staging(threading.local):
    on: int | None = None  # The handle of the side stream that this thread has made current itself.


class ScriptStreams:
    """One for each device. It outlasts the prefetchers, as their batches may."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.RLock()
        self.staging = _Staging()
        default = cuda.default_stream(device)
        self._streams: dict[int, cuda.Stream] = {default.cuda_stream: default}  # By handle.
        self._newest: dict[int, cuda.Event] = {}  # The last delivered batch's event, by its side stream's handle.
        self._delivered: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def has(self, side: cuda.Stream) -> bool:
        """torch hands out 32 streams in turn, so a script that takes many gets the side stream too."""
        return side.cuda_stream in self._streams

    def hand_over(self, side: cuda.Stream, done: cuda.Event, tensors: Sequence[torch.Tensor]) -> None:
        """The tensors are dense. The current stream is left to the caller, since it may be another library's."""
        with self._lock:
            self.see_current()
            current = current_stream_handle(self._device.index)
            for handle, stream in self._streams.items():
                if handle != current:
                    stream.wait_event(done)
                    for tensor in tensors:
                        tensor.record_stream(stream)
            self._newest[side.cuda_stream] = done
            self._delivered.update([tensor.untyped_storage() for tensor in tensors])

    def see_current(self) -> None:
        handle = current_stream_handle(self._device.index)
        # A graph that is being captured may not depend on anything outside it.
        if handle in self._streams or handle == self.staging.on or cuda.is_current_stream_capturing():
            return
        stream = cuda.current_stream(self._device)
        if is_external(stream):
            return
        with self._lock, outside_all_modes():
            for done in self._newest.values():
                stream.wait_event(done)
            for storage in list(self._delivered):
                torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage).record_stream(stream)
            self._streams[handle] = stream


_of_device: dict[int, ScriptStreams] = {}


def script_streams(device: torch.device) -> ScriptStreams:
    for name in STREAM_SWITCHES:
        hook_for_good(Hook("torch", name, _switch))
    return _of_device.get(device.index) or _of_device.setdefault(device.index, ScriptStreams(device))


def _switch(original: Original, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if (streams := _of_device.get(cuda.current_device())) is not None:
        streams.see_current()
    return result
