"""csrc/permutation.h in Triton, value for value."""

import torch
import triton
import triton.language as tl

from .._triton import launch

BLOCK = 256


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x *= 0x2C1B3C6D
    x ^= x >> 15
    x *= 0x297A2D39
    return x ^ x >> 15


@triton.jit(do_not_specialize=["first", "step", "count", "size", "key", "bits"])
def kernel(
    out: tl.tensor,
    first: tl.int64,
    step: tl.int64,
    count: tl.int64,
    size: tl.int64,
    key: tl.int64,
    bits: tl.int32,
    BLOCK: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = (first + step * place) % size
    low_bits = bits // 2
    one = tl.full([BLOCK], 1, tl.uint32)
    low_mask, high_mask = (one << low_bits.to(tl.uint32)) - 1, (one << (bits - low_bits).to(tl.uint32)) - 1
    walking = place < count
    while tl.max(walking.to(tl.int32)) > 0:
        high, low = (value >> low_bits).to(tl.uint32), value.to(tl.uint32) & low_mask
        even, odd = one * key.to(tl.uint32), one * (key.to(tl.int64) >> 32).to(tl.uint32)
        for _ in tl.static_range(4):
            even = _mix(even + odd + 1)
            odd = _mix(even + odd + 1)
            high = (high + _mix(low ^ even)) & high_mask
            low = (low + _mix(high ^ odd)) & low_mask
        value = tl.where(walking, high.to(tl.int64) << low_bits | low.to(tl.int64), value)
        walking &= value >= size
    tl.store(out + place, value, place < count)


def permuted_on(device: torch.device, first: int, step: int, count: int, size: int, key: int) -> torch.Tensor:
    out = torch.empty(count, dtype=torch.int64, device=device)
    bits = max(6, (size - 1).bit_length())
    with torch.cuda.device_of(out):  # Triton launches on the current GPU.
        launch(kernel, (-(-count // BLOCK),), out, first, step, count, size, key, bits, BLOCK, enable_fp_fusion=False)
    return out
