"""CudaPrefetcher's options, checked."""

from __future__ import annotations

import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ._moved import public


def check_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")


def _check_choice(name: str, value: Any, *choices: Any) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


@public
@dataclass(frozen=True)
class Cache:
    """Keeps decoded samples, so that later epochs decode nothing.

    Args:
        where: "host" for one copy in memory that all workers and ranks share, "device" for the GPU, or "disk" for
            files that later runs share too.
        max_bytes: The most to keep. The default is half of the memory, or of the disk, that is free.
        max_side: Shrink images whose longer side is over this, cached or not. It changes pixels.
        directory: Where "disk" keeps its files. The default is cuda-prefetch in the user's cache directory.
    """

    where: str
    max_bytes: int | None = None
    max_side: int | None = None
    directory: str | os.PathLike[str] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.where, os.PathLike) or (isinstance(self.where, str) and "/" in self.where):
            raise ValueError(f'to keep the cache in that folder, give Cache("disk", directory={self.where!r})')
        _check_choice("cache", self.where, "host", "device", "disk")
        if self.directory is not None and self.where != "disk":
            raise ValueError(f'directory= is for Cache("disk"). A "{self.where}" cache is in memory, and has none.')
        if not isinstance(self.directory, (str, os.PathLike, type(None))) or self.directory == "":
            raise TypeError(f"directory must be a folder's path, not {self.directory!r}")
        if isinstance(self.max_bytes, float) and self.max_bytes.is_integer():  # Such as 8e9.
            object.__setattr__(self, "max_bytes", int(self.max_bytes))
        for name in ("max_bytes", "max_side"):
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))


@dataclass(frozen=True)
class Options:
    device: torch.device | None
    offload: bool | str
    augment: Any
    batch_transform: Callable[[Any], Any] | None
    dtype: torch.dtype | None
    memory_format: torch.memory_format | None
    depth: int
    seed: int | None
    cache: Cache | None
    on_error: str
    decode: str = "cpu"
    read_files_ahead: bool = True

    def __post_init__(self) -> None:
        _check_choice("offload", self.offload, "auto", True, False)
        _check_choice("on_error", self.on_error, "raise", "replace")
        _check_choice("decode", self.decode, "cpu", "gpu")
        _check_choice("read_files_ahead", self.read_files_ahead, True, False)
        _check_choice("dtype", self.dtype, None, torch.float32, torch.float16, torch.bfloat16, torch.float64)
        _check_choice("memory_format", self.memory_format, None, torch.contiguous_format, torch.channels_last)
        check_count("depth", self.depth)
        if self.seed is not None:
            check_count("seed", self.seed, 0)
            object.__setattr__(self, "seed", int(self.seed))
        if self.batch_transform is not None and not callable(self.batch_transform):
            raise TypeError(f"batch_transform must take a batch and return one, not be {self.batch_transform!r}")
        steps = self.augment if isinstance(self.augment, (list, tuple)) else [self.augment]
        if self.augment is not None and not all(callable(step) and not isinstance(step, type) for step in steps):
            raise TypeError(f"augment must be a torchvision transform or a list of them, not {self.augment!r}")
        if self.decode == "gpu" and not (self.device.type == "cuda" if self.device else torch.cuda.is_available()):
            raise ValueError('decode="gpu" needs a CUDA device, and none is in use. Leave it out to decode on the CPU.')
        if self.decode == "gpu" and self.offload is False and self.augment is None:
            raise ValueError('decode="gpu" leaves no pixels for transforms on the CPU. Leave offload=False out.')

    def resolve_device(self) -> torch.device:
        device = self.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return device


def checked_device(value: Any) -> torch.device:
    try:
        device = torch.device("cuda", value) if type(value) is int else torch.device(value)
    except RuntimeError as error:
        raise ValueError(f'device={value!r} is not a device; give "cuda", "cuda:1" or "cpu"') from error
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        try:
            torch.empty(0, device=device)
        except Exception as error:  # Each back end has a type of its own for this.
            cause = str(error).partition("\n")[0].partition(". ")[0]
            raise ValueError(f"device={value!r}, but torch cannot use it here ({cause}). Leave it out.") from error
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ValueError(
            f"device={value!r}, but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Leave device out to take the current GPU, or the CPU if there is none."
        )
    return device
