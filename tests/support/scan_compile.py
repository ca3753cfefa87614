"""Compiles the JPEG kernels, as they are launched, with no GPU: scan_compile.py TARGET..., such as 90 or gfx942.

It prints a line of JSON for each, with the registers and spills that ptxas reports for NVIDIA's.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from prefetch import _triton
from prefetch.images.sources.gpu_jpeg import launches
from prefetch.images.sources.gpu_jpeg.layout import Totals


def kernels_for(gpu):
    """Triton's own launch path picks the argument types. It keeps kernels by device, so each target is one."""
    driver = SimpleNamespace(
        get_current_device=lambda: gpu.arch, get_current_stream=lambda device: 0, get_current_target=lambda: gpu
    )
    found = {}

    def build(kernel, grid, *args, **options):
        found[kernel.fn.__name__] = kernel.warmup(*args, grid=grid, **options).asm

    memory = torch.zeros(64, dtype=torch.uint8)
    with mock.patch.object(_triton, "launch", build), mock.patch.object(triton.runtime.driver, "_active", driver):
        launches.decode(memory, 0, Totals(1, 1, 1, 1), memory)
    return found


def resources(ptx, capability):
    from triton.backends.nvidia.compiler import get_ptxas

    architecture = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        command = [get_ptxas(capability).path, "-v", "-arch", architecture, "-o", f"{folder}/out"]
        with open(f"{folder}/in.ptx", "w") as file:
            file.write(ptx)
        log = subprocess.run([*command, file.name], capture_output=True, text=True, check=True).stderr
    spills = sum(map(int, re.findall(r"(\d+) bytes (?:spill|stack)", log)))
    return {"registers": int(re.search(r"Used (\d+) registers", log)[1]), "spilled_bytes": spills}


def compiled(target):
    gpu = GPUTarget("cuda", int(target), 32) if target.isdigit() else GPUTarget("hip", target, 64)
    for name, code in kernels_for(gpu).items():
        size = len(code["cubin" if target.isdigit() else "hsaco"])
        found = resources(code["ptx"], gpu.arch) if target.isdigit() else {}
        yield {"target": target, "kernel": name, "bytes": size, **found}


if __name__ == "__main__":
    for target in sys.argv[1:]:
        for line in compiled(target):
            print(json.dumps(line), flush=True)
