"""From coefficients to samples, by libjpeg's accurate integer transform. A thread keeps a whole block in registers.

libjpeg-turbo's C and its vector code agree only while nothing overflows 16 bits and the result is near the range of a
sample. No photo comes close to these limits. A block that passes one is flagged, so the CPU's own decoder says what
it looks like.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...ops.kernels.common import Value, Values
from ...ops.kernels.lazy import jit
from .huffman import OUT_OF_RANGE, sum_before
from .lanes import HEAD, IMAGE, image_at
from .layout import QUANTISERS_AT

if TYPE_CHECKING:
    import triton.language as tl

_DIAGONALS = sorted(range(64), key=lambda at: (at // 8 + at % 8, at // 8 if (at // 8 + at % 8) % 2 else at % 8))
# Where in the scan's order each coefficient of a block comes, row by row.
ZIGZAG = tuple(_DIAGONALS.index(at) for at in range(64))


@jit
def transform(x: Values, SHIFT: tl.constexpr) -> Values:
    """Loeffler, Ligtenberg and Moschytz's transform of eight values. The constants have 13 fractional bits."""
    turned = (x[2] + x[6]) * 4433
    inner, outer = turned - x[6] * 15137, turned + x[2] * 6270
    plus = ((x[0] + x[4]) << 13) + (1 << SHIFT - 1)
    minus = ((x[0] - x[4]) << 13) + (1 << SHIFT - 1)
    even0, even1, even2, even3 = plus + outer, minus + inner, minus - inner, plus - outer

    shared = (x[1] + x[3] + x[5] + x[7]) * 9633
    of17, of35 = (x[1] + x[7]) * -7373, (x[3] + x[5]) * -20995
    of37, of15 = shared - (x[3] + x[7]) * 16069, shared - (x[1] + x[5]) * 3196
    odd0, odd1 = x[1] * 12299 + of17 + of15, x[3] * 25172 + of35 + of37
    odd2, odd3 = x[5] * 16819 + of35 + of15, x[7] * 2446 + of17 + of37
    return (
        even0 + odd0 >> SHIFT,
        even1 + odd1 >> SHIFT,
        even2 + odd2 >> SHIFT,
        even3 + odd3 >> SHIFT,
        even3 - odd3 >> SHIFT,
        even2 - odd2 >> SHIFT,
        even1 - odd1 >> SHIFT,
        even0 - odd0 >> SHIFT,
    )


@jit
def idct(
    packed: Value,
    table: Value,
    lanes: Value,
    dc_totals: Value,
    count: Value,
    coefficients: Value,
    owners: Value,
    blocks: Value,
    samples: Value,
    flags: Value,
    ORDER: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    """Row y of block b becomes the eight bytes of `samples[y * blocks + b]`."""
    block = tl.minimum(tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS), blocks - 1)
    owner = tl.load(owners + block)
    reached = owner > 0  # If not, its image is flagged already.
    lane, component = owner >> 2, tl.maximum((owner & 3) - 1, 0)
    image, head = tl.load(lanes + IMAGE * count + lane), tl.load(lanes + HEAD * count + lane)
    _, header = image_at(packed, table, image)
    quantisers = (header + QUANTISERS_AT).to(tl.pointer_type(tl.int64)) + component * 16
    earlier = sum_before(dc_totals, component * count + head, component * count + lane, reached)
    # Four values to a load, which also keeps down the time to compile.
    values = ()  # type: Values
    steps = ()  # type: Values
    for four in tl.static_range(16):
        values += (tl.load(coefficients.to(tl.pointer_type(tl.int64)) + (four * blocks + block)),)
        steps += (tl.load(quantisers + four),)

    # A value lies in [-n, n) if adding n leaves no bit from 2n up, so one OR a value keeps watch.
    inputs, middles, outputs = block * 0, block * 0, block * 0
    columns = ()  # type: Values
    for x in tl.static_range(8):
        column = ()  # type: Values
        for y in tl.static_range(8):
            value = (values[ORDER[8 * y + x] // 4] >> ORDER[8 * y + x] % 4 * 16).to(tl.int16)
            if x + y == 0:
                value = (value + earlier).to(tl.int16)  # libjpeg keeps 16 bits of the sum too.
            step = (steps[ORDER[8 * y + x] // 4] >> ORDER[8 * y + x] % 4 * 16).to(tl.int32) & 65535
            value = value.to(tl.int32) * step
            inputs |= value + 8192
            column += (value,)
        columns += (transform(column, 11),)
    for y in tl.static_range(8):
        row = ()  # type: Values
        for x in tl.static_range(8):
            middles |= columns[x][y] + 16384
            row += (columns[x][y],)
        levels = transform(row, 18)
        eight = tl.zeros((BLOCKS,), tl.int64)
        for x in tl.static_range(8):
            outputs |= levels[x] + 512
            eight |= tl.minimum(tl.maximum(levels[x] + 128, 0), 255).to(tl.int64) << 8 * x
        tl.store(samples + (y * blocks + block), eight)
    too_large = (inputs >> 14 | middles >> 15 | outputs >> 10) != 0
    tl.atomic_or(flags + image, OUT_OF_RANGE, reached & too_large, sem="relaxed")
