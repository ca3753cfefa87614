"""JPEGs that cost a loader about what ImageNet's do: its usual sizes, about 110 KB each, and a photo's 1/f detail."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

_SIZES = ((500, 375), (500, 375), (500, 333), (375, 500), (500, 375), (333, 500), (500, 400), (640, 480))


def _detail(draws: np.random.Generator, width: int, height: int, falloff: float) -> np.ndarray:
    frequency = np.hypot(np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)) + 0.004
    spectrum = np.fft.rfft2(draws.standard_normal((height, width))) / frequency**falloff
    field = np.fft.irfft2(spectrum, (height, width))
    return (field - field.mean()) / field.std()


def write_photos(root: Path, count: int = 200, shrink: int = 1) -> Path:
    """An ImageFolder of two classes."""
    draws = np.random.default_rng(0)
    for number in range(count):
        width, height = (side // shrink for side in _SIZES[number % len(_SIZES)])
        light = 120 + 50 * _detail(draws, width, height, draws.uniform(1.55, 2.05))
        colours = [128 + 14 * _detail(draws, width, height, 2.0) for _ in range(2)]
        image = Image.fromarray(np.stack([light, *colours], -1).clip(0, 255).astype(np.uint8))
        path = root / f"class{number % 2}" / f"{number:04}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        # Most of ImageNet keeps its colour at full size.
        Image.merge("YCbCr", image.split()).save(path, quality=96, subsampling=2 if number % 4 == 3 else 0)
    return root
