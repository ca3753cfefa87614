"""Each planted cause is named first. The plants are large, so that a busy machine changes no verdict."""

import itertools
import json
import random
import time

import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_same, generator_states, picture, seed_all
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, default_collate
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional as F
from torchvision.transforms import v2

from prefetch import Cache, CudaPrefetcher, compare, diagnose, preview
from prefetch.tools import causes

SMALL = transforms.Compose([transforms.CenterCrop(8), transforms.ToTensor()])


@pytest.fixture(autouse=True)
def cores(monkeypatch):
    def pretend(count):
        monkeypatch.setattr("prefetch._machine.cores", lambda: count)

    pretend(1)
    return pretend


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    (root / "a").mkdir()
    picture(1000, 1000).save(root / "a" / "0.jpg", quality=100, subsampling=0)
    return root


def repeated(root, transform):
    dataset = ImageFolder(root, transform)
    dataset.samples *= 2000
    return dataset


class Costly(Dataset):
    def __init__(self, sleep=0.0, spin=0.0, size=100_000):
        self.sleep, self.spin, self.size = sleep, spin, size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.sleep:
            time.sleep(self.sleep)
        until = time.process_time() + self.spin
        while time.process_time() < until:
            pass
        return torch.tensor([index])


class Unsplit(IterableDataset):
    def __iter__(self):
        return iter(range(10_000))


def first_cause(loader):
    return diagnose(loader, lambda batch: None, batches=8).advice[0].cause


wrapping = pytest.mark.parametrize(
    "wrap", [lambda loader: loader, lambda loader: CudaPrefetcher(loader, "cpu")], ids=["stock", "ours"]
)


@wrapping
def test_slow_storage(wrap):
    assert first_cause(wrap(DataLoader(Costly(sleep=0.005), 2, num_workers=1))) == "slow-storage"


@wrapping
def test_slow_decoding(wrap, large_files):
    assert first_cause(wrap(DataLoader(repeated(large_files, SMALL), 4, num_workers=1))) == "slow-decoding"


@wrapping
def test_a_transform_on_the_cpu(wrap, folder):
    slow = transforms.Compose([transforms.Resize((300, 300)), transforms.ColorJitter(hue=0.3), SMALL])
    assert first_cause(wrap(DataLoader(repeated(folder, slow), 4, num_workers=1))) == "cpu-transform"


@wrapping
def test_too_few_workers(wrap, cores):
    cores(8)
    assert first_cause(wrap(DataLoader(Costly(spin=0.003), 4, num_workers=1))) == "too-few-workers"


@wrapping
def test_more_workers_than_cores(wrap):
    assert first_cause(wrap(DataLoader(Costly(spin=0.004), 4, num_workers=5))) == "too-many-workers"


@wrapping
def test_small_samples_read_one_by_one(wrap):
    assert first_cause(wrap(DataLoader(Costly(), 2048, num_workers=1))) == "per-row-getitem"


def test_a_tensor_dataset_under_the_stock_loader():
    assert first_cause(DataLoader(TensorDataset(torch.zeros(100_000, 5)), 2048)) == "per-row-getitem"


@wrapping
def test_a_stream_that_every_worker_reads_whole(wrap):
    assert first_cause(wrap(DataLoader(Unsplit(), 4, num_workers=2))) == "duplicated-stream"


@wrapping
def test_a_stall_at_each_epochs_start(wrap, pass_time):
    class SlowToStart(list):
        def __iter__(self):
            pass_time(400)
            yield from range(12)

    loader = DataLoader(Costly(size=12), sampler=SlowToStart(range(12)), num_workers=1)
    assert diagnose(wrap(loader), lambda batch: pass_time(10), batches=8).advice[0].cause == "epoch-start"


@pytest.fixture
def pass_time(monkeypatch):
    """A step that moves the clock instead of sleeping, so that no delay of a busy machine compares with it."""
    passed, clock = [0.0], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + passed[0])
    return lambda seconds: passed.__setitem__(0, passed[0] + seconds)


