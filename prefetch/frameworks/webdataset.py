"""WebDataset's WebLoader: a DataLoader, followed by stages that run in the main process."""

from __future__ import annotations

from typing import Any

from .._options import Options
from ..readers.base import is_plain_loader
from .adapter import Adapter

# These only regroup tensors, which they do as well on a GPU. Any other stage was written for CPU tensors.
_REGROUPING = {"_unbatched", "_unlisted", "_shuffle", "_batched", "islice"}


def _only_regroups(stage: Any) -> bool:
    collate = getattr(stage, "kw", {}).get("collation_fn")
    is_stock = collate is None or getattr(collate, "__module__", "").startswith("webdataset.")
    return getattr(getattr(stage, "f", None), "__name__", "") in _REGROUPING and is_stock


class WebLoaderAdapter(Adapter):
    """Its DataLoader is served like any other. But regrouping would bring each batch back from the GPU."""

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        is_webdatasets = type(loader).__iter__.__module__ == "webdataset.pipeline" if hasattr(loader, "pipeline") else 0
        return bool(is_webdatasets and loader.pipeline and is_plain_loader(loader.pipeline[0]))

    def __init__(self, loader: Any, options: Options) -> None:
        only_regroups = all(map(_only_regroups, loader.pipeline[1:]))
        super().__init__(loader, options, reads_ahead=not only_regroups, takes_gpu_tensors=only_regroups)

    def set_epoch(self, epoch: int) -> None:
        """A WebLoader does not show its dataset."""
        assert self._inside is not None
        self._inside.set_epoch(self.engine.loader.pipeline[0], epoch)
        super().set_epoch(epoch)
