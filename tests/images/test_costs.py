"""Wrapping never costs much: no pixel is computed twice, no original outlives its need, and recording that loses stops.

Work and bytes are counted. benchmarks/speed/pipelines.py has the times.
"""

import functools
import itertools
import random
import sys

import counting
import numpy as np
import pytest
import torch
from counting import bytes_held, work_of
from helpers import Pictures, assert_matches_unwrapped, assert_same, epochs_of, photo, picture
from image_programs import decode_rgb
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torchvision import transforms as v1
from torchvision.datasets.folder import default_loader
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images.run import canvas
from prefetch.images.sources.jpeg import has_window_decoder

pytestmark = [
    pytest.mark.skipif(not (canvas.is_built() and has_window_decoder()), reason="built without the image code"),
    pytest.mark.filterwarnings("ignore:cuda-prefetch.*(on the CPU|no workers)"),
]


class Calls(Dataset):
    def __init__(self, read, count):
        self.read, self.count = read, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.read(index)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("costs")
    photo(375, 500).save(root / "usual.jpg")
    photo(1200, 1600).save(root / "large.jpg", quality=98)
    photo(700, 700).save(root / "large.png", compress_level=1)
    picture(32, 32).save(root / "tiny.jpg")
    return root


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_generated_programs_take_no_more_decodes_resizes_or_memory(first):
    checked = 0
    for seed in range(first, first + 30):
        try:
            checked += counting.outcome(seed) == "counted"
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {counting.program(seed)}") from error
    assert checked > 20


def _crops_of_a_tensor(crop):
    return lambda path: (lambda image: [crop(image) for _ in range(10)])(decode_rgb(path))


def _turns(path):
    image = v1.Resize((90, 120))(default_loader(path))
    return [F.to_tensor(image.transpose(method)) for method in Image.Transpose]


def _tiles_that_are_read(path):
    image = F.to_tensor(v1.Resize((120, 160))(default_loader(path)))
    tiles = torch.stack([F.normalize(image[:, :40, at : at + 40], 0.5, 0.5) for at in range(0, 120, 10)])
    return tiles - tiles.mean()


def _read_and_returned(path):
    image = v1.Resize(128)(default_loader(path))
    tensor = F.to_tensor(image.filter(ImageFilter.BoxBlur(1)))
    return tensor, np.array(image).mean()


def _changed_in_place(path):
    image = F.to_tensor(v1.Resize(128)(default_loader(path)))
    copies = [F.normalize(torch.stack([image, image]), number, 0.5, inplace=True) for number in range(3)]
    return [copy.cumsum(0) for copy in copies], image


def _ten_crops(*steps):
    recipe = v1.Compose([*steps, v1.TenCrop(56), lambda crops: torch.stack([*map(F.to_tensor, crops)])])
    return lambda path: recipe(default_loader(path))


VIEWS = {
    "ten resized crops": _crops_of_a_tensor(v2.RandomResizedCrop(96)),
    "ten crops that only torch can resize": _crops_of_a_tensor(v2.RandomResizedCrop(96, antialias=False)),
    "TenCrop": _ten_crops(v1.Resize(64)),
    "TenCrop after colours": _ten_crops(v1.Resize(64), v1.ColorJitter(0.4, 0.4)),
    "turns": _turns,
    "tiles that are read": _tiles_that_are_read,
    "an image that is read and returned": _read_and_returned,
    "copies that are changed in place": _changed_in_place,
}


@pytest.mark.parametrize("file", ["usual.jpg", "large.jpg", "large.png"])
@pytest.mark.parametrize("views", VIEWS)
def test_views_of_one_image_share_its_decode_and_its_resize(files, views, file, device):
    def loader():
        return DataLoader(Calls(lambda _: VIEWS[views](files / file), 4), 1, collate_fn=list)

    assert_matches_unwrapped(loader, device)
    if device == "cpu":
        stock, ours = work_of(loader()), work_of(CudaPrefetcher(loader(), "cpu"))
        assert 0 < ours["resizes"] <= stock["resizes"]
        assert 4 == stock["decodes"] <= ours["decodes"] <= 5


