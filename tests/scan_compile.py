"""Compiles the JPEG kernels, as they are launched, with no GPU: scan_compile.py TARGET..., such as 90 or gfx942.

It prints a line of JSON for each, with the registers and spills that ptxas reports for NVIDIA's.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource

from prefetch.images.decode.gpu import launches
from prefetch.images.decode.gpu.layout import Totals

TYPES = {torch.uint8: "*u8", torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64"}


def sources():
    found = {}

    def note(kernel, *args, grid, warmup, **options):
        signature, constants, aligned = {}, {}, {}
        for at, (parameter, value) in enumerate(zip(kernel.params, args, strict=True)):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif torch.is_tensor(value):
                signature[parameter.name], aligned[at,] = TYPES[value.dtype], [["tt.divisibility", 16]]
            else:
                signature[parameter.name] = "i32"
        found[kernel.fn.__name__] = ASTSource(kernel, signature, constants, aligned), options

    triton.JITFunction.run = note
    memory = torch.zeros(64, dtype=torch.uint8)
    launches.decode(memory, 0, Totals(2, 2, 2, 2), memory)
    return found


def resources(ptx, capability):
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
    for name, (source, options) in sources().items():
        code = triton.compile(source, target=gpu, options=options).asm
        size = len(code["cubin" if target.isdigit() else "hsaco"])
        found = resources(code["ptx"], gpu.arch) if target.isdigit() else {}
        yield {"target": target, "kernel": name, "bytes": size, **found}


if __name__ == "__main__":
    for target in sys.argv[1:]:
        for line in compiled(target):
            print(json.dumps(line), flush=True)
