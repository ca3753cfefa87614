"""Finds the masks and boxes that belong to a batch's images, and draws them."""

from __future__ import annotations

import colorsys
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageDraw
from torchvision import tv_tensors
from torchvision.transforms.v2.functional import convert_bounding_box_format

_OPACITY = 0.5
_IGNORED = 255  # The label that segmentation datasets give to borders and padding.


def _colour(number: int) -> tuple[int, ...]:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((number - 1) * 0.618 % 1, 1, 1))


def _of_each(
    tensors: list[torch.Tensor], count: int, fits: Callable[[torch.Tensor, int], bool]
) -> list[torch.Tensor | None]:
    """One tensor for each image: from a list of them, as detectors take, or the rows of a stacked one."""
    listed: list[torch.Tensor | None] = []
    for tensor in tensors:
        if len(listed) < count and fits(tensor, len(listed)):
            listed.append(tensor)
    if len(listed) == count:
        return listed
    for tensor in tensors:
        rows = (
            [tv_tensors.wrap(row, like=tensor) if type(tensor) is tv_tensors.BoundingBoxes else row for row in tensor]
            if tensor.ndim > 2 and len(tensor) == count
            else []
        )
        if rows and all(map(fits, rows, range(count))):
            return list(rows)
    return [None] * count


def masks_of(images: list[torch.Tensor], others: list[torch.Tensor]) -> list[torch.Tensor | None]:
    def fits(tensor: torch.Tensor, row: int) -> bool:
        is_labels = not tensor.is_floating_point() or bool(((tensor == 0) | (tensor == 1)).all())
        return tensor.ndim in (2, 3) and tensor.shape[-2:] == images[row].shape[-2:] and is_labels

    return _of_each(others, len(images), fits)


def boxes_of(images: list[torch.Tensor], others: list[torch.Tensor]) -> list[torch.Tensor | None]:
    """As corners. A plain tensor counts only if it reads as corners in pixels."""

    def fits(tensor: torch.Tensor, row: int) -> bool:
        if isinstance(tensor, tv_tensors.BoundingBoxes):
            return tensor.ndim == 2 and tensor.shape[1] == 4
        is_corners = tensor.ndim == 2 and tensor.shape[1] == 4 and bool((tensor[:, 2:] >= tensor[:, :2]).all())
        return is_corners and (not len(tensor) or 1 < float(tensor.max()) <= max(images[row].shape[-2:]))

    return [
        convert_bounding_box_format(boxes, new_format="XYXY") if isinstance(boxes, tv_tensors.BoundingBoxes) else boxes
        for boxes in _of_each(others, len(images), fits)
    ]


def draw_mask(image: Image.Image, mask: torch.Tensor) -> Image.Image:
    """A colour for each label but 0, or for each instance of a stack of masks."""
    planes = mask.as_subclass(torch.Tensor).long().reshape(-1, *mask.shape[-2:]).numpy()
    labels = np.zeros(planes.shape[1:], np.int64)
    for number, plane in enumerate(planes, 1):
        labels = plane if len(planes) == 1 else np.where(plane != 0, number, labels)
    pixels = np.array(image, np.float32)
    for label in np.unique(labels[labels != 0]).tolist():
        colour = (255, 255, 255) if label == _IGNORED else _colour(label)
        pixels[labels == label] += _OPACITY * (np.array(colour) - pixels[labels == label])
    return Image.fromarray(pixels.round().astype(np.uint8))


def draw_boxes(image: Image.Image, boxes: torch.Tensor, scale: float) -> None:
    for number, corners in enumerate((boxes.as_subclass(torch.Tensor).float() * scale).tolist(), 1):
        if corners[2] > corners[0] and corners[3] > corners[1]:
            ImageDraw.Draw(image).rectangle(corners, outline=_colour(number), width=2)
