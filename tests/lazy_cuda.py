"""A stand-in for torch.cuda's streams that runs queued work as late as the events allow.

Work on the side stream is only queued. Its outputs hold garbage until something waits for an
event behind it, so a missing wait or an early release of a slot gives a wrong batch.
"""

import contextlib
from collections import deque

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only


class Stream:
    def __init__(self, device=None):
        self.queue = deque()
        self.queued = self.done = 0
        self.cuda_stream = id(self)

    def enqueue(self, work):
        self.queue.append(work)
        self.queued += 1

    def run_to(self, count):
        with torch._C._DisableTorchDispatch():
            while self.done < count:
                self.done += 1
                self.queue.popleft()()

    def wait_event(self, event):
        self.enqueue(event.synchronize)

    def synchronize(self):
        self.run_to(self.queued)


class Event:
    def __init__(self, enable_timing=False):
        self.polls = 0

    def record(self, stream):
        self.stream, self.count = stream, stream.queued

    def synchronize(self):
        self.stream.run_to(self.count)

    def query(self):
        self.polls += 1
        if self.polls > 20:  # Somebody is waiting for it, and a real device does get there.
            self.synchronize()
        return self.stream.done >= self.count

    def elapsed_time(self, other):
        assert self.stream.done >= self.count and other.stream.done >= other.count
        return 0.0


class _Queueing(TorchDispatchMode):
    def __init__(self, stream):
        super().__init__()
        self.stream = stream

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if (
            func.is_view
            or not any(torch.is_tensor(arg) or isinstance(arg, list) for arg in args[:1])
            or "empty" in func.__name__
        ):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            self.stream.enqueue(lambda: func(*args, **kwargs))
            return args[0]
        # Zeros are valid indices, so running on them gives the output's shape safely.
        result = func(*tree_map_only(torch.Tensor, torch.zeros_like, args), **kwargs).fill_(77)
        self.stream.enqueue(lambda: result.copy_(func(*args, **kwargs)))
        return result


class Cuda:
    """Takes the place of the module. `caller` is the stream that the training loop queues on."""

    Event = Event

    def __init__(self):
        self.caller = Stream()
        self.streams = []
        self.recorded = []
        self._mode = None

    def Stream(self, device):
        self.streams.append(Stream())
        return self.streams[-1]

    def current_stream(self, device=None):
        return self.caller

    def device(self, index):
        return contextlib.nullcontext()

    def set_stream(self, stream):
        if stream is self.caller:
            self._mode.__exit__(None, None, None)
        else:
            self._mode = _Queueing(stream).__enter__()
