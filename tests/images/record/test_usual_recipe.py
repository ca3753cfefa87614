"""The quick way through RandomResizedCrop, a flip and conversions, against the unwrapped loader."""

import pytest
import torch
from helpers import MEAN, STD, assert_matches_unwrapped, picture
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1
from torchvision.datasets.folder import default_loader
from torchvision.transforms import v2

pytest.importorskip("prefetch._jpeg")

from prefetch.images.record.torchvision import draws, usual_recipe

# Among them are images that no attempt fits, and ones whose crop needs no resize.
SIZES = [(40, 50), (3, 90), (70, 2), (8, 8), (9, 8), (33, 21), (1, 1)] * 4


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("usual")
    for number, size in enumerate(SIZES):
        picture(*size, number, "L" if number % 5 == 4 else "RGB").save(root / f"{number:02}.jpg")
    return sorted(root.iterdir())


@pytest.fixture
def taken(monkeypatch):
    """An entry for each image that went the quick way."""
    found, apply = [], usual_recipe.Recipe.apply
    monkeypatch.setattr(usual_recipe.Recipe, "apply", lambda *args: found.append(1) or apply(*args))
    return found


class Photos(Dataset):
    def __init__(self, paths, transform, opener=default_loader, before=lambda index: None):
        self.paths, self.transform, self.opener, self.before = paths, transform, opener, before

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        self.before(index)
        return self.transform(self.opener(self.paths[index])), torch.rand(1)


def standard(version=v1, *middle, **crop):
    steps = [version.RandomResizedCrop(8, **crop), version.RandomHorizontalFlip(), *middle]
    return version.Compose([*steps, version.ToTensor(), version.Normalize(list(MEAN), STD)])


def check(dataset, device="cpu"):
    return assert_matches_unwrapped(lambda: DataLoader(dataset, 14), device, epochs=2)


RECIPES = {
    "version 1": standard(),
    "version 2": standard(v2, scale=(0.9, 1), ratio=(1, 1)),
    "bicubic": standard(interpolation=v1.InterpolationMode.BICUBIC, scale=(0.7, 3)),
    "nearest": standard(interpolation=v1.InterpolationMode.NEAREST),
    "no flip": v1.Compose([v1.RandomResizedCrop((5, 9)), v1.PILToTensor()]),
    "images": v2.Compose([*standard(v2).transforms[:2], v2.ToImage(), v2.ToDtype(torch.float32, True)]),
    "pure": v2.Compose([v2.RandomResizedCrop(8), v2.ToImage(), v2.ToPureTensor()]),
    "more in the middle": standard(v1, v1.RandomVerticalFlip(), v1.RandomGrayscale(0.5)),
    "more at the end": v1.Compose([*standard().transforms, v1.RandomErasing(0.5)]),
    "two views": lambda image, recipe=standard(): [recipe(image), recipe(image)],  # noqa: B008
}


@pytest.mark.parametrize("name", RECIPES)
def test_it_gives_the_stock_batches(paths, taken, device, name):
    plan = check(Photos(paths, RECIPES[name]), device)
    assert len(taken) > len(paths)
    assert "RandomResizedCrop" in plan.offloaded


@pytest.mark.filterwarnings("ignore:cuda-prefetch")
@pytest.mark.parametrize("steps", [2, 4])
def test_code_that_reads_the_pixels_afterwards_gets_the_stock_ones(paths, taken, steps):
    recipe = v1.Compose(standard().transforms[:steps])
    read = (lambda image: torch.tensor(list(image.tobytes()))) if steps == 2 else (lambda image: image.cumsum(1))
    check(Photos(paths, lambda image: read(recipe(image))))
    assert taken


def test_grey_files_that_the_dataset_converts_have_an_example_of_their_own(paths, taken):
    check(Photos(paths, standard(), lambda path: Image.open(path).convert("RGB")))
    assert taken


CHANGES = {
    "scale": lambda steps, n: setattr(steps[0], "scale", (0.1 * n + 0.1, 1)),
    "chance": lambda steps, n: setattr(steps[1], "p", n % 2),
    "mean in place": lambda steps, n: steps[3].mean.__setitem__(0, 0.1 * n),
    "another step": lambda steps, n: steps.__setitem__(3, v1.Normalize(0.1 * n, 1)),
    "mean as a tensor": lambda steps, n: setattr(steps[3], "mean", torch.ones(3) if n % 2 else MEAN),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_the_middle_of_a_batch_shows_at_once(paths, taken, change):
    recipe = standard()
    check(Photos(paths, recipe, before=lambda index: index % 7 or CHANGES[change](recipe.transforms, index // 7)))
    assert taken


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
def test_a_ratio_that_is_changed_later_counts_as_it_does_for_the_transform(paths, taken, version):
    recipe = standard(version)
    recipe.transforms[0].ratio = (0.5, 2.0)
    check(Photos(paths, recipe))
    assert taken


def test_hooks_and_patched_methods_run_for_every_sample(paths, taken, monkeypatch):
    recipe, calls = standard(), []
    hook = recipe.transforms[0].register_forward_hook(lambda *_: calls.append(1))
    check(Photos(paths, recipe))
    assert len(calls) == 4 * len(paths)
    hook.remove()
    params = v1.RandomResizedCrop.get_params
    patched = staticmethod(lambda image, *args: (0, 0, 2, 2) if image.width == 21 else params(image, *args))
    monkeypatch.setattr(v1.RandomResizedCrop, "get_params", patched)
    check(Photos(paths, recipe))
    assert not taken


@pytest.mark.fails_a_check
def test_draws_that_differ_from_the_transforms_are_not_used(paths, taken, monkeypatch):
    monkeypatch.setattr(draws.Live, "coin", lambda numbers: 0.0)
    with pytest.warns(UserWarning, match="crops and flips differ") as caught:
        check(Photos(paths, standard()))
    assert sum("differ" in str(warning.message) for warning in caught) == 1
    assert not taken
