"""Other versions and builds of the libraries. `.ci/stacks` installs the real ones, and runs these on each."""

import functools
import importlib.util
import os
import pickle
import re
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from helpers import MEAN, ROOT, STD, assert_matches_unwrapped, assert_same, picture
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import CudaPrefetcher

os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", ALBUMENTATIONS_NO_TELEMETRY="1", ALBUMENTATIONS_OFFLINE="1")

RECIPE = v1.Compose([v1.RandomResizedCrop(32), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(MEAN, STD)])


def run(script, cwd="/"):
    """Outside the checkout, whose extensions may be for another Python."""
    result = subprocess.run([sys.executable, *script], capture_output=True, text=True, cwd=cwd)
    assert result.returncode == 0, result.stderr
    return result


def test_any_pillow_gives_the_stock_batches(folder, device, request):
    is_simd = "post" in Image.__version__
    assert is_simd == (os.environ.get("STACK") == "pillow-simd")
    if is_simd:
        request.node.add_marker(pytest.mark.fails_a_check)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        dataset = datasets.ImageFolder(folder, RECIPE)
        assert_matches_unwrapped(lambda: DataLoader(dataset, 8, num_workers=2), device, epochs=2)
    assert sum("cuda-prefetch" in str(warning.message) for warning in caught) == is_simd


def library_named(name):
    """In its own stack of .ci/stacks, one that cannot be imported fails the test."""
    is_installed = os.environ.get("STACK", "").startswith(name.partition(".")[0])
    return importlib.import_module(name) if is_installed else pytest.importorskip(name)


class Augmented(Dataset):
    def __init__(self, bare=False, **options):
        library = library_named("albumentations")
        tensors = importlib.import_module("albumentations.pytorch")
        flips = library.OneOf([library.HorizontalFlip(), library.VerticalFlip()])
        self.first = library.RandomCrop(40, 40) if bare else None
        self.transform = library.Compose([library.RandomCrop(16, 16), flips, tensors.ToTensorV2()], **options)
        self.image = np.array(picture(64, 64))

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return self.transform(image=self.first(image=self.image)["image"] if self.first else self.image)["image"]


@pytest.mark.parametrize("workers", [0, 2])
def test_any_albumentations_gives_the_stock_batches(device, workers):
    version = library_named("albumentations").__version__
    options = {} if version.startswith(("1.3", "1.4.20")) else {"seed": 1}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan = assert_matches_unwrapped(lambda: DataLoader(Augmented(**options), 4, num_workers=workers), device, 2)
    assert bool(plan.offloaded) == (device == "cuda" and version == "2.0.8")
    said = [
        warning for warning in caught if version in str(warning.message) and "cuda-prefetch" in str(warning.message)
    ]
    assert len(said) == (device == "cuda" and version != "2.0.8")


@pytest.mark.filterwarnings("error:cuda-prefetch.*seed")
@pytest.mark.parametrize("bare", [False, True])
def test_seed_reaches_any_albumentations_and_leaves_it_whole(bare):
    def wrapped(workers):
        return CudaPrefetcher(DataLoader(Augmented(bare), 4, num_workers=workers), "cpu", seed=0)

    with wrapped(0) as loader:
        epochs = [list(loader), list(loader)]
    assert len({image.numpy().tobytes() for epoch in epochs for batch in epoch for image in batch}) > 40
    for workers in (0, 1, 2):
        with wrapped(workers) as loader:
            assert_same([list(loader), list(loader)], epochs)
    with wrapped(2) as first, wrapped(1) as resumed:
        next(batches := iter(first)), next(batches)
        resumed.load_state_dict(first.state_dict())
        assert_same(list(resumed), epochs[0][2:])
    if hasattr(Augmented().transform, "set_random_seed"):
        one, other = Augmented(seed=3), pickle.loads(pickle.dumps(Augmented(seed=3)))
        assert torch.equal(one[0], other[0])
        assert one.transform.py_random.random() == other.transform.py_random.random()


