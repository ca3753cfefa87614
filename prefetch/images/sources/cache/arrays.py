"""The cache for decoders that give an array at once: cv2.imread, and those of torchvision and TorchCodec.

An array cannot wait for the device, so only a cache on the host keeps it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...model.unhooked import Unhooked
from . import encoded
from .encoded import Encoded
from .formats import NotKept
from .keeper import Keeper, Picture
from .max_side import is_lossy, shrunk_array

_NOT_FOR_A_DEVICE = (
    'cache="device" keeps nothing that cv2.imread decodes, and of what decode_image does only plain JPEGs. '
    'Use cache="host", or open those files with Image.open.'
)


class Arrays:
    def __init__(self, keeper: Keeper, max_side: int | None, *, on_host: bool) -> None:
        self._keeper, self._max_side, self._on_host = keeper, max_side, on_host

    def imread(self, original: Callable[[], Any], path: Any, /, *others: Any, **named: Any) -> Any:
        if not isinstance(path, (str, os.PathLike)):
            return original()

        def read() -> Any:
            array = original()
            if array is None or self._max_side is None or max(array.shape[:2]) <= self._max_side:
                return array
            with Unhooked():
                small = shrunk_array(np.atleast_3d(array), self._max_side, is_photo=is_lossy(Path(path).read_bytes()))
            return small if array.ndim == 3 else small[..., 0]

        def pixels_of(array: Any, data: bytes) -> np.ndarray | None:
            if array is None or file.read() != data:  # OpenCV has read the file for itself.
                raise OSError(f"{path} is damaged, or has changed")
            return np.atleast_3d(array) if array.dtype == np.uint8 and array.shape[2:] != (1,) else None

        flags = [*others, *named.values()]
        if len(flags) > 1 or named.keys() - {"flags"} or not all(map(_is_flag, flags)):
            return read()
        file: Any = None
        recipe = f"imread {encoded.opencv()} {[*map(int, flags)]}".encode()
        with contextlib.suppress(OSError, ValueError):
            file = self._keeper.by_status(recipe, path) if self._on_host else None
        return self._by_library(file, recipe, read, pixels_of, lambda a: a if a.shape[2] > 1 else a[..., 0])

    def of_tensor(self, decode: Callable[[], torch.Tensor], data: torch.Tensor, recipe: bytes) -> torch.Tensor:
        """What torchvision or TorchCodec decodes by itself."""

        def pixels_of(image: torch.Tensor, _: bytes) -> np.ndarray | None:
            is_usual = image.dtype == torch.uint8 and image.ndim == 3 and image.is_cpu
            is_usual = is_usual and image.stride() == (1, image.shape[2] * len(image), len(image))
            return image.permute(1, 2, 0).numpy() if is_usual else None

        return self._by_library(
            Encoded(lambda: data.numpy().tobytes()) if self._on_host else None,
            recipe,
            lambda: self.shrunk_tensor(decode(), data),
            pixels_of,
            lambda pixels: torch.from_numpy(pixels).permute(2, 0, 1),
        )

    def shrunk_tensor(self, image: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
        """For what torchvision has decoded from `data` by itself."""
        if self._max_side is None or max(image.shape[-2:]) <= self._max_side:
            return image
        is_photo = is_lossy(data.numpy().tobytes())
        with Unhooked():
            frames = image.movedim(-3, -1).reshape(-1, *image.shape[-2:], image.shape[-3]).numpy()
            small = torch.from_numpy(np.stack([shrunk_array(one, self._max_side, is_photo=is_photo) for one in frames]))
        return (small if image.ndim == 4 else small[0]).movedim(-1, -3)

    def _by_library(
        self,
        file: Encoded | None,
        recipe: bytes,
        read: Callable[[], Any],
        pixels_of: Callable[[Any, bytes], np.ndarray | None],
        result_of: Callable[[np.ndarray], Any],
    ) -> Any:
        """What read() gives. `pixels_of` takes that and the file's bytes, and `result_of` undoes it."""
        made = []
        if not self._on_host and _NOT_FOR_A_DEVICE not in (warnings := self._keeper.stats.warnings):
            warnings.append(_NOT_FOR_A_DEVICE)

        def decode(data: bytes) -> Picture:
            made.append(read())
            if (pixels := pixels_of(made[-1], data)) is None:
                raise NotKept("it is not an ordinary 8-bit image")
            return Picture(pixels)

        found = file and self._keeper.pixels(file, recipe, decode)
        if found and not made:
            with contextlib.suppress(OSError):  # The entry was damaged, and then the file changed too.
                return result_of(found.read(found.whole).copy())
        return made[0] if made else read()


def _is_flag(value: Any) -> bool:
    return isinstance(value, (int, np.integer)) and not isinstance(value, bool)
