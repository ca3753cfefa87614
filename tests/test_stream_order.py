"""The real side-stream code, on any machine, against the latest schedule that its events allow."""

import threading
import time
import warnings

import lazy_cuda
import pytest
import torch
from helpers import Draws, Pictures, assert_same, epochs_of, seed_all
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher, Generated, engine
from prefetch.images.setup import ImageSetup
from prefetch.transport import stream


@pytest.fixture
def cuda(monkeypatch):
    cuda = lazy_cuda.Cuda()
    monkeypatch.setattr(stream, "cuda", cuda)
    monkeypatch.setattr(stream, "current_stream_handle", lambda index: cuda.caller.cuda_stream)
    monkeypatch.setattr(engine, "stream_for", stream.SideStream)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda tensor, on: cuda.recorded.append((tensor, on)))
    for name in ("range_push", "range_pop"):
        monkeypatch.setattr(torch.cuda.nvtx, name, lambda *_: None)
    return cuda


def read_on_callers_stream(cuda, loader):
    got = []
    for batch in loader:
        cuda.caller.enqueue(lambda batch=batch: got.append([part.clone() for part in batch]))
    cuda.caller.synchronize()
    return got


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("offload", [False, True])
def test_batches_are_right_however_late_the_work_runs(cuda, offload, workers, depth):
    recipe = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    loader = DataLoader(Pictures(recipe, repeat=8), 2, shuffle=True, num_workers=workers)
    want = epochs_of(loader, 2)
    seed_all()
    with CudaPrefetcher(loader, "cpu", offload=offload, depth=depth) as prefetcher:
        assert_same([read_on_callers_stream(cuda, prefetcher) for _ in range(2)], want)
    assert len(cuda.streams) == 1


def test_a_batch_is_garbage_until_the_callers_stream_gets_to_it(cuda):
    with CudaPrefetcher(DataLoader(range(1, 9), 2), "cpu") as loader:
        batch = next(iter(loader))
        assert batch.tolist() != [1, 2]
        cuda.caller.synchronize()
        assert batch.tolist() == [1, 2]
        assert cuda.streams[0].queue  # It did not wait for the batches behind this one.


def test_every_tensor_is_recorded_on_the_stream_that_is_current_at_delivery(cuda):
    batches = iter(CudaPrefetcher([{"a": [torch.ones(1)], "b": (torch.ones(2),)}] * 3, "cpu", batch_transform=dict))
    next(batches)
    cuda.caller = lazy_cuda.Stream()
    batch = next(batches)
    recorded = [id(tensor) for tensor, on in cuda.recorded if on is cuda.caller]
    assert sorted(recorded) == sorted([id(batch["a"][0]), id(batch["b"][0])])


@pytest.mark.parametrize("through", ["batch_transform", "Generated"])
def test_the_side_stream_sees_what_the_caller_queued_before(cuda, through):
    weight = torch.zeros(1)
    cuda.caller.enqueue(lambda: weight.fill_(5))
    source = Generated(lambda _: [weight + 0], 1) if through == "Generated" else DataLoader(range(1))
    loader = CudaPrefetcher(source, "cpu", batch_transform=None if through == "Generated" else lambda _: [weight + 0])
    (batch,) = next(iter(loader))
    cuda.streams[0].synchronize()
    assert batch.item() == 5


def test_the_host_stays_a_few_batches_ahead_of_the_callers_stream(cuda):
    finished = []
    for number, _ in enumerate(CudaPrefetcher(Generated(lambda _: torch.ones(1), 30), "cpu")):
        cuda.caller.enqueue(lambda: finished.append(1))
        assert number - len(finished) <= 5


def test_close_lets_copies_finish_before_their_memory_goes(cuda):
    with CudaPrefetcher(DataLoader(Draws(), 4, num_workers=1), "cpu") as loader:
        batch = next(iter(loader))
        copying = [event for _, event in loader._engine.parts.ring._copying]
    assert copying
    assert all(event.stream.done >= event.count for event in copying)
    cuda.caller.synchronize()
    assert batch[0].tolist() == [0, 1, 2, 3]


def test_transforms_kept_on_the_cpu_and_no_workers_each_warn_once(cuda):
    class Compose:
        def __call__(self, image):
            return transforms.functional.to_tensor(image.resize((8, 8)))

    Compose.__module__ = "albumentations.core.composition"
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        patch.setattr(ImageSetup, "of", lambda options, device: ImageSetup(options, device, False, ""))
        loader = CudaPrefetcher(DataLoader(Pictures(Compose()), 2), "cpu")
        assert_same([read_on_callers_stream(cuda, loader) for _ in range(2)], epochs_of(loader.loader, 2))
        read_on_callers_stream(cuda, CudaPrefetcher(DataLoader(Pictures(transforms.ToTensor()), 1), "cpu"))
    messages = [str(warning.message) for warning in caught]
    assert sum("albumentations runs only on the CPU; use" in message for message in messages) == 1
    assert sum("has no workers" in message for message in messages) == 2


def test_streams_are_used_only_inside_next_and_on_the_callers_thread(cuda, monkeypatch):
    """A call at any other time, or from another thread, would break a graph capture."""
    threads, record = [], lazy_cuda.Event.record
    monkeypatch.setattr(lazy_cuda.Event, "record", lambda *args: threads.append(threading.get_ident()) or record(*args))
    with CudaPrefetcher(DataLoader(Draws(), 2, num_workers=2), "cpu") as loader:
        for _ in loader:
            before = len(threads)
            time.sleep(0.02)
            assert len(threads) == before
    assert set(threads) == {threading.get_ident()}


def test_the_gpu_is_the_one_that_is_current_at_the_first_iter(monkeypatch):
    def stop_here(device, depth):
        raise LookupError(device)

    current = [0]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current[0])
    monkeypatch.setattr(engine, "stream_for", stop_here)
    loader = CudaPrefetcher(DataLoader(range(4)))
    current[0] = 3
    with pytest.raises(LookupError, match="cuda:3"):
        iter(loader)
