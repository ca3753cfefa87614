"""What stands between CudaPrefetcher and its engine. For a plain loader it only passes calls on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._native import has_ring
from .._options import Options
from ..engine import Engine
from ..readers.base import is_plain_loader
from ..readers.hosted import is_stateful_data_loader
from ..serving.inside import LoaderServer


class Adapter:
    _inside: LoaderServer | None = None

    def __init__(
        self, loader: Any, options: Options, *, reads_ahead: bool = True, takes_gpu_tensors: bool = False
    ) -> None:
        if (
            type(loader) not in (list, tuple)
            and not (is_plain_loader(loader) and has_ring())
            and not is_stateful_data_loader(loader)
        ):
            self._inside = LoaderServer(loader, options, takes_gpu_tensors=takes_gpu_tensors)
            options = self._inside.outer_options(options)
        self.engine = Engine(loader, options, reads_ahead=reads_ahead, inside=self._inside)

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return True

    @property
    def inner_engines(self) -> list[Engine]:
        """Those that read datasets underneath the loader's own code."""
        return [] if self._inside is None else self._inside.engines(self.engine.loader)

    def iterate(self) -> Iterator[Any]:
        return self.engine.start()

    def set_epoch(self, epoch: int) -> None:
        self.engine.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return self.engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.engine.load_state_dict(state)

    def close(self) -> None:
        self.engine.close()
        if self._inside is not None:
            self._inside.close()
