"""A shortcut runs only while all that it skips is the libraries' own."""

import builtins
import contextlib
import functools
import gzip
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_matches_unwrapped, assert_same, epochs_of, picture
from meddling import MEDDLING, OF_THE_LOADER, marked, wrapping
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch._stock_code import is_foreign
from prefetch.images.record.torchvision import usual_recipe, whole_batches
from prefetch.images.sources.files import Files

pytestmark = pytest.mark.filterwarnings("ignore:cuda-prefetch.*(on the CPU|workers)")


def usual(t=v1, *more):
    return t.Compose([t.RandomResizedCrop(12), t.RandomHorizontalFlip(), *more, t.ToTensor(), t.Normalize(MEAN, STD)])


def cifar():
    dataset = datasets.CIFAR10.__new__(datasets.CIFAR10)
    dataset.data, dataset.targets = np.stack([picture(32, 32, seed) for seed in range(24)]), list(range(24))
    dataset.transform, dataset.target_transform = usual(), None
    return dataset


def _opened(path):
    return Image.open(path).convert("RGB")


_COLOURS = (v1.ColorJitter(0.4, 0.4, 0.4, 0.1), v1.RandomSolarize(99))
# Between them these take every shortcut.
SETUPS = {
    "usual": (lambda folder: datasets.ImageFolder(folder, usual()), {}),
    "version 2": (lambda folder: datasets.ImageFolder(folder, usual(v2)), {}),
    "colours": (lambda folder: datasets.ImageFolder(folder, usual(v1, *_COLOURS)), {}),
    "cached": (lambda folder: datasets.ImageFolder(folder, usual()), {"cache": "host"}),
    "opened and cached": (lambda folder: datasets.ImageFolder(folder, usual(), loader=_opened), {"cache": "host"}),
    "arrays": (lambda folder: cifar(), {"cache": "host"}),
}


@pytest.mark.parametrize("name", MEDDLING)
def test_what_a_script_has_changed_is_never_skipped(folder, name):
    """The change comes after an epoch in which the shortcuts were checked and the cache was filled, and goes again."""
    shows = False
    for make, options in SETUPS.values():
        loader = DataLoader(make(folder), 24, shuffle=True)
        with CudaPrefetcher(loader, "cpu", **options) as wrapped:
            before = epochs_of(loader)
            assert_same(epochs_of(wrapped), before)
            with MEDDLING[name](loader.dataset.transform):
                want = epochs_of(loader)
                assert_same(epochs_of(wrapped), want)
            assert_same(epochs_of(wrapped), before)
        shows |= not torch.equal(want[0][0][0], before[0][0][0])
    assert shows


@pytest.mark.parametrize("name", ["Image.open", "Image.resize", "to_tensor", "a hook on all modules"])
def test_a_change_from_before_the_first_batch_holds_in_workers(folder, device, name):
    dataset = datasets.ImageFolder(folder, usual())
    with MEDDLING[name](dataset.transform):
        assert_matches_unwrapped(lambda: DataLoader(dataset, 8, num_workers=1), device, epochs=2)


@pytest.mark.parametrize(
    "name",
    [
        "Image.open",
        "Image.crop",
        "a flip's forward",
        "the normalize of tensors",
        "a hook on a transform",
        "a method of one transform",
    ],
)
def test_a_change_in_the_middle_of_a_batch_holds_from_the_next_sample(folder, name):
    class Importing(datasets.ImageFolder):
        def __getitem__(self, index):
            if index == 9:
                stack.enter_context(MEDDLING[name](self.transform))
            return super().__getitem__(index)

    results = []
    for wrap in (iter, functools.partial(CudaPrefetcher, device="cpu")):
        with contextlib.ExitStack() as stack:
            torch.manual_seed(0)
            results.append(list(wrap(DataLoader(Importing(folder, usual()), 24))))
    assert_same(*results)


@pytest.fixture
def taken(monkeypatch):
    """The names of the shortcuts that ran."""
    found = set()

    def note(name, owner, method):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *args: found.add(name) or original(*args))

    note("loader", Files, "as_rgb")
    note("recipe", usual_recipe.Recipe, "apply")
    note("whole batch", whole_batches, "WholeBatch")
    return found


def _plugin(transform):
    """As pillow-heif registers."""
    return mock.patch.dict(Image.OPEN, HEIF=(lambda *_: None, lambda start: start[4:8] == b"ftyp"))


