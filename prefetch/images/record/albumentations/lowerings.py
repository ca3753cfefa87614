"""What each of albumentations' transforms does to an image or a mask, once it has made its draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...model.recorded import RecordedImage, Unsupported
from ...ops import convert, geometry
from ...ops.opencv import blur, holes, hsv, resize, warp
from ...ops.opencv.common import CONSTANT, NEAREST, REFLECT, REFLECT_101, REPLICATE, as_bytes, fill_colour

_PADDINGS = {CONSTANT: "constant", REPLICATE: "edge", REFLECT: "symmetric", REFLECT_101: "reflect"}
_T = Image.Transpose
_TURNS = {"r90": _T.ROTATE_90, "r180": _T.ROTATE_180, "r270": _T.ROTATE_270, "t": _T.TRANSPOSE, "hvt": _T.TRANSVERSE}
_TURNS |= {"h": _T.FLIP_LEFT_RIGHT, "v": _T.FLIP_TOP_BOTTOM}
_RAMP = np.arange(256, dtype=np.uint8)[None]
_SIDES = ("pad_top", "pad_bottom", "pad_left", "pad_right")


class Drawn(NamedTuple):
    """A transform with its draws, as it applies to one target."""

    transform: Any
    params: dict[str, Any]
    is_mask: bool

    @property
    def interpolation(self) -> int:
        return int(self.transform.mask_interpolation if self.is_mask else self.transform.interpolation)

    @property
    def fill(self) -> Any:
        return self.transform.fill_mask if self.is_mask else self.transform.fill

    def __call__(self, array: np.ndarray) -> np.ndarray:
        """What albumentations itself makes of it."""
        apply = self.transform.apply_to_mask if self.is_mask else self.transform.apply
        return np.ascontiguousarray(apply(np.ascontiguousarray(array), **self.params))


def draws_from_pixels(transform: Any) -> tuple[str, ...]:
    """The targets that a transform with a lowering looks at before it draws."""
    name = type(transform).__name__
    if name == "RandomBrightnessContrast" and not transform.brightness_by_max:
        return ("image",)
    return ("mask",) if name == "CropNonEmptyMaskIfExists" else ()


def _turn(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    if "factor" in drawn.params:
        turn = ("e", "r90", "r180", "r270")[drawn.params["factor"]]
    else:
        fixed = {"HorizontalFlip": "h", "VerticalFlip": "v", "Transpose": "t"}
        turn = drawn.params.get("group_element") or fixed[type(drawn.transform).__name__]
    return recorded if turn == "e" else geometry.transpose(recorded, _TURNS[turn])


def _resized(recorded: RecordedImage, drawn: Drawn, height: int, width: int, *, shrinks: bool) -> RecordedImage:
    area = getattr(drawn.transform, "area_for_downscale", None)
    if shrinks and (area == "image_mask" or (area == "image" and not drawn.is_mask)):
        raise Unsupported("has no kernel for area_for_downscale; leave it out")
    return resize.resize(recorded, height, width, drawn.interpolation)


def _resize(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    height, width = drawn.transform.height, drawn.transform.width
    return _resized(recorded, drawn, height, width, shrinks=height < recorded.height or width < recorded.width)


def _max_size(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    scale = drawn.params["scale"]
    height, width = (max(1, round(side * scale)) for side in (recorded.height, recorded.width))
    return _resized(recorded, drawn, height, width, shrinks=scale < 1)


def _scale(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    scale = drawn.params["scale"]
    return _resized(recorded, drawn, int(recorded.height * scale), int(recorded.width * scale), shrinks=scale < 1)


def _cropped(recorded: RecordedImage, box: Sequence[int]) -> RecordedImage:
    left, top, right, bottom = (edge.__index__() for edge in box)
    if not (0 <= left < right <= recorded.width and 0 <= top < bottom <= recorded.height):
        raise Unsupported("crops outside the image")
    return geometry.crop(recorded, top, left, bottom - top, right - left)


def _padded(recorded: RecordedImage, sides: Sequence[int], border: int, fill: Any) -> RecordedImage:
    top, bottom, left, right = (side.__index__() for side in sides)
    if min(sides) < 0:
        raise Unsupported("has negative padding")
    if not any(sides):
        return recorded
    is_short = max(top, bottom) < recorded.height and max(left, right) < recorded.width
    if border in (CONSTANT, REPLICATE) or (border in _PADDINGS and is_short):
        colour = fill_colour(recorded, fill if border == CONSTANT else 0.0)[: recorded.channels]
        if border == CONSTANT and recorded.levels.dtype == torch.uint8:
            recorded = as_bytes(recorded)  # After a change of contrast, no level may give the fill.
        return geometry.pad(recorded, [left, top, right, bottom], colour, _PADDINGS[border])
    size = recorded.height + top + bottom, recorded.width + left + right
    return warp.warp(recorded, np.array([[1.0, 0, left], [0, 1, top]]), size, NEAREST, border, fill)


def _pad(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    return _padded(recorded, [drawn.params[side] for side in _SIDES], drawn.transform.border_mode, drawn.fill)


def _crop(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    if padding := drawn.params.get("pad_params"):
        recorded = _padded(recorded, [padding[side] for side in _SIDES], drawn.transform.border_mode, drawn.fill)
    return _cropped(recorded, drawn.params["crop_coords"])


def _resized_crop(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    transform, recorded = drawn.transform, _cropped(recorded, drawn.params["crop_coords"])
    height, width = transform.size if hasattr(transform, "size") else (transform.height, transform.width)
    # With area_for_downscale="image_mask", these use it for a mask even when they enlarge it.
    shrinks = drawn.is_mask or height < recorded.height or width < recorded.width
    return _resized(recorded, drawn, height, width, shrinks=shrinks)


def _crop_and_pad(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    transform, params = drawn.transform, drawn.params
    if any(params["crop_params"] or ()):
        recorded = _cropped(recorded, params["crop_params"])
    if any(params["pad_params"] or ()):
        fill = params["fill_mask" if drawn.is_mask else "fill"]
        recorded = _padded(recorded, params["pad_params"], transform.border_mode, fill)
    height, width = params["shape"][:2]
    return resize.resize(recorded, height, width, drawn.interpolation) if transform.keep_size else recorded


def _warp(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    transform, params = drawn.transform, drawn.params
    matrix = params["matrix"]
    # albumentations skips a matrix that is close to the identity. The first test saves the slow second.
    if abs(matrix[0, 1]) > 1e-7 or not np.allclose(matrix, np.eye(3)):
        size = [round(side) for side in params.get("output_shape", params["shape"])[:2]]
        recorded = warp.warp(recorded, matrix, size, drawn.interpolation, transform.border_mode, drawn.fill)
    if getattr(transform, "crop_border", False):
        return _cropped(recorded, [params[edge] for edge in ("x_min", "y_min", "x_max", "y_max")])
    return recorded


def _tone(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    # As levels, it would cost the worker a new table for Normalize too. But before any other step, a pass of its
    # own would keep a later crop from shrinking what is sent.
    if len(recorded.steps) == 1 or not recorded.is_raw:
        return _levels(recorded, drawn)
    return recorded.push("lookup", data=drawn(_RAMP).repeat(3, 0))


def _levels(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    """These treat each level of each channel by itself, so their own code is run on the table of levels."""
    transform, key = drawn.transform, None
    if type(transform).__name__ == "Normalize":
        if transform.normalization != "standard":
            raise Unsupported('takes its mean from each image; use normalization="standard"')
        key = ("albumentations", transform.mean_np.tobytes(), transform.denominator.tobytes())

    def apply(table: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(drawn(table.numpy().transpose(1, 2, 0)).transpose(2, 0, 1)))

    return convert.elementwise(recorded, key, apply)


def _shift_hsv(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    hue, saturation, value = (drawn.params[f"{name}_shift"] for name in ("hue", "sat", "val"))
    if not (hue or saturation or value):
        return recorded
    if recorded.channels == 1:
        raise Unsupported("is given a grey image; use RandomBrightnessContrast")
    ramp = np.arange(256)
    tables = np.array([(ramp + hue) % 180, ramp + int(saturation), ramp + int(value)]).clip(0, 255).astype(np.uint8)
    tables[1, 0] = 0  # Grey stays grey.
    return hsv.map_hsv(recorded, tables)


def _blur(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    if not np.isfinite(drawn.params["kernel"]).all():
        raise Unsupported("has a sigma of 0; raise sigma_limit")
    return blur.blur(recorded, drawn.params["kernel"])


def _drop_out(recorded: RecordedImage, drawn: Drawn) -> RecordedImage:
    boxes, fill = drawn.params["holes"], drawn.fill
    if fill is None or boxes.size == 0:
        return recorded
    if isinstance(fill, str):
        raise Unsupported(f'has no kernel for fill="{fill}"; give a number')
    if boxes.min() < 0 or boxes.dtype.kind != "i" or (np.ndim(fill) and len(fill) != recorded.channels):
        raise Unsupported("has holes outside the image, or a fill that does not suit its channels")
    return holes.fill_holes(recorded, boxes, fill_colour(recorded, fill if np.ndim(fill) else float(fill)))


# By the name of the transform's class.
LOWERINGS: dict[str, Callable[[RecordedImage, Drawn], RecordedImage]] = {
    "NoOp": lambda recorded, drawn: recorded,
    **dict.fromkeys(("HorizontalFlip", "VerticalFlip", "Transpose", "RandomRotate90", "D4", "SquareSymmetry"), _turn),
    "Resize": _resize,
    **dict.fromkeys(("LongestMaxSize", "SmallestMaxSize"), _max_size),
    "RandomScale": _scale,
    **dict.fromkeys(("Pad", "PadIfNeeded"), _pad),
    **dict.fromkeys(
        (
            "RandomCrop",
            "CenterCrop",
            "Crop",
            "RandomCropFromBorders",
            "CropNonEmptyMaskIfExists",
            "BBoxSafeRandomCrop",
            "AtLeastOneBBoxRandomCrop",
        ),
        _crop,
    ),
    **dict.fromkeys(("RandomResizedCrop", "RandomSizedCrop", "RandomSizedBBoxSafeCrop"), _resized_crop),
    "CropAndPad": _crop_and_pad,
    **dict.fromkeys(("Rotate", "Affine", "ShiftScaleRotate", "SafeRotate"), _warp),
    **dict.fromkeys(("RandomBrightnessContrast", "RandomGamma", "InvertImg", "Solarize"), _tone),
    **dict.fromkeys(("Normalize", "ToFloat"), _levels),
    "HueSaturationValue": _shift_hsv,
    "GaussianBlur": _blur,
    **dict.fromkeys(("CoarseDropout", "Erasing", "GridDropout", "XYMasking"), _drop_out),
}
