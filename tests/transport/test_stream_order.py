"""The order of the two streams' work, seen from inside the simulated GPU, which also fails a test on any race."""

import threading
import time

import pytest
import torch
from helpers import Draws, Pictures, assert_same, epochs_of, seed_all
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher, Generated
from prefetch.transport.ring import Ring

RECIPE = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
SECOND = 2_000_000_000  # In cycles.


def read_on_the_gpu(loader):
    return [[part.clone() for part in batch] for batch in loader]


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("offload", [False, True])
def test_batches_are_right_however_late_the_work_finishes(gpu, offload, workers, depth):
    gpu.late_polls = 20
    loader = DataLoader(Pictures(RECIPE, repeat=8), 2, shuffle=True, num_workers=workers)
    want = epochs_of(loader, 2)
    seed_all()
    with CudaPrefetcher(loader, offload=offload, depth=depth) as prefetcher:
        assert_same([read_on_the_gpu(prefetcher) for _ in range(2)], want)


@pytest.mark.parametrize(
    ("holder", "name", "planted", "fault"),
    [
        ("simulated_gpu.streams.Stream", "wait_event", lambda *_: None, "race"),
        ("torch.Tensor", "record_stream", lambda *_: None, "missing record_stream"),
        (f"{Ring.__module__}.Ring", "release", lambda ring, slot, *_: ring.states.release(slot), "race: host memory"),
    ],
)
def test_a_bug_planted_in_the_prefetcher_is_found(gpu, monkeypatch, holder, name, planted, fault):
    gpu.late_polls = 20
    monkeypatch.setattr(f"{holder}.{name}", planted)
    with CudaPrefetcher(DataLoader(Draws(), 1), batch_transform=lambda batch: batch) as loader:
        read_on_the_gpu(loader)
    del loader
    torch.cuda.synchronize()
    assert any(found.startswith(fault) for found in gpu.take_faults())


def test_the_callers_stream_does_not_wait_for_the_batches_behind_its_own(gpu):
    def slow_after_the_first(batch):
        calls.append(torch.cuda._sleep(100 * SECOND if calls else 0))
        return batch

    calls = []
    batches = iter(
        CudaPrefetcher(Generated(lambda generator: torch.ones(1, device="cuda")), batch_transform=slow_after_the_first)
    )
    next(batches)
    assert len(calls) > 1
    assert torch.cuda.current_stream().query()


def test_every_tensor_is_recorded_on_the_stream_that_is_current_at_delivery(gpu):
    batches = iter(CudaPrefetcher([{"a": [torch.ones(1)], "b": (torch.ones(2),)}] * 3, batch_transform=dict))
    next(batches)
    with torch.cuda.stream(torch.cuda.Stream()):
        batch = next(batches)
        total = batch["a"][0].sum() + batch["b"][0].sum()
        del batch, batches
        assert total.item() == 3
    assert gpu.take_faults() == []


def test_the_host_stays_a_few_batches_ahead_of_the_callers_stream(gpu):
    steps = []
    for _ in CudaPrefetcher(Generated(lambda generator: torch.ones(1, device="cuda"), 20)):
        torch.cuda._sleep(SECOND // 100)
        steps.append(torch.cuda.current_stream().record_event())
        assert sum(not step.query() for step in steps) <= 6


def test_close_lets_copies_finish_before_their_memory_goes(gpu):
    gpu.late_polls = 20
    with CudaPrefetcher(DataLoader(Draws(), 4, num_workers=1)) as loader:
        batch = next(iter(loader))
        assert loader._engine.parts.ring.is_copying
    assert batch[0].tolist() == [0, 1, 2, 3]
    assert gpu.take_faults() == []


def test_streams_are_used_only_inside_next_and_on_the_callers_thread(gpu):
    """A call at any other time, or from another thread, would break a graph capture."""
    with CudaPrefetcher(DataLoader(Draws(), 2, num_workers=2)) as loader:
        for _ in loader:
            before = gpu.counts.total()
            time.sleep(0.02)
            assert gpu.counts.total() == before
    assert gpu.threads == {threading.get_ident()}


def test_the_gpu_is_the_one_that_is_current_at_the_first_iter(gpu):
    loader = CudaPrefetcher(DataLoader(range(4)))
    torch.cuda.set_device(1)
    assert {batch.device.index for batch in loader} == {1}
