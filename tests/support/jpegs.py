"""Writes JPEGs from coefficients, for the kinds that Pillow cannot save, and damages them."""

import io
from collections import Counter

import numpy as np
from helpers import picture
from PIL import Image

from prefetch.images.model.view import Window

SAMPLINGS = {"4:4:4": (1, 1), "4:2:2": (2, 1), "4:2:0": (2, 2), "4:4:0": (1, 2)}


def saved(image, **options):
    file = io.BytesIO()
    image.save(file, "JPEG", **options)
    return file.getvalue()


def segment(marker, *body):
    return bytes((0xFF, marker, (len(body) + 2) >> 8, (len(body) + 2) & 255, *body))


def coded(value, zeros=0):
    """A value's symbol, and the bits that follow it."""
    size = abs(value).bit_length()
    return zeros << 4 | size, format(value if value > 0 else value + (1 << size) - 1, f"0{size}b") if size else ""


def symbols_of(block):
    """(is AC, symbol, bits) for a block in zigzag order whose first value is a DC difference."""
    yield 0, *coded(block[0])
    last = 0
    for k in np.flatnonzero(block[1:]).tolist():
        yield from [(1, 0xF0, "")] * ((k - last) // 16)
        yield 1, *coded(block[k + 1], (k - last) % 16)
        last = k + 1
    if last < max(63, len(block) - 1):
        yield 1, 0, ""


def code_for(counts, long_codes):
    """A table's body and its codes. The n-th commonest symbol takes about 2 log n bits, or else up to 16."""
    symbols = [symbol for symbol, _ in counts.most_common()]
    ranks = range(len(symbols))
    lengths = [min(2 * (n + 1).bit_length() - 1, 16) for n in ranks]
    if long_codes:
        lengths = [min(max(length, 2 + n), 16) for n, length in enumerate(lengths)]
    codes, code = {}, 0
    for symbol, length in zip(symbols, lengths):
        codes[symbol] = format(code >> 16 - length, f"0{length}b")
        code += 1 << 16 - length
    return [*(lengths.count(n) for n in range(1, 17)), *symbols], codes


def encoded(height, width, sampling=(1, 1), seed=0, *, grey=False, tables=(0, 1, 1), restart=0, **options):
    """`block(number, values)` may change a block. `steps` is the largest quantiser, and `long_codes` as above."""
    draws = np.random.default_rng(seed)
    across, down = (1, 1) if grey else sampling
    components = range(1 if grey else 3)
    parts = [0] * (across * down) + list(components)[1:]
    steps = options.get("steps", 9)
    intervals, counts, number = [], {}, 0
    for mcu in range(-(-height // (8 * down)) * -(-width // (8 * across))):
        if mcu == 0 or (restart and mcu % restart == 0):
            intervals.append([])
            before = [0, 0, 0]
        for part in parts:
            block = (draws.integers(-12, 13, 64) * (draws.random(64) < 2 / np.arange(1, 65))).tolist()
            dc = int(draws.integers(-70, 71))
            block[0], before[part] = dc - before[part], dc
            block = options.get("block", lambda _, values: values)(number, block)
            number += 1
            for is_ac, symbol, bits in symbols_of(block):
                table = is_ac << 4 | tables[part]
                counts.setdefault(table, Counter())[symbol] += 1
                intervals[-1].append((table, symbol, bits))
    file, codes = b"\xff\xd8", {}
    for part in components:
        values = draws.integers(1, steps + 1, 64).astype(">u2" if steps > 255 else "u1")
        file += segment(0xDB, (steps > 255) << 4 | part, *values.tobytes())
    frame = [byte for part in components for byte in (part + 1, 17 if part else sampling[0] << 4 | sampling[1], part)]
    file += segment(0xC1, 8, *height.to_bytes(2, "big"), *width.to_bytes(2, "big"), len(components), *frame)
    for table in counts:
        body, codes[table] = code_for(counts[table], options.get("long_codes"))
        file += segment(0xC4, table, *body)
    file += segment(0xDD, *restart.to_bytes(2, "big"))
    file += segment(0xDA, len(components), *(b for part in components for b in (part + 1, 17 * tables[part])), 0, 63, 0)
    for number, interval in enumerate(intervals):
        bits = "".join(codes[table][symbol] + bits for table, symbol, bits in interval)
        bits += "1" * (-len(bits) % 8)
        file += int(bits, 2).to_bytes(len(bits) // 8, "big").replace(b"\xff", b"\xff\0")
        file += bytes((0xFF, 0xD0 + number % 8 if number + 1 < len(intervals) else 0xD9))
    return file


def never_resynchronising(blocks):
    """Every symbol is the same, and no block ends early, so a lane that guesses the wrong coefficient stays wrong."""
    signs = np.random.default_rng(0).choice([-1, 1], (blocks, 63))
    return encoded(8 * blocks, 8, grey=True, steps=1, block=lambda n, _: [(-1) ** n * 40, *(33 * signs[n]).tolist()])


def small_files():
    """One of each kind, of a few lanes each."""
    files = [saved(picture(35, 29, n), subsampling=n % 3, quality=50 + 8 * n, optimize=n > 2) for n in range(6)]
    files += [saved(picture(40, 33, n), subsampling=n, restart_marker_blocks=n + 2) for n in range(3)]
    files += [saved(picture(44, 37, 9, "L")), encoded(30, 21, (1, 2)), encoded(20, 27, (2, 2), tables=(0, 0, 0))]
    return [*files, encoded(17, 30, (2, 1), tables=(3, 0, 2), long_codes=True, restart=3)]


def mutated(file, draws):
    """Most edits fall in the scan, since nearly any edit before it sends the file to Pillow."""
    data = bytearray(file)
    scan = file.index(b"\xff\xda") + 10
    for _ in range(draws.integers(1, 4)):
        at = int(
            draws.integers(2, scan) if draws.random() < 0.25 else draws.integers(scan, max(len(data) - 2, scan + 1))
        )
        at, length, kind = min(at, len(data) - 1), int(draws.integers(1, 24)), draws.integers(8)
        if kind == 0:
            del data[at : min(at + length, len(data) - 2)]
        elif kind == 1:
            data[at:at] = bytes(draws.integers(0, 255, length).tolist())
        elif kind == 2:
            data[at:at] = b"\xff\0" * (length // 4)
        elif kind == 3:
            data[at] = draws.integers(256)
        else:
            data[at] ^= 1 << draws.integers(8)
    return bytes(data)


def random_window(height, width, draws):
    top, bottom = sorted(draws.choice(height + 1, 2, replace=False).tolist())
    left, right = sorted(draws.choice(width + 1, 2, replace=False).tolist())
    return Window(top, left, bottom, right)


def whole(file):
    return Window(0, 0, *Image.open(io.BytesIO(file)).size[::-1])


def stock(file, window):
    return window.of(np.asarray(Image.open(io.BytesIO(file)).convert("RGB")))
