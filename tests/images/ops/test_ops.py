"""Each op against torchvision, on the same draws, at the sizes that people have and at awkward ones."""

import warnings

import pytest
import simulated_gpu
import torch
from helpers import MEAN, STD, Bound, Pictures, both_ways, epochs_of, generator_states, photo, picture
from PIL import Image, ImageFilter
from recipes import (
    BICUBIC,
    ERASINGS,
    FOR_UINT8_ONLY,
    NEAREST_WARPS,
    STAY_ON_CPU_FOR_TENSORS,
    levels_of,
    ops,
    pillow_filters,
)
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images.run import runner

versions = pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])

OPS, PIL_OPS = ops(224), ops(224) | pillow_filters(224)
IMAGES = [picture(*size, seed) for seed, size in enumerate([(224, 224), (301, 297), (37, 52), (1, 1), (700, 2)])]
IMAGES += [picture(129, 257, 9, "L"), picture(60, 43, 10).point(lambda level: level // 16)]
# With some draws these meet a tie, or would magnify an earlier step's rounding, and are then left to torchvision.
SOMETIMES_ON_CPU = {*NEAREST_WARPS, "auto-augment", "autocontrast"}


def each_both_ways(images, recipe, device, **options):
    """(ours, the stock one) for each image that the stock code takes, and why any step stayed on the CPU."""

    def attempt(image):
        try:
            return recipe(image)
        except (
            IndexError,
            RuntimeError,
            TypeError,
            ValueError,
        ) as error:  # Such as a crop that is larger than the image.
            return repr(error)

    dataset = Pictures(attempt, ())
    dataset.images = images
    loader = DataLoader(dataset, len(images), collate_fn=lambda samples: [image for image, _ in samples])
    ((want,),), states = epochs_of(loader), generator_states()
    with CudaPrefetcher(loader, device, offload=True, **options) as prefetcher, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cuda-prefetch.*must run on the CPU")
        ((got,),), plan = epochs_of(prefetcher), prefetcher.plan()
    assert generator_states() == states
    assert [made for made in got if isinstance(made, str)] == [made for made in want if isinstance(made, str)]
    return [pair for pair in zip(got, want) if not isinstance(pair[1], str)], plan


def assert_op_matches(name, version, form, device):
    conversion = version.ToTensor() if form == "float" else version.PILToTensor()
    op = PIL_OPS[name](version)
    recipe = version.Compose([op, conversion] if form == "PIL" else [conversion, op])
    pairs, plan = each_both_ways(IMAGES, recipe, device)
    for got, want in pairs:
        levels = levels_of(name, version is v1, form, want[0].numel())
        assert not Bound(levels, None, form == "float", form != "PIL" and name in NEAREST_WARPS).problem(got, want)
    assert pairs
    assert plan.offloaded
    # The stock code makes the same pixels, so they alone do not show that the op ran.
    assert (form != "PIL" and name in SOMETIMES_ON_CPU) or not each_both_ways(IMAGES[1:2], recipe, "cpu")[1].on_cpu


@versions
@pytest.mark.parametrize("name", PIL_OPS)
def test_an_op_on_pil_images(name, version, device):
    assert_op_matches(name, version, "PIL", device)


@versions
@pytest.mark.parametrize("name", [name for name in OPS if name not in STAY_ON_CPU_FOR_TENSORS])
def test_an_op_on_uint8_tensors(name, version, device):
    if version is v1 and name in BICUBIC:
        recipe = v1.Compose([v1.PILToTensor(), OPS[name](v1), v1.ConvertImageDtype(torch.float32)])
        with pytest.warns(UserWarning, match="no kernel for bicubic"):
            got, want, _ = both_ways(Pictures(recipe), device)
        assert torch.equal(got.cpu(), want)
    else:
        assert_op_matches(name, version, "uint8", device)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "name", [name for name in OPS if name not in STAY_ON_CPU_FOR_TENSORS | BICUBIC | FOR_UINT8_ONLY]
)
def test_an_op_on_float_tensors(name):
    assert_op_matches(name, v2, "float", "cuda")
    if name in ("jitter", "grey-1", "sharpen", "resized-crop", "blur", "affine-bilinear"):
        assert_op_matches(name, v1, "float", "cuda")


@pytest.fixture(scope="module")
def phone_photo(tmp_path_factory):
    photo(3000, 4000).save(path := tmp_path_factory.mktemp("phone") / "photo.jpg", quality=90)
    return path


def test_every_op_after_a_crop_of_twelve_megapixels(phone_photo, device):
    crop = v2.RandomResizedCrop(300, (0.08, 0.2))
    pairs, plan = each_both_ways(
        list(PIL_OPS), lambda name: v2.PILToTensor()(PIL_OPS[name](v2)(crop(Image.open(phone_photo)))), device
    )
    assert len(pairs) == len(PIL_OPS)
    assert not plan.on_cpu
    assert not any(Bound(name == "blur").problem(*pair) for name, pair in zip(PIL_OPS, pairs))


def test_ops_on_all_of_twelve_megapixels(phone_photo, device):
    def recipe(path):
        image = v1.functional.equalize(v1.functional.adjust_contrast(Image.open(path), 0.6))
        image = v1.functional.adjust_brightness(image, 1.2).rotate(3)
        return v1.functional.pil_to_tensor(image.crop((3600, 2700, 4000, 3000)).filter(ImageFilter.BoxBlur(2)))

    ((got, want),), plan = each_both_ways([phone_photo], recipe, device)
    assert not plan.on_cpu
    assert torch.equal(got.cpu(), want)


@versions
@pytest.mark.parametrize("name", ERASINGS)
@pytest.mark.parametrize("erase_first", [False, True])
def test_erasing_is_exact_before_or_after_normalize(name, version, erase_first, device):
    last = [version.Normalize(MEAN, STD), ERASINGS[name](version)][:: -1 if erase_first else 1]
    got, want, plan = both_ways(
        Pictures(version.Compose([version.RandomResizedCrop(224), version.ToTensor(), *last]), repeat=1), device
    )
    assert "RandomErasing" in plan.offloaded
    assert not plan.on_cpu
    assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize(("version", "on_tensors"), [(v1, False), (v1, True), (v2, True)])
def test_colour_changes_on_a_dense_sample_of_all_colours(version, on_tensors, device):
    steps = torch.arange(0, 256, 1 if device == "cuda" and not simulated_gpu.gpu.is_on else 5, dtype=torch.uint8)
    colours = torch.cartesian_prod(steps, steps, steps).T.reshape(3, len(steps) ** 2 // 4, -1)
    steps = [version.PILToTensor(), version.ColorJitter(saturation=0.9, hue=0.5)][:: 1 if on_tensors else -1]
    pairs, plan = each_both_ways([v1.functional.to_pil_image(colours)] * 2, version.Compose(steps), device)
    assert not plan.on_cpu
    assert [Bound().problem(*pair) for pair in pairs] == ["", ""]


def test_a_threshold_is_compared_in_float32_for_tensors(device):
    def recipe(image):
        return v2.functional.solarize(v2.functional.pil_to_tensor(image), 170.000005)  # As AutoAugment draws it.

    ((got, want),), _ = each_both_ways([Image.linear_gradient("L")], recipe, device)
    assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1), (2, 3), (900, 7), (7, 900), (1100, 1300)])
