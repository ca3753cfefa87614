"""decode="gpu" through the public interface, against the unwrapped loader."""

import functools
import io
import warnings

import numpy as np
import pytest
import torch
from helpers import DECODES_ON_GPU, assert_matches_unwrapped, assert_same, epochs_of, photo, picture
from jpegs import encoded, mutated, saved, small_files
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.io import decode_image

if not DECODES_ON_GPU:
    pytest.skip("needs Triton 3.4", allow_module_level=True)
pytest.importorskip("prefetch._jpeg")
pytest.importorskip("prefetch._scan")

from scan_batches import faulty, noted_flags

from prefetch import CudaPrefetcher, ImageDecodeError, _triton
from prefetch.images.sources.gpu_jpeg import launches, scans

RECIPE = transforms.Compose(
    [transforms.RandomResizedCrop(12, (0.5, 1)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
)


def folder_of(root, files):
    (root / "all").mkdir()
    for number, file in enumerate(files):
        (root / "all" / f"{number:03}.jpg").write_bytes(file)
    return root


@pytest.fixture
def sent(monkeypatch):
    """The totals of each batch that reaches the kernels."""
    batches, decode = [], launches.decode
    monkeypatch.setattr(launches, "decode", lambda *args: batches.append(args[2]) or decode(*args))
    return batches


@pytest.mark.cuda
def test_one_batch_may_mix_what_the_gpu_takes_what_it_flags_and_what_it_leaves(tmp_path):
    png = io.BytesIO()
    picture(20, 30).save(png, "PNG")
    others = [png.getvalue(), saved(picture(30, 20), progressive=True), saved(picture(20, 20, mode="CMYK"))]
    plain = encoded(16, 16)
    cut_short = plain[: plain.index(b"\xff\xda") + 20] + b"\xff\xd9"
    files = [saved(picture(17, 22)), *others, cut_short, saved(picture(20, 20, mode="L")), encoded(19, 9, (1, 2))]
    dataset = ImageFolder(folder_of(tmp_path, files), RECIPE)
    with noted_flags() as flags:
        assert_matches_unwrapped(lambda: DataLoader(dataset, 7, num_workers=1), "cuda", decode="gpu")
    assert (flags[0].cpu() != 0).tolist() == [False, True, False, False]


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 2])
def test_flagged_images_are_right_before_mixing_and_batch_transform(folder, monkeypatch, workers):
    monkeypatch.setattr(launches, "decode", faulty(spoiled=[2], flagged=[2]))
    batches = []
    for decode in ("cpu", "gpu"):
        loader = DataLoader(ImageFolder(folder, RECIPE), 5, shuffle=True, num_workers=workers)
        options = {"batch_transform": lambda batch: [batch[0].flip(0) * 2, batch[1]], "dtype": torch.float16}
        with CudaPrefetcher(loader, decode=decode, **options) as prefetcher:
            batches.append([[images.cpu() for images, _ in epoch] for epoch in epochs_of(prefetcher, 2)])
    assert_same(*batches)


class Opened(Dataset):
    def __init__(self, root, way, transform):
        self.paths, self.way, self.transform = sorted(root.rglob("*.jpg")), way, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(self.way(self.paths[index]))


CROP = transforms.Compose([transforms.RandomCrop(12), transforms.RandomHorizontalFlip()])
WAYS = {
    "default_loader": (default_loader, RECIPE),
    "path": (lambda path: Image.open(path).convert("RGB"), RECIPE),
    "bytes": (lambda path: Image.open(io.BytesIO(path.read_bytes())).convert("RGB"), RECIPE),
    "grey": (lambda path: Image.open(path).convert("L"), RECIPE),
    "decode_image": (lambda path: decode_image(str(path), "RGB"), CROP),
    "two views": (default_loader, lambda image: [RECIPE(image), RECIPE(image)]),
}


@pytest.mark.cuda
@pytest.mark.parametrize("way", WAYS)
def test_every_lazy_way_of_opening_a_file_reaches_the_gpu(tmp_path, sent, way):
    dataset = Opened(folder_of(tmp_path, small_files()), *WAYS[way])
    plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 13), "cuda", decode="gpu")
    assert sent[0].images == 13
    assert plan.decoder == "gpu"


@pytest.mark.cuda
def test_damaged_files_give_the_same_pixels_errors_and_replacements_as_on_the_cpu(tmp_path, sent):
    draws = np.random.default_rng(0)
    files = [mutated(file, draws) for file in 3 * small_files()] + [saved(picture(30, 30))[:-40]]
    loader = DataLoader(ImageFolder(folder_of(tmp_path, files), RECIPE), 4)

    def outcomes(**options):
        torch.manual_seed(0)
        with CudaPrefetcher(loader, **options) as prefetcher, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*replaced")
            batches = iter(prefetcher)
            for _ in range(len(loader)):
                try:
                    yield next(batches)[0].cpu()
                except ImageDecodeError as error:
                    yield str(error)

    want = list(outcomes())
    assert {type(outcome) for outcome in want} == {str, torch.Tensor}
    assert_same(list(outcomes(decode="gpu")), want)
    assert_same(list(outcomes(decode="gpu", on_error="replace")), list(outcomes(on_error="replace")))
    assert sent


