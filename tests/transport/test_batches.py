"""A batch keeps its structure, belongs to the caller, and fits the ring whatever its size."""

import collections
import dataclasses
import io
import threading
import typing

import numpy as np
import pytest
import torch
from helpers import assert_matches_unwrapped, assert_same, generator_states, seed_all
from torch.nn.utils.rnn import PackedSequence, pack_sequence
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors

from prefetch import CudaPrefetcher
from prefetch.transport import tree


class Pair(typing.NamedTuple):
    left: torch.Tensor
    right: object


class Tagged(dict):
    pass


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    values: torch.Tensor
    name: str


def everything(samples):
    values = torch.tensor(samples)
    return {
        "pair": Pair(values, (None, "text", b"bytes", 1.5)),
        "tagged": Tagged(a=[values + 1]),
        "ordered": collections.OrderedDict(z=values.bfloat16(), a=values > 1),
        "frozen": Frozen(values.to(torch.complex64).conj(), "name"),
        "image": tv_tensors.Image(torch.ones(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)),
        "odd": [torch.tensor(3), torch.empty(0, 4), values.expand(3, -1), torch.eye(3)[:, 1], torch.eye(3).to_sparse()],
        "numpy": np.arange(3),
    }


workers = pytest.mark.parametrize("workers", [0, 1])


@workers
def test_any_structure_keeps_its_types_with_every_tensor_moved(workers, device):
    with CudaPrefetcher(DataLoader(range(6), 2, num_workers=workers, collate_fn=everything), device) as loader:
        got = list(loader)
    assert_same(got, [everything([first, first + 1]) for first in (0, 2, 4)], device)
    assert got[0]["image"].is_contiguous(memory_format=torch.channels_last)


def special(samples):
    boxes = tv_tensors.BoundingBoxes([[0, 1, 2, 3]], format="XYWH", canvas_size=(7, 9))
    return boxes, pack_sequence([torch.ones(2), torch.ones(3)], enforce_sorted=False), torch.ones(2, requires_grad=True)


@workers
def test_tensors_with_more_than_values(workers, device):
    ((boxes, packed, leaf),) = CudaPrefetcher(DataLoader([0], num_workers=workers, collate_fn=special), device)
    assert (type(boxes), boxes.format.name, boxes.canvas_size, boxes.device.type) == (
        tv_tensors.BoundingBoxes,
        "XYWH",
        (7, 9),
        device,
    )
    assert (type(packed), packed.batch_sizes.device.type, packed.batch_sizes.tolist()) == (
        PackedSequence,
        "cpu",
        [2, 2, 1],
    )
    assert packed.data.device.type == packed.sorted_indices.device.type == device
    assert leaf.requires_grad


def test_a_packed_sequences_sizes_are_not_among_the_tensors_to_move():
    tensors, rebuild = tree.flatten(pack_sequence([torch.ones(3), torch.ones(2)]))
    packed = rebuild([tensor.to("meta") for tensor in tensors])
    assert packed.data.is_meta
    assert packed.batch_sizes.tolist() == [2, 2, 1]


@workers
def test_a_batch_encoding(workers, device):
    encoding = pytest.importorskip("transformers.tokenization_utils_base").BatchEncoding
    loader = DataLoader(
        range(4), 2, num_workers=workers, collate_fn=lambda ids: encoding({"input_ids": torch.tensor(ids)})
    )
    assert_matches_unwrapped(lambda: loader, device)


@workers
def test_a_graph_batch(workers, device):
    geometric = pytest.importorskip("torch_geometric")
    graphs = [geometric.data.Data(torch.full((n, 1), n), torch.zeros(2, n).long()) for n in (2, 3)]
    (batch,) = CudaPrefetcher(geometric.loader.DataLoader(graphs, 2, num_workers=workers), device)
    assert batch.x.device.type == batch.ptr.device.type == device
    assert batch.to_data_list()[1].x.tolist() == [[3]] * 3