@wrapping
def test_a_healthy_run_gets_no_advice(wrap, pass_time):
    found = diagnose(wrap(DataLoader(Costly(), 4, num_workers=1)), lambda batch: pass_time(60), batches=6)
    assert (found.bound, found.advice) == ("compute", [])
    assert "No loader will" in str(found)


@pytest.mark.parametrize(("load", "step", "bound"), [(0.02, 0, "input"), (0, 60, "compute")])
def test_the_report_gives_a_verdict_as_text_and_as_data(load, step, bound, pass_time):
    with CudaPrefetcher(DataLoader(Costly(load, size=20), num_workers=1), "cpu", seed=0) as loader:
        for _ in range(2):
            for _ in loader:
                pass_time(step)
        report = loader.report()
    data = json.loads(json.dumps(report.as_dict()))
    assert (data["bound"], data["batches"], len(data["epoch_starts"])) == (bound, 40, 2)
    assert data["stages"]["dataset"] >= 40 * load
    assert (data["worker_busy"] > 0.1) == (bound == "input") == bool(data["advice"])
    assert data["memory"]["ring"] > 0
    assert str(report).lower().startswith(f"{bound}-bound")


def test_a_gain_is_never_more_than_the_waiting_allows():
    stages = {"read": 0, "decode": 9, "transform": 0, "dataset": 1, "collate": 0}
    facts = causes.Evidence(0.5, 0, stages, 10, 10, 4, 4, 4, 100, 10, True, False, "", False, False)
    assert [(advice.cause, advice.gain) for advice in causes.causes(facts)] == [("slow-decoding", 2)]


def test_the_trace_has_every_track(tmp_path, device):
    with CudaPrefetcher(DataLoader(Pictures(SMALL), 2, num_workers=2), device) as loader:
        list(loader)
        loader.report().save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text(encoding="utf-8"))["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert tracks == {"caller", "worker 0", "worker 1"} | (
        {"GPU: side stream", "GPU: caller's stream"} if device == "cuda" else set()
    )
    assert all(event["dur"] >= 0 for event in events if event["ph"] == "X")


def test_ranges_show_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        list(CudaPrefetcher([1, 2], "cpu"))
    assert {"prefetch.load", "prefetch.stage"} <= {event.name for event in profile.events()}


