"""The launches that decode a batch's scans. They are the same for any batch, and none waits for the device."""

from __future__ import annotations

from typing import NamedTuple

import torch

from . import colour, huffman, idct, lanes
from .layout import Totals


class Tiles(NamedTuple):
    """How much one program of each kernel takes on."""

    # One warp. Its lanes wait for one another, and in a wider program they would wait for more, at a barrier.
    lanes: int = 32
    blocks: int = 128
    runs: int = 4


TILES = Tiles()
# Where lanes do not resynchronise, the right state moves on by one lane a round. A launch takes it through a whole
# program, so these cover at least 7 x 32 lanes. Programs with nothing left to do return at once.
PASSES, ROUNDS = 8, 32


def decode(packed: torch.Tensor, table: int, totals: Totals, scratch: torch.Tensor) -> torch.Tensor:
    """Write each image's window to `scratch`, and return a flag for each. Only a 0 says that its pixels are right."""
    images, count, blocks, runs = totals
    tiles = TILES
    state = packed.new_empty(lanes.FIELDS * count, dtype=torch.int32)
    counts = packed.new_empty(count, dtype=torch.int32)
    dc_sums = packed.new_empty(3 * count, dtype=torch.int32)
    samples = packed.new_empty(8 * blocks, dtype=torch.int64)
    coefficients = packed.new_zeros(64 * blocks, dtype=torch.int16)
    owners = packed.new_zeros(blocks, dtype=torch.int32)
    flags = packed.new_zeros(images, dtype=torch.int32)

    grid = (-(-count // tiles.lanes),)
    lanes.cut.launch(grid, packed, table, images, state, count, tiles.lanes, num_warps=1)
    for _ in range(PASSES):
        huffman.settle.launch(grid, packed, table, state, counts, count, ROUNDS, tiles.lanes, num_warps=1)
    # Only differences between running totals are used, so these may wrap round.
    counts = counts.cumsum(0, dtype=torch.int32)
    huffman.write.launch(
        grid,
        packed,
        table,
        state,
        counts,
        count,
        coefficients,
        owners,
        blocks,
        dc_sums,
        flags,
        tiles.lanes,
        num_warps=1,
    )
    dc_sums = dc_sums.cumsum(0, dtype=torch.int32)
    grid = (-(-blocks // tiles.blocks),)
    idct.idct.launch(
        grid,
        packed,
        table,
        state,
        dc_sums,
        count,
        coefficients,
        owners,
        blocks,
        samples,
        flags,
        idct.ZIGZAG,
        tiles.blocks,
    )
    colour.colour.launch((-(-runs // tiles.runs),), packed, table, images, samples, blocks, scratch, runs, tiles.runs)
    return flags