@pytest.mark.parametrize("mode", [v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC])
def test_awkward_sizes(size, mode, device):
    recipe = v1.Compose([v1.RandomHorizontalFlip(), v1.Resize((5, 6), mode), v1.TrivialAugmentWide(), v1.ToTensor()])
    got, want, plan = both_ways(Pictures(recipe, [size], repeat=3), device)
    assert not plan.on_cpu
    assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("seed", range(3))
def test_the_heavy_recipe_on_tensors(seed, device):
    steps = [v2.ToImage(), v2.RandomResizedCrop(224), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.TrivialAugmentWide()]
    recipe = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.RandomErasing(0.1), v2.ToPureTensor()])
    got, want, plan = both_ways(Pictures(recipe, [(375, 500), (333, 250)], repeat=4), device, seed)
    assert not plan.on_cpu
    assert not Bound(outliers=True).problem(got, want)


def test_a_warp_that_lands_between_pixels_everywhere_is_left_to_torchvision(device):
    def recipe(image):
        return v2.functional.affine(v2.functional.pil_to_tensor(image), 0.0, [0, 0], 0.5, [0.0, 0.0])

    with pytest.warns(UserWarning, match="exactly between pixels"):
        got, want, _ = both_ways(Pictures(lambda image: recipe(image).float(), [(224, 224)]), device)
    assert torch.equal(got.cpu(), want)


@pytest.mark.cuda
def test_launches_do_not_grow_with_the_batch(monkeypatch):
    recipe = v1.Compose(
        [v1.RandomResizedCrop(8), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.TrivialAugmentWide(), v1.ToTensor()]
    )
    counts = []

    def count(_, work, packed, host):
        (buffer,) = work.program.buffers
        counts.append(len(work.program.launches) + len(buffer.launches))
        return runner.Images([packed.new_empty(buffer.outputs[0][0].shape)])

    monkeypatch.setattr(runner.ImageRunner, "run", count)
    for batch_size in (256, 1024):
        torch.manual_seed(0)
        dataset = Pictures(recipe, [(9, 9)], repeat=1)
        dataset.images *= batch_size
        list(CudaPrefetcher(DataLoader(dataset, batch_size), "cuda"))
    assert 8 <= counts[0] == counts[1] <= 14
