"""Streams and events.

Work runs at once. A vector clock, {stream: pieces of work}, says what a real GPU would have finished by then, so
a missing wait shows in every run, whatever the timing. Only `torch.cuda._sleep` takes time on a stream.
"""

import contextlib
import itertools
import time
from collections import defaultdict

import torch

from .state import gpu, place

_POOL = 32  # torch hands out this many streams in turn.
_CYCLES_A_SECOND = 2e9

finished = {}  # The clock of what the host knows to be complete.
_streams, _by_id, _current, _turns = {}, {}, {}, defaultdict(itertools.count)


def _join(clock, other):
    for stream, tick in other.items():
        if tick > clock.get(stream, 0):
            clock[stream] = tick


def _learn(clock):
    _join(finished, clock)
    for stream in clock:
        while stream.on_finish and stream.on_finish[0][0] <= finished.get(stream, 0):
            stream.on_finish.pop(0)[1]()


class Stream:
    def __new__(cls, device=None, priority=0):
        gpu.use("Stream")
        key = gpu.index_of(device), min(priority, 0)
        return _stream(*key, next(_turns[key]) % _POOL)

    def __repr__(self):
        return f"<stream {self.stream_id} of {self.device}>"

    def __enter__(self):
        """torch does this in C++, past torch.cuda.set_stream."""
        self.outer.append(current_stream())
        set_stream_by_id(self.stream_id, self.device_index, 1)
        return self

    def __exit__(self, *_):
        outer = self.outer.pop()
        set_stream_by_id(outer.stream_id, outer.device_index, 1)

    def queue(self):
        """One more piece of work, which comes after all that the host has seen finish."""
        _join(self.clock, finished)
        self.clock[self] = self.clock.get(self, 0) + 1

    def when_finished(self, action):
        """Call this when the host learns that the work queued so far is complete."""
        self.on_finish.append((self.clock[self], action))

    def wait_event(self, event):
        gpu.use("wait_event")
        _join(self.clock, event.clock)
        self.busy_until = max(self.busy_until, event.time)

    def wait_stream(self, other):
        self.wait_event(other.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        gpu.note_sync()
        self.drain()

    def drain(self):
        time.sleep(max(self.busy_until - time.perf_counter(), 0))
        _learn(dict(self.clock))


def _stream(index, priority, number):
    if (index, priority, number) not in _streams:
        stream = _streams[index, priority, number] = object.__new__(Stream)
        stream.device, stream.device_index, stream.priority = torch.device("cuda", index), index, priority
        stream.stream_id = len(_streams) if number >= 0 else 0
        stream.cuda_stream = stream.stream_id << 8
        stream.clock, stream.busy_until, stream.on_finish, stream.outer = {}, 0.0, [], []
        _by_id[index, stream.stream_id] = stream
    return _streams[index, priority, number]


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        gpu.use("Event")
        self.is_timed, self.device, self.clock, self.time, self.polls = enable_timing, None, {}, 0.0, 0

    def record(self, stream=None):
        gpu.use("record")
        stream = stream or current_stream()
        if self.device not in (None, stream.device):
            raise RuntimeError(f"Event device {self.device} does not match recording stream's device {stream.device}")
        self.device, self.clock, self.polls = stream.device, dict(stream.clock), 0
        self.time = max(time.perf_counter(), stream.busy_until)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def _is_known(self):
        return time.perf_counter() >= self.time and all(finished.get(s, 0) >= tick for s, tick in self.clock.items())

    def query(self):
        gpu.use("query")
        self.polls += 1
        if time.perf_counter() < self.time or (self.polls <= gpu.late_polls and not self._is_known()):
            return False
        _learn(self.clock)
        return True

    def synchronize(self):
        gpu.use("synchronize")
        if not self._is_known():
            gpu.syncs.append(place())  # torch's sync debug mode does not see events.
        time.sleep(max(self.time - time.perf_counter(), 0))
        _learn(self.clock)

    def elapsed_time(self, end):
        gpu.use("elapsed_time")
        if not (self.is_timed and end.is_timed and self.device and end.device):
            raise ValueError("Both events must be created with argument 'enable_timing=True', and recorded.")
        if not (self._is_known() and end._is_known()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end.time - self.time)


def default_stream(device=None):
    return _stream(gpu.index_of(device), 0, -1)


def current_stream(device=None):
    return _current.get(gpu.index_of(device)) or default_stream(device)


def set_stream_by_id(stream_id, device_index, device_type):
    gpu.use("set_stream")
    gpu.device = device_index
    _current[device_index] = _by_id[device_index, stream_id]


def set_stream(stream):
    if stream is not None:
        torch._C._cuda_setStream(stream_id=stream.stream_id, device_index=stream.device_index, device_type=1)


def set_device(device):
    gpu.device = gpu.index_of(device)


class device:
    def __init__(self, device):
        self.index = gpu.device if device == -1 else gpu.index_of(device)

    def __enter__(self):
        self.before, gpu.device = gpu.device, self.index

    def __exit__(self, *_):
        gpu.device = self.before


def device_of(tensor):
    return device(tensor.get_device())


@contextlib.contextmanager
def stream(stream):
    before = [current_stream(stream.device), current_stream()] if stream else []
    set_stream(stream)
    try:
        yield
    finally:
        for earlier in before:
            set_stream(earlier)


def synchronize(device=None):
    gpu.syncs.append(place())
    for stream in list(_streams.values()):
        if stream.device_index == gpu.index_of(device):
            stream.drain()


def sleep(cycles):
    stream = current_stream()
    stream.queue()
    stream.busy_until = max(time.perf_counter(), stream.busy_until) + cycles / _CYCLES_A_SECOND


def finish_all():
    """Skip to when every stream is idle, with the default ones current."""
    for stream in list(_streams.values()):
        stream.busy_until = 0.0
        stream.drain()
    _current.clear()
