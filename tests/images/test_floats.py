"""Steps on float tensors keep their precision, and a step that would magnify a rounding is left to the library."""

import pytest
import torch
from helpers import MEAN, STD, Bound, Pictures, both_ways, epochs_of, picture
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

from prefetch import CudaPrefetcher

BILINEAR = v2.InterpolationMode.BILINEAR


def thin_lines(seed):
    mask = Image.new("L", (400, 320))
    for number in range(9):
        ImageDraw.Draw(mask).line([number * 40, 0, 400 - number * 31 - seed, 320], fill=1, width=2)
    return mask


IMAGES = {
    "mask": [thin_lines(seed) for seed in range(2)],
    "dark": [picture(320, 400, seed).point(lambda level: level // 40) for seed in range(2)],
    "pale": [picture(320, 400, seed).point(lambda level: 245 + level // 40) for seed in range(2)],
}


def unit(image):
    return v1.functional.to_tensor(image)


def resized(image):
    return F.resize(unit(image), [112, 112])


MOVE = {
    "soft labels": lambda image: F.resize(F.pil_to_tensor(image).float(), [224, 224]),
    "heat map": lambda image: F.gaussian_blur(resized(image) * 255, [9, 9], [2.0, 2.0]),
    "rotation": lambda image: F.rotate(resized(image), 17.0, BILINEAR, fill=[0.0]),
    "after a threshold": lambda image: F.resize((unit(image) > 0.002).float(), [100, 90]),
    "after a curve": lambda image: F.resize(unit(image).square(), [100, 90]),
    "after Normalize": lambda image: F.resize(F.normalize(unit(image), MEAN[:1], STD[:1]), [100, 90]),
    "stretched": lambda image: (F.adjust_sharpness(resized(image), 3.0) - 0.001) * 1000,
    "dimmed and raised": lambda image: F.adjust_brightness(F.adjust_brightness(resized(image), 0.01), 90.0),
    "jitter": lambda image: v2.ColorJitter(0.4, 0.9, 0.9, 0.4)(resized(image)),
    "autocontrast first": lambda image: F.resize(F.autocontrast(unit(image)), [100, 90]),
    "after a PIL resize": lambda image: F.adjust_contrast(unit(image.resize((99, 80))), 5.0),
    "padded and erased": lambda image: v2.RandomErasing(1)(F.pad(resized(image) * 2 - 1, [3], 0.123)),
    "float64": lambda image: F.resize(unit(image).double(), [100, 90]),
    "cast last": lambda image: resized(image).half(),
}
STAY = {
    "threshold": lambda image: (resized(image) > 0).float(),
    "autocontrast": lambda image: F.autocontrast(resized(image)),
    "equalize": lambda image: F.equalize(resized(image)),
    "rounding": lambda image: F.resize(F.pil_to_tensor(image).float(), [99, 99]).round(),
    "posterize": lambda image: F.posterize(resized(image), 8),
    "to bytes": lambda image: resized(image).mul(255).byte().float(),
    "half precision": lambda image: F.resize(unit(image).half(), [99, 99]),
    "version 1, threshold": lambda image: (v1.functional.resize(F.pil_to_tensor(image), [99, 99]) > 0).float(),
    "version 1, autocontrast": lambda image: F.autocontrast(
        v1.functional.resize(F.pil_to_tensor(image), [99, 99]) / 255
    ),
    "warp, equalize": lambda image: F.equalize(F.rotate(F.pil_to_tensor(image), 17.0, BILINEAR)).float(),
}


def dataset_of(kind, recipe):
    dataset = Pictures(recipe, ())
    dataset.images = IMAGES[kind]
    return dataset


@pytest.mark.parametrize("kind", IMAGES)
@pytest.mark.parametrize("recipe", MOVE)
def test_the_bound_holds_in_each_finished_images_own_range(recipe, kind, device):
    got, want, plan = both_ways(dataset_of(kind, MOVE[recipe]), device)
    assert plan.offloaded
    assert not plan.on_cpu
    assert not Bound(in_floats=True).problem(got, want)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", IMAGES)
@pytest.mark.parametrize("recipe", STAY)
def test_a_step_that_would_magnify_a_rounding_stays_on_the_cpu_and_says_so(recipe, kind):
    loader = DataLoader(dataset_of(kind, STAY[recipe]), 2)
    with pytest.warns(UserWarning, match="on the CPU, because .*(would magnify|is not linear|half precision)"):
        ((got, _),) = CudaPrefetcher(loader, "cuda", offload=True)
    assert torch.equal(got.cpu(), next(iter(loader))[0])


@pytest.mark.cuda
def test_a_masks_background_stays_zero_and_its_mass_is_kept():
    got, want, _ = both_ways(dataset_of("mask", MOVE["soft labels"]), "cuda")
    assert torch.equal(got.cpu() > 1e-4, want > 1e-4)
    assert not got.cpu()[want == 0].gt(1e-6).any()
    assert got.sum().item() == pytest.approx(want.sum().item(), 1e-5)


@pytest.mark.parametrize("flips_after", [False, True])
@pytest.mark.parametrize("side", [112, 160, 224])
def test_version_1_rounds_a_resize_of_uint8_only_once(side, flips_after, device):
    """Rounded after each pass, such a mask would gain a fifth of its mass."""
    steps = [v1.PILToTensor(), v1.Resize((side, side)), *[v1.RandomInvert(1)] * flips_after, torch.Tensor.float]
    got, want, plan = both_ways(dataset_of("mask", v1.Compose(steps)), device)
    assert not plan.on_cpu
    assert not Bound(outliers=True).problem(got, want)
    assert abs((got.cpu() - want).sum()) <= 3


@pytest.mark.cuda
def test_a_threshold_after_version_2s_resize_of_uint8_moves_and_is_exact():
    got, want, plan = both_ways(
        dataset_of("mask", lambda image: F.resize(F.pil_to_tensor(image), [99, 99]) > 0), "cuda"
    )
    assert not plan.on_cpu
    assert torch.equal(got.cpu(), want)


@pytest.mark.cuda
@pytest.mark.parametrize("cache", ["host", "device"])
def test_batches_that_are_drawn_at_once_keep_their_precision(tmp_path, cache):
    (tmp_path / "dark").mkdir()
    for number, image in enumerate(IMAGES["dark"] * 2):
        image.save(tmp_path / "dark" / f"{number}.png")
    loader = DataLoader(ImageFolder(tmp_path, v1.Compose([v1.ToTensor(), v1.RandomResizedCrop(64)])), 4)
    with CudaPrefetcher(loader, "cuda", cache=cache) as prefetcher:
        for ((got, _),), ((want, _),) in zip(epochs_of(prefetcher, 3), epochs_of(loader, 3)):
            assert not Bound(in_floats=True).problem(got, want)
