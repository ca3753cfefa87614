"""Accelerate's loaders, and its two functions that would silently replace a CudaPrefetcher."""

from __future__ import annotations

import dataclasses
import importlib
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._options import Options, checked_device
from .._patching import Hook, hook_for_good
from .._torch_private import keeps_order
from .adapter import Adapter
from .own_state import load_own_state, own_state

_MODULE = "accelerate.data_loader"


class PreparedAdapter(Adapter):
    """Accelerate syncs gradients when `end_of_dataloader` is set, so that must follow delivery, not reading."""

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        return type(loader).__module__ == _MODULE

    def __init__(self, loader: Any, options: Options) -> None:
        self._prepared = loader
        self._is_stateful = getattr(loader, "use_stateful_dataloader", False)
        # We can do a shard's own work. The others are iterated as they are, with no read-ahead.
        self._takes_over = type(loader).__name__ == "DataLoaderShard" and not self._is_stateful
        if options.device is None:
            device = getattr(loader, "device", None) or _device_of_state(loader)
            options = dataclasses.replace(options, device=device and checked_device(device))
        super().__init__(loader.base_dataloader if self._takes_over else loader, options, reads_ahead=self._takes_over)

    def iterate(self) -> Iterator[Any]:
        return self._iterate_shard() if self._takes_over else super().iterate()

    def _iterate_shard(self) -> Iterator[Any]:
        prepared, engine = self._prepared, self.engine
        if engine.options.seed is None:
            if prepared.rng_types is not None:
                utilities = importlib.import_module("accelerate.utils")
                utilities.synchronize_rng_states(prepared.rng_types, prepared.synchronized_generator)
            engine.set_epoch(prepared.iteration)
        prepared.begin()
        try:
            run = engine.start()
            # Accelerate finds the end by reading one batch ahead. We do too if that shows in the draws.
            is_counted = keeps_order(engine.loader) and not (engine.options.seed is None and engine.source.shares_draws)
            length = engine.source.order().exact_length() if is_counted else None
            for number, batch in enumerate(run):
                is_last = run.is_at_end() if length is None else engine.policy.position.batch >= length
                prepared.end_of_dataloader = is_last
                if number >= prepared.skip_batches:
                    yield batch
            prepared.iteration += 1
        finally:
            prepared.end()

    def set_epoch(self, epoch: int) -> None:
        self._prepared.iteration = epoch
        super().set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return own_state(self.engine) if self._is_stateful else super().state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        return load_own_state(self.engine, state) if self._is_stateful else super().load_state_dict(state)


def _device_of_state(loader: Any) -> Any:
    """A loader that was prepared without device placement has no device of its own."""
    state = importlib.import_module("accelerate.state").PartialState
    return state().device if getattr(state, "_shared_state", None) else None


def divert(name: str, handler: Callable[..., Any]) -> None:
    """Has `handler(original, *arguments)` run in place of one of Accelerate's functions."""
    hook_for_good(Hook(_MODULE, name, handler))


def refuse_rebuilding(reader: types.FrameType) -> None:
    """Accelerate reads a loader's settings only to build a plain one, which divert() should have prevented."""
    if reader.f_globals.get("__name__") == _MODULE:
        raise RuntimeError(
            "Accelerate is about to replace this CudaPrefetcher by a plain DataLoader. Import accelerate before "
            "you make the CudaPrefetcher, or prepare the DataLoader first and wrap what you get."
        )