def test_a_processor_that_cuts_patches_resizes_no_more_than_unwrapped(files):
    transformers = pytest.importorskip("transformers")
    process = functools.partial(transformers.LlavaNextImageProcessor(), return_tensors="pt")
    dataset = Calls(lambda _: default_loader(files / "usual.jpg"), 4)
    loader = DataLoader(dataset, 2, collate_fn=lambda images: dict(process(images)))
    assert_matches_unwrapped(lambda: loader)
    assert work_of(CudaPrefetcher(loader, "cpu"))["resizes"] <= work_of(loader)["resizes"]


LARGE = photo(700, 700)
SMALL_RESULTS = {
    "a resize": v1.Compose([v1.Resize(64), v1.ToTensor()]),
    "a PIL image": v1.Resize(64),
    "a crop": v1.Compose([v1.RandomHorizontalFlip(1), v1.RandomCrop(64), v1.ToTensor()]),
    "a rotation and a crop": v1.Compose([v1.RandomRotation(10), v1.RandomCrop(64), v1.ToTensor()]),
    "colours after a resize": v1.Compose([v1.Resize(64), v1.ColorJitter(0.4, 0.4), v1.Pad(2), v1.ToTensor()]),
    "a flip after ToTensor": v1.Compose([v1.Resize(64), v1.ToTensor(), v1.RandomHorizontalFlip(1)]),
    "a resize of floats": v1.Compose([v1.ToTensor(), v1.Resize(64)]),
    "a resize of bytes": v2.Compose([v2.ToImage(), v2.RandomResizedCrop(64), v2.ToDtype(torch.float32)]),
    "views": v1.Compose([v1.Resize(64), v1.ToTensor(), v1.FiveCrop(32)]),
    "a patch": lambda image: F.to_tensor(image.transform((64, 64), Image.Transform.AFFINE, (1, 0.1, 9, 0, 1, 5))),
}


def _as_tensors(samples):
    return [F.to_tensor(sample) if isinstance(sample, Image.Image) else sample for sample in samples]


@pytest.mark.parametrize("file", ["large.jpg", "large.png", "in memory"])
@pytest.mark.parametrize("recipe", SMALL_RESULTS)
def test_a_batch_holds_no_originals(files, recipe, file, device):
    held = []

    def read(_):
        return SMALL_RESULTS[recipe](LARGE if file == "in memory" else default_loader(files / file))

    def collate(samples):
        held.append(bytes_held(samples))
        return _as_tensors(samples)

    assert_matches_unwrapped(lambda: DataLoader(Calls(read, 3), 3, collate_fn=collate), device)
    stock, ours = held
    assert ours <= 2.5 * stock + 3 * (32 << 10)


@pytest.mark.parametrize(
    ("holder", "decode"),
    [*itertools.product(["a shuffle buffer", "the dataset"], ["cpu", "gpu"]), ("a collate function", "cpu")],
)
def test_whoever_else_holds_a_result_holds_no_original(files, holder, decode, device):
    kept, peaks, file = [], [], files / ("large.jpg" if holder == "a collate function" else "usual.jpg")

    def read():
        return v1.Resize(32)(default_loader(file))

    class Stream(IterableDataset):
        def __iter__(self):
            kept.extend(read() for _ in range(8))
            for number in range(8):
                yield F.to_tensor(kept[number] if holder == "a shuffle buffer" else read())

    def collate(samples):
        if holder == "a collate function":
            kept[:] = [read() for _ in range(16)]
        peaks.append(bytes_held(kept))
        return samples

    loader = DataLoader(Stream(), 4 if holder == "a collate function" else 1, collate_fn=collate)
    for _ in CudaPrefetcher(loader, device, offload=True, decode=decode if device == "cuda" else "cpu"):
        pass
    allowed = (6 << 20) if holder == "a collate function" else 8 * (10 << 10)
    assert peaks[-1] <= allowed < len(kept) * file.stat().st_size


