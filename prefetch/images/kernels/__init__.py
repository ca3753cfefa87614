"""The Triton kernels, one module for each op in ../ops, and how they are launched.

Every integer argument is kept from specialising, so a kernel compiles once and not again when a
batch of another size comes. Fused multiply-add is off: with it, results would not be Pillow's.
"""

from __future__ import annotations

from typing import Any

import torch

from ..program import Launch
from . import blur, colour, erase, resample, sharpen, tone, warp

BLOCK = 512

# Ops that read one scratch image and write another, a tile to a program.
TILED: dict[str, Any] = {"blur": blur.kernel, "colour": colour.kernel, "sharpen": sharpen.kernel, "warp": warp.kernel}


def run(launch: Launch, packed: torch.Tensor, scratch: torch.Tensor, cache: torch.Tensor, batch: torch.Tensor) -> None:
    op, table, rows, columns, pixels, side, taps = launch
    tiles = -(-pixels // BLOCK)
    _, channels, height, width = batch.shape
    planar = batch.is_contiguous()
    if op in TILED:
        TILED[op][(rows * tiles,)](packed, table, scratch, tiles, columns, BLOCK, enable_fp_fusion=False)
    elif op == "tone":
        tone.kernel[(rows,)](packed, table, scratch, columns, 8 * BLOCK, num_warps=16, enable_fp_fusion=False)
    elif op == "erase":
        erase.kernel[(rows * tiles,)](packed, table, batch, tiles, height, width, channels, planar, BLOCK)
    else:
        weights = torch.empty(rows * 2 * (taps + 1) * side, dtype=torch.int32, device=packed.device)
        resample.weigh[(rows, 2, -(-side // 256))](packed, table, weights, side, taps, 256, enable_fp_fusion=False)
        target, channels, planar = (batch, channels, planar) if op == "finish" else (scratch, 0, False)
        resample.kernel[(rows * tiles,)](
            packed, table, scratch, cache, weights, target, tiles, side, taps, channels, planar, BLOCK
        )
