"""Serves every DataLoader of a program that does not know of us."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import sys
from typing import Any

import torch

from .._options import Cache, Options
from .._torch_private import Settings
from ..engine import Engine
from ..images import ImageCache
from ..readers import source_of
from ..readers.table import columns_of
from ..serving.iterators import Served
from ..serving.server import Server, why_not_served
from ..transport.following import Follower
from .choices import Choices
from .summary import Summary, is_first_rank

_DEPTH = 2


class ProgramServer(Server):
    choices = Choices()

    def __init__(self) -> None:
        super().__init__()
        self._summary = Summary()
        self._is_comparing = False

    def serve(self, kind: type, loader: Any) -> Served | None:
        if self.choices.verdicts and not self._is_comparing and self.may_serve(loader):
            self._is_comparing = True
            self._compare(kind, loader)
        return super().serve(kind, loader)

    def _compare(self, kind: type, loader: Any) -> None:
        from ..tools.compare import compare_served

        if reason := why_not_served(kind, loader):
            print(
                f"cuda-prefetch: there is nothing to compare. The first loader runs as it is, because {reason}.",
                file=sys.stderr,
            )
            self._exit(1)
        settings = Settings().take_from(loader)
        options = self._options_for(settings, self._summary.record_of(loader).notes)
        with contextlib.nullcontext() if is_first_rank() else contextlib.redirect_stdout(io.StringIO()):
            result = compare_served(settings, cache=options.cache, decode=options.decode)
        self._exit(0 if result.matches else 1)

    def _exit(self, code: int) -> None:
        with open(self.choices.verdicts, "a", encoding="utf-8") as file:
            print(code, file=file)
        sys.exit(code)

    def _options_for(self, settings: Settings, notes: dict[str, None]) -> Options:
        """An option that does not suit this loader is left out, since it may be meant for another."""
        cache, decode, _ = self.choices
        if decode == "gpu" and not torch.cuda.is_available():
            notes["There is no CUDA device, so the workers decode."], decode = None, "cpu"
        device = None if decode == "gpu" or cache == "device" else torch.device("cpu")
        options = Options(device, "auto", None, None, None, None, _DEPTH, None, None, "raise", decode)
        if cache is not None and not columns_of(settings.dataset):  # Rows are in memory already.
            cached = dataclasses.replace(options, cache=Cache(cache))
            try:
                source_of(settings, cached).check()
            except ValueError as error:
                notes[f"Nothing is cached: {error}."] = None
            else:
                return cached
        return options

    def new_engine(self, loader: Any, settings: Settings) -> Engine:
        record = self._summary.record_of(loader)
        options = self._options_for(settings, record.notes)
        # Whoever asks for the GPU's memory or its decoder has said where the batches will go.
        device = options.resolve_device()
        follower = Follower(_DEPTH, record.times, is_hidden=True, device=device if device.type == "cuda" else None)
        engine = Engine(settings, options, follower=follower)
        engine.meter, record.follower = record.meter, follower
        return engine

    def notes_for(self, loader: Any) -> dict[str, None]:
        return self._summary.record_of(loader).notes

    def decline(self, loader: Any, reason: str) -> None:
        self._summary.record_of(loader).why_not = reason

    def after_last_iterator(self, engine: Engine) -> None:
        """The dataset may hold its loader, which we would then keep alive."""
        cache = engine.parts and engine.parts.cache
        if isinstance(cache, ImageCache) and cache.images:
            self._summary.note_cache(engine.meter, cache.description)
        vars(engine.loader).clear()
        engine.source = engine.source.afresh()
