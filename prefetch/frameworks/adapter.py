"""What stands between CudaPrefetcher and its engine. For a plain loader it only passes calls on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from .._options import Options
from ..engine import Engine


class Adapter:
    def __init__(self, loader: Any, options: Options) -> None:
        self.engine = Engine(loader, options)

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return True

    @property
    def loading_engine(self) -> Engine:
        """The engine that reads the dataset, for plan() and report()."""
        return self.engine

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
