"""An image or mask on its way through an albumentations Compose."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...model.recorded import TENSOR, Call, RecordedImage
from ...sources.memory import InMemory, KnownWindow
from .lowerings import Drawn

_NO_PIXELS = bytes(8)


def through_albumentations(image: torch.Tensor, steps: tuple[Drawn, ...], *, is_flat: bool) -> torch.Tensor:
    array = image.numpy()[0] if is_flat else image.numpy().transpose(1, 2, 0)
    for step in steps:
        array = step(array)
    return torch.from_numpy(np.atleast_3d(np.ascontiguousarray(array)).transpose(2, 0, 1))


@dataclass(slots=True)
class Target:
    """An image or mask that is being recorded. `array` is still the caller's."""

    array: np.ndarray
    recorded: RecordedImage
    steps: tuple[Drawn, ...] = ()
    work: float = 0  # Theirs, for the ledger.

    @staticmethod
    def of(array: Any, *, is_mask: bool) -> Target | None:
        if type(array) is not np.ndarray or array.dtype != np.uint8 or not array.size:
            return None
        if array.ndim != 2 and (is_mask or array.shape[2:] not in ((1,), (3,))):
            return None
        pixels = InMemory(np.atleast_3d(array))
        return Target(array, RecordedImage.of(pixels, TENSOR))

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(type(step.transform).__name__ for step in self.steps)

    def placeholder(self) -> np.ndarray:
        recorded = self.recorded
        shape = (recorded.height, recorded.width, *self.array.shape[2:])
        dtype = np.uint8 if recorded.levels.dtype == torch.uint8 else np.float32
        return np.ndarray(shape, dtype, _NO_PIXELS, 0, (0,) * len(shape))

    def computed(self) -> np.ndarray:
        return functools.reduce(lambda array, step: step(array), self.steps, self.array)

    def finished(self) -> RecordedImage:
        recorded = self.recorded
        window = recorded.first_view.window()
        source = KnownWindow(recorded.source.height, recorded.source.width, window, recorded.source.read(window).copy())
        call = Call(through_albumentations, (self.steps,), {"is_flat": self.array.ndim == 2})
        return recorded._replace(source=source, calls=(call,), names=(*dict.fromkeys(self.names), "ToTensorV2"))
