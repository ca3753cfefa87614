"""Planted bugs, each beside its cure, to prove that the simulated GPU tells them apart."""

import os

import pytest
import torch
import triton
import triton.language as tl
from helpers import Pictures
from simulated_gpu.kernels import KernelFault
from simulated_gpu.ptx import UnknownOpcode
from torch.utils.data import DataLoader
from torchvision import transforms

from prefetch import CudaPrefetcher


def kinds(gpu):
    return {fault.split(":")[0].split(" at ")[0] for fault in gpu.take_faults()}


@triton.jit
def raise_to_two(source, target, COUNT: tl.constexpr):
    at = tl.arange(0, COUNT)
    tl.store(target + at, tl.maximum(tl.load(source + at), 2.0))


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
        "kernel reads": lambda: raise_to_two[(1,)](data, other, 4),
        "kernel writes": lambda: raise_to_two[(1,)](other, data, 4),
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
    ("device", "size", "error"), [("cuda:1", 4, "launched on cuda:0"), ("cpu", 4, "cpu"), ("cuda", 3, "write outside")]
)
def test_a_launch_with_a_bad_pointer(gpu, device, size, error):
    with pytest.raises(Exception, match=error):
        raise_to_two[(1,)](torch.ones(4, device="cuda"), torch.ones(size, device=device), 4)
    assert kinds(gpu) == {"failed launch"}


@triton.jit
def move_left(values, STRAYS: tl.constexpr, WAITS: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    moved = tl.load(values + at + 1)
    if WAITS:
        tl.debug_barrier()
    tl.store((values.to(tl.pointer_type(tl.int8)) + STRAYS).to(tl.pointer_type(tl.int32)) + at, moved)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    ("programs", "size", "strays", "waits", "error"),
    [
        (1, 129, 0, False, "race"),
        (2, 257, 0, True, "race"),
        (1, 128, 0, True, "read outside"),
        (1, 129, 2, True, "misaligned"),
    ],
)
def test_a_fault_within_a_kernel(gpu, backwards, programs, size, strays, waits, error):
    gpu.runs_backwards, values = backwards, torch.arange(129, dtype=torch.int32, device="cuda")
    move_left[(1,)](values, 0, True)
    assert values.tolist() == [*range(1, 129), 128]
    with pytest.raises(KernelFault, match=error):
        move_left[(programs,)](torch.arange(size, dtype=torch.int32, device="cuda"), strays, waits)
    assert kinds(gpu) == {"failed launch"}


@triton.jit
def copy_and_jump(source, target, distance):
    tl.store(target + distance, tl.load(source))


def test_a_write_that_lands_in_another_argument(gpu):
    source, target = torch.ones(8, device="cuda").split(4)
    with pytest.raises(KernelFault, match="strays into another argument"):
        copy_and_jump[(1,)](source, target, -2)
    assert kinds(gpu) == {"failed launch"}


@triton.jit
def apply_to(source, target, PTX: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    tl.store(target + at, tl.inline_asm_elementwise(PTX, "=r,r", [tl.load(source + at)], tl.int32, True, 1))


def test_an_unknown_opcode_is_an_error(gpu):
    values = torch.zeros(128, dtype=torch.int32, device="cuda")
    with pytest.raises(UnknownOpcode, match=r"brev\.u32"):
        apply_to[(1,)](values, values, "brev.b32 $0, $1;")
    assert kinds(gpu) == {"failed launch"}


def test_lanes_that_part_meet_again_and_work_is_counted_by_warps(gpu):
    loop = "{ .reg .pred more; mov.b32 $0, 0; AGAIN: add.s32 $0, $0, 3; setp.lt.s32 more, $0, $1; @more bra AGAIN; }"
    for most in (30, 330):
        limits = torch.ones(256, dtype=torch.int32)
        limits[40], limits[41] = most, 6
        apply_to[(2,)](limits.cuda(), got := torch.empty_like(limits, device="cuda"), loop)
        assert got.tolist() == limits.clamp(min=3).tolist()
    short, long = gpu.work
    assert (long.instructions - short.instructions, long.longest - short.longest) == (300, 300)
    assert (long.kernel, long.programs, long.loaded, long.stored) == ("test_simulated_gpu.apply_to", 2, 1024, 1024)


@triton.jit
def cast(source, target):
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_floats_are_narrowed_as_torch_narrows_them(gpu, dtype):
    tops = torch.arange(-(1 << 19), 1 << 19, dtype=torch.int32) << 12  # Every tie, every exponent and both zeros.
    values = torch.cat([tops, tops + 1]).view(torch.float32).nan_to_num(0, torch.inf, -torch.inf)
    cast[(len(values) // 1024,)](values.cuda(), got := torch.empty_like(values, dtype=dtype, device="cuda"))
    assert torch.equal(got.cpu().view(torch.int16), values.to(dtype).view(torch.int16))


@pytest.mark.fails_a_check
def test_a_fall_back_from_triton_fails_the_test(gpu, monkeypatch):
    monkeypatch.setattr("simulated_gpu.kernels.run", lambda name, *_: name.endswith("probe") or 1 / 0)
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


def test_autocast_gives_half_precision(gpu):
    layer, images = torch.nn.Conv2d(3, 4, 3).to("cuda"), torch.ones(1, 3, 8, 8, device="cuda")
    with torch.autocast("cuda"):
        scores = layer(images)
        assert torch.nn.functional.conv2d(images.cpu(), layer.weight.cpu()).dtype == torch.float32
    scores.sum().backward()
    assert (scores.dtype, scores.is_cuda, layer.weight.grad.dtype) == (torch.float16, True, torch.float32)
    assert layer.weight.grad.unique().tolist() == [36]


@pytest.mark.parametrize("amp", [False, True])
@pytest.mark.parametrize("way", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_model_trains_and_draws_from_the_devices_generator(gpu, way, amp):
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 2)).to("cuda")
    optimizer, state, losses = torch.optim.AdamW(model.parameters(), 0.05, **way), torch.get_rng_state(), []
    scaler = torch.amp.GradScaler(init_scale=256, enabled=amp)
    for _ in range(30):
        data = torch.randn(128, 4, device="cuda")
        with torch.autocast("cuda", enabled=amp):
            losses.append(torch.nn.functional.cross_entropy(model(data), (data[:, 0] > 0).long()))
        optimizer.zero_grad()
        scaler.scale(losses[-1]).backward()
        scaler.step(optimizer)
        scaler.update()
    assert losses[-1] < losses[0] / 2
    assert all(parameter.grad.is_cuda for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), state)