def test_an_image_that_is_computed_under_autocast_has_the_pixels_from_before(files):
    def read(_):
        image = F.rotate(F.gaussian_blur(F.pil_to_tensor(default_loader(files / "usual.jpg")), 5), 9.0)[:, :30, :30]
        blurred = F.gaussian_blur(default_loader(files / "usual.jpg"), 5)
        with torch.autocast("cpu"):
            others = [default_loader(files / "large.jpg").size for _ in range(8)]
            return image.clone(), np.array(blurred), np.array(F.gaussian_blur(blurred, 5)), others

    assert_matches_unwrapped(lambda: DataLoader(Calls(read, 1)))


def test_views_that_a_dataset_keeps_can_be_stacked_in_any_batch(files):
    def loader():
        crops = functools.cache(lambda: F.five_crop(F.to_tensor(default_loader(files / "usual.jpg")), 99))
        return DataLoader(Calls(lambda index: crops()[[0, 1, 2, 0][index]], 4), 2)

    assert_matches_unwrapped(loader)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_image_that_is_not_stacked_has_the_stock_strides(files, workers):
    A = pytest.importorskip("albumentations")
    recipe = A.Compose([A.Normalize(), A.ToTensorV2()])

    def read(_):
        image = default_loader(files / "usual.jpg")
        tensor, grey = F.pil_to_tensor(image), F.to_tensor(image.convert("L")).expand(3, -1, -1)
        return (
            tensor,
            tensor / 255,
            tensor.clone().contiguous(),
            F.to_tensor(image),
            recipe(image=np.array(image))["image"] * 2,
            grey.stride(),
        )

    loader = DataLoader(Calls(read, 1), None, num_workers=workers)
    with CudaPrefetcher(loader, "cpu") as prefetcher:
        ((*got, grey),), ((*want, stock_grey),) = prefetcher, loader
        assert "ToTensorV2" in prefetcher.plan().offloaded
    assert_same(got, want)
    assert [grey, *map(torch.Tensor.stride, got)] == [stock_grey, *map(torch.Tensor.stride, want)]


def _recorded_samples(read, count, size, device="cpu", **options):
    """Which samples came as lazy tensors. The batches have to be the stock ones."""
    lazy = []

    def noting(index):
        tensor = read(index)
        lazy.append(type(tensor) is not torch.Tensor)
        return tensor

    plan = assert_matches_unwrapped(lambda: DataLoader(Calls(noting, count), size), device, **options)
    return [number for number, is_lazy in enumerate(lazy[count:]) if is_lazy], plan


def test_recording_that_loses_a_little_stops_within_the_first_batch(files, device):
    recipe = v1.Compose([v1.RandomCrop(30), v1.RandomHorizontalFlip(), v1.ToTensor()])
    recorded, plan = _recorded_samples(lambda _: recipe(Image.open(files / "tiny.jpg")), 200, 100, device)
    assert recorded == [*range(len(recorded))]
    assert 10 < len(recorded) <= 64
    assert "saves less work than it takes" in str(plan)


def test_recording_that_loses_much_stops_at_once():
    large, recipe = photo(1500, 2000), SMALL_RESULTS["a rotation and a crop"]
    assert 0 < len(_recorded_samples(lambda _: recipe(large), 8, 8)[0]) <= 5


def _hidden(image):
    for top, left in itertools.product(range(0, 224, 16), repeat=2):
        image[:, top : top + 16, left : left + 8] = 0
    return image


def _shuffled(image):
    return torch.stack(
        [image[:, top : top + 16, left : left + 16] for left in range(0, 224, 16) for top in range(0, 224, 16)]
    )


@pytest.mark.parametrize("change", [_hidden, _shuffled])
def test_hundreds_of_small_calls_outweigh_a_saved_decode(files, change):
    recipe = v1.Compose([v1.RandomResizedCrop(224), v1.ToTensor(), change])
    assert 0 < len(_recorded_samples(lambda _: recipe(default_loader(files / "usual.jpg")), 6, 6)[0]) <= 2


def test_recording_that_gains_goes_on_past_an_awkward_sample(files):
    large, recipe = photo(1500, 2000), v1.Compose([v1.RandomRotation(10), v1.Resize((99, 99)), v1.ToTensor()])
    usual = v1.Compose([v1.RandomResizedCrop(99), v1.ToTensor()])
    recorded, _ = _recorded_samples(
        lambda at: recipe(large) if at == 70 else usual(default_loader(files / "usual.jpg")), 90, 9
    )
    assert {*range(90)} - {70} <= {*recorded}