@pytest.mark.parametrize(
    ("start", "left"),
    [
        (lambda transform: contextlib.nullcontext(), {"loader", "recipe", "whole batch"}),
        (_plugin, {"loader", "recipe", "whole batch"}),
        (wrapping(warnings, "warn"), {"loader", "recipe", "whole batch"}),
        (wrapping(builtins, "__import__", lambda module: module), {"loader", "recipe", "whole batch"}),
        (wrapping(Image, "open", lambda image: image), {"recipe"}),
        (MEDDLING["a hook on a transform"], {"loader"}),
    ],
    ids=["nothing", "a plugin", "warnings", "import", "Image.open", "a hook"],
)
def test_only_the_shortcuts_that_would_skip_a_change_give_way(folder, taken, start, left):
    dataset = datasets.ImageFolder(folder, usual())
    with start(dataset.transform):
        plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 24), epochs=3, cache="host")
    assert taken == left
    assert "Normalize" in plan.offloaded or "recipe" not in left


@pytest.mark.cuda
def test_work_that_stays_on_the_cpu_names_what_was_replaced(folder):
    dataset = datasets.ImageFolder(folder, usual(v1, v1.RandomSolarize(99, 1)))
    with (
        MEDDLING["ImageOps._lut"](None),
        pytest.warns(UserWarning, match=r"PIL\.ImageOps\._lut \(meddling\.py:\d+\) is replaced"),
    ):
        assert_matches_unwrapped(lambda: DataLoader(dataset, 8, num_workers=1), "cuda")


@pytest.mark.parametrize("name", OF_THE_LOADER)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_to_torchs_own_loading_holds(folder, name, workers):
    rows = TensorDataset(torch.arange(240).view(10, 2, 3, 4))
    for dataset in (datasets.ImageFolder(folder, usual()), rows):
        before = epochs_of(DataLoader(dataset, 5, shuffle=True, num_workers=workers))
        with OF_THE_LOADER[name](None):
            make = functools.partial(DataLoader, dataset, 5, shuffle=True, num_workers=workers)
            assert_matches_unwrapped(make)
            assert not torch.equal(epochs_of(make())[0][0][0], before[0][0][0])


@pytest.mark.parametrize(
    "start",
    [
        wrapping(TensorDataset, "__getitem__"),
        wrapping(Subset, "__getitems__"),
        MEDDLING["the collate of tensors"],
    ],
)
def test_rows_are_not_gathered_past_a_change(start):
    loader = DataLoader(Subset(TensorDataset(torch.arange(240).view(10, 2, 3, 4)), range(8)), 4)
    before = epochs_of(loader)
    assert "gather" in str(assert_matches_unwrapped(lambda: loader))
    with start(None):
        assert "gather" not in str(assert_matches_unwrapped(lambda: loader))
        assert not torch.equal(epochs_of(loader)[0][0][0], before[0][0][0])


def test_another_of_pythons_functions_is_no_built_in(folder, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "0.jpg").write_bytes(gzip.compress(next(folder.rglob("*.jpg")).read_bytes()))
    with mock.patch.object(datasets.folder, "open", gzip.open, create=True):
        assert_matches_unwrapped(lambda: DataLoader(datasets.ImageFolder(tmp_path, usual())))


def test_every_kind_of_wrapper_is_foreign():
    resize = Image.Image.resize
    wrappers = [
        functools.wraps(resize)(lambda *args: marked(resize(*args))),
        functools.partial(resize, resample=0),
        functools.partialmethod(resize, resample=0).__get__(None, Image.Image),
        functools.lru_cache(marked),
        mock.Mock(wraps=resize),
        torch.no_grad()(marked),
        property(marked),
        type("Mine", (Image.Image,), {}),
    ]
    assert all(map(is_foreign, wrappers))
    assert not any(map(is_foreign, [resize, open, torch.rand, np.array, np.add, torch.Tensor.to, v1.Normalize]))


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["HorizontalFlip.apply", "BasicTransform.__call__", "Compose.__call__"])
def test_a_change_to_albumentations_holds(name):
    A = pytest.importorskip("albumentations")

    def turned(value):
        if isinstance(value, dict):
            return {**value, "image": turned(value["image"])}
        return value[::-1].copy() if isinstance(value, np.ndarray) else marked(value)

    def make():
        recipe = A.Compose([A.RandomCrop(20, 20), A.HorizontalFlip(1), A.ToTensorV2()], seed=0)
        return DataLoader(Pictures(lambda image: recipe(image=np.array(image))["image"]), 4)

    assert "HorizontalFlip" in assert_matches_unwrapped(make, "cuda").offloaded
    before, (kind, method) = epochs_of(make()), name.split(".")
    with wrapping(getattr(A, kind), method, turned)(None):
        assert_matches_unwrapped(make, "cuda")
        assert not torch.equal(epochs_of(make())[0][0][0], before[0][0][0])
