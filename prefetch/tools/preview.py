"""A contact sheet of what the model sees."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from typing import Any

import torch
from PIL import Image, ImageDraw

from .._seeding import OwnDraws
from ..images import image_places
from ..transport import tree
from .annotations import boxes_of, draw_boxes, draw_mask, masks_of
from .borrow import borrowed

_MOST_IMAGES, _COLUMNS, _TILE, _CAPTION, _GAP = 32, 8, 160, 16, 4


def _as_bytes(images: torch.Tensor) -> torch.Tensor:
    """Undoes Normalize without knowing it, by stretching each channel over the whole batch."""
    if images.dtype == torch.uint8:
        return images
    images = images.float().nan_to_num()
    if images.min() < 0 or images.max() > 1:
        # Percentiles, since RandomErasing's noise reaches past any pixel.
        values = images.transpose(0, 1).flatten(1)
        ranks = (1 + values.shape[1] // 500, values.shape[1] - values.shape[1] // 500)
        low, high = (values.kthvalue(rank, dim=1).values.view(1, -1, 1, 1) for rank in ranks)
        images = (images - low) / (high - low).clamp(min=1e-6)
    return images.clamp(0, 1).mul(255).round().byte()


def _each_as_bytes(images: list[torch.Tensor]) -> list[torch.Tensor]:
    joined = _as_bytes(torch.cat([image.flatten(1) for image in images], 1)[None, :, None])[0, :, 0]
    parts = joined.split([image[0].numel() for image in images], 1)
    return [part.reshape(image.shape) for part, image in zip(parts, images)]


def _views(tensors: list[torch.Tensor]) -> tuple[list[list[torch.Tensor]], list[torch.Tensor]]:
    """The images of each view, and the other tensors. Unstacked images, of any sizes, are one view."""
    places = image_places(tensors)
    views = [list(tensors[place].as_subclass(torch.Tensor)) for place in places]
    if not places:
        places = image_places([tensor[None].as_subclass(type(tensor)) for tensor in tensors])
        views = [[tensors[place].as_subclass(torch.Tensor) for place in places]] if places else []
    return views, [tensor for at, tensor in enumerate(tensors) if at not in places]


def _caption(label: torch.Tensor, classes: Any) -> str:
    def name(number: int) -> str:
        return str(classes[number] if classes is not None and 0 <= number < len(classes) else number)

    if label.ndim == 0:
        return f"{label.item():.3g}" if label.is_floating_point() else name(int(label))
    shares, numbers = label.float().topk(min(2, len(label)))  # As MixUp and CutMix leave them.
    return " + ".join(f"{share:.2f} {name(int(number))}" for share, number in zip(shares, numbers) if share > 0)


def _labels(others: list[torch.Tensor], count: int) -> torch.Tensor | None:
    fitting = [tensor for tensor in others if tensor.ndim in (1, 2) and len(tensor) == count]
    whole = (tensor for tensor in fitting if tensor.ndim == 1 and not tensor.is_floating_point())
    mixed = (t for t in fitting if t.ndim == 2 and t.min() >= 0 and (t.float().sum(1) - 1).abs().max() < 0.02)
    return next(
        (tensor for choice in (whole, mixed, fitting[:1]) for tensor in choice if tensor.ndim == 1 or choice is mixed),
        None,
    )


def preview(loader: Iterable[Any], path: str | os.PathLike[str]) -> None:
    """Save up to 32 images of a first batch, with their labels, masks and boxes. Views of one image stand side by side.

    The global random generators, and a CudaPrefetcher's position, are left as they were.
    """
    with borrowed(loader) as copy, OwnDraws(torch.initial_seed() & 0xFFFFFFFF, once=True):
        tensors = [tensor.detach().to("cpu") for tensor in tree.flatten(next(iter(copy), None))[0]]
    views, others = _views(tensors)
    if not views:
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in tensors) or "no tensor"
        raise ValueError(f"preview needs images of channels x height x width, and the first batch holds {shapes}")
    count = min(map(len, views))
    masks, boxes = masks_of(views[0], others), boxes_of(views[0], others)
    labels = _labels(others, count) if boxes[0] is None else None
    dataset = getattr(loader, "dataset", None)
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset  # type: ignore[union-attr]

    views = [_each_as_bytes(view[:_MOST_IMAGES]) for view in views]
    tiles = [(view[row], row) for row in range(min(count, _MOST_IMAGES)) for view in views][:_MOST_IMAGES]
    across, down = _TILE + _GAP, _TILE + _CAPTION + _GAP
    sheet = Image.new(
        "RGB", (min(len(tiles), _COLUMNS) * across + _GAP, math.ceil(len(tiles) / _COLUMNS) * down + _GAP), "white"
    )
    for place, (pixels, row) in enumerate(tiles):
        image = Image.fromarray(pixels.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy())
        is_annotated = pixels.shape[1:] == views[0][row].shape[1:]
        if is_annotated and (mask := masks[row]) is not None:
            image = draw_mask(image, mask)
        scale = _TILE / max(image.size)
        method = Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR
        tile = Image.new("RGB", (_TILE, _TILE + _CAPTION), "white")
        tile.paste(image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), method))
        if is_annotated and (corners := boxes[row]) is not None:
            draw_boxes(tile, corners, scale)
        if labels is not None:
            ImageDraw.Draw(tile).text((0, _TILE + 2), _caption(labels[row], getattr(dataset, "classes", None)), "black")
        sheet.paste(tile, (_GAP + place % _COLUMNS * across, _GAP + place // _COLUMNS * down))
    sheet.save(path)
