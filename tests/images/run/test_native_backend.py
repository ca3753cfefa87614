"""With no GPU the workers finish the batch in C++, and it is the stock batch bit for bit."""

import platform
import random
import warnings

import numpy as np
import pytest
import torch
from helpers import assert_matches_unwrapped, assert_same, epochs_of, picture
from PIL import Image, ImageFilter
from recipes import ERASINGS, OPS
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from prefetch import CudaPrefetcher, _triton
from prefetch.images.model.recorded import PIL, Call, RecordedImage
from prefetch.images.model.view import View, Window
from prefetch.images.ops import box_blur, colour, geometry
from prefetch.images.run import canvas, canvas_check
from prefetch.images.run.stock import stock_result
from prefetch.images.sources.jpeg import has_window_decoder
from prefetch.images.sources.memory import InMemory

pytestmark = [
    pytest.mark.skipif(not canvas.is_built(), reason="built without prefetch._pixels"),
    pytest.mark.filterwarnings("error:cuda-prefetch"),
]
NORMALIZE = v1.Normalize((0.5, 0.4, 0.3), (0.2, 0.3, 0.4))


def standard(size=24):
    return v1.Compose([v1.RandomResizedCrop(size), v1.RandomHorizontalFlip(), v1.ToTensor(), NORMALIZE])


def noise(height, width, mode="RGB", seed=0):
    return Image.frombytes(mode, (width, height), random.Random(seed).randbytes(height * width * len(mode)))


class Images(torch.utils.data.Dataset):
    def __init__(self, transform, mode="RGB", count=6):
        self.images = [(noise if n % 2 else picture)(36, 45, seed=n, mode=mode) for n in range(count)]
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index


@pytest.fixture
def drawn(monkeypatch):
    """The recorded images that went through the canvas in this process."""
    images, draw = [], canvas.draw
    monkeypatch.setattr(canvas, "draw", lambda *args: (images.append(args[1]), draw(*args)))
    return images


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr("prefetch.images.record.recorder.FEWEST_PIXELS_ON_CPU", 0)


@pytest.fixture(params=[True, False], ids=["vectors", "plain"])
def either_path(request, monkeypatch):
    monkeypatch.setattr(canvas, "new_canvas", lambda: canvas._pixels.Canvas(request.param))


def recorded(image, *calls):
    result = RecordedImage.of(InMemory(np.atleast_3d(np.array(image))), PIL)
    for lowering, function, *args in calls:
        result = result.lowered(lowering, Call(function, tuple(args), {}))
    return result


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("name", OPS)
def test_every_op_on_pil_images_is_exact(name, mode, drawn):
    for version, to_tensor in ((v1, v1.ToTensor()), (v2, v2.PILToTensor())):
        # The resize starts the recording. Before that, plan() lists a step that skips a sample as on the CPU.
        dataset = Images(version.Compose([version.Resize((37, 46)), OPS[name](version), to_tensor]), mode)
        plan = assert_matches_unwrapped(lambda dataset=dataset: DataLoader(dataset))
        assert name == "blur" or not plan.on_cpu
    assert name == "blur" or len(drawn) == 12


@pytest.mark.parametrize("name", [name for name in OPS if name not in ("rotate-bicubic",)])
def test_auto_changes_no_bit_of_a_tensor_recipe_either(name):
    floats = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    for first in (
        (v2.ToImage(),) if name in ("solarize", "order") else (v2.ToImage(), floats)
    ):  # Their levels are to 255.
        dataset = Images(v2.Compose([v2.RandomHorizontalFlip(), first, OPS[name](v2)]), count=4)
        assert_matches_unwrapped(lambda dataset=dataset: DataLoader(dataset))