def test_preview_shows_the_batch_and_disturbs_nothing(tmp_path):
    dataset = Pictures(transforms.Compose([transforms.ToTensor(), transforms.Normalize(MEAN, STD)]), ())
    dataset.images = [Image.new("RGB", (9, 9), colour) for colour in ("red", "lime", "blue")]
    loader = CudaPrefetcher(DataLoader(dataset, 3, num_workers=1), "cpu", seed=0)
    seed_all()
    want = generator_states(), loader.state_dict()
    seed_all()
    preview(loader, tmp_path / "sheet.png")
    assert_same((generator_states(), loader.state_dict()), want)
    sheet = Image.open(tmp_path / "sheet.png")
    assert [sheet.getpixel((80 + 164 * place, 80)) for place in range(3)] == [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    assert sheet.crop((4, 165, 40, 180)).convert("L").getextrema()[0] < 128  # The label.


def test_preview_without_images_says_so(tmp_path):
    with pytest.raises(ValueError, match=r"holds \(1, 1\)"):
        preview(DataLoader(Costly()), tmp_path / "sheet.png")


def sheet_of(samples, path, **settings):
    preview(DataLoader(samples, len(samples), **settings), path / "sheet.png")
    sheet = Image.open(path / "sheet.png")
    return lambda tile, x, y: sheet.getpixel((4 + 164 * tile + x, 4 + y))


def test_preview_draws_stacked_masks_over_their_images(tmp_path):
    masks = torch.zeros(2, 16, 16, dtype=torch.int64)
    masks[0, :8], masks[1, 8:] = 1, 1
    pixel = sheet_of([(torch.zeros(3, 16, 16), mask) for mask in masks], tmp_path)
    assert [pixel(tile, 80, y) for tile in (0, 1) for y in (40, 120)] == [
        (128, 0, 0),
        (0, 0, 0),
        (0, 0, 0),
        (128, 0, 0),
    ]


def test_preview_takes_a_detectors_batch_of_unequal_sizes(tmp_path):
    def sample(height, width):
        masks = torch.zeros(1, height, width, dtype=torch.uint8)
        masks[0, :5, :5] = 1
        boxes = tv_tensors.BoundingBoxes([[10, 10, 10, 5]], format="XYWH", canvas_size=(height, width))
        return torch.zeros(3, height, width), {"boxes": boxes, "masks": tv_tensors.Mask(masks), "labels": torch.ones(1)}

    pixel = sheet_of([sample(20, 40), sample(80, 30)], tmp_path, collate_fn=lambda batch: tuple(zip(*batch)))
    assert [pixel(0, 5, 5), pixel(0, 60, 40), pixel(0, 60, 50), pixel(0, 80, 120)] == [
        (128, 0, 0),
        (255, 0, 0),
        (0, 0, 0),
        (255, 255, 255),
    ]
    assert [pixel(1, 5, 5), pixel(1, 30, 20), pixel(1, 120, 80)] == [(128, 0, 0), (255, 0, 0), (255, 255, 255)]


def evidence(**changes):
    stages = {"read": 0, "decode": 9, "transform": 0, "dataset": 1, "collate": 0}
    facts = causes.Evidence(0.5, 0, stages, 10, 3, 1, 4, 4, 100, 10, True, False, "", False, False)
    return causes.causes(causes.Evidence(**{**vars(facts), **changes}))


def test_waiting_for_a_core_is_not_taken_for_slow_storage():
    assert [advice.cause for advice in evidence(queued=6.9)] == ["slow-decoding", "busy-cores"]
    assert evidence(queued=0.1)[0].cause == "slow-storage"


def test_only_options_that_would_work_are_advised(large_files, device):
    def advice(loader):
        with CudaPrefetcher(loader, device) as wrapped:
            for _ in zip(range(6), wrapped):
                pass
            return " ".join(found.text for found in wrapped.report().advice)

    text = advice(
        DataLoader(repeated(large_files, transforms.Compose([transforms.Resize(8), SMALL])), 4, num_workers=1)
    )
    assert 'cache="host"' in text
    assert ('decode="gpu"' in text) == (device == "cuda")
    text = advice(DataLoader(Costly(sleep=0.02), 2, num_workers=1))
    assert "waits for storage" in text
    assert "cache=" not in text


def test_a_cache_with_nothing_to_keep_says_so():
    with pytest.warns(UserWarning, match="cache= has nothing to keep: Costly opens no image"):
        assert len(list(CudaPrefetcher(DataLoader(Costly(size=4), 2), "cpu", cache="host"))) == 2


class Cropped(Costly):
    def __init__(self):
        import albumentations

        super().__init__(size=64)
        self.crop = albumentations.Compose([albumentations.RandomCrop(1, 1)], seed=1)

    def __getitem__(self, index):
        return self.crop(image=torch.arange(256).byte().view(16, 16).numpy())["image"]


@pytest.mark.parametrize(
    ("settings", "seed", "places"),
    [
        ({}, None, "in every worker and in every epoch,"),
        ({"persistent_workers": True}, None, "in every worker,"),
        ({}, 0, None),
    ],
)
def test_draws_that_repeat_are_found(settings, seed, places):
    loader = DataLoader(Cropped(), 2, num_workers=2, **settings)
    found = diagnose(loader if seed is None else CudaPrefetcher(loader, "cpu", seed=seed), lambda _: None, batches=2)
    texts = [advice.text for advice in found.advice if advice.cause == "repeated-draws"]
    assert [places in text for text in texts] == [True] * (seed is None)


@pytest.mark.parametrize("workers", [0, 1])
def test_compare_finds_the_batches_identical_and_disturbs_nothing(folder, workers, device, capsys):
    recipe = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    generator = torch.Generator().manual_seed(1)
    loader = DataLoader(ImageFolder(folder, recipe), 4, True, num_workers=workers, generator=generator)
    seed_all()
    want = generator_states(), generator.get_state()
    seed_all()
    found = compare(loader, 4, device=device, offload=True, dtype=torch.float16, seed=0)
    assert_same((generator_states(), generator.get_state()), want)
    assert (found.matches, found.largest_difference, found.batches, found.left_out) == (True, 0, 4, ("seed",))
    assert found.plan.offloaded == ["RandomResizedCrop", "ToTensor"]
    assert all(words in capsys.readouterr().out + str(found) for words in ("are identical", "batches a second"))


@pytest.mark.parametrize(
    ("make", "matches", "words"),
    [
        (lambda draw: torch.arange(256).byte().view(1, 16, 16) & 254 | draw(2), False, "DO NOT match"),
        (lambda draw: torch.full((3, 4, 4), draw(200), dtype=torch.uint8), False, "DO NOT match: in batch 1, tensor 0"),
        (lambda draw: draw(10**6), False, "DO NOT match"),
        (lambda draw: str(draw(10**6)), False, "beside its tensors"),
    ],
)
def test_compare_tells_when_batches_differ(make, matches, words):
    class Unrepeatable(Costly):
        def __getitem__(self, index, draws=random.Random(0)):  # noqa: B008
            return make(draws.randrange)

    found = compare(DataLoader(Unrepeatable(), 4), 3, device="cpu")
    assert (found.matches, words in str(found)) == (matches, True)


@pytest.mark.parametrize("spoil", ["", "an inexact image", "an exact image by a bit"])
def test_compare_judges_each_image_by_what_is_promised_of_it(device, spoil):
    image, calls = picture(120, 120), itertools.count()

    class Mixed(Costly):
        def __len__(self):
            return 512

        def __getitem__(self, index):
            is_spoilt = index == {"": None, "an inexact image": 8}.get(spoil, 7) and next(calls) % 2
            tensor = F.pil_to_tensor(image.crop((index % 50, 0, index % 50 + 40, 40)))
            if index % 2:
                return tensor.float() + 1e-4 * bool(is_spoilt)
            return F.gaussian_blur(F.hflip(tensor) if is_spoilt else tensor, 5).float()

    found = compare(DataLoader(Mixed(), 256), 2, device=device, offload=True)
    assert found.mismatch == {"": "", "an inexact image": "in batch 1, image 8 of tensor 0 is beyond its bounds"}.get(
        spoil, "in batch 1, image 7 of tensor 0 is beyond its bounds"
    )
    assert "gaussian_blur" in found.plan.offloaded


@pytest.mark.cuda
def test_compare_allows_the_bounds_of_float_recipes_also_under_mixup(folder):
    steps = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.RandomResizedCrop(24), v2.ColorJitter(0.4, 0.4)]
    mix = v2.MixUp(num_classes=3)
    for collate in (None, lambda samples: mix(*default_collate(samples))):
        found = compare(DataLoader(ImageFolder(folder, v2.Compose(steps)), 8, collate_fn=collate, num_workers=1), 3)
        assert found.matches
        assert "within the documented bounds" in str(found)


@pytest.mark.parametrize("is_wrong", [False, True])
def test_compare_meets_the_caches_second_epoch(folder, monkeypatch, is_wrong):
    if is_wrong:
        monkeypatch.setattr("prefetch.images.sources.cache.images.CachedBatch._rows", _reversed_cached_batch)
    recipe = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
    loader = DataLoader(Subset(ImageFolder(folder, recipe), range(24)), 4, shuffle=True)
    found = compare(loader, 2, device="cpu", cache=Cache("host", max_side=20))
    assert (found.batches, found.left_out) == (4, ("max_side",))
    assert found.mismatch.startswith("in batch 1 of the second epoch") if is_wrong else found.matches


def _reversed_cached_batch(batch, number, top, bottom):
    return batch._index.rows(batch._entries[number], top, bottom)[::-1].copy()


def test_compare_times_a_short_epoch_whole():
    found = compare(DataLoader(Costly(sleep=0.1, size=2), num_workers=2), device="cpu")
    assert min(found.stock_seconds, found.wrapped_seconds) >= 0.05


def test_compare_refuses_what_it_cannot_run_twice():
    with pytest.raises(TypeError, match="plain DataLoader"):
        compare(iter([1, 2]))
