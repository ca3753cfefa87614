"""Serves the DataLoaders inside a wrapped loader that has code of its own, which runs as it is."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Hashable
from typing import Any

import torch

from .._intercepting import Serving
from .._options import Options
from .._torch_private import InlineIterator, Settings, WorkersIterator, has_loaders_settings
from ..engine import Engine
from ..monitor.stats import Times
from ..readers.base import is_data_loader
from ..transport.following import Follower
from .server import Server, likeness, why_not_served

_DEEPEST, _WIDEST = 3, 64  # Of the search through a loader's attributes.
_MOST_SHOWN = 4  # DataLoaders.
_FOR_WHOLE_BATCHES = ("augment", "batch_transform", "dtype", "memory_format", "seed")


def loader_inside(holder: Any) -> Any:
    """The nearest DataLoader that can be found without running anything, which may be the holder itself, or None."""
    level = [holder]
    for _ in range(_DEEPEST + 1):
        for value in level:
            if is_data_loader(value) and has_loaders_settings(value):  # Accelerate's only look like one.
                return value
        level = [part for value in level for part in itertools.islice(_parts(value), _WIDEST)]
    return None


def _parts(value: Any) -> Any:
    if type(value) in (list, tuple, dict):
        return value.values() if type(value) is dict else value
    is_wrapped = "_adapter" in getattr(value, "__dict__", ()) and is_data_loader(value)  # By a CudaPrefetcher.
    return getattr(value, "__dict__", {}).values() if hasattr(type(value), "__iter__") and not is_wrapped else ()


def why_not_servable(loader: Any) -> str:
    """For a DataLoader that nobody has iterated yet."""
    if type(loader)._get_iterator.__module__.startswith("torchdata."):
        return "it has an iterator of its own"
    return why_not_served(WorkersIterator if loader.num_workers else InlineIterator, loader)


class LoaderServer(Server):
    """It meets readers/base.py's contract for an Inside."""

    def __init__(self, loader: Any, options: Options, *, takes_gpu_tensors: bool = False) -> None:
        """If the loader's own code `takes_gpu_tensors`, it gets real ones, and only passes them on."""
        super().__init__()
        inner = loader_inside(loader)
        self._reason = "" if inner is None else why_not_servable(inner)
        self.is_expected = inner is not None and not self._reason
        self.gives_new_tensors = takes_gpu_tensors
        self._latest: dict[Hashable, Engine] = {}  # By likeness. Each takes over the counters of the one before.
        self._device = options.device
        self._is_read_on_cpu = options.augment is not None
        self._takes_gpu_tensors = takes_gpu_tensors and not self._is_read_on_cpu
        self._options = dataclasses.replace(options, **dict.fromkeys(_FOR_WHOLE_BATCHES))  # type: ignore[arg-type]
        if self._is_read_on_cpu:  # Those two options are then about augment=.
            self._options = dataclasses.replace(self._options, offload=options.offload and "auto", decode="cpu")
        self._scopes: list[Serving] = []

    def outer_options(self, options: Options) -> Options:
        """What is left to do once the loader's own code has run."""
        if not self.is_expected:
            return options
        options = dataclasses.replace(options, cache=None, on_error="raise")
        return options if options.augment is not None else dataclasses.replace(options, offload=False, decode="cpu")

    @property
    def why_not(self) -> str:
        return self._reason

    def start(self, device: torch.device) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._scopes.append(Serving(self.serve))
        self._scopes[-1].__enter__()

    def __exit__(self, *_: object) -> None:
        self._scopes.pop().__exit__()

    def _engine_for(self, settings: Settings, times: Times) -> Engine:
        device = self._device or self._options.resolve_device()
        if self._takes_gpu_tensors:
            return Engine(settings, dataclasses.replace(self._options, device=device))
        guess = dataclasses.replace(self._options, device=device).resolve_device() if device.type == "cuda" else None
        follower = Follower(self._options.depth, times, is_hidden=False, device=None if self._is_read_on_cpu else guess)
        return Engine(settings, dataclasses.replace(self._options, device=device), follower=follower)

    def engines(self, loader: Any) -> list[Engine]:
        """Those that have served, or else one like that which will."""
        if self._latest or not self.is_expected or self._reason:
            return list(self._latest.values())
        return [self._engine_for(Settings().take_from(loader_inside(loader)), Times())]

    def new_engine(self, loader: Any, settings: Settings) -> Engine:
        key, self._reason = likeness(loader), ""
        before = self._latest.get(key)
        engine = self._latest[key] = self._engine_for(settings, before.stream.times if before else Times())
        engine.meter = before.meter if before else engine.meter
        if len(self._latest) > _MOST_SHOWN:
            del self._latest[next(iter(self._latest))]
        return engine

    def decline(self, loader: Any, reason: str) -> None:
        self._reason = "" if self._latest else reason

    def check_served(self) -> None:
        if self._latest or not self.is_expected:
            return
        self._reason = self._reason or (
            "its DataLoader was started before it was wrapped, or in another thread, where only prefetch.install() "
            "can reach it"
        )
        options = self._options
        asked = {
            "offload=True": options.offload is True,
            "cache=": options.cache is not None,
            'on_error="replace"': options.on_error == "replace",
        }
        for name in filter(asked.get, asked):
            raise ValueError(f"{name} cannot be used with this loader, because {self._reason}.")

    def set_epoch(self, loader: Any, epoch: int) -> None:
        """For one DataLoader's sampler and dataset, in persistent workers too."""
        with self._lock:
            self._entry_for(loader).engine.set_epoch(epoch)

    def close(self) -> None:
        """An epoch that the loader's own code holds open is that code's to end."""
        for entry in list(self._entries.values()):
            loader = entry.loader()
            for iterator in entry.iterators:
                iterator._starts_again = iterator._run is None
            running = [iterator for iterator in entry.iterators if iterator._is_running]
            if all(iterator is getattr(loader, "_iterator", None) for iterator in running):
                entry.engine.close()
