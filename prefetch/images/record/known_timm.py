"""Drivers for timm's transforms. timm is never imported here: its classes are known by name."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from PIL import Image
from torchvision.transforms import functional

from ..ops import colour, erase, sharpen, tone, warp
from ..recorded import RecordedImage
from . import active
from .stand_ins import LazyImage, recorded_of
from .tracing import Amended, recording, traced


def _affine(recorded: RecordedImage, size: Any, method: Any, matrix: Any, resample: Any, fillcolor: Any = None) -> Any:
    return warp.push(recorded, matrix, resample, _fill(recorded, fillcolor))


def _rotate(recorded: RecordedImage, angle: float, resample: Any, fillcolor: Any = None) -> Any:
    return warp.rotate(recorded, angle, resample, fill=_fill(recorded, fillcolor))


def _fill(recorded: RecordedImage, colour: Any) -> Any:
    if recorded.channels == 3 and isinstance(colour, int):  # Pillow reads one number as 0xBBGGRR.
        return tuple(colour.to_bytes(4, "little")[:3])
    return colour


def _posterize(recorded: RecordedImage, bits: int) -> Any:
    if bits < 1:
        return colour.brightness(recorded, 0)
    return colour.posterize(recorded, bits) if bits < 8 else recorded


_GEOMETRY = {"shear_x", "shear_y", "rotate", *(f"translate_{a}_{b}" for a in "xy" for b in ("rel", "abs"))}
_TRANSFORM = recording(_affine, Image.Image.transform)
_ROTATE = recording(_rotate, Image.Image.rotate)
_ERASE = recording(erase.erase, functional.erase)
_COLOUR: dict[str, Callable[..., Any]] = {
    "auto_contrast": tone.autocontrast,
    "brightness": colour.brightness,
    "color": colour.saturation,
    "contrast": tone.contrast,
    "desaturate": lambda recorded, factor: colour.saturation(recorded, min(1.0, max(0.0, 1.0 - factor))),
    "equalize": tone.equalize,
    "invert": colour.invert,
    "posterize": _posterize,
    "sharpness": sharpen.sharpen,
    "solarize": colour.solarize,
    "solarize_add": colour.solarize_add,
}


def _apply(function: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
    name = getattr(function, "__name__", "")
    if type(image) is LazyImage and getattr(function, "__module__", "") == "timm.data.auto_augment":
        if name in _GEOMETRY:
            methods = {"transform": functools.partial(_TRANSFORM, image), "rotate": functools.partial(_ROTATE, image)}
            return function(Amended(image, **methods), *args, **kwargs)
        if name in _COLOUR:
            return recording(_COLOUR[name], function)(image, *args)
    image = active.recorder().give_up(image, f"has no kernel for its op {name}; choose a policy without it")
    return function(image, *args, **kwargs)


def _run_op(op: Any, image: Any) -> Any:
    if _name(type(op)) != "timm.data.auto_augment.AugmentOp":
        return op(active.recorder().give_up(image, f"holds {type(op).__name__}, which the device does not know"))
    return type(op).__call__(Amended(op, aug_fn=functools.partial(_apply, op.aug_fn)), image)


def _rand_augment(transform: Any, image: Any) -> Any:
    ops = [functools.partial(_run_op, op) for op in transform.ops]
    return type(transform).__call__(Amended(transform, ops=ops), image)


def _auto_augment(transform: Any, image: Any) -> Any:
    policy = [[functools.partial(_run_op, op) for op in ops] for ops in transform.policy]
    return type(transform).__call__(Amended(transform, policy=policy), image)


class _Canvas:
    """Takes the slice assignments of timm's RandomErasing."""

    def __init__(self, image: Any) -> None:
        self.image = image

    def __setitem__(self, where: tuple[slice, slice, slice], values: Any) -> None:
        _, rows, columns = where
        height, width = rows.stop - rows.start, columns.stop - columns.start
        self.image = _ERASE(self.image, rows.start, columns.start, height, width, values.cpu())


def _random_erasing(transform: Any, image: Any) -> Any:
    if recorded_of(image) is None or type(image) is LazyImage:
        return transform(image)
    canvas = _Canvas(image)
    transform._erase(canvas, *image.shape, image.dtype)
    return canvas.image


_TRACED = {
    f"timm.data.transforms.{name}"
    for name in ("RandomResizedCropAndInterpolation", "MaybeToTensor", "MaybePILToTensor", "ResizeKeepRatio")
}
_DRIVERS = {
    "timm.data.auto_augment.RandAugment": _rand_augment,
    "timm.data.auto_augment.AutoAugment": _auto_augment,
    "timm.data.random_erasing.RandomErasing": _random_erasing,
}


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def driver_of_class(kind: type) -> Callable[[Any, Any], Any] | None:
    return traced(kind.__call__) if _name(kind) in _TRACED else _DRIVERS.get(_name(kind))
