"""Recorded images as values, and their lowerings against the very calls that they stand for."""

import op_programs
import pytest
import torch
from helpers import picture
from op_programs import library, tensor_of
from PIL import Image
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import functional as v1
from torchvision.transforms.v2 import functional as v2

from prefetch.images.model.recorded import PIL, Call, RecordedImage, Unsupported
from prefetch.images.model.source import ImageSource, from_pil
from prefetch.images.ops import geometry
from prefetch.images.run import samples
from prefetch.images.run.execute import run_now
from prefetch.images.run.large_images import shrunk
from prefetch.images.run.originals import Lightener
from prefetch.images.sources.memory import InMemory, snapshot


def recorded(source, *calls):
    image = RecordedImage.of(source if isinstance(source, ImageSource) else snapshot(source), PIL)
    for call in calls:
        image = image.lowered(*call)
    return image


def pixels(image):
    return run_now([tensor_of(image)])[0]


def is_stock(image):
    return torch.equal(pixels(image), samples.replayed(image))


@pytest.fixture(scope="module")
def photo():
    return picture(90, 100).resize((1300, 1100))


class OnDisk(ImageSource):
    """Holds no pixels of its own, as a JPEG that is not decoded yet."""

    def __init__(self, image):
        self.image, self.height, self.width, self.channels = image, image.height, image.width, 3

    def read(self, window):
        return from_pil(self.image, window)


@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_calls_give_the_stock_result_or_stay_within_their_bound(first):
    assert not op_programs.faults({seed: op_programs.program(seed) for seed in range(first, first + 100)})


def test_the_random_calls_reach_every_op_and_filter():
    found = set().union(*map(op_programs.features, op_programs.covering().values()))
    ours = op_programs.OP_NAMES - {"resample"}
    assert {feature[0] for feature in found} >= ours
    assert {feature[1] for feature in found if feature[0] == "view"} == set(range(12))
    assert {feature[1] for feature in found if feature[0] == "padding"} == set(range(6))


@pytest.mark.parametrize("mode", [Mode.NEAREST, Mode.NEAREST_EXACT])
def test_nearest_picks_torchs_pixels_at_the_sizes_of_photos(mode):
    for width in (333, 375, 480, 500, 640, 1023):
        row = recorded(picture(2, width, mode="L"), library(v1.pil_to_tensor))
        for new_width in range(97, 1400, 53):
            assert is_stock(row.lowered(*library(v2.resize, [2, new_width], mode))), (width, new_width)


def test_trimming_frees_memory_and_changes_no_image(photo):
    whole = recorded(photo)
    corners = [whole.lowered(*library(v1.crop, top, 40, 30, 50)) for top in (10, 90)]
    small = [*map(Lightener(corners, 20_000), corners)]
    assert small[0].source is small[1].source
    assert small[0].source.held == 110 * 50 * 3
    assert all(torch.equal(pixels(one), pixels(other)) for one, other in zip(small, corners))
    assert is_stock(small[1].lowered(*library(v1.pad, [9], 0, "reflect")).lowered(*library(v1.resize, [9, 99])))
    assert whole.replay() == photo


def test_a_decoded_photo_is_let_go_once_it_is_shrunk_and_no_step_is_lost(photo):
    image = recorded(photo.convert("L"), library(v1.rgb_to_grayscale, 3), library(v1.hflip), library(v1.resize, [9, 9]))
    image = Lightener([image], 1000)(image)
    assert image.source.held == 9 * 9 * 3
    assert image.replay() == v1.resize(v1.hflip(photo.convert("L").convert("RGB")), [9, 9])


@pytest.mark.parametrize("box", [None, (0.5, 3, 1290.25, 1100)])
@pytest.mark.parametrize("method", [Image.Resampling.NEAREST, Image.Resampling.LANCZOS])
def test_a_photo_on_disk_is_shrunk_before_it_is_sent(photo, method, box):
    turned = (geometry.transpose, Call(Image.Image.transpose, (Image.Transpose.ROTATE_90,), {}))
    resized = (geometry.pillow_resize, Call(Image.Image.resize, ((60, 45), method, box), {}))
    source = OnDisk(photo.transpose(Image.Transpose.TRANSPOSE))
    image = recorded(source, turned, resized, library(v1.center_crop, [50, 50]))
    assert image.source is source
    assert is_stock(image)
    assert type(shrunk([image], None)[0].source) is InMemory


@pytest.mark.parametrize("function", [lambda x: x * x, torch.Tensor.round, lambda x: (x * 3).clamp(0, 2)])
def test_a_resize_does_not_go_ahead_of_a_curve(function):
    curved = recorded(picture(30, 30), library(v1.to_tensor), op_programs.arithmetic(function))
    try:
        image = curved.lowered(*library(v2.resize, [9, 9]))
    except Unsupported:
        assert curved.levels.values.max() > 1
    else:
        assert (pixels(image) - image.replay()).abs().max() < 1e-5


def test_an_image_that_is_alike_keeps_every_other_field():
    image = RecordedImage(*RecordedImage._fields)
    assert image.alike(1, 2, 3, 4) == image._replace(source=1, steps=2, calls=3, parent=4)