@pytest.mark.parametrize("name", ERASINGS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_batch_is_written_in_its_final_dtype_and_layout(name, dtype, layout, drawn):
    loader = DataLoader(Images(v1.Compose([standard(), ERASINGS[name](v1)])), 3)
    want = [[images.to(dtype), labels] for images, labels in epochs_of(loader)[0]]
    with CudaPrefetcher(loader, "cpu", dtype=dtype, memory_format=layout) as prefetcher:
        got = epochs_of(prefetcher)[0]
    assert len(drawn) == 6
    for (images, _), (stock, _) in zip(got, want, strict=True):
        assert images.dtype == dtype and images.is_contiguous(memory_format=layout) and torch.equal(images, stock)


def test_mixing_comes_before_the_cast(drawn):
    mix = v2.RandomChoice([v2.MixUp(num_classes=6), v2.CutMix(num_classes=6)])
    loader = DataLoader(Images(standard()), 3, collate_fn=lambda samples: mix(*default_collate(samples)))
    want = [[[images.half(), labels] for images, labels in epoch] for epoch in epochs_of(loader, 4)]
    with CudaPrefetcher(loader, "cpu", dtype=torch.float16) as prefetcher:
        assert_same([[list(batch) for batch in epoch] for epoch in epochs_of(prefetcher, 4)], want)
    assert len(drawn) == 24


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"cache": "host"}, {"cache": "device"}])
def test_files_by_default_options(folder, workers, options):
    dataset = ImageFolder(folder, standard())
    plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 8, True, num_workers=workers), epochs=3, **options)
    assert plan.offloaded == ["RandomResizedCrop", "RandomHorizontalFlip", "ToTensor", "Normalize"]


def test_a_step_that_only_torchvision_gives_exactly_follows_the_native_ones(drawn):
    dataset = Images(v1.Compose([v1.RandomResizedCrop(24), v1.ColorJitter(0.4), v1.GaussianBlur(5), v1.ToTensor()]))
    plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 3))
    assert [len(image.steps) for image in drawn] == [2] * 6
    assert "GaussianBlur" in plan.on_cpu


def test_a_transform_that_holds_others_back_brings_no_warning_on_the_cpu():
    dataset = Images(v1.Compose([v1.RandomResizedCrop(24), v1.ToTensor(), lambda image: image.sort().values]))
    assert_matches_unwrapped(lambda: DataLoader(dataset, 3))


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_any_size_filter_box_and_turn(mode, drawn):
    draws = random.Random(0)
    for number in range(400):
        height, width, *size = (draws.randint(1, draws.choice([2, 20, 140])) for _ in range(4))
        left, top = draws.uniform(0, width - 0.5), draws.uniform(0, height - 0.5)
        box = (left, top, draws.uniform(left + 0.25, width), draws.uniform(top + 0.25, height))
        image = recorded(
            noise(height, width, mode, number),
            (geometry.pillow_resize, Image.Image.resize, size, number % 6, box if number % 5 == 0 else None),
            (geometry.transpose, Image.Image.transpose, number % 7),
            (box_blur.pillow_filter, Image.Image.filter, ImageFilter.GaussianBlur((number % 3 * 0.7, number % 4 * 9))),
        )
        assert stock_result(image) == image.replay()
    assert len(drawn) == 400


@pytest.mark.usefixtures("either_path")
def test_the_hue_of_a_million_colours():
    image = recorded(noise(1000, 1000), (colour.hue, v1.functional.adjust_hue, -0.31))
    assert canvas.can_draw(image)
    assert stock_result(image) == image.replay()


TENSOR_COLOURS = {
    "brightness": lambda F, x: F.adjust_brightness(x, 1.37),
    "brightness by a whole number": lambda F, x: F.adjust_brightness(x, 2),
    "saturation": lambda F, x: F.adjust_saturation(x, 0.61),
    "hue": lambda F, x: F.adjust_hue(F.adjust_hue(x, -0.08), 0.5),
    "contrast": lambda F, x: F.adjust_contrast(x, 1.21),
    "grey": lambda F, x: F.adjust_contrast(F.rgb_to_grayscale(x), 0.7),
    "autocontrast": lambda F, x: F.autocontrast(F.adjust_brightness(x, 0.63)),
}


@pytest.mark.usefixtures("either_path")
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("version", [v1.functional, v2.functional], ids=["v1", "v2"])
@pytest.mark.parametrize("name", TENSOR_COLOURS)
def test_the_colours_of_tensors_are_torchvisions(name, version, mode, drawn):
    dataset = Images(lambda image: TENSOR_COLOURS[name](version, v1.functional.pil_to_tensor(image.convert("RGB"))))
    dataset.images = [noise(250, 260, mode, seed) for seed in range(2)]
    assert_matches_unwrapped(lambda: DataLoader(dataset, 2))
    # Where this build of torch rounds otherwise, it does the work itself.
    assert len(drawn) >= 2 * (platform.machine() == "x86_64")
    assert platform.machine() != "x86_64" or all(image.form != PIL for image in drawn[-2:])


