"""What only a GPU can show."""

import gc
import time
import warnings

import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_same, epochs_of, seed_all
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher, Generated, diagnose
from prefetch.transport.side_stream import SideStream

pytestmark = pytest.mark.cuda

MILLISECOND = 2_000_000  # In GPU cycles, roughly.
RECIPE = transforms.Compose([transforms.RandomResizedCrop(96), transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def pictures(workers=2, batches=12, **settings):
    return DataLoader(Pictures(RECIPE, repeat=batches), 4, shuffle=True, num_workers=workers, **settings)


def delay_side_stream(monkeypatch):
    upload = SideStream.upload

    def late(self, host):
        torch.cuda._sleep(10 * MILLISECOND)
        return upload(self, host)

    monkeypatch.setattr(SideStream, "upload", late)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("delayed", ["side", "caller", "another caller"])
def test_batches_are_exact_with_either_stream_delayed(delayed, workers, monkeypatch):
    want = epochs_of(pictures(workers))[0]
    if delayed == "side":
        delay_side_stream(monkeypatch)
    seed_all()
    got = []
    with torch.cuda.stream(torch.cuda.Stream() if delayed == "another caller" else None):
        for batch in CudaPrefetcher(pictures(workers)):
            if delayed != "side":
                torch.cuda._sleep(20 * MILLISECOND)
            got.append([part.clone() for part in batch])
            del batch
    torch.cuda.synchronize()
    assert_same(got, want, "cuda")


def test_the_side_stream_waits_for_data_that_the_caller_is_still_writing():
    data, weight = torch.zeros(64, 8, device="cuda"), torch.zeros((), device="cuda")
    loader = CudaPrefetcher(DataLoader(TensorDataset(data), 8), batch_transform=lambda batch: batch[0] + weight)
    made = CudaPrefetcher(Generated(lambda generator: weight + 0, 3))
    for value, source in ((1, loader), (2, loader), (3, made)):
        torch.cuda._sleep(30 * MILLISECOND)
        data.fill_(value)
        weight.fill_(value)
        assert all((batch == (value if source is made else 2 * value)).all() for batch in source)


@pytest.mark.parametrize("workers", [0, 2])
def test_next_never_syncs_the_host(workers):
    recipe = transforms.Compose([transforms.RandAugment(), RECIPE, transforms.RandomErasing(value="random")])
    loader = CudaPrefetcher(DataLoader(Pictures(recipe, repeat=8), 4, num_workers=workers))
    list(loader)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*Triton")
            assert len(list(loader)) == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_ring_is_page_locked_and_no_larger_than_its_batches():
    with CudaPrefetcher(
        DataLoader(TensorDataset(torch.zeros(8, 5_000_000, dtype=torch.uint8)), 1, num_workers=1)
    ) as loader:
        list(loader)
        assert all(opened.tensor.is_pinned() for opened in loader._engine.parts.ring._opened.values())
        assert 2 * 5_000_000 <= loader.report().memory["ring"] <= 2 * 6_000_000


@pytest.mark.parametrize("wrapped", ["once", "anew", "anew, and the old ones linger"])
def test_gpu_memory_is_flat_over_forty_epochs_with_the_host_running_ahead(wrapped):
    plain = DataLoader(Pictures(RECIPE, ((16, 16),), repeat=3), 1, shuffle=True)
    loaders, reserved = [], []
    for _ in range(40):
        if wrapped == "anew":
            loaders.clear()
        if wrapped != "once" or not loaders:
            loaders.append(CudaPrefetcher(plain))
        for images, _ in loaders[-1]:
            torch.cuda._sleep(MILLISECOND)
            images.sum()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] - reserved[3] <= 2 << 20  # One block of the allocator.


def test_a_validation_prefetcher_does_not_queue_behind_the_training_one():
    def slow_after_the_first(batch):
        calls.append(torch.cuda._sleep(1000 * MILLISECOND if calls else 0))
        queued.append(torch.cuda.current_stream().record_event())
        return batch

    gc.collect()
    calls, queued = [], []
    training = iter(CudaPrefetcher([torch.ones(2)] * 4, batch_transform=slow_after_the_first))
    next(training)
    assert sum(batch.sum() for batch in CudaPrefetcher([torch.ones(2)] * 4)).item() == 8
    assert not queued[-1].query()


def test_gpu_memory_is_bounded_when_the_host_is_far_ahead():
    loader = CudaPrefetcher(Generated(lambda generator: torch.ones(1 << 20, device=generator.device), 60))
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    for batch in loader:
        torch.cuda._sleep(10 * MILLISECOND)
        batch.sum()
    assert torch.cuda.memory_reserved() - before <= 12 * (4 << 20)


def test_a_hundred_open_and_close_cycles_with_copies_in_flight(monkeypatch):
    delay_side_stream(monkeypatch)
    data = torch.rand(16, 1000)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(100):
            with CudaPrefetcher(DataLoader(TensorDataset(data), 4), depth=1) as loader:
                (batch,) = next(iter(loader))
            assert torch.equal(batch.cpu(), data[:4])


def test_a_refused_page_lock_does_not_surface_later():
    loader = CudaPrefetcher(pictures())
    batches = iter(loader)
    loader._engine.parts.ring.lock_for = 99
    with pytest.warns(UserWarning, match="could not page-lock") as caught:
        assert len(list(batches)) == 12
    assert len(caught) == 1
    assert torch.ones(3, device="cuda").sum().item() == 3


@pytest.mark.real_gpu("CUDA graphs")
def test_cuda_graphs_capture_in_mid_epoch():
    want = [images.flatten(1).max(1).values for images, _ in epochs_of(pictures())[0]]
    static, graph, got = torch.zeros(4, 3, 96, 96, device="cuda"), None, []
    seed_all()
    for images, _ in CudaPrefetcher(
        pictures(), batch_transform=lambda batch: (batch[0] + 0 * torch.rand(1, device="cuda"), 0)
    ):
        static.copy_(images)
        if graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                time.sleep(0.2)
                result = static.flatten(1).max(1).values + 0 * torch.rand(1, device="cuda")
        graph.replay()
        got.append(result.clone())
    assert_same(got, want)


@pytest.mark.real_gpu("CUDA graphs")
def test_torch_compile_with_cuda_graphs():
    want = [images.amax((1, 2, 3)) * 2 for images, _ in epochs_of(pictures())[0]]
    step = torch.compile(lambda images: images.amax((1, 2, 3)) * 2, mode="reduce-overhead")
    seed_all()
    assert_same([step(images).clone() for images, _ in CudaPrefetcher(pictures())], want)


def test_the_callers_cuda_generator_is_left_alone():
    torch.manual_seed(0)
    want = torch.rand(3, device="cuda")
    torch.manual_seed(0)
    noise = [batch for batch in CudaPrefetcher([0, 1], seed=1, batch_transform=lambda _: torch.rand(3, device="cuda"))]
    assert torch.equal(torch.rand(3, device="cuda"), want)
    assert not torch.equal(*noise)


def test_only_its_own_gpu_is_touched():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    gc.collect()
    before = torch.cuda.memory_reserved(0)
    assert all(images.device.index == 1 for images, _ in CudaPrefetcher(pictures(), "cuda:1"))
    assert (torch.cuda.memory_reserved(0), torch.cuda.current_device()) == (before, 0)


def test_no_workers_and_cpu_transforms_are_not_silent(folder):
    def own(image):
        return transforms.functional.to_tensor(image.resize((8, 8))).sort().values

    with pytest.warns(UserWarning) as caught:
        list(CudaPrefetcher(DataLoader(ImageFolder(folder, own), 4)))
    messages = sorted(str(warning.message) for warning in caught)
    assert len(messages) == 2
    assert "num_workers=" in messages[0]
    assert "sort at " in messages[1]


class Paced(torch.utils.data.Dataset):
    def __init__(self, seconds):
        self.seconds = seconds

    def __len__(self):
        return 60

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return torch.zeros(4)


@pytest.mark.parametrize(("load", "bound"), [(0.005, "compute"), (0.05, "input")])
def test_the_verdict_is_the_gpus_although_the_host_runs_ahead(load, bound):
    with CudaPrefetcher(DataLoader(Paced(load), num_workers=1)) as loader:
        for _ in loader:
            torch.cuda._sleep(20 * MILLISECOND)
        assert loader.report().bound == bound


def launches(count, size):
    matrix = torch.ones(size, size, device="cuda")
    return lambda: [matrix @ matrix for _ in range(count)][-1]


@pytest.mark.real_gpu("the profiler, and real sizes")
def test_diagnose_names_a_hidden_sync_with_its_line():
    large, small = launches(1, 4096), launches(300, 8)

    def step(batch):
        large().sum().item()
        small()

    first = diagnose(CudaPrefetcher(DataLoader(Paced(0), num_workers=1)), step).advice[0]
    assert first.cause == "host-sync"
    assert f"test_cuda.py:{step.__code__.co_firstlineno + 1}" in first.text


@pytest.mark.real_gpu("the profiler")
def test_diagnose_names_a_batch_too_small_for_the_gpu():
    small = launches(600, 8)
    assert (
        diagnose(CudaPrefetcher(DataLoader(Paced(0), num_workers=1)), lambda _: small()).advice[0].cause
        == "small-batch"
    )


@pytest.mark.real_gpu("the profiler, and real sizes")
def test_diagnose_names_nothing_when_the_gpu_is_full():
    large = launches(8, 4096)
    found = diagnose(CudaPrefetcher(DataLoader(Paced(0), num_workers=1), seed=0), lambda _: large())
    assert (found.bound, found.advice) == ("compute", [])
