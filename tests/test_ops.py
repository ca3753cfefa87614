"""Each op against torchvision, on the same draws."""

import pytest
import simulated_gpu
import torch
from helpers import MEAN, STD, Pictures, both_ways, difference
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from recipes import ERASINGS, ONE_SIZE, OPS, PILLOW_FILTERS
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images import runner
from prefetch.images.backends import choice
from prefetch.images.backends.reference import ReferenceBackend

versions = pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])

# torchvision's tensor code works out positions in float32, so at a tie it may take the neighbouring
# pixel; and a threshold turns one level of difference into many.
TIES_AND_THRESHOLDS = {"perspective-nearest", "rand-augment", "trivial-augment", "auto-augment"}
STAY_ON_CPU_FOR_TENSORS = {"rotate-bicubic", "rotate-expand", "rotate-quarter"}


def assert_all_moved(plan):
    """The stock code makes the same pixels, so they alone do not show that the ops ran."""
    assert plan.offloaded
    assert not plan.on_cpu


@versions
@pytest.mark.parametrize("name", OPS | PILLOW_FILTERS)
def test_an_op_on_pil_images_gives_pillows_pixels(name, version, device):
    recipe = version.Compose([(OPS | PILLOW_FILTERS)[name](version), version.PILToTensor()])
    for mode in ("RGB", "L") if name != "choice" else ("RGB",):
        got, want, plan = both_ways(Pictures(recipe, ONE_SIZE, mode, 4), device)
        assert_all_moved(plan)
        assert difference(got, want).max() <= (name == "blur")


@versions
@pytest.mark.parametrize("name", [name for name in OPS if name not in STAY_ON_CPU_FOR_TENSORS])
def test_an_op_on_tensors_is_within_two_levels(name, version, device):
    recipe = version.Compose([version.PILToTensor(), OPS[name](version), version.ConvertImageDtype(torch.float32)])
    if version is v1 and "bicubic" in name:
        with pytest.warns(UserWarning, match="no kernel for bicubic"):
            got, want, plan = both_ways(Pictures(recipe, ONE_SIZE), device)
        assert torch.equal(got.cpu(), want)
        return
    got, want, plan = both_ways(Pictures(recipe, ONE_SIZE, repeat=4), device)
    assert not plan.on_cpu
    wrong = (difference(got, want) > 2.001).float().mean()
    assert wrong <= (0.005 if name in TIES_AND_THRESHOLDS else 0)


@versions
@pytest.mark.parametrize("name", ERASINGS)
@pytest.mark.parametrize("erase_first", [False, True])
def test_erasing_is_exact_before_or_after_normalize(name, version, erase_first, device):
    last = [version.Normalize(MEAN, STD), ERASINGS[name](version)][:: -1 if erase_first else 1]
    got, want, plan = both_ways(
        Pictures(version.Compose([version.RandomResizedCrop(20), version.ToTensor(), *last])), device
    )
    assert "RandomErasing" in plan.offloaded
    assert not plan.on_cpu
    assert torch.equal(got.cpu(), want)


