"""Loaders that save their own position, such as torchdata's StatefulDataLoader."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from .._errors import warn
from .._options import Options
from ..engine import Engine
from ..readers.hosted import is_stateful_data_loader
from .adapter import Adapter


class OwnStateAdapter(Adapter):
    """Such a loader is never read ahead, so its state is always that of the last delivered batch."""

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return all(callable(getattr(type(loader), name, None)) for name in ("state_dict", "load_state_dict"))

    def __init__(self, loader: Any, options: Options) -> None:
        super().__init__(loader, options, reads_ahead=False)

    def state_dict(self) -> dict[str, Any]:
        return own_state(self.engine)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        load_own_state(self.engine, state)


def own_state(engine: Engine) -> dict[str, Any]:
    """Without `seed=` it is the loader's own, so that it also loads unwrapped."""
    if engine.options.seed is None:
        return engine.loader.state_dict()
    return engine.state_dict() | ({} if engine.source.takes_over else {"loader": engine.loader.state_dict()})


def load_own_state(engine: Engine, state: Mapping[str, Any]) -> None:
    if not isinstance(state, Mapping) or not {"version", "seed"} <= state.keys():
        engine.loader.load_state_dict(state)
    elif "loader" in state:  # It goes to its place by itself, so we skip nothing.
        engine.load_state_dict({**state, "batch": 0})
        engine.loader.load_state_dict(state["loader"])
    else:
        engine.load_state_dict(state)


class SeededStatefulAdapter(Adapter):
    """With `seed=` we own the order and the position, which leaves a StatefulDataLoader nothing but its settings."""

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return options.seed is not None and is_stateful_data_loader(loader)

    def __init__(self, loader: Any, options: Options) -> None:
        plain = object.__new__(DataLoader)
        object.__setattr__(plain, "__dict__", vars(loader))
        super().__init__(plain, options)
        warn("with seed=, the StatefulDataLoader's own state does not move. Save the CudaPrefetcher's state_dict().")

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(state, Mapping) and state.get("seed") is not None:
            # Release 0.1 iterated this loader as it is, and so left out what it could not see.
            now = self.state_dict()
            unseen = ("shuffle", "sampler_seed", "batches", "worker_count")
            if all(state.get(name) is None for name in unseen):
                state = {**state, **{name: now[name] for name in (*unseen, "batch_size")}}
        super().load_state_dict(state)
