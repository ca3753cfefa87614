"""Every private name of the image libraries that the package uses, so that an upgrade has one file to check.

If a version lacks one, the work that needs it stays on the CPU, with a warning.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from PIL import ExifTags, Image
from torchvision.transforms import v2

from .._errors import warn


@functools.cache
def warn_of_missing(name: str) -> None:
    warn(f"the installed version has no {name}, so the image work that needs it stays on the CPU.")


def _function(module: str, name: str) -> Callable[..., Any]:
    def missing(*args: Any, **kwargs: Any) -> Any:
        warn_of_missing(f"{module}.{name}")
        raise NotImplementedError(f"{module} has no {name}")

    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError):
        return missing


resized_output_size = _function("torchvision.transforms.functional", "_compute_resized_output_size")
inverse_affine_matrix = _function("torchvision.transforms.functional", "_get_inverse_affine_matrix")
perspective_coefficients = _function("torchvision.transforms.functional", "_get_perspective_coeffs")
arithmetic_keeps_tv_class = _function("torchvision.tv_tensors._torch_function_helpers", "_must_return_subclass")

# Version 2's functionals and transforms all find their kernel through this function.
KERNEL_LOOKUP = ("torchvision.transforms.v2.functional._utils", "_get_kernel")

# The methods of version 2's transforms, which were private before torchvision 0.21.
V2_TRANSFORM, V2_MAKE_PARAMS = (
    ("transform", "make_params") if hasattr(v2.Transform, "make_params") else ("_transform", "_get_params")
)

# What TorchCodec's decode_image and decode_jpeg call for a JPEG on the CPU.
TORCHCODEC_JPEG = ("torchcodec.decoders._image_decoders", "_decode_jpeg")

# What decodes an opened file, beside the methods of its class.
PILLOW_DECODING = (Image, "_getdecoder"), (Image.DECODERS, "jpeg", "zip", "raw")

# The attribute that holds a PIL image's pixels. Pillow reads it for everything but the size, mode and metadata.
PILLOW_PIXELS = "_im"
_BLANK = {name: value for name, value in vars(Image.Image()).items() if name not in (PILLOW_PIXELS, "info")}
_HAS_PILLOW_FIELDS = {PILLOW_PIXELS, "_mode", "_size"} <= vars(Image.Image()).keys()


def can_defer_pillow() -> bool:
    if not _HAS_PILLOW_FIELDS:
        warn_of_missing(f"PIL.Image.Image.{PILLOW_PIXELS}")
    return _HAS_PILLOW_FIELDS


def image_without_pixels(mode: str, size: tuple[int, int]) -> Image.Image:
    """It has no `info` either."""
    image = Image.Image.__new__(Image.Image)
    image.__dict__.update(_BLANK, _mode=mode, _size=size)
    return image


def log_ratio_of(crop: Any) -> tuple[float, ...]:
    """Version 2's RandomResizedCrop works it out once, and so overlooks a later change to its `ratio`."""
    kept = getattr(crop, "_log_ratio", None)
    return tuple((torch.tensor(crop.ratio, device="cpu").log() if kept is None else kept).tolist())


def albumentations_method(transform: Any, target: str) -> str:
    """The name of the method that one of its transforms applies to the target of this name, or ""."""
    return getattr(transform._key2func.get(target), "__name__", "")


# What end_loading() sets, or what holds the file. Pillow's own loading leaves these in several ways that are as good.
LOADING_LEAVES = (PILLOW_PIXELS, "fp", "_fp", "map")


def loading_of(file: Any) -> bytes:
    """All about an opened file that decides what load() makes of its bytes."""
    tiles = [tuple(tile) for tile in file.tile]
    if file.format == "JPEG2000":  # Its last two arguments are the descriptor and the length.
        tiles = [(*tile[:3], tile[3][:-2]) for tile in tiles]
    turn = file.getexif().get(ExifTags.Base.Orientation) if file.format == "TIFF" else None
    return repr((type(file).__name__, file.mode, file.size, file.tell(), tiles, turn)).encode()


def has_read_it_all(file: Any) -> bool:
    """Whether opening the file gave all its bytes to a decoder, as with WebP and AVIF."""
    return "_decoder" in vars(file)


def own_its_file(file: Any, path: str | bytes) -> None:
    """Makes what Image.open gave for a file object the same as for its path."""
    file.filename, file._exclusive_fp = path, True


def end_loading(file: Any, size: tuple[int, int]) -> None:
    """Leave an opened file as load() does, but with no pixels."""
    if file.format == "TIFF":  # It reads its EXIF, and turns the pixels by it.
        file.tile, file.im = [], Image.new(file.mode, (1, 1)).im
        file.load_end()
    if file._exclusive_fp and file._close_exclusive_fp_after_loading:
        file.fp.close()
    if file.format == "PNG":
        file._text, file.png = file.png.im_text, None
    file.fp, file.map, file.tile, file.readonly, file._size = None, None, [], 0, size
    file.__dict__.pop(PILLOW_PIXELS, None)


def end_loading_with(file: Any, pixels: Image.Image) -> None:
    end_loading(file, pixels.size)
    file.im = pixels.im
    if file.palette is not None:
        file.palette.dirty = 1
    Image.Image.load(file)  # It hands the palette to the pixels.
