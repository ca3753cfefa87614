"""The lowering of each of torchvision's functionals, by its name in version 1 or 2."""

from __future__ import annotations

from ...model.recorded import Lowering
from ...ops import blur, colour, convert, erase, geometry, permute, sharpen, tone, warp

LOWERINGS: dict[str, Lowering] = {
    "adjust_brightness": colour.brightness,
    "adjust_contrast": tone.contrast,
    "adjust_hue": colour.hue,
    "adjust_saturation": colour.saturation,
    "adjust_sharpness": sharpen.sharpen,
    "affine": warp.affine,
    "autocontrast": tone.autocontrast,
    "center_crop": geometry.center_crop,
    "convert_image_dtype": convert.pointwise,
    "crop": geometry.crop,
    "equalize": tone.equalize,
    "erase": erase.erase,
    "gaussian_blur": blur.blur,
    "grayscale_to_rgb": convert.grayscale_to_rgb,
    "hflip": geometry.hflip,
    "horizontal_flip": geometry.hflip,
    "invert": colour.invert,
    "normalize": convert.pointwise,
    "pad": geometry.pad,
    "permute_channels": permute.permute,
    "perspective": warp.perspective,
    "pil_to_tensor": convert.pil_to_tensor,
    "posterize": colour.posterize,
    "resize": geometry.resize,
    "resized_crop": geometry.resized_crop,
    "rgb_to_grayscale": colour.grayscale,
    "rotate": warp.rotate,
    "solarize": colour.solarize,
    "to_dtype": convert.pointwise,
    "to_grayscale": colour.grayscale,
    "to_pil_image": convert.to_pil_image,
    "to_tensor": convert.to_tensor,
    "vertical_flip": geometry.vflip,
    "vflip": geometry.vflip,
}
