"""A large CPU batch's memory is used again, and never while the caller can still see it."""

import weakref

import pytest
import torch
from torch.utils.data import DataLoader

from prefetch import CudaPrefetcher
from prefetch.transport.host_memory import HostMemory

SHAPE = (2, 3, 512, 512)


class Constants(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.full(SHAPE[1:], float(index))


@pytest.mark.parametrize(
    "keep",
    [
        lambda batch: batch,
        lambda batch: batch[1, 2, 5:7].detach(),
        lambda batch: batch.numpy()[0, 0],
        lambda batch: torch.from_dlpack(batch),
        lambda batch: batch.untyped_storage(),
    ],
    ids=["tensor", "view", "array", "dlpack", "storage"],
)
def test_memory_is_used_again_only_after_its_last_view_has_died(keep):
    memory, ones = HostMemory(), torch.ones(SHAPE)
    first = memory.copy_out(ones)
    address, kept = first.data_ptr(), keep(first)
    del first
    second = memory.copy_out(ones * 2)
    assert second.data_ptr() != address
    del kept
    assert memory.copy_out(ones * 3).data_ptr() == address
    assert second.eq(2).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool])
def test_the_copy_has_the_views_values_and_strides(dtype):
    view = torch.randint(0, 2, (5, 3, 600, 600)).to(dtype, memory_format=torch.channels_last)[1:]
    copy = HostMemory().copy_out(view)
    assert torch.equal(copy, view) and copy.stride() == view.stride() and copy._base is None


def test_spare_memory_is_bounded_and_goes_with_its_owner():
    memory, ones = HostMemory(), torch.ones(SHAPE)
    batches = [memory.copy_out(ones) for _ in range(9)]
    survivor = batches.pop()
    batches.clear()
    blocks = [weakref.ref(block) for block in memory._spare]
    assert len(blocks) == 4
    del memory
    assert not any(block() for block in blocks)
    assert torch.equal(survivor, ones)


def test_slices_that_the_loop_keeps_stay_as_they_were():
    with CudaPrefetcher(DataLoader(Constants(), 2, num_workers=1), "cpu") as loader:
        kept = [batch[1, 0, 0] if number % 2 else batch[1, 0, 0].clone() for number, batch in enumerate(loader)]
    assert [row.unique().tolist() for row in kept] == [[float(index)] for index in range(1, 16, 2)]
