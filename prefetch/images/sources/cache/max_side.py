"""`max_side`: the one setting that changes pixels."""

from __future__ import annotations

import numpy as np
from PIL import Image

from ...model.source import to_pil

_RULES = 2  # To be raised when a release would shrink a file in another way.


def identity_of(max_side: int | None) -> bytes:
    """As a part of an entry's key."""
    return b"None" if max_side is None else b"%d by rules %d" % (max_side, _RULES)


def size_within(width: int, height: int, max_side: int | None) -> tuple[int, int]:
    longer = max(width, height)
    if max_side is None or longer <= max_side:
        return width, height
    return max(1, round(width * max_side / longer)), max(1, round(height * max_side / longer))


def is_lossy(file: bytes) -> bool:
    """Whether it is a JPEG, or a WebP that is not lossless. Nobody saves a mask so."""
    if file[8:12] != b"WEBP":
        return file[:2] == b"\xff\xd8"
    at = 12
    while (chunk := file[at : at + 4]) in (b"VP8X", b"ICCP", b"ANIM", b"ANMF"):  # Each is padded to an even size.
        size = int.from_bytes(file[at + 4 : at + 8], "little") + 1 & ~1
        at += 8 + (16 if chunk == b"ANMF" else size)  # The first frame holds its picture's chunk, after 16 bytes.
    return file[at : at + 4] != b"VP8L"


def shrunk(image: Image.Image, max_side: int | None, *, is_photo: bool) -> Image.Image:
    """What may be a mask is sampled and not filtered, so that it gains no value that it did not have."""
    size = size_within(*image.size, max_side)
    if size == image.size:
        return image
    is_photo = is_photo or (len(image.getbands()) >= 3 and image.getcolors(256) is None)
    return image.resize(size, Image.Resampling.BICUBIC if is_photo else Image.Resampling.NEAREST)


def shrunk_array(pixels: np.ndarray, max_side: int | None, *, is_photo: bool) -> np.ndarray:
    """For height x width x channels of any dtype."""
    height, width, channels = pixels.shape
    new_width, new_height = size_within(width, height, max_side)
    if (new_width, new_height) == (width, height):
        return pixels
    if pixels.dtype == np.uint8 and channels in (1, 3, 4):
        # A fourth channel need not be alpha, by which Pillow would weigh the others.
        image = Image.frombytes("CMYK", (width, height), pixels.tobytes()) if channels == 4 else to_pil(pixels)
        return np.atleast_3d(np.array(shrunk(image, max_side, is_photo=is_photo)))
    rows = ((np.arange(new_height) + 0.5) * height / new_height).astype(int)
    columns = ((np.arange(new_width) + 0.5) * width / new_width).astype(int)
    return pixels[rows[:, None], columns]
