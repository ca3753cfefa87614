"""Runs one launch of a compiled kernel on machine/, and counts what it does."""

import ctypes
import math
from ctypes import c_char, c_uint64, c_void_p
from typing import NamedTuple

import numpy as np

from . import memory
from .ptx import LANES, machine
from .state import gpu

# As in machine/memory.h.
SPAN = np.dtype([(name, "u8") for name in ("begin", "end", "may_change", "has_changed")])


class Launch(ctypes.Structure):
    """As in machine/machine.cpp."""

    _fields_ = [
        *(("code", c_void_p), ("file", c_void_p), ("file_words", c_uint64), ("grid", c_uint64 * 3)),
        *((name, c_uint64) for name in ("threads", "shared_bytes", "grain", "is_backwards")),
        *(("spans", c_void_p), ("span_count", c_uint64)),
        *((name, c_uint64) for name in ("instructions", "longest", "loaded", "stored")),
        ("fault", c_char * 200),
    ]


class Work(NamedTuple):
    """What one launch did. These are counts, from which no time on a GPU follows."""

    kernel: str
    programs: int
    instructions: int  # Of PTX, one for each time that a warp executes one.
    longest: int  # The most that any one warp executed.
    loaded: int  # Bytes of global memory, summed over threads.
    stored: int


class KernelFault(RuntimeError):
    pass


def _spans(tensors, stored_through):
    """The tensors' memory, with those that overlap joined, and the blocks that each span lies in."""
    spans, blocks = [], []
    for tensor in sorted(tensors, key=lambda tensor: tensor.data_ptr()):
        if not tensor.numel():
            continue
        begin = tensor.data_ptr()
        end = (
            begin + (1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))) * tensor.itemsize
        )
        if not spans or begin >= spans[-1][1]:
            spans.append((begin, end, False, False))
            blocks.append(memory.blocks_of(tensor)[0])
        spans[-1] = (spans[-1][0], max(end, spans[-1][1]), spans[-1][2] or begin in stored_through, False)
    return spans, blocks


def run(name, kernel, grid, threads, shared_bytes, parameters, tensors):
    """`parameters` has the address of each one's value, as the driver gets them."""
    if grid[0] >= 1 << 31 or max(grid[1:]) > 65535:
        raise KernelFault(f"{name} is launched with the grid {grid}")
    file, stored_through = kernel.file.copy(), set()
    for at, (register, size, is_stored_through) in enumerate(kernel.parameters):
        value = int.from_bytes(ctypes.string_at(parameters[at], size), "little")
        file[register : register + LANES], file[register + LANES : register + 2 * LANES] = value % 2**32, value >> 32
        if is_stored_through:
            stored_through.add(value)
    for register, size in zip(kernel.sizes, (*grid, threads)):
        file[register : register + LANES] = size
    spans, blocks = _spans(tensors, stored_through)
    spans += [(table.ctypes.data, table.ctypes.data + table.size, False, False) for table in kernel.tables.values()]
    spans = np.array(spans, SPAN)
    launch = Launch(
        *(kernel.code.ctypes.data, file.ctypes.data, len(file), grid),
        *(threads, shared_bytes, kernel.smallest_store, gpu.runs_backwards, spans.ctypes.data, len(spans)),
    )
    machine().run(ctypes.byref(launch))
    if launch.fault:
        raise KernelFault(f"{name} has {launch.fault.decode()}")
    memory.run_on(gpu.device, blocks, [block for block, changed in zip(blocks, spans["has_changed"]) if changed])
    gpu.work.append(Work(name, math.prod(grid), launch.instructions, launch.longest, launch.loaded, launch.stored))
