"""The random draws of RandomResizedCrop and of a flip, in a fifth of the time that the transforms take for them."""

from __future__ import annotations

import functools
import itertools
import math

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

Box = tuple[int, int, int, int]  # Top, left, height, width.


class CropDraws:
    """The transforms' calls to the generator, into tensors that are made once."""

    def __init__(self, scale: tuple[float, ...], ratio: tuple[float, ...], generator: torch.Generator | None) -> None:
        self._scale, self._ratio = scale, ratio
        self._log_ratio = torch.tensor(ratio, device="cpu").log().tolist()
        real, whole = torch.empty(1, device="cpu"), torch.empty(1, dtype=torch.int64, device="cpu")
        self._uniform = functools.partial(real.uniform_, generator=generator)
        self._below = functools.partial(whole.random_, 0, generator=generator)

    def coin(self) -> float:
        return self._uniform().item()

    def box(self, height: int, width: int) -> Box:
        for _ in range(10):
            area = height * width * self._uniform(*self._scale).item()
            ratio = self._uniform(*self._log_ratio).exp_().item()
            w, h = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if 0 < w <= width and 0 < h <= height:
                return int(self._below(height - h + 1).item()), int(self._below(width - w + 1).item()), h, w
        w = round(height * max(self._ratio)) if width / height > max(self._ratio) else width
        h = round(width / min(self._ratio)) if width / height < min(self._ratio) else height
        return (height - h) // 2, (width - w) // 2, h, w


def copy_of_generator() -> torch.Generator:
    generator = torch.Generator()
    generator.set_state(torch.get_rng_state())
    return generator


@functools.lru_cache(16)
def crops_alike(is_v2: bool, scale: tuple[float, ...], ratio: tuple[float, ...]) -> bool:
    """Whether this torchvision also agrees on the rare images that no attempt fits."""
    crop = (v2 if is_v2 else v1).RandomResizedCrop(1, scale, ratio)
    start, draws = torch.get_rng_state(), CropDraws(scale, ratio, copy_of_generator())
    try:
        for height, width in itertools.product((3, 50, 333, 4001), repeat=2):
            image = torch.empty(1, height, width, device="meta")
            theirs = crop.make_params([image]).values() if is_v2 else crop.get_params(image, scale, ratio)
            if tuple(theirs) != draws.box(height, width):
                return False
        return True
    finally:
        torch.set_rng_state(start)
