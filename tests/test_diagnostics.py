"""Each planted cause is named first. The plants are large, so that a busy machine changes no verdict."""

import json
import time

import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_same, generator_states, picture, seed_all
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher, diagnose, preview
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
    picture(700, 700).save(root / "a" / "0.jpg", quality=95)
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


def first_cause(loader, step_seconds=0.0):
    return diagnose(loader, lambda batch: time.sleep(step_seconds), batches=8).advice[0].cause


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
def test_a_stall_at_each_epochs_start(wrap):
    loader = DataLoader(Costly(size=12), num_workers=1, worker_init_fn=lambda _: time.sleep(0.4))
    assert first_cause(wrap(loader), 0.01) == "epoch-start"


@wrapping
def test_a_healthy_run_gets_no_advice(wrap):
    found = diagnose(wrap(DataLoader(Costly(), 4, num_workers=1)), lambda batch: time.sleep(0.05), batches=6)
    assert (found.bound, found.advice) == ("compute", [])
    assert "No loader will" in str(found)


@pytest.mark.parametrize(("load", "step", "bound"), [(0.02, 0, "input"), (0, 0.04, "compute")])
def test_the_report_gives_a_verdict_as_text_and_as_data(load, step, bound, tmp_path):
    with CudaPrefetcher(DataLoader(Costly(load, size=20), num_workers=1), "cpu", seed=0) as loader:
        for _ in range(2):
            for _ in loader:
                time.sleep(step)
        report = loader.report()
    data = json.loads(json.dumps(report.as_dict()))
    assert (data["bound"], data["batches"], len(data["epoch_starts"])) == (bound, 40, 2)
    assert data["stages"]["dataset"] >= 40 * load
    assert (data["worker_busy"] > 0.5) == (bound == "input") == bool(data["advice"])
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
