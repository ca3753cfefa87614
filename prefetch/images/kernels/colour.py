"""See ../ops/colour.py."""

import triton
import triton.language as tl

from ..ops import colour as op
from .common import HEIGHT, PARAMETERS, WIDTH, Value, Values, blend, clip, grey, images, integer, pack, tile, unpack

BRIGHTNESS, SATURATION, HUE, GREY = map(tl.constexpr, (op.BRIGHTNESS, op.SATURATION, op.HUE, op.GREY))
POSTERIZE, SOLARIZE = map(tl.constexpr, (op.POSTERIZE, op.SOLARIZE))


@triton.jit
def _share(part: Value, whole: Value) -> Value:
    return tl.div_rn(part.to(tl.float32), tl.maximum(whole, 1).to(tl.float32)).to(tl.float64)


@triton.jit
def _of_sector(sector: Value, value: Value, p: Value, q: Value, t: Value) -> Value:
    return tl.where(sector == 1, q, tl.where(sector == 4, t, tl.where((sector == 2) | (sector == 3), p, value)))


@triton.jit
def _turn_hue_pillow(red: Value, green: Value, blue: Value, turn: Value) -> Values:
    value = tl.maximum(tl.maximum(red, green), blue)
    spread = value - tl.minimum(tl.minimum(red, green), blue)
    r, g, b = _share(value - red, spread), _share(value - green, spread), _share(value - blue, spread)
    sixths = tl.where(red == value, b - g, tl.where(green == value, 2.0 + r - b, 4.0 + g - r)).to(tl.float32)
    circle = sixths.to(tl.float64) / 6.0 + 1.0
    h = (tl.where(circle >= 1.0, circle - 1.0, circle).to(tl.float32).to(tl.float64) * 255.0).to(tl.int32)
    s = (_share(spread, value) * 255.0).to(tl.int32)

    position = ((h + turn) & 255) * 6
    full = tl.full([1], 255, tl.int32)
    sector, within, fraction = position // 255 % 6, _share(position % 255, full), _share(s, full)
    level = value.to(tl.float64)
    p = (level * (1.0 - fraction) + 0.5).to(tl.int32)
    q = (level * (1.0 - (fraction * within).to(tl.float32).to(tl.float64)) + 0.5).to(tl.int32)
    t = (level * (1.0 - fraction * (1.0 - within)) + 0.5).to(tl.int32)
    return (
        _of_sector(sector, value, p, q, t),
        _of_sector((sector + 4) % 6, value, p, q, t),
        _of_sector((sector + 2) % 6, value, p, q, t),
    )


@triton.jit
def _on_wheel(place: Value, value: Value, spread: Value) -> Value:
    place -= 6.0 * tl.floor(place / 6.0)
    level = value.to(tl.float32) - spread.to(tl.float32) * clip(tl.minimum(place, 4.0 - place), 0.0, 1.0)
    return (level * (255.999 / 255)).to(tl.int32)


@triton.jit
def _turn_hue_tensor(red: Value, green: Value, blue: Value, turn: Value) -> Values:
    value = tl.maximum(tl.maximum(red, green), blue)
    spread = value - tl.minimum(tl.minimum(red, green), blue)
    lead = tl.where(green == value, blue - red + 2 * spread, red - green + 4 * spread)
    sixths = _share(tl.where(red == value, green - blue, lead), spread).to(tl.float32) + (6.0 * turn).to(tl.float32)
    return (
        _on_wheel(sixths + 5.0, value, spread),
        _on_wheel(sixths + 3.0, value, spread),
        _on_wheel(sixths + 1.0, value, spread),
    )


@triton.jit
def _solarize(level: Value, kind: Value, add: Value, limit: Value) -> Value:
    if kind == SOLARIZE:
        level = tl.where(level < limit, level, 255 - level)
    else:
        level = tl.where(level < limit, tl.minimum(level + add, 255), level)
    return level


@triton.jit(do_not_specialize=["table", "tiles", "columns"])
def kernel(packed: Value, table: Value, scratch: Value, tiles: Value, columns: Value, BLOCK: tl.constexpr) -> None:
    row, pixel = tile(packed, table, tiles, columns, BLOCK)
    source, target = images(scratch, row)
    live = pixel < integer(row + HEIGHT) * integer(row + WIDTH)
    kind, pillow, amount = integer(row + PARAMETERS), integer(row + PARAMETERS + 1), tl.load(row + PARAMETERS + 2)
    red, green, blue = unpack(tl.load(source + pixel, live, 0))
    if kind <= SATURATION:
        base = tl.where(kind == BRIGHTNESS, 0, grey(red, green, blue, pillow)).to(tl.float32)
        factor = amount.to(tl.float32)
        red, green, blue = blend(base, red, factor), blend(base, green, factor), blend(base, blue, factor)
    elif kind == HUE:
        if pillow != 0:
            red, green, blue = _turn_hue_pillow(red, green, blue, amount.to(tl.int32))
        else:
            red, green, blue = _turn_hue_tensor(red, green, blue, amount)
    elif kind == GREY:
        red = grey(red, green, blue, pillow)
        green, blue = red, red
    elif kind == POSTERIZE:
        kept = amount.to(tl.int32)
        red, green, blue = red & kept, green & kept, blue & kept
    else:
        add, limit = amount.to(tl.int32), tl.ceil(tl.load(row + PARAMETERS + 3)).to(tl.int32)
        red = _solarize(red, kind, add, limit)
        green = _solarize(green, kind, add, limit)
        blue = _solarize(blue, kind, add, limit)
    tl.store(target + pixel, pack(red, green, blue), live)