def test_in_this_process_a_batch_need_not_be_picklable(device):
    class Local:
        def __init__(self):
            self.values, self.lock, self.call = torch.ones(2), threading.Lock(), lambda: 3

    original = Local()
    (batch,) = CudaPrefetcher([original], device)
    assert (type(batch), batch.lock, batch.call(), batch.values.device.type) == (Local, original.lock, 3, device)
    assert original.values.is_cpu


class Sized(Dataset):
    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, index):
        return torch.full((self.sizes[index],), index, dtype=torch.uint8), index


@workers
def test_collected_batches_are_all_right_and_each_owns_its_memory(workers, device):
    loader = DataLoader(Sized([5000] * 40), 2, num_workers=workers)
    with CudaPrefetcher(loader, device) as prefetcher:
        got = list(prefetcher)
    assert_same(got, list(loader))
    assert got[0][1].untyped_storage().nbytes() == 16
    torch.save(got, io.BytesIO())


def test_slots_are_not_rounded_up_to_a_power_of_two():
    size = (1 << 22) + 1
    with CudaPrefetcher(DataLoader([torch.zeros(size, dtype=torch.uint8)] * 4, num_workers=1), "cpu") as loader:
        assert len(list(loader)) == 4
        assert 2 * size <= loader.report().memory["ring"] <= 2 * size * 1.2


def test_the_ring_grows_for_a_huge_batch_and_gives_the_memory_back(device):
    sizes = [10, 10, 150_000_000, *[10] * 24]
    with CudaPrefetcher(DataLoader(Sized(sizes), num_workers=1), device) as loader:
        held = []
        for number, (values, _) in enumerate(loader):
            assert values.shape == (1, sizes[number])
            assert values.min() == values.max() == number
            held.append(loader.report().memory["ring"])
    assert 150e6 < max(held) < 175e6
    assert held[-1] < 1e6


def test_a_python_without_memfd_create_as_condas(monkeypatch):
    monkeypatch.delattr("os.memfd_create", raising=False)
    assert_matches_unwrapped(lambda: DataLoader(Sized([9] * 4), num_workers=1))


def test_a_refused_page_lock_warns_once_and_goes_on():
    loader = CudaPrefetcher(DataLoader(Sized([9] * 6), num_workers=2), "cpu")
    batches = iter(loader)
    loader._engine.parts.ring.lock_for = 99
    with pytest.warns(UserWarning, match="could not page-lock.*ulimit -l") as caught:
        assert_same(list(batches), list(DataLoader(Sized([9] * 6))))
    assert len(caught) == 1


@pytest.mark.filterwarnings("ignore:.*makes the host wait")
def test_batch_transform_draws_per_batch_and_leaves_the_callers_generators_alone(device):
    def noisy(batch):
        return batch, torch.rand(1, device=batch.device).item(), *generator_states()

    def run(depth):
        seed_all()
        return [batch[1:] for batch in CudaPrefetcher([torch.ones(1)] * 3, device, batch_transform=noisy, depth=depth)]

    draws, states = run(1), generator_states()
    assert len({draw for batch in draws for draw in (batch[0], *batch[2:])}) == 9
    assert run(3) == draws
    seed_all()
    assert generator_states() == states


def test_the_callers_modes_do_not_leak_into_batches_made_early(device):
    batches = iter(CudaPrefetcher([torch.ones(2, 2)] * 3, device, batch_transform=lambda batch: batch @ batch))
    with torch.inference_mode(), torch.autocast(device):
        next(batches)
    batch = next(batches)
    assert (batch.dtype, batch.is_inference()) == (torch.float32, False)


def test_an_error_in_batch_transform_comes_at_its_batch():
    batches = iter(CudaPrefetcher([2, 1, 0, 4], "cpu", batch_transform=lambda number: 4 // number))
    assert [next(batches), next(batches)] == [2, 4]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [1]
