"""Decodes one Huffman scan with many threads, each taking a lane of LANE_BITS bits.

A lane cannot know its starting state: how far its first symbol lies in, which block of the MCU it is in, and at which
coefficient. So it guesses. Huffman codes resynchronise, so a wrong start mostly leads to the right end, which is the
next lane's start. `settle` runs lanes again until their starts stop changing. Weißenberger and Schmidt describe the
method in arXiv 2111.09219.

What always holds: a lane's END and count of blocks are those of a walk from its START. `write` therefore proves an
image right by finding each START equal to the END before it. How far `settle` got, and in which order its programs
ran, can only decide whether an image is flagged, never its pixels. Every symbol passes at least one bit, so every
walk ends.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...ops.kernels.common import Value, Values
from ...ops.kernels.lazy import jit
from .lanes import BEGIN, END, FIRST_MCU, HEAD, IMAGE, LIMIT, START, image_at
from .layout import (
    BLOCKS_PER_MCU,
    FIRST_BLOCK,
    H_SHIFT,
    INTERVAL_MCUS,
    LANE_BITS,
    LOOKUPS_AT,
    MCU_COLUMNS,
    MCU_LEFT,
    MCU_ROWS,
    MCU_TOP,
    MCUS_ACROSS,
    PERIOD,
    SCAN_AT,
    TABLE_PAIRS,
    V_SHIFT,
)

if TYPE_CHECKING:
    import triton.language as tl

# Why the CPU has to make an image.
UNSETTLED, DAMAGED, OUT_OF_RANGE = 1, 2, 4

NO_CODE = 62  # csrc/scan_huffman.h describes the lookups' entries.
# Asking whether any lane is still going takes a reduction, so it is asked once in this many symbols.
UNROLL = 4


@jit
def start_reading(header: Value, bit: Value, going: Value) -> Values:
    """The image's lookups and scan, and the two words of the scan that hold `bit` and the 32 bits after it."""
    words = header.to(tl.pointer_type(tl.uint32)) + tl.load(header + SCAN_AT)
    high = tl.load(words + (bit >> 5), going, 0).to(tl.uint64)
    low = tl.load(words + (bit >> 5) + 1, going, 0).to(tl.uint64)
    return (header + LOOKUPS_AT).to(tl.pointer_type(tl.int16)), words, high << 32 | low


@jit
def read_symbol(
    lookups: Value, words: Value, pairs: Value, held: Value, bit: Value, part: Value, k: Value, going: Value
) -> Values:
    """The symbol's entry, the 31 bits that begin with it, and the new `held` and `bit`. A stopped lane reads a 0.

    Neighbouring lanes read different cache lines, which makes a load of the scan dear. Hence `held`.
    """
    ahead = (held << (bit & 31).to(tl.uint64) >> 33).to(tl.int32)
    root = (pairs >> 2 * part & 3) << 9 | tl.minimum(k, 1) << 8
    first = tl.load(lookups + (root | ahead >> 23), going, 0)
    link = first.to(tl.int32)
    second = (link & 4095) * 2 + ((ahead >> 15 & 255) >> (link >> 12 & 7))
    entry = tl.load(lookups + second, link < 0, first).to(tl.int32)
    after = bit + (entry & 31)
    crossed = (after ^ bit) > 31
    word = tl.load(words + ((after >> 5) + 1), crossed, 0)
    return entry, ahead, tl.where(crossed, held << 32 | word.to(tl.uint64), held), after


