"""Random runs of Pillow's and torchvision's calls, recorded without any hook. Run it to search at length:

python tests/support/op_programs.py 20000
PYTHONPATH=tests/support python -m simulated_gpu tests/support/op_programs.py 5000  # Through the kernels.
"""

import functools
import random
import sys

import torch
from helpers import MEAN, STD, Bound, picture
from PIL import Image, ImageFilter
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from prefetch.images.model.recorded import PIL, Call, RecordedImage, RecordedTensor, Unsupported
from prefetch.images.model.view import View
from prefetch.images.ops import OPS, box_blur, convert, geometry, warp
from prefetch.images.record.torchvision.lowerings import LOWERINGS
from prefetch.images.run import samples
from prefetch.images.run.execute import by_kernel, run_now
from prefetch.images.sources.memory import snapshot

# test_opencv_ops.py has the others.
OP_NAMES = {name for name in OPS if not name.startswith(("opencv", "holes"))}


def library(function, *args, **kwargs):
    return LOWERINGS[function.__name__], Call(function, args, kwargs)


def arithmetic(function):
    return lambda image: convert.elementwise(image, None, function), Call(function, (), {})


def size_near(draws, image):
    return tuple(draws.randint(1, max(image.source.height, image.source.width) + 3) for _ in range(2))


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
        # Only tensors are lowered from here, with version 1's matrix. Version 2's differs in its last bit.
        library(
            v1.affine if image.form == PIL else f.affine,
            turn,
            shift,
            draws.choice([1.0, 0.5, draws.uniform(0.6, 1.5)]),
            shear,
            mode,
            fill,
        ),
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
        (warp.rotate, v1.rotate, *turn, draws.choice([None, 77])),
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


def program(seed, most_calls=5, longest_side=48, replays=True):
    """A recorded image, after those of its random calls that the stock code takes and that can be recorded."""
    draws = random.Random(seed)
    height, width = (draws.randint(1, draws.choice([4, longest_side, longest_side, longest_side])) for _ in range(2))
    source = picture(height, width, seed, draws.choice(["RGB", "RGB", "L"]))
    if draws.random() < 0.3:  # A dark photo, or a mask of zeros and ones.
        source = source.point(draws.choice([lambda level: level // 20, lambda level: level // 128]))
    image = RecordedImage.of(snapshot(source), PIL)
    if draws.random() < 0.5:
        image = image.lowered(*library(draws.choice([v1.to_tensor, v1.pil_to_tensor])))
    for _ in range(draws.randint(1, most_calls)):
        own = for_pil if image.form == PIL else for_tensors
        lowering, call = draws.choice([*for_any_image(draws, image), *own(draws, image)])
        try:
            longer = image.lowered(lowering, call)
            if replays:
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
    for turn, step in enumerate(image.steps):
        in_floats = image.in_floats and turn >= image.floats_from
        if isinstance(step, View):
            found |= {
                ("view", step.method, bool(step.rows.box_length), in_floats),
                ("padding", step.padding, in_floats),
            }
            found |= {("shrinks", step.method, int(axis.scale).bit_length()) for axis in step[:2]}
            found |= {("turned", step.transposed, bool(step.down_first), step is image.steps[-1])}
        else:
            modes = {
                "colour": slice(2),
                "tone": slice(2),
                "warp": slice(1),
                "box_blur": slice(1),
                "sharpen": slice(1, 2),
            }
            found.add((step.op, *step.parameters[modes.get(step.op, slice(0))], in_floats, image.channels))
    return found


@functools.cache
def covering(seeds=1500):
    """A few programs that between them take every branch that many do. Their images have up to 300 pixels a side."""
    chosen, covered = {}, set()
    for seed in range(seeds):
        image = program(seed, most_calls=3, longest_side=300, replays=False)
        if features(image) - covered:
            chosen[seed] = image = program(seed, most_calls=3, longest_side=300)
            covered |= features(image)
    return chosen


def story(seed, image):
    calls = [
        f"{call.function.__module__}.{call.function.__name__}{call.args}{call.kwargs}"[:200] for call in image.calls
    ]
    return "\n  ".join([f"seed {seed}: {image.source.height} x {image.source.width} x {image.source.channels}", *calls])


def bound_of(image):
    """What docs/images.md promises. Only how far the later steps stretch an earlier one's levels is taken on trust."""
    closeness = image.closeness
    return Bound(closeness.levels, image.levels.slope, image.in_floats, closeness.has_outliers)


def fault(seed, image, got):
    """How the image that a back end made departs from the stock calls by more than it may, or ""."""
    problem = bound_of(image).problem(got, samples.replayed(image))
    return problem and f"{problem}, {story(seed, image)}"


def faults(images, through_kernels=False):
    """`images` are by seed. They are made as one batch."""
    tensors = [tensor_of(image)._replace(channels_last=seed % 3 == 0) for seed, image in images.items()]
    made = run_now(tensors, by_kernel, "cuda") if through_kernels else run_now(tensors)
    return [found for (seed, image), got in zip(images.items(), made) if (found := fault(seed, image, got))]


if __name__ == "__main__":
    torch.set_num_threads(1)
    found, has_gpu = [], torch.cuda.is_available()
    for first in range(0, int(sys.argv[1]), 50):
        found += faults({seed: program(seed, 5, 48 << seed % 3) for seed in range(first, first + 50)}, has_gpu)
    print(*sorted(found, key=len)[:14], f"{len(found)} faults", sep="\n")
    sys.exit(bool(found))
