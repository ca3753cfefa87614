"""The format in which scans reach the kernels. csrc/scan.h writes it.

One image is a header, its quantisers, its Huffman lookups, its intervals, its file's marker segments, and its scan.
An interval is the scan between two restart markers, or all of a scan that has none. The intervals' table has a row of
(first lane, first bit) for each, and one more for the end. The scan is in 32-bit words, from the top bit down.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

# The header's 32-bit fields. The first four are the window, and the next four are the MCUs that it needs.
TOP, LEFT, HEIGHT, WIDTH, MCU_TOP, MCU_LEFT, MCU_ROWS, MCU_COLUMNS = range(8)
# An MCU's blocks use the pair of tables in two bits each of TABLE_PAIRS. That pattern repeats after PERIOD blocks.
MCUS_ACROSS, BLOCKS_PER_MCU, PERIOD, TABLE_PAIRS = range(8, 12)
H_SHIFT, V_SHIFT, CHROMA_HEIGHT, CHROMA_WIDTH = range(12, 16)
INTERVAL_MCUS, FIRST_INTERVAL, INTERVALS, LANE_COUNT = range(16, 20)
# Positions are in words from the header's start.
INTERVALS_AT, MARKERS_AT, MARKER_BYTES, SCAN_AT = range(20, 24)
QUANTISERS_AT = 24
LOOKUPS_AT = QUANTISERS_AT + 3 * 32

# The batch's table has a row of int64 for each image. Lanes, blocks and runs are numbered through the whole batch.
HEADER, BYTES, TARGET, FIRST_LANE, FIRST_BLOCK, FIRST_RUN, COLUMNS = range(7)

# Longer lanes settle in fewer rounds, but a batch of photos then has too few of them to fill a GPU.
LANE_BITS = 1024
# The pixels of a window are coloured in runs of this many, a warp to a run.
RUN_PIXELS = 512

_START_OF_IMAGE = b"\xff\xd8\xff\xe0\x00\x10JFIF\x00\x01\x01\x00\x00\x01\x00\x01\x00\x00"  # JFIF means YCbCr.


class Totals(NamedTuple):
    images: int = 0
    lanes: int = 0
    blocks: int = 0
    runs: int = 0

    @property
    def device_bytes(self) -> int:
        """The memory that the pixels take, and launches.py while it makes them."""
        return 60 * self.lanes + 196 * self.blocks + 4 * RUN_PIXELS * self.runs


def file_of(words: np.ndarray) -> bytes:
    """A JPEG that has the same pixels within the window, damage included, as the one at the start of `words`."""
    header = words[:QUANTISERS_AT].tolist()
    first, count = header[FIRST_INTERVAL], header[INTERVALS]
    starts = (words[header[INTERVALS_AT] :][1 : 2 * count + 2 : 2] // 8).tolist()
    scan = words[header[SCAN_AT] :][: -(-starts[-1] // 4)].astype(">u4").tobytes()
    parts = [_START_OF_IMAGE, words[header[MARKERS_AT] : header[SCAN_AT]].tobytes()[: header[MARKER_BYTES]]]
    for number in range(first + count):
        if number >= first:
            parts.append(scan[starts[number - first] : starts[number - first + 1]].replace(b"\xff", b"\xff\x00"))
        parts.append(bytes((0xFF, 0xD0 + number % 8 if number + 1 < first + count else 0xD9)))
    return b"".join(parts)
