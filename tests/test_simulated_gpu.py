"""Planted bugs, each beside its cure, to prove that the simulated GPU tells them apart."""

import os

import pytest
import torch
import triton
import triton.language as tl
from helpers import Pictures
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher


def kinds(gpu):
    return {fault.split(":")[0].split(" at ")[0] for fault in gpu.take_faults()}


@triton.jit
def add_one(source, target, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(target + at, tl.load(source + at) + 1)


def test_other_tests_see_no_simulated_gpu():
    assert not torch.cuda.is_available() or torch.cuda.get_device_name() != "simulated GPU"
    assert torch.Generator is torch._C.Generator


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_mixed_devices_are_refused(gpu, other):
    ones = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        ones + torch.ones(2, device=other)
    assert (ones + torch.ones(2, device=other).to("cuda") + torch.tensor(1)).tolist() == [3, 3]
    with pytest.raises(TypeError, match="numpy"):
        ones.numpy()


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("first", ["read", "write"])
@pytest.mark.parametrize("second", ["read", "write", "kernel reads", "kernel writes"])
def test_a_race_between_streams(gpu, first, second, waits):
    data, other, side = torch.ones(4, device="cuda"), torch.ones(4, device="cuda"), torch.cuda.Stream()
    uses = {
        "read": data.sum,
        "write": data.zero_,
        "kernel reads": lambda: add_one[(1,)](data, other, 4),
        "kernel writes": lambda: add_one[(1,)](other, data, 4),
    }
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        uses[first]()
    if waits:
        torch.cuda.current_stream().wait_stream(side)
    uses[second]()
    torch.cuda.synchronize()
    assert kinds(gpu) == ({"race"} if "write" in first + second and not waits else set())


@pytest.mark.parametrize("records", [False, True])
def test_a_missing_record_stream(gpu, records):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        data = torch.ones(4, device="cuda")
    torch.cuda.current_stream().wait_stream(side)
    data.sum()
    if records:
        data.record_stream(torch.cuda.current_stream())
    del data
    assert kinds(gpu) == (set() if records else {"missing record_stream"})


@pytest.mark.parametrize("waits", [False, True])
def test_a_host_buffer_refilled_in_mid_copy(gpu, waits):
    host = torch.ones(4, pin_memory=True)
    host.to("cuda", non_blocking=True)
    if waits:
        torch.cuda.current_stream().record_event().synchronize()
    host.numpy()[0] = 2
    torch.cuda.synchronize()
    assert kinds(gpu) == (set() if waits else {"race"})


def test_a_download_is_garbage_until_its_event_is_complete(gpu):
    host = torch.zeros(2, dtype=torch.int32, pin_memory=True)
    host.copy_(torch.full((2,), 5, dtype=torch.int32, device="cuda"), non_blocking=True)
    event = torch.cuda.current_stream().record_event()
    assert host.tolist() != [5, 5]
    assert event.query()
    assert (host.tolist(), gpu.syncs) == ([5, 5], [])


@pytest.mark.parametrize(
    "sync",
    [
        lambda data: data[0].item(),
        lambda data: data.cpu(),
        lambda data: data.tolist(),
        lambda data: data[data > 0],
        lambda data: data[torch.tensor([0])],
        lambda data: bool(data.any()),
        lambda data: data.nonzero(),
        lambda data: torch.tensor([1.0], device="cuda"),
        lambda data: data.copy_(torch.ones(4), non_blocking=True),
    ],
)
def test_a_host_sync(gpu, sync):
    data = torch.ones(4, device="cuda")
    data.copy_(torch.ones(4).pin_memory(), non_blocking=True).mul(2).sum()
    assert not gpu.syncs
    sync(data)
    assert gpu.syncs == [f"{__file__}:{sync.__code__.co_firstlineno}"]
    torch.cuda.set_sync_debug_mode("error")
    with pytest.raises(RuntimeError, match="synchronizing"):
        sync(data)


def test_each_stream_has_a_memory_pool_of_its_own(gpu):
    def growth(streams):
        before = torch.cuda.memory_reserved()
        for stream in streams:
            with torch.cuda.stream(stream):
                torch.empty(1 << 20, dtype=torch.uint8, device="cuda")
        return (torch.cuda.memory_reserved() - before) >> 20

    assert growth([torch.cuda.Stream()] * 5) == 1
    assert growth([torch.cuda.Stream() for _ in range(5)]) == 5
    gpu.capacity = 1 << 20
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(1 << 20, device="cuda")


@pytest.mark.parametrize(
    ("device", "size", "error"), [("cuda:1", 4, "launched on cuda:0"), ("cpu", 4, "cpu"), ("cuda", 3, "writes outside")]
)
def test_a_launch_with_a_bad_pointer(gpu, device, size, error):
    with pytest.raises(Exception, match=error):
        add_one[(1,)](torch.ones(4, device="cuda"), torch.ones(size, device=device), 4)
    assert kinds(gpu) == {"failed launch"}


def test_a_fall_back_from_triton_fails_the_test(gpu, monkeypatch):
    monkeypatch.setattr("simulated_gpu.kernels._tried", set())
    monkeypatch.setattr("triton.runtime.interpreter.GridExecutor.__call__", lambda *_, **__: 1 / 0)
    recipe = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    with pytest.raises(UserWarning, match="Triton cannot run"):
        list(CudaPrefetcher(DataLoader(Pictures(recipe), 2)))
    assert kinds(gpu) == {"failed launch"}


def test_a_forked_child_cannot_use_the_device(gpu):
    if not (child := os.fork()):
        try:
            torch.cuda.Stream()
        except RuntimeError:
            os._exit(7)
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_a_model_trains_and_draws_from_the_devices_generator(gpu):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2)).to("cuda")
    optimizer, state, losses = torch.optim.AdamW(model.parameters(), 0.05), torch.get_rng_state(), []
    for _ in range(20):
        data = torch.randn(32, 4, device="cuda")
        losses.append(torch.nn.functional.cross_entropy(model(data), (data[:, 0] > 0).long()))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert all(parameter.grad.is_cuda for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)