def test_recording_that_is_asked_for_goes_on(files):
    recorded, _ = _recorded_samples(lambda _: F.to_tensor(Image.open(files / "tiny.jpg")), 100, 50, offload=True)
    assert len(recorded) == 100


@pytest.mark.cuda
def test_recording_that_shows_in_the_pixels_goes_on():
    """Or else a batch would depend on where its worker began."""
    lazy, flips = [], [v1.RandomHorizontalFlip(1)] * 6
    recipe = v1.Compose([*flips, v1.ToTensor(), v1.Resize(9), lambda x: lazy.append(type(x) is not torch.Tensor) or x])
    epochs_of(CudaPrefetcher(DataLoader(Pictures(recipe, [(8, 8)], repeat=100), 100), "cuda"))
    assert lazy == [True] * 100


def _python_calls(work):
    counter = itertools.count()
    sys.setprofile(lambda *_: next(counter))
    try:
        work()
    finally:
        sys.setprofile(None)
    return next(counter)


def _by_views(images):
    batch = images[0].new_zeros(len(images), 3, 32, 32)
    for image, place in zip(images, batch):
        place[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch


def _by_assignment(images):
    batch = images[0].new_zeros(len(images), 3, 32, 32)
    for number, image in enumerate(images):
        batch[number, :, : image.shape[1], : image.shape[2]] = image
    return batch


@pytest.mark.parametrize("pad", [_by_views, _by_assignment])
def test_a_padding_collate_grows_in_proportion(files, pad):
    def calls(size):
        dataset = Calls(lambda at: F.to_tensor(Image.open(files / "tiny.jpg").crop((0, 0, 20 + at % 9, 30))), size)
        loader = DataLoader(dataset, size, collate_fn=pad)
        assert not assert_matches_unwrapped(lambda: loader, offload=True).on_cpu
        return _python_calls(lambda: list(CudaPrefetcher(loader, "cpu", offload=True)))

    assert calls(200) < 10.5 * calls(20)


def test_annotations_cost_no_python_for_each_number(files):
    def calls(count):
        objects = [{"segmentation": [[random.random()] * count], "bbox": (1, 2, 3, 4)} for _ in range(count)]
        steps = [
            lambda sample, step=step: {**sample, "image": step(sample["image"])}
            for step in (v1.Resize(99), v1.ToTensor())
        ]
        dataset = Calls(
            lambda _: v1.Compose(steps)({"objects": objects, "image": default_loader(files / "usual.jpg")}), 4
        )
        loader = DataLoader(dataset, 2, collate_fn=list)
        assert assert_matches_unwrapped(lambda: loader).offloaded
        return _python_calls(lambda: list(CudaPrefetcher(loader, "cpu")))

    assert calls(400) < 1.1 * calls(40)


@pytest.mark.parametrize("options", [{}, {"seed": 0}], ids=str)
def test_a_large_tensor_is_copied_only_if_the_dataset_can_still_reach_it(options):
    buffer, array, made = torch.zeros(1 << 14), np.zeros(1 << 14, np.float32), []

    storage = torch.UntypedStorage(1 << 16)

    def read(index):
        array[:] = index
        made.append((fresh := torch.full((1 << 14,), index)).data_ptr())
        return buffer.fill_(index), buffer[:], torch.from_numpy(array), fresh, torch.empty(0).set_(storage).fill_(index)

    batches = list(CudaPrefetcher(DataLoader(Calls(read, 5), None, collate_fn=tuple), "cpu", **options))
    assert [[int(tensor[0]) for tensor in batch] for batch in batches] == [[index] * 5 for index in range(5)]
    assert [batch[3].data_ptr() for batch in batches] == made


def test_plain_data_that_is_read_early_keeps_its_values():
    row = {"boxes": [[0]]}

    def read(index):
        row["boxes"][0][0] = index
        return row

    loader = DataLoader(Calls(read, 5), None, collate_fn=lambda sample: sample)
    for options in ({}, {"seed": 0}):
        assert_same([batch["boxes"][0][0] for batch in CudaPrefetcher(loader, "cpu", **options)], [*range(5)])
