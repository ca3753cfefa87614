"""Random runs of Pillow's and torchvision's calls, recorded without any hook. Run it to search at length:

python tests/op_programs.py 20000
"""

import functools
import math
import random
import sys

import torch
from helpers import MEAN, STD, picture
from PIL import Image, ImageFilter
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from prefetch.images import self_check
from prefetch.images.execute import compute
from prefetch.images.ops import LOWERINGS, OPS, box_blur, convert, geometry, warp
from prefetch.images.pixels import snapshot
from prefetch.images.recorded import PIL, Call, RecordedImage, RecordedTensor, Unsupported
from prefetch.images.view import View

# tests/test_opencv_ops.py has the others.
OP_NAMES = {name for name in OPS if not name.startswith(("opencv", "holes"))}


def library(function, *args, **kwargs):
    return LOWERINGS[function.__name__], Call(function, args, kwargs)


def arithmetic(function):
    return lambda image: convert.elementwise(image, None, function), Call(function, (), {})


def size_near(draws, image):
    return tuple(draws.randint(1, max(image.origin.height, image.origin.width) + 3) for _ in range(2))


def box_within(draws, height, width):
    def number(high):
        return draws.choice([0, draws.randint(0, high // 2), draws.uniform(0, high / 2 - 0.01)])

    return number(width), number(height), width - number(width - 1), height - number(height - 1)


def for_any_image(draws, image):
    f, (height, width) = draws.choice([v1, v2]), (image.height, image.width)
    size = list(size_near(draws, image))
    mode = draws.choice([Mode.NEAREST, Mode.BILINEAR])
    fill = draws.choice([None, [0.0], [1.0]])
    if image.form == PIL:
        fill = draws.choice([0, 99])
    shear = draws.choice([0.0, [0.0, 0.0], [draws.uniform(-9, 9), 3.0]])
    turn, shift = draws.choice([0.0, draws.uniform(-90, 90)]), [draws.randint(-5, 5), draws.randint(-5, 5)]
    padding = draws.choice(["constant", "constant", "edge", "reflect", "symmetric"])
    return [
        library(f.resize, size, draws.choice([Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BILINEAR, Mode.BICUBIC])),
        library(f.crop, draws.randint(-3, height // 2), draws.randint(-3, width // 2), *size),
        library(f.center_crop, size),
        library(
            f.pad, [draws.randint(0, 5) for _ in range(4)], draws.choice([0, 1, 77]) * (padding == "constant"), padding
        ),
        library(draws.choice([v1.hflip, v2.vertical_flip])),
        library(f.rotate, draws.choice([90.0, draws.uniform(-180, 180)]), mode, fill=fill),
        library(f.affine, turn, shift, draws.choice([1.0, 0.5, draws.uniform(0.6, 1.5)]), shear, mode, fill),
        library(draws.choice([f.adjust_brightness, f.adjust_contrast]), draws.uniform(0, 2)),
        library(draws.choice([f.adjust_saturation, f.adjust_sharpness]), draws.uniform(0, 2)),
        library(f.adjust_hue, draws.uniform(-0.5, 0.5)),
        library(draws.choice([f.invert, f.autocontrast, f.equalize])),
        library(f.solarize, draws.choice([0.5, 0.9]) * (255 if image.levels.dtype == torch.uint8 else 1)),
        library(f.posterize, draws.randint(1, 8)),
        library(f.rgb_to_grayscale, draws.choice([1, 3])),
        library(f.gaussian_blur, draws.choice([3, [3, 5]]), draws.choice([None, 0.7, [0.4, 2.0]])),
    ]


def for_pil(draws, image):
    size, method = size_near(draws, image), draws.randrange(6)
    box = box_within(draws, image.height, image.width)
    radius = draws.choice([draws.uniform(0, 4), draws.randint(0, 3), (draws.uniform(0, 30), 0)])
    blur = draws.choice([ImageFilter.GaussianBlur, ImageFilter.BoxBlur])(radius)
    turn = (draws.choice([90, 180, 270, 33.3]), draws.choice([0, 2, 3]), draws.random() < 0.5, None)
    calls = [
        (geometry.pillow_resize, Image.Image.resize, size, method),
        (geometry.pillow_resize, Image.Image.resize, size, method, box),
        (geometry.pillow_crop, Image.Image.crop, box),
        (geometry.transpose, Image.Image.transpose, draws.randrange(7)),
        (box_blur.pillow_filter, Image.Image.filter, blur),
        (convert.point, Image.Image.point, [draws.randint(-9, 270) for _ in range(256 * image.channels)]),
        (warp.pillow_rotate, Image.Image.rotate, *turn, draws.choice([None, (2, -3)]), draws.choice([None, 77, "red"])),
        (warp.pillow_transform, Image.Image.transform, size, Image.Transform.EXTENT, box, draws.choice([0, 2, 3])),
    ]
    pillows = [(lowering, Call(function, tuple(args), {})) for lowering, function, *args in calls]
    return [*pillows, *pillows, library(v1.to_tensor), library(v1.pil_to_tensor)]


def for_tensors(draws, image):
    channels, value = image.channels, draws.choice([0, 1, 0.25])
    top, left = draws.randrange(image.height), draws.randrange(image.width)
    padded = Call(torch.nn.functional.pad, ((0, 3, 0, 2),), {"value": value})
    functions = [lambda x: x * 2 - 1, lambda x: 1 - x, lambda x: x.float() / 255, lambda x: x * x, torch.Tensor.long]
    return [
        library(v2.to_dtype, draws.choice([torch.float32, torch.float64, torch.float16]), scale=True),
        library(v2.normalize, MEAN[:channels], STD[:channels]),
        library(v2.permute_channels, draws.sample(range(channels), channels)),
        library(v2.erase, top, left, 1, image.width - left, torch.full((channels, 1, 1), 3)),
        library(v2.grayscale_to_rgb),
        library(v1.to_pil_image),
        arithmetic(draws.choice(functions)),
        (lambda image, *_, **__: geometry.pad_with_value(image, 0, 0, 3, 2, value), padded),
    ]


def program(seed, most_calls=5, longest_side=48):
    """A recorded image, after those of its random calls that the stock code takes and that can be recorded."""
    draws = random.Random(seed)
    source = picture(
        draws.randint(1, longest_side), draws.randint(1, longest_side), seed, draws.choice(["RGB", "RGB", "L"])
    )
    image = RecordedImage.of(snapshot(source), PIL, len(source.mode), source.height, source.width)
    if draws.random() < 0.5:
        image = image.lowered(*library(draws.choice([v1.to_tensor, v1.pil_to_tensor])))
    for _ in range(draws.randint(1, most_calls)):
        own = for_pil if image.form == PIL else for_tensors
        lowering, call = draws.choice([*for_any_image(draws, image), *own(draws, image)])
        try:
            longer = image.lowered(lowering, call)
            longer.replay()
        except (Unsupported, TypeError, ValueError, RuntimeError):
            continue
        image = longer
    return image


def tensor_of(image):
    return RecordedTensor((image.channels, image.height, image.width), image.levels.dtype, [image])


def features(image):
    """The branches of the kernels that the image takes."""
    found = {("output", image.levels.dtype, image.channels)} | {("erase", image.levels.dtype) for _ in image.erasures}
    for step in image.steps:
        if isinstance(step, View):
            found |= {("view", step.method, bool(step.rows.box_length)), ("padding", step.padding)}
            found |= {("turned", step.transposed, bool(step.down_first), step is image.steps[-1])}
        else:
            modes = {
                "colour": slice(2),
                "tone": slice(2),
                "warp": slice(1),
                "box_blur": slice(1),
                "sharpen": slice(1, 2),
            }
            found.add((step.op, *step.parameters[modes.get(step.op, slice(0))]))
    return found


@functools.cache
def covering(seeds=700):
    """A few programs that between them take every branch that many do."""
    chosen, covered = {}, set()
    for seed in range(seeds):
        image = program(seed, most_calls=3, longest_side=20)
        if features(image) - covered and all(
            max(s.rows.scale, s.columns.scale) < 3 for s in image.steps if isinstance(s, View)
        ):
            chosen[seed] = image
            covered |= features(image)
    return chosen


def story(seed, image):
    calls = [
        f"{call.function.__module__}.{call.function.__name__}{call.args}{call.kwargs}"[:200] for call in image.calls
    ]
    return "\n  ".join([f"seed {seed}: {image.origin.height} x {image.origin.width} x {image.origin.channels}", *calls])


def fault(seed):
    """How the references depart from the stock calls by more than the image's own bound, or ""."""
    image = program(seed)
    want, (got,) = self_check.stock_pixels(image), compute([tensor_of(image)])
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"{got.shape} {got.dtype} for {want.shape} {want.dtype}, {story(seed, image)}"
    if image.exact:
        return "" if torch.equal(got.nan_to_num(), want.nan_to_num()) else f"not exact, {story(seed, image)}"
    excess = image.bound < math.inf and self_check.tolerance_of(image)._replace(outliers=0).excess(got, want)
    return f"{excess:.1f} levels off, past {image.bound:.1f}, {story(seed, image)}" if excess else ""


if __name__ == "__main__":
    torch.set_num_threads(1)
    faults = [found for seed in range(int(sys.argv[1])) if (found := fault(seed))]
    print(*sorted(faults, key=len)[:14], f"{len(faults)} faults", sep="\n")
    sys.exit(bool(faults))
