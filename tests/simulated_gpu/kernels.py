"""Triton launches. They run in Triton's interpreter, with every load and store checked against the arguments' memory.

The interpreter takes milliseconds a program, so the image kernels' results come from their references unless
`gpu.interprets` is set. Their launches are still made and checked, and the first small one of each kind is interpreted.
"""

import inspect
import math

import numpy as np
import torch

from . import memory
from .state import gpu, place
from .tensors import tensors_in

_MOST_PROGRAMS_TRIED = 24
_tried = set()
_held = []  # While a reference stands in, the list of the launches that it stands for.


class Launch:
    def __init__(self, kernel, args, grid, options, run):
        self.name = f"{kernel.fn.__module__}.{kernel.fn.__name__}"
        gpu.use("launch")
        gpu.kernels[self.name] += 1
        signature = inspect.signature(kernel.fn)
        given = signature.bind(*args, **{name: options[name] for name in options if name in signature.parameters})
        self.tensors = tensors_in(given.arguments.values())
        self.device = torch.device("cuda", gpu.device)
        found = {memory.device_of(tensor) for tensor in self.tensors}
        if found - {self.device}:
            raise ValueError(f"{self.name} is launched on {self.device}, with pointers to {sorted(map(str, found))}")
        grid = grid(given.arguments) if callable(grid) else grid
        if not all(type(side) is int and side >= 0 for side in grid) or max(grid[1:], default=0) > 65535:
            raise ValueError(f"{self.name} is launched with the grid {grid}")
        self.programs = math.prod(grid)
        constants = [name for name in given.arguments if "constexpr" in str(signature.parameters[name].annotation)]
        self.kind = (self.name, *(str(given.arguments[name]) for name in constants))
        self.storages = [storage for tensor in self.tensors for storage in memory.storages_of(tensor)]
        self._run = lambda: run(kernel, *args, grid=grid, warmup=False, **options)

    def interpret(self):
        """Returns the blocks that it wrote."""
        from triton.runtime.interpreter import interpreter_builder as builder

        spans = sorted({(s.data_ptr(), s.data_ptr() + s.nbytes()): s.block for s in self.storages}.items())
        starts, ends = np.array([span for span, _ in spans], np.uint64).reshape(-1, 2).T
        written = set()

        def watched(call, pointer_at, mask_at, writes):
            def access(*args, **kwargs):
                pointers = args[pointer_at]
                addresses = pointers.data if mask_at is None else pointers.data[args[mask_at].data.astype(bool)]
                width = np.uint64(max(pointers.get_element_ty().primitive_bitwidth // 8, 1))
                spans_hit = np.searchsorted(starts, addresses, "right") - 1
                if (spans_hit < 0).any() or (addresses + width > ends[spans_hit]).any():
                    raise MemoryError(f"{self.name} {'writes' if writes else 'reads'} outside its arguments' memory")
                if (addresses % width).any():
                    raise MemoryError(f"{self.name} uses a misaligned address")
                if writes:
                    written.update(np.unique(spans_hit).tolist())
                return call(*args, **kwargs)

            return access

        accesses = {
            "create_masked_load": (0, 1, False),
            "create_masked_store": (0, 2, True),
            "create_atomic_rmw": (1, 3, True),
            "create_atomic_cas": (0, None, True),
        }
        vars(builder).update({name: watched(getattr(builder, name), *how) for name, how in accesses.items()})
        try:
            with memory.unwatched():
                self._run()
        finally:
            for name in accesses:
                delattr(builder, name)
        return [spans[at][1] for at in written]


def checked(run):
    """What takes the place of the interpreter's `run`."""

    def launch(kernel, *args, grid, warmup, **options):
        if warmup:
            return
        try:
            launch = Launch(kernel, args, grid, options, run)
            if _held:
                _held[0].append(launch)
            else:
                memory.run_on(launch.device, [storage.block for storage in launch.storages], launch.interpret())
        except Exception as error:
            gpu.faults.append(f"failed launch at {place()}: {error}")  # Even if the caller goes on without Triton.
            raise

    return launch


def by_reference(run_kernels, run_reference):
    """What takes the place of `run_kernels`. The two take the same arguments and write the same memory."""

    def run(*args, **kwargs):
        if gpu.interprets:
            gpu.interprets -= 1
            return run_kernels(*args, **kwargs)
        launches = []
        _held.append(launches)
        try:
            run_kernels(*args, **kwargs)
        finally:
            _held.clear()
        arrays = {storage.block: memory.bytes_of(storage) for launch in launches for storage in launch.storages}
        before = {block: array.copy() for block, array in arrays.items()}
        kinds = {launch.kind for launch in launches}
        if not kinds <= _tried and sum(launch.programs for launch in launches) <= _MOST_PROGRAMS_TRIED:
            try:
                for launch in launches:
                    launch.interpret()
            except Exception as error:
                gpu.faults.append(f"failed launch at {place()}: {error}")
                raise
            _tried.update(kinds)
            for block, array in arrays.items():
                array[:] = before[block]
        with memory.unwatched():
            result = run_reference(*args, **kwargs)
        written = [block for block, array in arrays.items() if not np.array_equal(array, before[block])]
        memory.run_on(gpu.device, arrays, written)
        return result

    return run