@pytest.mark.cuda
def test_large_photos_that_the_gpu_has_no_room_for_are_shrunk_by_the_worker(tmp_path, sent, monkeypatch):
    monkeypatch.setattr(scans, "MOST_DEVICE_BYTES", 15 << 20)
    files = [saved(picture(110, 100).resize((1100, 1000)))] * 3 + [saved(picture(30, 30))]
    recipe = transforms.Compose([transforms.Resize((8, 8)), transforms.ToTensor()])
    loader = DataLoader(ImageFolder(folder_of(tmp_path, files), recipe), 4)
    sizes, decode = [], launches.decode
    monkeypatch.setattr(launches, "decode", lambda *args: sizes.append(len(args[0])) or decode(*args))
    assert_matches_unwrapped(lambda: loader, "cuda", decode="gpu")
    assert sent[0].images == 2
    assert sizes[0] < 1 << 20


def test_only_a_flagged_image_comes_back_and_nothing_waits_or_runs_twice(tmp_path, gpu):
    files = [saved(picture(300, 400, seed)) for seed in range(24)]
    files[19] = files[19][:-2000].rstrip(b"\xff") + b"\xff\xd9"  # Its scan ends early.
    recipe = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    loader = DataLoader(ImageFolder(folder_of(tmp_path, files), recipe), 8)
    with CudaPrefetcher(loader, decode="gpu", depth=1) as prefetcher, noted_flags() as flags:
        batches = iter(prefetcher)
        got, gpu.downloaded = [next(batches)], 0  # The first batch is checked, too.
        got += batches
    assert len(files[19]) < gpu.downloaded < 2 * len(files[19])
    assert gpu.syncs == []
    assert sum(work.kernel == "resample.kernel" for work in gpu.work) == 3
    assert torch.cat(flags).nonzero().tolist() == [[19]]
    assert_same(got, list(loader))


def on_a_background(colour, side):
    image = Image.new("RGB", (side, side), colour)
    image.paste(photo(side // 3, side * 4 // 5), (side // 10, side // 3))
    return image


FLAT = {
    "product": lambda: saved(on_a_background("white", 2000), quality=90),
    "small product": lambda: saved(on_a_background("white", 500), quality=90),
    "4:4:4": lambda: saved(on_a_background("grey", 1000), subsampling=0),
    "own tables": lambda: saved(on_a_background("white", 2000), optimize=True),
    "grey": lambda: saved(on_a_background("black", 1500).convert("L")),
    "long codes": lambda: encoded(
        400, 400, (2, 2), long_codes=True, block=lambda n, usual: usual if n < 30 else [0] * 64
    ),
}


@pytest.mark.parametrize("kind", FLAT)
def test_a_flat_background_does_not_hold_up_its_batch(tmp_path, gpu, kind):
    recipe = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])
    files, paths = [saved(picture(375, 500), quality=90), FLAT[kind]()], []
    dataset = ImageFolder(folder_of(tmp_path, files), recipe)
    for count in (1, 2):
        gpu.work.clear()
        with noted_flags() as flags:
            assert_matches_unwrapped(
                functools.partial(DataLoader, Subset(dataset, range(count)), 2), "cuda", decode="gpu"
            )
        assert not flags[0].any()
        paths.append(sum(work.longest for work in gpu.work if work.kernel == "huffman.settle"))
    assert 0 < paths[1] <= 10 * paths[0]
    assert len(flags[0]) == 1 + (kind == "small product"), "only a short flat stretch is left to the GPU"


def test_it_is_refused_without_a_gpu(folder):
    with pytest.raises(ValueError, match="needs a CUDA device"):
        CudaPrefetcher(DataLoader(ImageFolder(folder, RECIPE)), "cpu", decode="gpu")


@pytest.mark.cuda
def test_where_triton_cannot_run_there_is_one_warning_and_the_workers_decode(folder, sent, monkeypatch):
    monkeypatch.setattr(_triton, "why_not", lambda device: "no C compiler")
    dataset = ImageFolder(folder, RECIPE)
    with pytest.warns(UserWarning, match="no C compiler") as caught:
        plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 8, num_workers=1), "cuda", decode="gpu")
    assert sum("cuda-prefetch" in str(warning.message) for warning in caught) == 1
    assert (plan.decoder, sent) == ("libjpeg-turbo", [])
