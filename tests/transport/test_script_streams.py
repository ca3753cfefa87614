"""Loops with streams of their own. Each is right over a stock loader, so the simulated GPU must find no fault in it."""

import collections
import contextlib

import pytest
import torch
from helpers import Pictures, assert_same, seed_all
from torch._subclasses import FakeTensorMode
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher
from prefetch.transport import script_streams

SECOND = 2_000_000_000  # In cycles.
RECIPE = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])


@contextlib.contextmanager
def by_set_stream(stream):
    before = torch.cuda.current_stream()
    torch.cuda.set_stream(stream)
    yield
    torch.cuda.set_stream(before)


def reading_ahead(count):
    """apex's prefetcher and timm's read one batch ahead."""

    def loop(loader, using):
        own, queue = torch.cuda.Stream(), collections.deque()
        for images, _ in loader:
            with using(own):
                images = images.cuda(non_blocking=True).mul(2)
            queue.append((images, own.record_event()))
            if len(queue) == count:
                images, ready = queue.popleft()
                torch.cuda.current_stream().wait_event(ready)
                images.record_stream(torch.cuda.current_stream())
                yield images + 1

    return loop


def training_on_its_own_stream(loader, using):
    own = torch.cuda.Stream()
    for images, _ in loader:
        with using(own):
            result = torch.empty(images.shape, device="cuda").copy_(images, non_blocking=True)
        yield result


def a_new_stream_each_step(loader, using):
    for images, _ in loader:
        with using(torch.cuda.Stream(priority=-1)):
            result = images[:1].to("cuda") + 1
        yield result


def reading_old_batches(loader, using):
    batches = [images[1:] for images, _ in loader]
    with using(torch.cuda.Stream()):
        results = [batches.pop().cuda() + 1 for _ in range(len(batches))]
    yield from results


def fetching_on_its_own_stream(loader, using):
    own, batches = torch.cuda.Stream(), iter(loader)
    for _ in range(len(loader)):
        with using(own):
            images, labels = next(batches)
            images = images.cuda(non_blocking=True) * 2
        torch.cuda.current_stream().wait_stream(own)
        images.record_stream(torch.cuda.current_stream())
        yield images.sum((1, 2, 3)) + labels.cuda()


LOOPS = {
    "next() on its own": fetching_on_its_own_stream,
    "one ahead": reading_ahead(1),
    "five ahead": reading_ahead(5),
    "own stream": training_on_its_own_stream,
    "new streams": a_new_stream_each_step,
    "old batches": reading_old_batches,
}
WAYS = {
    "torch.cuda.stream": lambda stream: torch.cuda.stream(stream),
    "with": lambda stream: stream,
    "set_stream": by_set_stream,
}


@pytest.fixture(autouse=True)
def _no_stream_is_known(monkeypatch):
    monkeypatch.setattr(script_streams, "_of_device", {})


def assert_right(gpu, loop, using, **options):
    gpu.late_polls, loader, results = 3, DataLoader(Pictures(RECIPE, repeat=4), 2), []
    for batches in (loader, CudaPrefetcher(loader, **options)):
        seed_all()
        made = list(loop(batches, using))
        torch.cuda.synchronize()
        results.append([tensor.cpu() for tensor in made])
    assert_same(*results)
    assert gpu.take_faults() == []


@pytest.mark.parametrize("options", [{}, {"batch_transform": lambda batch: batch}], ids=["plain", "batch_transform"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_may_read_its_batches_on_any_stream(gpu, loop, way, options):
    assert_right(gpu, LOOPS[loop], WAYS[way], **options)


@pytest.mark.cuda
@pytest.mark.parametrize("way", WAYS)
def test_a_stream_that_falls_far_behind_still_reads_its_own_batches(way):
    """This one can fail on a real GPU too."""
    own, results = torch.cuda.Stream(), []
    for batch in CudaPrefetcher(DataLoader(torch.arange(40.0)[:, None].repeat(1, 1 << 16), 1, num_workers=1)):
        with WAYS[way](own):
            torch.cuda._sleep(SECOND // 100)
            results.append(batch.cuda().amax())
    torch.cuda.synchronize()
    assert torch.stack(results).tolist() == list(range(40))


def test_the_usual_prefetcher_is_right_even_on_a_stream_that_we_cannot_see(gpu, monkeypatch):
    monkeypatch.setattr(script_streams, "is_external", lambda stream: True)
    assert_right(gpu, LOOPS["one ahead"], torch.cuda.stream)


@pytest.mark.parametrize("options", [{}, {"batch_transform": lambda batch: batch}], ids=["plain", "batch_transform"])
@pytest.mark.parametrize("on_its_own", [False, True])
def test_next_does_not_wait_for_the_step_on_either_stream(gpu, on_its_own, options):
    stream = torch.cuda.Stream() if on_its_own else torch.cuda.current_stream()
    batches = iter(CudaPrefetcher(DataLoader(Pictures(RECIPE, repeat=4), 2), depth=1, **options))
    next(batches)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(3 * SECOND)
    step = stream.record_event()
    next(batches), next(batches)
    assert not step.query()


def test_next_does_not_wait_for_a_step_on_the_stream_that_torch_also_gave_to_us(gpu):
    batches = iter(CudaPrefetcher(DataLoader(Pictures(RECIPE, repeat=4), 2), depth=1))
    next(batches)
    for _ in range(32):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(3 * SECOND)
    step = stream.record_event()
    next(batches), next(batches)
    assert not step.query()


def test_a_stream_may_first_be_used_while_the_script_traces_with_fake_tensors(gpu):
    kept = next(iter(CudaPrefetcher(DataLoader(range(4)))))
    with FakeTensorMode(), torch.cuda.stream(stream := torch.cuda.Stream()):
        pass
    with torch.cuda.stream(stream):
        more = kept + 1
        del kept
    torch.cuda.synchronize()
    assert (more.tolist(), gpu.take_faults()) == ([1], [])


def test_a_stream_that_joins_a_graph_capture_is_left_alone(gpu, monkeypatch):
    kept = next(iter(CudaPrefetcher(DataLoader(range(4)))))
    stream = torch.cuda.Stream()
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    before = gpu.counts["wait_event"], gpu.counts["record_stream"]
    with torch.cuda.stream(stream):
        assert (gpu.counts["wait_event"], gpu.counts["record_stream"]) == before
    assert kept.tolist() == [0]


def test_batches_are_not_kept_alive(gpu):
    with CudaPrefetcher(DataLoader(Pictures(RECIPE), 2)) as loader:
        collections.deque(training_on_its_own_stream(loader, torch.cuda.stream), 0)
    assert not script_streams._of_device[0]._delivered
