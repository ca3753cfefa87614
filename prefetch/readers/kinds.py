"""What sort of thing the user wrapped."""

from __future__ import annotations

import enum
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, IterDataPipe, MapDataPipe, default_convert

from .._torch_private import has_stock_iteration
from ..datasets.generated import Generated


class Kind(enum.Enum):
    MAP = enum.auto()  # A DataLoader that we take over, with a map-style dataset,
    STREAM = enum.auto()  # or with an iterable one.
    GENERATED = enum.auto()
    OPAQUE = enum.auto()  # Iterated as it is.


def is_data_loader(loader: Any) -> bool:
    return issubclass(type(loader), DataLoader)  # Accelerate's loaders fool isinstance.


def kind_of(loader: Any) -> Kind:
    if isinstance(loader, Generated):
        return Kind.GENERATED
    if not is_data_loader(loader) or not has_stock_iteration(loader):
        return Kind.OPAQUE
    if isinstance(loader.dataset, Generated) and loader.batch_size is None and loader.collate_fn is default_convert:
        return Kind.GENERATED
    if isinstance(loader.dataset, (IterDataPipe, MapDataPipe)):
        return Kind.OPAQUE
    return Kind.STREAM if isinstance(loader.dataset, IterableDataset) else Kind.MAP