@jit
def settle(
    packed: Value, table: Value, lanes: Value, counts: Value, count: Value, ROUNDS: tl.constexpr, LANES: tl.constexpr
) -> None:
    """Find the lanes' states, and count the blocks that end in each."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    real = lane < count
    lane = tl.minimum(lane, count - 1)
    follows = tl.load(lanes + HEAD * count + lane) != lane
    start = tl.load(lanes + START * count + lane, real, 0)
    # Volatile, since the lane before may belong to a program that is running now.
    wanted = tl.load(lanes + END * count + lane - 1, follows, 0, volatile=True)
    changed = real & (wanted != start)
    rounds = 0
    while (rounds < ROUNDS) & (tl.max(changed.to(tl.int32)) > 0):
        _, header = image_at(packed, table, tl.load(lanes + IMAGE * count + lane))
        pairs, period = tl.load(header + TABLE_PAIRS), tl.load(header + PERIOD)
        begin = tl.load(lanes + BEGIN * count + lane)
        stop = tl.minimum(begin + LANE_BITS, tl.load(lanes + LIMIT * count + lane))
        start = wanted
        bit, part, k = begin + (start >> 9), start >> 6 & 7, start & 63
        blocks = lane * 0
        going = changed & (bit < stop)
        lookups, words, held = start_reading(header, bit, going)
        while tl.max(going.to(tl.int32)) > 0:
            for _step in tl.static_range(UNROLL):
                entry, _ahead, held, bit = read_symbol(lookups, words, pairs, held, bit, part, k, going)
                k += (entry >> 9) + going.to(tl.int32)
                ended = (k > 63).to(tl.int32)
                k = tl.where(k > 63, 0, k)
                blocks += ended
                part += ended
                part = tl.where(part == period, 0, part)
                going &= bit < stop
        tl.store(lanes + START * count + lane, start, changed)
        tl.store(lanes + END * count + lane, (bit - stop) << 9 | part << 6 | k, changed)
        tl.store(counts + lane, blocks, changed)
        tl.debug_barrier()
        wanted = tl.load(lanes + END * count + lane - 1, follows, 0, volatile=True)
        changed = real & (wanted != start)
        rounds += 1


@jit
def sum_before(totals: Value, head: Value, lane: Value, wanted: Value) -> Value:
    """The sum over the lanes from `head` up to `lane`, from running totals."""
    wanted &= lane > head
    return tl.load(totals + lane - 1, wanted, 0) - tl.load(totals + head - 1, wanted & (head > 0), 0)


@jit
def write(
    packed: Value,
    table: Value,
    lanes: Value,
    totals: Value,
    count: Value,
    coefficients: Value,
    owners: Value,
    blocks: Value,
    dc_sums: Value,
    flags: Value,
    LANES: tl.constexpr,
) -> None:
    """Walk up to the window's last block, flag any damage on the way, and write the window's coefficients.

    `coefficients` is 16 x blocks x 4, in the scan's order, so that the next kernel's threads read side by side. A DC
    value is the sum of the differences within its own lane. `dc_sums` gets each lane's sums, and `owners` tells a
    block its lane and component, so that the rest can be added.
    """
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    real = lane < count
    lane = tl.minimum(lane, count - 1)
    image, head = tl.load(lanes + IMAGE * count + lane), tl.load(lanes + HEAD * count + lane)
    row, header = image_at(packed, table, image)
    per_mcu, across = tl.load(header + BLOCKS_PER_MCU), tl.load(header + MCUS_ACROSS)
    top, left = tl.load(header + MCU_TOP), tl.load(header + MCU_LEFT)
    columns = tl.load(header + MCU_COLUMNS)
    first_mcu = tl.load(lanes + FIRST_MCU * count + lane)
    end_mcu = (top + tl.load(header + MCU_ROWS) - 1) * across + left + columns
    block = first_mcu * per_mcu + sum_before(totals, head, lane, real)
    remaining = tl.minimum(first_mcu + tl.load(header + INTERVAL_MCUS), end_mcu) * per_mcu - block
    needed = real & (remaining > 0)

    start = tl.load(lanes + START * count + lane)
    unsettled = needed & (start != tl.load(lanes + END * count + lane - 1, lane > head, 0))
    tl.atomic_or(flags + image, UNSETTLED, unsettled, sem="relaxed")

    # The position in blocks from the window's corner, with `line` already times the window's width.
    width, line_start, line_end = columns * per_mcu, -left * per_mcu, (across - left) * per_mcu
    line, column = (block // (across * per_mcu) - top) * width, block % (across * per_mcu) + line_start
    first_block = tl.load(row + FIRST_BLOCK).to(tl.int32)
    last_luma = (1 << tl.load(header + H_SHIFT) + tl.load(header + V_SHIFT)) - 1
    pairs = tl.load(header + TABLE_PAIRS)
    begin, limit = tl.load(lanes + BEGIN * count + lane), tl.load(lanes + LIMIT * count + lane)
    stop = tl.minimum(begin + LANE_BITS, limit)
    bit, part, k = begin + (start >> 9), block % per_mcu, start & 63
    luma, blue, red = lane * 0, lane * 0, lane * 0
    damaged = lane < 0
    going = needed & (bit < stop)
    lookups, words, held = start_reading(header, bit, going)
    while tl.max(going.to(tl.int32)) > 0:
        for _step in tl.static_range(UNROLL):
            entry, ahead, held, bit = read_symbol(lookups, words, pairs, held, bit, part, k, going)
            zeros, ones = entry >> 9, (1 << (entry >> 5 & 15)) - 1
            value = ahead >> 31 - (entry & 31) & ones
            value = tl.where(value > ones >> 1, value, value - ones)
            is_dc = going & (k == 0)
            k += zeros
            damaged |= (zeros == NO_CODE) | ((k > 63) & (ones > 0))

            component = tl.maximum(part - last_luma, 0)
            difference = tl.where(is_dc, value, 0)
            luma += tl.where(component == 0, difference, 0)
            blue += tl.where(component == 1, difference, 0)
            red += tl.where(component == 2, difference, 0)
            value = tl.where(is_dc, tl.where(component == 0, luma, tl.where(component == 1, blue, red)), value)

            inside = going & ((line | column) >= 0) & (column < width)
            place = first_block + line + column
            at = (k & 60) * blocks + place * 4 + (k & 3)
            tl.store(coefficients + at, value.to(tl.int16), inside & (k < 64) & (value != 0))
            tl.store(owners + place, lane * 4 + component + 1, inside & is_dc)

            ended = (going & (k > 62)).to(tl.int32)
            k = tl.where(k > 62, 0, k + 1)
            remaining -= ended
            part += ended
            part = tl.where(part == per_mcu, 0, part)
            column += ended
            line += tl.where(column == line_end, width, 0)
            column = tl.where(column == line_end, line_start, column)
            going &= (bit < stop) & (remaining > 0)
    # Where the bits run out, libjpeg makes up the rest.
    damaged |= (bit > limit) | ((stop == limit) & (remaining > 0))
    tl.atomic_or(flags + image, DAMAGED, needed & damaged, sem="relaxed")
    tl.store(dc_sums + lane, luma, real)
    tl.store(dc_sums + count + lane, blue, real)
    tl.store(dc_sums + 2 * count + lane, red, real)
