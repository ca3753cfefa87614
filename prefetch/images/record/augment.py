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

_UNALIGNED = (
    "augment= found an array of the image's size beside the image, which would not stay aligned with it. Wrap it in "
    "torchvision.tv_tensors.Mask if it is a mask. If it is a second image, wrap both in tv_tensors.Image."
)


def _is_image(value: Any, dimensions: int = 3) -> bool:
    if isinstance(value, Image.Image):
        return dimensions == 3
    if not isinstance(value, torch.Tensor) or isinstance(value, tv_tensors.Mask):
        return False
    return value.dtype == torch.uint8 and value.ndim == dimensions and value.shape[-3] in (1, 3, 4)


def _is_batch(value: Any) -> bool:
    return _is_image(value, 4) or (type(value) in (list, tuple) and len(value) > 0 and all(map(_is_image, value)))


def _is_marked(value: Any) -> bool:
    """Whether version 2's transforms know what it is. Of plain tensors, they take the first at most."""
    return isinstance(value, (Image.Image, tv_tensors.TVTensor))


def _size(image: Any) -> tuple[int, ...]:
    return image.size[::-1] if isinstance(image, Image.Image) else tuple(image.shape[-2:])


def _refuse_unmarked(others: list[Any], image: Any) -> None:
    size = _size(image)
    for other in others:
        shape = tuple(other.shape) if isinstance(other, (torch.Tensor, np.ndarray)) and not _is_marked(other) else ()
        if size == shape[-2:] or (len(shape) == 3 and size == shape[:2]):
            raise TypeError(_UNALIGNED)


def _flat(transform: Any) -> list[Any]:
    if isinstance(transform, (list, tuple)):
        return [leaf for child in transform for leaf in _flat(child)]
    return _flat(list(transform.transforms)) if type(transform) in (v1.Compose, v2.Compose) else [transform]


def _is_version_1(transform: Any) -> bool:
    return any(
        kind.__module__.startswith("torchvision.transforms.") and ".v2." not in kind.__module__
        for kind in type(transform).__mro__
    )


class _Implied(v2.PILToTensor):
    __name__ = ""  # Keeps it out of plan().


class Augment:
    def __init__(self, transform: Any) -> None:
        self.transforms = _flat(transform)
        # Version 2's PILToTensor lets tensors through, so a recipe without ToTensor gives uint8.
        self._alone = v1.Compose([*self.transforms, _Implied()])
        self._together = v2.Compose([*self.transforms, _Implied()])

    def sample(self, sample: Any, recorder: Recorder) -> Any:
        leaves, layout = tree_flatten(sample)
        images = [at for at, leaf in enumerate(leaves) if _is_image(leaf) or isinstance(leaf, tv_tensors.Video)]
        if not images:
            found = ", ".join(str(getattr(leaf, "dtype", type(leaf).__name__)) for leaf in leaves[:8])
            raise TypeError(
                f"augment= needs a PIL image or a uint8 tensor of channels x height x width, and the sample holds "
                f"{found}. Take ToTensor and Normalize out of the dataset's transform and put them in augment=."
            )
        first = next((at for at in images if _is_marked(leaves[at])), images[0])
        image, others = leaves[first], leaves[:first] + leaves[first + 1 :]
        _refuse_unmarked(others, image)
        if len(images) == 1 and not any(map(_is_marked, others)):
            leaves[first] = self._run(self._alone, image, recorder)
            return tree_unflatten(leaves, layout)
        self._require_version_2()
        if _is_marked(image) or not any(
            isinstance(leaf, torch.Tensor) and not _is_marked(leaf) for leaf in leaves[:first]
        ):
            return self._run(self._together, sample, recorder)
        # The transforms would take the first plain tensor for the image, and that is a label.
        leaves[first] = image.as_subclass(tv_tensors.Image)
        leaves, layout = tree_flatten(self._run(self._together, tree_unflatten(leaves, layout), recorder))
        plain = [leaf.as_subclass(torch.Tensor) if isinstance(leaf, tv_tensors.Image) else leaf for leaf in leaves]
        return tree_unflatten(plain, layout)

    def batch(self, batch: Any, recorder: Recorder) -> Any:
        """For a source that does its own batching."""
        leaves, layout = tree_flatten(batch, is_leaf=_is_batch)
        images = [at for at, leaf in enumerate(leaves) if _is_batch(leaf)]
        if not images:
            return self.sample(batch, recorder)
        rows = leaves[images[0]]
        masks = [at for at, leaf in enumerate(leaves) if isinstance(leaf, tv_tensors.Mask)]
        marked = sum(isinstance(leaf, tv_tensors.TVTensor) for at, leaf in enumerate(leaves) if at != images[0])
        if len(images) > 1 or marked > len(masks) or any(leaves[at].shape[:-2][:1] != (len(rows),) for at in masks):
            raise TypeError(
                "augment= cannot tell which boxes, masks or other images go with each image of a batch that is "
                "already collated, so they would not stay aligned. Give it a DataLoader with a batch_size, or use "
                "batch_transform=."
            )
        _refuse_unmarked([leaf for leaf in leaves if leaf is not rows and getattr(leaf, "ndim", 0) > 2], rows[0])
        rows = rows.cpu() if isinstance(rows, torch.Tensor) else rows
        if not masks:
            leaves[images[0]] = torch.stack([self._run(self._alone, image, recorder) for image in rows])
            return tree_unflatten(leaves, layout)
        self._require_version_2()
        planes = [[mask.as_subclass(tv_tensors.Mask) for mask in leaves[at].cpu()] for at in masks]
        samples = [self._run(self._together, sample, recorder) for sample in zip(rows, *planes)]
        for at, column in zip([images[0], *masks], zip(*samples)):
            leaves[at] = torch.stack(column).as_subclass(tv_tensors.Mask) if at in masks else torch.stack(column)
        return tree_unflatten(leaves, layout)

    def _require_version_2(self) -> None:
        """A callable of the user's own may take whole samples, as version 2's transforms do."""
        if any(map(_is_version_1, self.transforms)):
            raise TypeError(
                "the sample holds masks, boxes or several images, which only torchvision.transforms.v2 keeps "
                "aligned. Use its transforms in augment=."
            )

    def _run(self, compose: Any, inputs: Any, recorder: Recorder) -> Any:
        try:
            with recorder.always():
                return compose(inputs)
        finally:
            recorder.end_sample()
