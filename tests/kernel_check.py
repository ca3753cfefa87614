"""Compiles every kernel for real GPUs, which needs none. Run by test_kernels.py, in a process with no interpreter."""

import sys

import op_programs
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from prefetch import _triton
from prefetch.epochs import permutation_kernel
from prefetch.images.backends.triton import TritonBackend
from prefetch.images.execute import compute
from prefetch.images.ops import convert

TYPES = {torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64", torch.bool: "u1"}
TYPES |= {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}
built, launched = set(), set()


def build(kernel, grid, *args, **options):
    signature, constants = {}, {}
    for parameter, value in zip(kernel.params, args, strict=True):
        if parameter.is_constexpr:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        else:
            signature[parameter.name] = (
                f"*{TYPES[value.dtype]}" if torch.is_tensor(value) else parameter.annotation_type or "i32"
            )
    key = (kernel.fn.__module__, kernel.fn.__name__, str(signature), str(constants))
    if key not in built:
        built.add(key)
        for capability in sys.argv[1:]:
            source, target = ASTSource(kernel, signature, constexprs=constants), GPUTarget("cuda", int(capability), 32)
            assert triton.compile(source, target=target, options=options).asm["cubin"]


class Noting(TritonBackend):
    def launch(self, launch, memory, target):
        launched.add(launch.op)
        super().launch(launch, memory, target)


if __name__ == "__main__":
    _triton.launch = permutation_kernel.launch = build
    images = [image for image in op_programs.covering().values() if image.channels == 3 or not image.erasures]
    images += [convert.elementwise(images[0], None, cast) for cast in (torch.Tensor.bfloat16, torch.Tensor.bool)]
    tensors = [op_programs.tensor_of(image) for image in images]
    erased = next(tensor for tensor in tensors if tensor.rows[0].erasures)
    compute([*tensors, erased._replace(channels_last=True)], Noting())
    permutation_kernel.permuted_on(torch.device("cpu"), 0, 1, 10, 100, 2**62)
    assert launched >= op_programs.OP_NAMES, launched
    assert any("permutation" in key[0] for key in built)
