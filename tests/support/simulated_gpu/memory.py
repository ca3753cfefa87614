"""Device memory, which is host memory whose storage carries a Block, and page-locked host memory."""

import contextlib
import time
import weakref
from collections import Counter, defaultdict

import numpy as np
import torch

from .state import gpu, place
from .streams import current_stream, finished

CPU = torch.device("cpu")
GARBAGE = 0x7F  # In memory that nothing has written: a huge float, and an index out of any range.

allocated, reserved, peak_allocated, peak_reserved = Counter(), Counter(), Counter(), Counter()
_pools = defaultdict(list)  # (stream, size): when each free block may be used again, and its last use.
_locked = {}  # Address: size.


@contextlib.contextmanager
def unwatched():
    """Within this, device tensors are the CPU tensors that they really are."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class Block:
    """An allocation. Like torch's, it goes back to the pool of the stream that made it."""

    def __init__(self, storage, index):
        gpu.use("allocation")
        self.stream = current_stream(index)
        self.device = self.stream.device
        self.size = -(-storage.nbytes() // 512) * 512
        grain = 1 << max(self.size.bit_length() - 3, 9)
        self.room = -(-self.size // grain) * grain
        self.writes, self.reads, self.recorded = {}, {}, set()
        pool = _pools[self.stream, self.room]
        free = next((entry for entry in pool[:] if entry[0] <= time.perf_counter()), None)
        if free:
            pool.remove(free)
            self.writes = free[1]  # Its last owner's work may still be queued.
        else:
            if reserved[index] + self.room > gpu.capacity:
                empty_cache()
            if reserved[index] + self.room > gpu.capacity:
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {self.size} bytes.")
            reserved[index] += self.room
        allocated[index] += self.size
        peak_allocated[index] = max(peak_allocated[index], allocated[index])
        peak_reserved[index] = max(peak_reserved[index], reserved[index])
        weakref.finalize(storage, self._free).atexit = False

    def _free(self):
        own, waited_for = {}, [finished, *(stream.clock for stream in (self.stream, *self.recorded))]
        for stream, (tick, where) in (*self.writes.items(), *self.reads.items()):
            if stream is self.stream:
                own[stream] = (tick, where)
            elif all(tick > clock.get(stream, 0) for clock in waited_for):
                gpu.faults.append(f"missing record_stream: memory is freed while another stream uses it at {where}")
        allocated[self.device.index] -= self.size
        free_at = max((stream.busy_until for stream in self.recorded), default=0)
        _pools[self.stream, self.room].append((free_at, own))

    def touch(self, stream, where, *, writes):
        if not self.size:
            return
        for other, (tick, earlier) in (*self.writes.items(), *(self.reads.items() if writes else ())):
            if tick > stream.clock.get(other, 0):
                gpu.faults.append(f"race: {where} does not wait for {earlier}, which is on another stream")
        if writes:
            self.writes, self.reads = {}, {}
        (self.writes if writes else self.reads)[stream] = (stream.clock[stream], where)


def empty_cache():
    for (stream, room), pool in list(_pools.items()):
        reserved[stream.device_index] -= room * len(pool)
        pool.clear()


def is_wrapper(tensor):
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def storages_of(tensor):
    with torch._C.DisableTorchFunction():
        if is_wrapper(tensor):
            names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
            return [storage for name in names for storage in storages_of(getattr(tensor, name))]
        if tensor.layout == torch.strided:
            return [tensor.untyped_storage()]
        with torch._C._DisableTorchDispatch():
            if tensor.layout == torch.sparse_coo:
                parts = tensor._values(), tensor._indices()
            elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
                parts = tensor.values(), tensor.crow_indices(), tensor.col_indices()
            else:
                parts = tensor.values(), tensor.ccol_indices(), tensor.row_indices()
        return [part.untyped_storage() for part in parts]


def blocks_of(tensor):
    return [storage.block for storage in storages_of(tensor) if hasattr(storage, "block")]


def device_of(tensor):
    blocks = blocks_of(tensor)
    return blocks[0].device if blocks else CPU


def adopt(tensor, device):
    """Put a tensor that was just made on the device."""
    for storage in storages_of(tensor):
        if not hasattr(storage, "block"):
            storage.block = Block(storage, device.index)
    return tensor


def bytes_of(storage):
    with unwatched():
        return torch.empty(0, dtype=torch.uint8).set_(storage).numpy()


def run_on(device, reads, writes):
    """Queue work that uses these blocks on the device's current stream."""
    stream, where = current_stream(device), place()
    stream.queue()
    for block in reads:
        block.touch(stream, where, writes=False)
    for block in writes:
        block.touch(stream, where, writes=True)
    return stream


def is_pinned(tensor):
    storages = storages_of(tensor)
    if all(hasattr(storage, "is_page_locked") for storage in storages):
        return bool(storages)
    with unwatched():
        if tensor.layout != torch.strided or tensor.is_nested:
            return False
        first = tensor.data_ptr()
        return any(start <= first and first + tensor.nbytes <= start + size for start, size in _locked.items())


def pin(tensor):
    gpu.use("pin_memory")
    for storage in storages_of(tensor):
        storage.is_page_locked = True
    return tensor


def lock(mapping, device, *_):
    """Takes the place of the extension's call to the driver, which test_page_locking.py checks."""
    gpu.use("page-lock")
    try:
        gpu.index_of(device)
    except RuntimeError:
        return "invalid device ordinal"
    address = np.frombuffer(mapping, np.uint8).ctypes.data
    if address in _locked:
        return "part or all of the requested memory range is already mapped"
    _locked[address] = len(mapping)
    weakref.finalize(mapping, _locked.pop, address, None).atexit = False
    return ""


def unlock(mapping):
    _locked.pop(np.frombuffer(mapping, np.uint8).ctypes.data, None)
