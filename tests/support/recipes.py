"""One transform for each op and mode, as a function of the torchvision version's module."""

import torch
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2


def ops(side):
    """Their sizes are in proportion to the usual crop's `side`."""

    def px(size):
        return max(size * side // 24, 1)

    return {
        "resized-crop": lambda t: t.RandomResizedCrop(px(24)),
        "resized-crop-bicubic": lambda t: t.RandomResizedCrop((px(20), px(31)), interpolation=Mode.BICUBIC),
        "enlarge": lambda t: t.Resize((px(41), px(47))),
        "enlarge-bicubic": lambda t: t.Resize((px(41), px(47)), Mode.BICUBIC),
        "resize-centre": lambda t: t.Compose([t.Resize(px(27)), t.CenterCrop(px(22))]),
        "resize-max-size": lambda t: t.Compose([t.Resize(px(27), max_size=px(30)), t.CenterCrop(px(14))]),
        "nearest": lambda t: t.RandomResizedCrop(px(24), interpolation=Mode.NEAREST),
        "nearest-exact": lambda t: t.RandomResizedCrop(px(30), interpolation=Mode.NEAREST_EXACT),
        "centre-pads": lambda t: t.CenterCrop((px(43), px(55))),
        "flips": lambda t: t.Compose([t.RandomHorizontalFlip(), t.RandomVerticalFlip()]),
        "flip-then-resize": lambda t: t.Compose(
            [t.RandomHorizontalFlip(), t.RandomVerticalFlip(), t.Resize((px(19), px(23)))]
        ),
        "two-resizes": lambda t: t.Compose([t.Resize(px(30)), t.RandomResizedCrop(px(17))]),
        "crop": lambda t: t.RandomCrop(px(21)),
        "crop-constant": lambda t: t.RandomCrop(px(32), 4, fill=99),
        "crop-edge": lambda t: t.RandomCrop(px(32), (5, 3), padding_mode="edge"),
        "crop-reflect": lambda t: t.RandomCrop(px(32), (1, 2, 3, 4), padding_mode="reflect"),
        "crop-symmetric": lambda t: t.RandomCrop(px(32), 6, padding_mode="symmetric"),
        "crop-if-needed": lambda t: t.RandomCrop(px(44), 1, pad_if_needed=True),
        "pad": lambda t: t.Pad(3, 77),
        "flip-pad-resize": lambda t: t.Compose(
            [t.RandomHorizontalFlip(), t.Pad((1, 4, 2, 0), padding_mode="reflect"), t.Resize((px(21), px(22)))]
        ),
        "rotate": lambda t: t.RandomRotation(40, fill=60),
        "rotate-bilinear": lambda t: t.RandomRotation(180, Mode.BILINEAR, center=(9, 12), fill=200),
        "rotate-bicubic": lambda t: t.RandomRotation(40, Mode.BICUBIC),
        "rotate-expand": lambda t: t.Compose([t.RandomRotation(170, expand=True), t.CenterCrop(px(40))]),
        "rotate-quarter": lambda t: t.Compose([t.RandomRotation((90, 90), expand=True), t.CenterCrop(px(30))]),
        "affine": lambda t: t.RandomAffine(25, (0.2, 0.1), (0.7, 1.3), (-9, 9, -5, 5)),
        "affine-bilinear": lambda t: t.RandomAffine(25, (0.2, 0.1), (0.7, 1.3), 10, Mode.BILINEAR),
        "perspective": lambda t: t.RandomPerspective(0.6, 0.9, fill=30),
        "perspective-nearest": lambda t: t.RandomPerspective(0.6, 0.9, Mode.NEAREST),
        "brightness": lambda t: t.ColorJitter(brightness=0.8),
        "contrast": lambda t: t.ColorJitter(contrast=0.8),
        "saturation": lambda t: t.ColorJitter(saturation=0.8),
        "hue": lambda t: t.ColorJitter(hue=0.5),
        "jitter": lambda t: t.ColorJitter(0.4, 0.4, 0.4, 0.1),
        "grey-1": lambda t: t.Grayscale(),
        "grey-3": lambda t: t.Grayscale(3),
        "random-grey": lambda t: t.RandomGrayscale(0.5),
        "blur": lambda t: t.GaussianBlur((5, 9)),
        "invert": lambda t: t.RandomInvert(0.8),
        "posterize": lambda t: t.RandomPosterize(3, 0.8),
        "solarize": lambda t: t.RandomSolarize(117.5, 0.8),
        "sharpen": lambda t: t.RandomAdjustSharpness(1.9, 0.8),
        "soften": lambda t: t.RandomAdjustSharpness(0.2, 0.8),
        "autocontrast": lambda t: t.Compose([t.ColorJitter(contrast=(0.5, 0.5)), t.RandomAutocontrast(0.8)]),
        "equalize": lambda t: t.RandomEqualize(0.8),
        "rand-augment": lambda t: t.RandAugment(3, 15),
        "trivial-augment": lambda t: t.TrivialAugmentWide(),
        "auto-augment": lambda t: t.AutoAugment(interpolation=Mode.BILINEAR),
        "apply": lambda t: t.RandomApply([t.RandomInvert(1), t.RandomVerticalFlip()]),
        "choice": lambda t: t.RandomChoice([t.RandomInvert(1), t.RandomRotation(9), t.Grayscale(3)], [1, 2, 3]),
        "order": lambda t: t.RandomOrder([t.RandomSolarize(99, 1), t.RandomPosterize(2, 1), t.RandomInvert(1)]),
    }


def pillow_filters(side):
    size = side * 5 // 6 + 1, side * 5 // 3 + 1
    return {
        mode.value: lambda t, mode=mode: t.RandomResizedCrop(size, interpolation=mode)
        for mode in (Mode.LANCZOS, Mode.BOX, Mode.HAMMING)
    }


OPS, PILLOW_FILTERS = ops(24), pillow_filters(24)

ERASINGS = {
    "zero": lambda t: t.RandomErasing(0.8),
    "colour": lambda t: t.RandomErasing(0.8, value=(0.1, 0.5, 0.9)),
    "noise": lambda t: t.RandomErasing(0.8, value="random"),
    "no-room": lambda t: t.RandomErasing(1, (0.99, 1), (3, 4)),
}


# How docs/images.md sorts these for tensors. Any other op on uint8 ones is identical to the stock op.
BILINEAR_WARPS = {"rotate-bilinear", "affine-bilinear", "perspective", "auto-augment"}
NEAREST_WARPS = {"rotate", "affine", "perspective-nearest", "rand-augment", "trivial-augment", "choice"}
RESIZES = {"resized-crop", "enlarge", "resize-centre", "resize-max-size", "flip-then-resize", "flip-pad-resize"}
BICUBIC = {"resized-crop-bicubic", "enlarge-bicubic"}
STAY_ON_CPU_FOR_TENSORS = {"rotate-bicubic", "rotate-expand", "rotate-quarter"}
FOR_UINT8_ONLY = {"solarize", "order", "rotate", "rotate-bilinear", "perspective"}  # Their numbers go up to 255.


# Some builds of version 2 resize uint8 tensors by way of floats, as torchvision 0.19 does with AVX-512.
_BYTES = torch.randint(256, (3, 40, 50), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
RESIZES_BYTES = not torch.equal(v2.Resize(31)(_BYTES), v2.Resize(31)(_BYTES.float()).round().byte())


def levels_of(name, is_v1, form, pixels):
    """How many levels off one op may be on an image of so many pixels, whose form is "PIL", "uint8" or "float"."""
    if form != "uint8":
        return int(form == "PIL" and name == "blur")
    by_floats = is_v1 or not RESIZES_BYTES
    if by_floats and name == "two-resizes":
        return 4
    has_mean = pixels > 65_793 and name in {"contrast", "jitter", "autocontrast", "rand-augment", "trivial-augment"}
    return 2 * (has_mean or name == "blur" or name in BILINEAR_WARPS or (by_floats and name in RESIZES))
