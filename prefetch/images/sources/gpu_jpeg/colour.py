"""From samples to a window's RGB pixels, by libjpeg's smooth chroma upsampling and its colour conversion."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...ops.kernels.common import Value, clip, pack
from ...ops.kernels.lazy import jit
from .lanes import image_at, search
from .layout import (
    BLOCKS_PER_MCU,
    CHROMA_HEIGHT,
    CHROMA_WIDTH,
    COLUMNS,
    FIRST_BLOCK,
    FIRST_RUN,
    H_SHIFT,
    HEIGHT,
    LEFT,
    MCU_COLUMNS,
    MCU_LEFT,
    MCU_TOP,
    RUN_PIXELS,
    TARGET,
    TOP,
    V_SHIFT,
    WIDTH,
)

if TYPE_CHECKING:
    import triton.language as tl


@jit
def upsample(plane: Value, y: Value, far_y: Value, x: Value, far_x: Value, bias: Value, wanted: Value) -> Value:
    """Three parts of the nearer sample to one of the farther, along both axes, less 128. The positions are offsets."""
    near = tl.load(plane + (y + x), wanted, 128).to(tl.int32)
    beside = tl.load(plane + (y + far_x), wanted, 128).to(tl.int32)
    over = tl.load(plane + (far_y + x), wanted, 128).to(tl.int32)
    corner = tl.load(plane + (far_y + far_x), wanted, 128).to(tl.int32)
    return (9 * near + 3 * (beside + over) + corner + bias >> 4) - 128


@jit
def colour(
    packed: Value,
    table: Value,
    images: Value,
    samples: Value,
    blocks: Value,
    scratch: Value,
    runs: Value,
    RUNS: tl.constexpr,
) -> None:
    """32 threads take each run, and look its image up once."""
    thread = tl.arange(0, RUNS * 32)
    run = tl.minimum(tl.program_id(0) * RUNS + (thread >> 5), runs - 1)
    image = search((packed + table).to(tl.pointer_type(tl.int64)) + FIRST_RUN, COLUMNS, images, run)
    row, header = image_at(packed, table, image)
    top, left, width = tl.load(header + TOP), tl.load(header + LEFT), tl.load(header + WIDTH)
    pixels = tl.load(header + HEIGHT) * width
    h_shift, v_shift = tl.load(header + H_SHIFT), tl.load(header + V_SHIFT)
    mcu_top, mcu_left = tl.load(header + MCU_TOP), tl.load(header + MCU_LEFT)
    last_y, last_x = tl.load(header + CHROMA_HEIGHT) - 1, tl.load(header + CHROMA_WIDTH) - 1
    # libjpeg repeats the samples, instead of smoothing them, where halving has left two columns or fewer.
    smooth = ((h_shift == 0) | (last_x > 1)).to(tl.int32)
    # The bytes from one row of a block to the next, one MCU to the next, and one row of MCUs to the next.
    line, mcu = blocks * 8, tl.load(header + BLOCKS_PER_MCU) * 8
    mcu_row = tl.load(header + MCU_COLUMNS) * mcu
    first = samples.to(tl.pointer_type(tl.uint8)) + tl.load(row + FIRST_BLOCK) * 8
    target = scratch.to(tl.pointer_type(tl.int32)) + (tl.load(row + TARGET) >> 2)
    pixel = (run - tl.load(row + FIRST_RUN).to(tl.int32)) * RUN_PIXELS + (thread & 31)

    for _ in range(RUN_PIXELS // 32):
        real = pixel < pixels
        down = pixel // width
        y, x = top + down, left + pixel - down * width
        near_y, near_x = y >> v_shift, x >> h_shift
        mcu_y, mcu_x = ((near_y >> 3) - mcu_top) * mcu_row, ((near_x >> 3) - mcu_left) * mcu
        part = (y >> 3 & v_shift) << h_shift | x >> 3 & h_shift
        luma = tl.load(first + (mcu_y + mcu_x + part * 8 + (y & 7) * line + (x & 7)), real, 0).to(tl.int32)

        far_y = tl.minimum(tl.maximum(near_y + ((y & 1) * 2 - 1) * (v_shift & smooth), 0), last_y)
        far_x = tl.minimum(tl.maximum(near_x + ((x & 1) * 2 - 1) * (h_shift & smooth), 0), last_x)
        # libjpeg's rounding alternates from one pixel to the next.
        bias = tl.where((h_shift & v_shift) == 1, 8 - (x & 1), 4 + 4 * (x & h_shift | y & v_shift))
        near_y, far_y = mcu_y + (near_y & 7) * line, ((far_y >> 3) - mcu_top) * mcu_row + (far_y & 7) * line
        near_x, far_x = mcu_x + (near_x & 7), ((far_x >> 3) - mcu_left) * mcu + (far_x & 7)
        in_colour = real & (mcu > 8)
        blue = upsample(first + (mcu - 16), near_y, far_y, near_x, far_x, bias, in_colour)
        red = upsample(first + (mcu - 8), near_y, far_y, near_x, far_x, bias, in_colour)

        # JFIF's matrix, with 16 fractional bits.
        word = pack(
            clip(luma + (91881 * red + 32768 >> 16), 0, 255),
            clip(luma + (32768 - 22554 * blue - 46802 * red >> 16), 0, 255),
            clip(luma + (116130 * blue + 32768 >> 16), 0, 255),
        )
        tl.store(target + pixel, word, real)
        pixel += 32
