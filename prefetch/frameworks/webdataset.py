"""WebDataset's WebLoader: a DataLoader, followed by stages that run in the main process."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from .._options import Options
from ..engine import Engine
from ..readers.base import is_plain_loader
from .adapter import Adapter

# These only regroup tensors, which they do as well on a GPU. Any other stage was written for CPU tensors.
_REGROUPING = {"_unbatched", "_unlisted", "_shuffle", "_batched", "islice"}


def _only_regroups(stage: Any) -> bool:
    collate = getattr(stage, "kw", {}).get("collation_fn")
    is_stock = collate is None or getattr(collate, "__module__", "").startswith("webdataset.")
    return getattr(getattr(stage, "f", None), "__name__", "") in _REGROUPING and is_stock


class _WithEngine:
    """The WebLoader as it is at each iter(), with an engine in its DataLoader's place."""

    def __init__(self, loader: Any, engine: Engine, *, gives_new_tensors: bool) -> None:
        self._loader = loader
        self._engine = engine
        self.gives_new_tensors = gives_new_tensors

    def __iter__(self) -> Iterator[Any]:
        loader = copy.copy(self._loader)
        loader.pipeline = [self._engine.start, *self._loader.pipeline[1:]]
        return iter(loader)

    def __len__(self) -> int:
        return len(self._loader)


class WebLoaderAdapter(Adapter):
    """An inner engine runs the DataLoader. An outer one finishes what comes out of the later stages."""

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        is_webdatasets = type(loader).__iter__.__module__ == "webdataset.pipeline" if hasattr(loader, "pipeline") else 0
        return bool(is_webdatasets and loader.pipeline and is_plain_loader(loader.pipeline[0]))

    def __init__(self, loader: Any, options: Options) -> None:
        only_regroups = all(map(_only_regroups, loader.pipeline[1:]))
        later: dict[str, Any] = dict.fromkeys(("augment", "batch_transform", "dtype", "memory_format", "seed"))
        place: dict[str, Any] = (
            {} if only_regroups and options.augment is None else {"device": torch.device("cpu"), "decode": "cpu"}
        )
        self._inner = Engine(loader.pipeline[0], dataclasses.replace(options, **later, **place))
        outer = dataclasses.replace(options, offload=False, cache=None, on_error="raise", decode="cpu")
        stages = _WithEngine(loader, self._inner, gives_new_tensors=only_regroups)
        self.engine = Engine(stages, outer, reads_ahead=bool(place), is_quiet=True)

    @property
    def loading_engine(self) -> Engine:
        return self._inner

    def set_epoch(self, epoch: int) -> None:
        self._inner.set_epoch(epoch)
        super().set_epoch(epoch)

    def close(self) -> None:
        self._inner.close()
        super().close()
