"""`augment=`: transforms that the user adds on top of what the dataset yields."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from ..._torch_private import tree_flatten, tree_unflatten
from .recorder import Recorder


def _is_image(value: Any, dimensions: int = 3) -> bool:
    if isinstance(value, Image.Image):
        return dimensions == 3
    if not isinstance(value, torch.Tensor) or isinstance(value, tv_tensors.Mask):
        return False
    return value.dtype == torch.uint8 and value.ndim == dimensions and value.shape[-3] in (1, 3, 4)


def _is_batch(value: Any) -> bool:
    return _is_image(value, 4) or (type(value) in (list, tuple) and len(value) > 0 and all(map(_is_image, value)))


def _flat(transform: Any) -> list[Any]:
    if isinstance(transform, (list, tuple)):
        return [leaf for child in transform for leaf in _flat(child)]
    return _flat(list(transform.transforms)) if type(transform) in (v1.Compose, v2.Compose) else [transform]


class _Implied(v2.PILToTensor):
    __name__ = ""  # Keeps it out of plan().


class Augment:
    def __init__(self, transform: Any) -> None:
        self.transforms = _flat(transform)
        # Version 2's PILToTensor lets tensors through, so a recipe without ToTensor gives uint8.
        self._compose = v1.Compose([*self.transforms, _Implied()])

    def sample(self, sample: Any, recorder: Recorder) -> Any:
        leaves, layout = tree_flatten(sample)
        images = [at for at, leaf in enumerate(leaves) if _is_image(leaf)]
        if not images:
            found = ", ".join(str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in leaves[:8])
            raise TypeError(
                f"augment= needs a PIL image or a uint8 tensor of channels x height x width, and the sample holds "
                f"{found}. Take ToTensor and Normalize out of the dataset's transform and put them in augment=."
            )
        others = leaves[: images[0]] + leaves[images[0] + 1 :]
        if len(images) > 1 or any(isinstance(leaf, tv_tensors.TVTensor) for leaf in others):
            return self._together(sample, recorder)
        image = leaves[images[0]]
        size = image.size[::-1] if isinstance(image, Image.Image) else tuple(image.shape[-2:])
        if any(isinstance(leaf, (torch.Tensor, np.ndarray)) and tuple(leaf.shape[-2:]) == size for leaf in others):
            raise TypeError(
                "augment= found an array of the image's size beside the image, which would not stay aligned "
                "with it. Wrap it in torchvision.tv_tensors.Mask."
            )
        leaves[images[0]] = self._image(image, recorder)
        return tree_unflatten(leaves, layout)

    def batch(self, batch: Any, recorder: Recorder) -> Any:
        """For a source that does its own batching."""
        leaves, layout = tree_flatten(batch, is_leaf=_is_batch)
        images = [at for at, leaf in enumerate(leaves) if _is_batch(leaf)]
        if not images:
            return self.sample(batch, recorder)
        if len(images) > 1 or any(isinstance(leaf, (tv_tensors.Mask, tv_tensors.BoundingBoxes)) for leaf in leaves):
            raise TypeError(
                "augment= cannot keep masks, boxes or several images aligned in a batch that is already collated. "
                "Give it a DataLoader with a batch_size, or use batch_transform=."
            )
        rows = leaves[images[0]]
        rows = rows.cpu() if isinstance(rows, torch.Tensor) else rows
        leaves[images[0]] = torch.stack([self._image(image, recorder) for image in rows])
        return tree_unflatten(leaves, layout)

    def _image(self, image: Any, recorder: Recorder) -> Any:
        try:
            with recorder.always():
                return self._compose(image)
        finally:
            recorder.end_sample()

    def _together(self, sample: Any, recorder: Recorder) -> Any:
        if not all(isinstance(transform, v2.Transform) for transform in self.transforms):
            raise TypeError(
                "the sample holds masks, boxes or several images, which only torchvision.transforms.v2 keeps "
                "aligned. Use its transforms in augment=."
            )
        return v2.Compose([*self.transforms, v2.PILToTensor()])(sample)