def test_hue_matches_pillow_on_a_dense_sample_of_all_colours(device):
    steps = torch.arange(0, 256, 1 if device == "cuda" and not simulated_gpu.gpu.is_on else 5, dtype=torch.uint8)
    colours = torch.cartesian_prod(steps, steps, steps).T.reshape(3, len(steps) ** 2 // 4, -1)
    dataset = Pictures(v1.Compose([v1.ColorJitter(hue=0.5), v1.PILToTensor()]), ())
    dataset.images = [v1.functional.to_pil_image(colours)] * 2
    got, want, plan = both_ways(dataset, device)
    assert_all_moved(plan)
    assert torch.equal(got.cpu(), want)


@pytest.mark.parametrize("size", [(1, 1), (1, 40), (40, 1), (2, 3), (900, 7), (7, 900), (1100, 1300)])
@pytest.mark.parametrize("mode", [v1.InterpolationMode.BILINEAR, v1.InterpolationMode.BICUBIC])
def test_awkward_sizes(size, mode, device, monkeypatch):
    if simulated_gpu.gpu.is_on:  # Hundreds of taps take Triton's interpreter a minute.
        monkeypatch.setattr(choice, "backend_for", lambda device: ReferenceBackend())
    recipe = v1.Compose([v1.RandomHorizontalFlip(), v1.Resize((5, 6), mode), v1.TrivialAugmentWide(), v1.ToTensor()])
    got, want, plan = both_ways(Pictures(recipe, [size], repeat=3), device)
    assert not plan.on_cpu
    assert torch.equal(got.cpu(), want)


@versions
@pytest.mark.parametrize(
    "name",
    [
        *("brightness", "contrast", "saturation", "hue", "jitter", "grey-3", "blur", "invert", "sharpen"),
        *("affine-bilinear", "crop-reflect"),
    ],
)
def test_an_op_after_the_conversion_to_float_is_within_two_levels(name, version, device):
    got, want, plan = both_ways(Pictures(version.Compose([version.ToTensor(), OPS[name](version)]), ONE_SIZE), device)
    assert_all_moved(plan)
    assert difference(got, want).max() <= 2 * (4 if name == "jitter" else 1)  # ColorJitter is four ops.
    assert abs((got.cpu() - want).mean()) * 255 < 0.2


def test_geometry_after_to_tensor(device):
    recipe = v1.Compose([v1.ToTensor(), v1.Resize(30), v1.RandomCrop(25), v1.RandomHorizontalFlip()])
    got, want, plan = both_ways(Pictures(recipe), device)
    assert not plan.on_cpu
    assert difference(got, want).max() <= 1.001


@settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(
    names=st.lists(st.sampled_from([name for name in OPS if name not in ("grey-1", "blur")]), max_size=4),
    sizes=st.lists(st.tuples(st.integers(30, 70), st.integers(30, 70)), min_size=1, max_size=3),
    seed=st.integers(0, 999),
    is_v2=st.booleans(),
)
def test_any_order_of_ops_on_any_sizes(device, names, sizes, seed, is_v2):
    version = v2 if is_v2 else v1
    steps = [step for name in names for step in (OPS[name](version), version.Resize((34, 36)))]
    recipe = version.Compose([*steps, version.RandomResizedCrop(20), version.ToTensor(), version.Normalize(MEAN, STD)])
    got, want, plan = both_ways(Pictures(recipe, sizes), device, seed)
    assert_all_moved(plan)
    assert torch.equal(got.cpu(), want)


def test_the_heavy_recipe_on_tensors_is_close(device):
    steps = [v2.ToImage(), v2.RandomResizedCrop(32), v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.TrivialAugmentWide()]
    recipe = v2.Compose([*steps, v2.ToDtype(torch.float32, scale=True), v2.RandomErasing(0.1), v2.ToPureTensor()])
    got, want, plan = both_ways(Pictures(recipe, repeat=16), device)
    assert not plan.on_cpu
    assert difference(got, want).mean() < 0.1


@pytest.mark.cuda
def test_launches_do_not_grow_with_the_batch(monkeypatch):
    recipe = v1.Compose(
        [v1.RandomResizedCrop(8), v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.TrivialAugmentWide(), v1.ToTensor()]
    )
    counts = []

    def count(_, work, packed, host, restyled):
        (buffer,) = work.program.buffers
        counts.append(len(work.program.launches) + len(buffer.launches))
        return runner.Images([packed.new_empty(buffer.members[0].output.shape)])

    monkeypatch.setattr(runner.ImageRunner, "run", count)
    for batch_size in (256, 1024):
        torch.manual_seed(0)
        dataset = Pictures(recipe, [(9, 9)], repeat=1)
        dataset.images *= batch_size
        list(CudaPrefetcher(DataLoader(dataset, batch_size), "cuda"))
    assert 8 <= counts[0] == counts[1] <= 14