@pytest.mark.skipif(not has_window_decoder(), reason="built without libjpeg-turbo")
def test_a_large_photo_is_resized_from_its_window(tmp_path, drawn):
    (tmp_path / "a").mkdir()
    picture(1300, 1700).save(tmp_path / "a" / "0.jpg")
    dataset = ImageFolder(tmp_path, v1.Compose([v1.Resize(40), v1.CenterCrop(32), v1.ToTensor()]))
    assert_matches_unwrapped(lambda: DataLoader(dataset))
    assert [image.first_view.rows.length for image in drawn] == [
        1300,
        32,
    ]  # Shrunk when its sample ends, and then stored.


@pytest.mark.fails_a_check
def test_an_op_that_disagrees_with_the_installed_pillow_is_left_to_it(monkeypatch, drawn):
    assert not any(canvas_check.fault_of(op, canvas.new_canvas()) for op in canvas_check._CHECKS)
    ours, pillows = canvas_check._CHECKS["resize"][0]
    monkeypatch.setitem(canvas_check._CHECKS, "resize", [(ours, lambda image: pillows(image).point(lambda v: v | 1))])
    canvas._is_trusted.cache_clear()
    try:
        with pytest.warns(UserWarning, match="Pillow rounds otherwise.*resize"):
            assert_matches_unwrapped(lambda: DataLoader(Images(standard()), 3))
    finally:
        canvas._is_trusted.cache_clear()
    assert not any(image.first_view.method for image in drawn)


@pytest.mark.parametrize("options", [{}, {"offload": True}, {"cache": "host", "offload": True}])
def test_without_the_extension_the_batches_are_the_same(folder, monkeypatch, options):
    monkeypatch.setattr(canvas, "_pixels", None)
    monkeypatch.setattr(canvas, "_is_trusted", canvas._is_trusted.__wrapped__)
    assert_matches_unwrapped(lambda: DataLoader(ImageFolder(folder, standard()), 8), epochs=2, **options)


@pytest.mark.cuda
@pytest.mark.parametrize("options", [{}, {"cache": "device"}, {"decode": "gpu"}])
def test_a_gpu_without_triton_gets_finished_batches_and_one_warning(folder, monkeypatch, options):
    monkeypatch.setattr(_triton, "why_not", lambda device: "no compiler")
    dataset = ImageFolder(folder, standard())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 8, num_workers=1), "cuda", 2, **options)
    assert sum("no compiler" in str(warning.message) for warning in caught) == 1
    assert "native" in str(plan) and "Triton" not in str(plan)


def test_another_device_gets_finished_batches(drawn):
    with CudaPrefetcher(DataLoader(Images(standard()), 3), "meta", dtype=torch.bfloat16) as prefetcher:
        assert [(images.device.type, images.dtype) for images, _ in prefetcher] == [("meta", torch.bfloat16)] * 2
    assert len(drawn) == 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.sharpen(1), "no image"),
        (lambda c: c.load(np.zeros((4, 4, 2), np.uint8), 0, 0, View.whole(4, 4)), "x 1 or 3"),
        (lambda c: c.load(np.zeros((4, 4, 3), np.uint8), 1, 0, View.whole(4, 4)), "outside the window"),
        (lambda c: c.load(np.zeros((4, 4, 3), np.uint8), 0, 0, View.whole(4, 4)._replace(method=11)), "no such kind"),
    ],
)
def test_the_canvas_refuses_what_it_cannot_do(call, message):
    with pytest.raises(ValueError, match=message):
        call(canvas.new_canvas())


def test_the_canvas_writes_only_a_target_of_its_size():
    surface = canvas.new_canvas()
    canvas.load(surface, np.zeros((4, 4, 3), np.uint8)[:, ::-1], Window(0, 0, 4, 4), View.whole(4, 4))
    with pytest.raises(ValueError, match="height"):
        surface.store(np.zeros((3, 256), np.uint8), np.zeros((3, 4, 3), np.uint8))
    with pytest.raises(ValueError, match="256"):
        surface.store(np.zeros((3, 256), np.uint8), np.zeros((3, 4, 4), np.float32))
