"""Checks the Triton kernels without a GPU. Run by test_kernels.py, since the interpreter is chosen at import.

`interpret` runs every recipe through the kernels and compares with the references. `compile` builds
every kernel that those recipes launch for an H100.
"""

import sys

import numpy as np
import torch
import triton
from helpers import MEAN, STD, Pictures, epochs_of
from recipes import ERASINGS, OPS
from torch.utils.data import DataLoader
from torchvision.transforms import v2

from prefetch import CudaPrefetcher, _core
from prefetch.epochs import permutation_kernel
from prefetch.images.backends import choice
from prefetch.images.backends.reference import ReferenceBackend
from prefetch.images.backends.triton import TritonBackend

SIZES = ((33, 38), (33, 38))
NOT_FOR_TENSORS = ("rotate-bicubic",)


def loaders():
    for name, op in OPS.items():
        yield name, Pictures(v2.Compose([op(v2), v2.PILToTensor()]), SIZES, repeat=1), {}
        if name not in NOT_FOR_TENSORS:
            yield f"{name} on tensors", Pictures(v2.Compose([v2.ToImage(), op(v2)]), SIZES, repeat=1), {}
    tall = Pictures(v2.Compose([v2.Resize((9, 11), v2.InterpolationMode.BICUBIC), v2.ToTensor()]), ((60, 14),))
    yield "tall", tall, {}
    yield (
        "one channel",
        Pictures(v2.Compose([v2.RandomResizedCrop(9), v2.ToTensor(), v2.RandomErasing(1)]), mode="L"),
        {},
    )
    for name, erasing in ERASINGS.items():
        recipe = v2.Compose([v2.RandomResizedCrop(16), v2.ToTensor(), v2.Normalize(MEAN, STD), erasing(v2)])
        yield name, Pictures(recipe, repeat=1), {}
        yield name, Pictures(recipe, repeat=1), {"dtype": torch.float16, "memory_format": torch.channels_last}


def images_of(dataset, options):
    with CudaPrefetcher(DataLoader(dataset, 8), "cpu", offload=True, **options) as prefetcher:
        return epochs_of(prefetcher)[0][0][0]


def use_kernels():
    choice.backend_for = lambda device: TritonBackend()


def interpret():
    for name, dataset, options in loaders():
        choice.backend_for = lambda device: ReferenceBackend()
        want = images_of(dataset, options)
        use_kernels()
        got = images_of(dataset, options)
        # The two sum a blur, and turn a tensor's hue, in another order.
        allowed = 1 if name.startswith(("blur", "hue on", "jitter on")) else 0
        assert (got.float() - want.float()).abs().max() <= allowed, name
    for size in (1, 5, 1000, 10**9 + 7, 2**40 + 1):
        want = (3 + 7 * np.arange(300)) % size
        _core.permute(want, size, 2**62 + 12345)
        assert (
            permutation_kernel.permuted_on(torch.device("cpu"), 3, 7, 300, size, 2**62 + 12345).tolist()
            == want.tolist()
        )


def compile_all():
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    types = {torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64", torch.float16: "fp16", torch.float32: "fp32"}
    built = set()

    def build(kernel, *args, grid, warmup, **options):
        signature, constants = {}, {}
        for parameter, value in zip(kernel.params, args, strict=True):
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            else:
                signature[parameter.name] = (
                    f"*{types[value.dtype]}" if torch.is_tensor(value) else parameter.annotation_type or "i32"
                )
        key = (kernel.fn.__module__, kernel.fn.__name__, str(signature), str(constants))
        if key not in built:
            built.add(key)
            source = ASTSource(kernel, signature, constexprs=constants)
            assert triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options).asm["cubin"]

    triton.JITFunction.run = build
    use_kernels()
    for _, dataset, options in loaders():
        images_of(dataset, options)
    permutation_kernel.permuted_on(torch.device("cpu"), 0, 1, 10, 100, 2**62)
    modules = {key[0].rpartition(".")[2] for key in built}
    assert modules == {
        "blur",
        "colour",
        "sharpen",
        "homography",
        "weights",
        "tone",
        "erase",
        "resample",
        "permutation_kernel",
    }, modules


if __name__ == "__main__":
    {"interpret": interpret, "compile": compile_all}[sys.argv[1]]()