@pytest.mark.parametrize("name", ["decode_image", "decode_jpeg"])
@pytest.mark.parametrize("cache", [None, "host"])
def test_torchcodec_has_only_the_crop_decoded(tmp_path, device, name, cache):
    decode = getattr(library_named("torchcodec.decoders"), name)
    (tmp_path / "a").mkdir()
    for number in range(8):
        exif = Image.Exif()
        exif[0x0112] = 6 if number == 3 else 1
        image = picture(150, 200, number, "L" if number == 5 else "RGB")
        image.save(tmp_path / "a" / f"{number}.jpg", exif=exif, progressive=number == 6, subsampling=number % 3)
    steps = [v2.RandomResizedCrop(32), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    dataset = datasets.ImageFolder(tmp_path, v2.Compose(steps), loader=decode)
    plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 8, num_workers=1), device, epochs=2, cache=cache)
    assert "RandomResizedCrop" in plan.offloaded
    assert "libjpeg-turbo" in plan.decoder or cache
    whole = datasets.ImageFolder(
        tmp_path, lambda x: (x.stride(), x), loader=functools.partial(decode, mode="UNCHANGED")
    )
    assert_matches_unwrapped(lambda: DataLoader(whole, None), device, cache=cache)


@pytest.mark.cuda
def test_an_old_triton_leaves_decoding_to_the_workers(folder, monkeypatch):
    monkeypatch.setattr("prefetch._triton.release", lambda: (3, 3))
    dataset = datasets.ImageFolder(folder, RECIPE)
    with pytest.warns(UserWarning, match='decode="gpu" needs .*workers decode'):
        plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 8, num_workers=1), "cuda", decode="gpu")
    assert plan.offloaded and plan.decoder != "gpu"


def test_our_decoder_gets_its_own_libjpeg_whatever_was_imported_before():
    if importlib.util.find_spec("prefetch._jpeg") is None:
        pytest.skip("built without libjpeg-turbo")
    script = "import cv2, torchvision; from prefetch.images.sources import jpeg; assert jpeg.has_window_decoder()"
    assert "cuda-prefetch" not in run(["-c", script]).stderr


def test_a_torchvision_without_its_decoders_still_works(folder):
    script = f"""
import torch, torchvision.io
from torchvision import datasets, transforms
from torchvision.transforms import v2
for name in torchvision.io.__all__:
    vars(torchvision.io).pop(name, None)
torch.ops.image = object()
from prefetch import compare
dataset = datasets.ImageFolder({str(folder)!r}, transforms.Compose([transforms.Resize((9, 9)), transforms.ToTensor()]))
result = compare(torch.utils.data.DataLoader(dataset, 4), device="cpu")
assert result.matches and result.plan.offloaded
"""
    assert "cuda-prefetch" not in run(["-c", script]).stderr


def test_the_readmes_example_runs_where_workers_are_not_forked(folder, tmp_path):
    """As on Python 3.14, macOS and Windows."""
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    small = "torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 3))"
    code = code.replace("models.resnet18()", small).replace("num_workers=4", "num_workers=1").replace("range(2)", "[0]")
    start = "import multiprocessing\nmultiprocessing.set_start_method('forkserver', force=True)\n"
    (tmp_path / "example.py").write_text(start + code + "    print(float(loss.detach()))")
    (tmp_path / "photos").symlink_to(folder)
    assert 0 < float(run(["example.py"], cwd=tmp_path).stdout) < 10


def test_no_class_is_changed_for_each_batch(folder):
    """From Python 3.13 that would use up its attribute cache."""
    seen = []

    def note(image):
        seen.append([dict(vars(kind)) for kind in (torch.Tensor, torch.nn.Parameter, Image.Image, v2.MixUp)])
        return image

    dataset = datasets.ImageFolder(folder, v1.Compose([RECIPE, note]))
    for _ in CudaPrefetcher(DataLoader(dataset, 8), "cpu"):
        note(None)
    assert len(seen) == 27
    assert all(classes == seen[0] for classes in seen)


def test_assigning_to_data_stays_as_it_was_for_the_rest_of_the_script(folder):
    descriptor = torch._C.TensorBase.data
    list(CudaPrefetcher(DataLoader(datasets.ImageFolder(folder, RECIPE), 8), "cpu"))
    assert torch.Tensor.data is descriptor

    def clip(weight, other):
        weight.data.clamp_(0, 1)
        other.data = other.data * 2
        return weight.data + other

    weight, other = torch.nn.Parameter(torch.tensor([-1.0, 3.0])), torch.ones(2)
    assert clip(weight, other).tolist() == [2, 3]
    compiled = torch.compile(lambda weight: weight.data.clamp(0, 0.5) + 1, backend="eager", fullgraph=True)
    assert compiled(weight).tolist() == [1, 1.5]
