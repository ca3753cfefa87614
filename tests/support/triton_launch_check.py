"""Run by test_triton.py, since it changes Triton for good. Triton really compiles; only its driver is a stand-in."""

import contextlib
import types
import warnings

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from prefetch import _triton


class Driver:
    """Notes each launch as the kernel's handle, the grid, the stream and the arguments."""

    def __init__(self):
        self.device, self.stream, self.launches, self.handles = 0, 5, [], iter(range(1, 1000))
        self.utils = types.SimpleNamespace(
            load_binary=lambda *_: (0, next(self.handles), 0, 0, 1024),
            unload_module=lambda module: None,
            get_device_properties=lambda device: {"max_shared_mem": 1 << 16},
        )

    def get_current_device(self):
        return self.device

    def get_current_stream(self, device):
        return self.stream

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        def run(x, y, z, stream, function, packed, launch_metadata, enter, leave, *args):
            if enter is not None:
                enter(launch_metadata)
            self.launches.append(
                (function, x, y, z, stream, packed, [id(arg) if torch.is_tensor(arg) else arg for arg in args])
            )

        return run


@triton.jit(do_not_specialize=["value"])
def fill(out, value, count, BLOCK: tl.constexpr = 32):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, value, at < count)


def main():
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    torch.cuda.device = lambda device: contextlib.nullcontext()
    assert _triton.why_not(torch.device("cuda", 0)) == ""
    assert len(driver.launches) == 1

    public_runs = []
    fill.add_pre_run_hook(lambda *_, **__: public_runs.append(1))
    words, halves = torch.zeros(64, dtype=torch.int32), torch.zeros(64, dtype=torch.int16)
    cases = [
        ((3,), (words, 7, 32), {}),
        ((3, 2), (words[1:], 7, 32), {}),  # Misaligned.
        ((3, 2, 4), (halves, 7, 32), {}),
        ((3,), (words, 1 << 40, 32), {}),
        ((3,), (words, 7, 1), {}),
        ((3,), (words, 7, 31), {}),
        ((3,), (words, 7, 32), {"BLOCK": 64}),
        ((3,), (words, 7, 32), {"num_warps": 2}),
    ]
    handles = set()
    for driver.device, some in ((0, cases), (1, cases[:1])):
        for grid, args, options in some:
            _triton.launch(fill, grid, *args, **options)
            driver.stream += 1
            before = len(public_runs)
            _triton.launch(fill, grid, *args, **options)
            assert len(public_runs) == before, "the short way was not taken"
            fill[grid](*args, **options)
            assert driver.launches[-2] == driver.launches[-1]
            handles.add(driver.launches[-1][0])
    assert len(handles) == len(cases) + 1

    seen = []
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    _triton.launch(fill, (1,), words, 8, 32)
    assert len(seen) == 1

    triton.knobs.runtime.launch_enter_hook = None
    before = len(driver.launches)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            _triton.launch(fill, (1,), words, 8, 32)
    assert (len(driver.launches) - before, len(caught)) == (2, 1)

    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler")

    driver.launcher_cls = no_compiler
    assert "Failed to find C compiler" in _triton.why_not(torch.device("cuda", 1))


if __name__ == "__main__":
    main()
