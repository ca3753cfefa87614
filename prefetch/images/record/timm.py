"""timm's ToNumpy. An array cannot be lazy, but timm's own collate functions make the same batch of tensors.

So where no other code can see the array, the transform gives a lazy tensor in its place.
"""

from __future__ import annotations

import sys
from typing import Any

from torchvision import datasets, transforms

from ..._patching import Hook, Original
from ..._stock_code import is_stock
from ...datasets.known import inherits
from .recorder import Recorder


def _is_timms(function: Any) -> bool:
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("timm.data.")


def _takes_tensors(collate: Any) -> bool:
    if type(collate).__name__ != "FastCollateMixup":
        return _is_timms(collate) and collate.__name__ == "fast_collate"
    methods = [getattr(collate, name) for name in dir(collate) if name.startswith("_mix_") or name == "__call__"]
    mixers = [method for method in methods if getattr(method, "__name__", "").endswith("_collate")]
    # Older versions take only arrays.
    return all(map(_is_timms, methods)) and all("is_np" in method.__code__.co_varnames for method in mixers)


def last_transform(dataset: Any, collate: Any) -> object:
    """The one whose result goes straight to a collate function of timm's, or None."""
    if "timm.data.transforms" not in sys.modules or not _takes_tensors(collate):
        return None
    is_timms = type(dataset).__name__ == "ImageDataset" and _is_timms(type(dataset).__getitem__)
    compose: Any = dataset.transform if is_timms or inherits(dataset, datasets.DatasetFolder) else None
    if type(compose) is not transforms.Compose or not compose.transforms or not is_stock(compose, "__call__"):
        return None
    *others, last = compose.transforms
    return None if any(last is other for other in others) else last


def to_numpy(recorder: Recorder, original: Original, transform: Any, /, pil_img: Any) -> Any:
    is_unseen = transform is recorder.batch.ends_in_collate and recorder.notes.depth == 1
    if is_unseen and recorder.records and getattr(pil_img, "mode", None) in ("RGB", "L"):
        return transforms.functional.pil_to_tensor(pil_img)
    return original(transform, pil_img)


RECORDING = [Hook("timm.data.transforms", "ToNumpy.__call__", to_numpy, is_optional=True)]
