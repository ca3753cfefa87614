"""What is hooked in Pillow."""

from __future__ import annotations

from ...._patching import Hook
from . import files, methods, modules

WATCHING = [Hook("PIL.Image", "open", files.open_image), Hook("PIL.ImageFile", "ImageFile.load", files.load)]

# The formats whose own load() decodes without that of ImageFile.
CACHING = [Hook(f"PIL.{name}ImagePlugin", f"{name}ImageFile.load", files.load) for name in ("Avif", "Tiff", "WebP")]

RECORDING = [
    Hook("PIL.Image", "Image.load", methods.load),
    Hook("PIL.Image", "Image.tobytes", methods.to_bytes),
    Hook("PIL.Image", "Image.copy", methods.copy_image),
    Hook("PIL.Image", "Image.convert", methods.convert_image),
    Hook("PIL.Image", "Image.crop", methods.crop),
    Hook("PIL.Image", "Image.resize", methods.resize),
    Hook("PIL.Image", "Image.transpose", methods.transpose),
    Hook("PIL.Image", "Image.transform", methods.transform),
    Hook("PIL.Image", "Image.filter", methods.filter_image),
    Hook("PIL.Image", "Image.point", methods.point),
    Hook("PIL.Image", "fromarray", methods.from_array),
    Hook("PIL.Image", "blend", modules.blend),
    Hook("PIL.ImageOps", "autocontrast", modules.autocontrast),
    Hook("PIL.ImageOps", "equalize", modules.equalize),
    Hook("PIL.ImageOps", "expand", modules.expand),
    Hook("PIL.ImageOps", "invert", modules.invert),
    Hook("PIL.ImageOps", "posterize", modules.posterize),
    Hook("PIL.ImageOps", "solarize", modules.solarize),
    *(Hook("PIL.ImageEnhance", f"{name}.__init__", modules.enhancer(name)) for name in modules.ENHANCERS),
]
