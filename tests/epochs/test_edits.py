"""Work that was done ahead, or kept, never outlives what it was made from."""

import copy
import dataclasses
import io
import multiprocessing
import random
import sys
import time
import types
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import Draws, Stream, assert_matches_unwrapped, assert_same, generator_states, seed_all
from PIL import Image
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)
from torchvision import datasets, transforms
from torchvision.transforms import v2

from prefetch import ArrayDataset, CudaPrefetcher, Generated


def flat(batches):
    return [value for batch in batches for value in (batch[0] if isinstance(batch, list) else batch).tolist()]


def workers_now():
    return {child.pid for child in multiprocessing.active_children()}


class Counted(Dataset):
    def __init__(self, size=16):
        self.reads = multiprocessing.RawArray("i", size)

    def __len__(self):
        return len(self.reads)

    def __getitem__(self, index):
        self.reads[index] += 1
        return index


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_an_unedited_sampler_keeps_its_read_ahead_and_an_edited_one_loses_it():
    dataset, sampler = Counted(), SubsetRandomSampler(list(range(8)))
    with CudaPrefetcher(DataLoader(dataset, 2, sampler=sampler, num_workers=1), "cpu", seed=0) as loader:
        list(loader)
        wait_until(lambda: sum(dataset.reads) == 12)
        assert sorted(flat(loader)) == list(range(8))
        wait_until(lambda: sum(dataset.reads) >= 20)
        assert sum(dataset.reads) == 20  # Nothing was read twice.
        before, sampler.indices = workers_now(), list(range(8, 16))
        assert sorted(flat(loader)) == list(range(8, 16))
        assert workers_now() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_weights_and_batch_size_are_read_at_each_iter(workers):
    sampler = WeightedRandomSampler([1.0] * 10 + [0.0] * 10, 12)
    with CudaPrefetcher(DataLoader(range(20), 4, sampler=sampler, num_workers=workers), "cpu", seed=0) as loader:
        assert max(flat(loader)) < 10
        sampler.weights = sampler.weights.flip(0)
        assert min(flat(loader)) >= 10
        loader.batch_sampler.batch_size = 6
        assert [len(batch) for batch in loader] == [6, 6]


class Holding(Dataset):
    def __init__(self, held, read):
        self.held, self.read = held, read

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return int(self.read(self.held))


@dataclasses.dataclass(slots=True)
class Slotted:
    value: int = 0


HELD = {
    "list": (lambda: [0] * 500, lambda held: held[333], lambda held: held.__setitem__(333, 1)),
    "records": (lambda: [{"y": 0} for _ in range(200)], lambda held: held[77]["y"], lambda held: held[77].update(y=1)),
    "array": (lambda: np.zeros(999), lambda held: held[5], lambda held: held.put(5, 1)),
    "tensor": (lambda: torch.zeros(3), lambda held: held[1], lambda held: held.numpy().fill(1)),
    "slots": (Slotted, lambda held: held.value, lambda held: setattr(held, "value", 1)),
    "frame": (lambda: pd.DataFrame({"y": [0]}), lambda held: held["y"][0], lambda held: held.__setitem__("y", [1])),
    "shared": (lambda: multiprocessing.Value("i"), lambda held: held.value, lambda held: setattr(held, "value", 1)),
}


@pytest.mark.parametrize("name", HELD)
def test_workers_see_an_edit_to_the_dataset_and_stay_if_there_is_none(name):
    make, read, change = HELD[name]
    dataset = Holding(make(), read)
    with CudaPrefetcher(DataLoader(dataset, 2, num_workers=1), "cpu", seed=0) as loader:
        list(loader)
        before = workers_now()
        assert flat(loader) == [0] * 8
        assert workers_now() == before
        change(dataset.held)
        assert flat(loader) == [1] * 8


class Curriculum(Dataset):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch, self.noise = epoch, random.random()

    def __len__(self):
        return 4 * (self.epoch + 1)

    def __getitem__(self, index):
        return self.epoch + self.noise


def test_a_length_and_draws_that_follow_set_epoch():
    def run(workers):
        with CudaPrefetcher(DataLoader(Curriculum(), 2, True, num_workers=workers), "cpu", seed=0) as loader:
            return [flat(loader) for _ in range(3)]

    epochs = run(2)
    assert [(len(epoch), len(set(epoch)), int(epoch[0])) for epoch in epochs] == [(4, 1, 0), (8, 1, 1), (12, 1, 2)]
    assert run(0) == epochs


class SharedEpoch(Draws):
    def __init__(self):
        super().__init__(8)
        self.epoch = multiprocessing.Value("i", 0)

    def set_epoch(self, epoch):
        self.epoch.value = epoch

    def __getitem__(self, index):
        time.sleep(0.02 * (index // 2 % 2))
        return self.epoch.value


class EpochInAFile(SharedEpoch):
    def set_epoch(self, epoch):
        self.path.with_name(str(epoch)).touch()

    def __getitem__(self, index):
        time.sleep(0.02 * (index // 2 % 2))
        return max(int(file.name) for file in self.path.parent.iterdir())


@pytest.mark.parametrize("kind", [SharedEpoch, EpochInAFile])
def test_no_sample_sees_the_next_epoch_early(kind, tmp_path):
    dataset = kind()
    dataset.path = tmp_path / "0"
    with CudaPrefetcher(DataLoader(dataset, 2, num_workers=2), "cpu", seed=0) as loader:
        for epoch in range(3):
            assert flat(loader) == [epoch] * 8
            assert kind is EpochInAFile or dataset.epoch.value == epoch


def test_set_epoch_in_mid_epoch_waits_for_its_end():
    with CudaPrefetcher(DataLoader(SharedEpoch(), 1), "cpu", seed=0) as loader:
        assert {int(batch) for batch in loader if not loader.set_epoch(5)} == {0}
        assert set(flat(loader)) == {5}


def test_the_same_set_epoch_on_the_sampler_gives_the_same_order():
    sampler = DistributedSampler(range(20), 1, 0)
    loader = CudaPrefetcher(DataLoader(range(20), 5, sampler=sampler), "cpu", seed=0)
    orders = [sampler.set_epoch(epoch) or flat(loader) for epoch in (0, 0, 1, 1, 0)]
    assert orders[0] == orders[1] == orders[4] != orders[2] == orders[3]
    assert type(copy.deepcopy(sampler).epoch) is int


def test_cached_rows_follow_their_subset_and_their_arrays(device):
    values = np.arange(8)
    subset = Subset(ArrayDataset(values), [0, 1, 2, 3])
    with CudaPrefetcher(DataLoader(subset, 2), device, cache="device") as loader:
        assert flat(loader) == [0, 1, 2, 3]
        kept, subset.indices = loader._engine.parts.cache, [4, 5, 6, 7]
        assert flat(loader) == [4, 5, 6, 7]
        assert loader._engine.parts.cache is kept
        values[4] = 40
        assert flat(loader) == [40, 5, 6, 7]
        subset.dataset = TensorDataset(-torch.arange(8))
        assert flat(loader) == [-4, -5, -6, -7]


@dataclasses.dataclass
class Record:
    number: int
    values: object = None


class Reusing(IterableDataset):
    def __iter__(self):
        array, tensor, record, holder, raw = (
            np.zeros(1),
            torch.zeros(1),
            Record(0),
            Record(0, np.zeros(1)),
            bytearray(1),
        )
        for number in range(6):
            array[0] = tensor[0] = record.number = holder.values[0] = raw[0] = number
            yield array, tensor, record, holder, raw


@pytest.mark.parametrize("loader", [Reusing(), DataLoader(Reusing(), None, collate_fn=tuple)], ids=["plain", "loader"])
def test_a_reused_buffer_is_delivered_as_it_was_read(loader, device):
    got = [
        {array[0], tensor.item(), record.number, holder.values[0], raw[0]}
        for array, tensor, record, holder, raw in CudaPrefetcher(loader, device)
    ]
    assert got == [{number} for number in range(6)]


def test_an_object_that_has_not_changed_is_delivered_itself():
    records = [Record(number) for number in range(4)]
    assert list(map(id, CudaPrefetcher(records, "cpu"))) == list(map(id, records))


def test_generated_may_reuse_its_tensor(device):
    numbers, out = iter(range(99)), torch.empty((), device=device)
    assert [int(batch) for batch in CudaPrefetcher(Generated(lambda _: out.fill_(next(numbers)), 6), device)] == [
        *range(6)
    ]


def test_a_batch_transform_that_is_switched_between_epochs(device):
    gain = [1]
    loader = DataLoader(range(1, 5), 2, num_workers=1)
    with CudaPrefetcher(loader, device, seed=0, batch_transform=lambda batch: batch * gain[0]) as prefetcher:
        assert flat(prefetcher) == [1, 2, 3, 4]
        gain[0] = 10
        assert flat(prefetcher) == [10, 20, 30, 40]


COLUMNS = TensorDataset(torch.arange(60).view(20, 3), torch.arange(20))
UNUSUAL = {
    "nonzero": lambda **more: DataLoader(Subset(COLUMNS, (torch.arange(20) % 2).nonzero()), 4, **more),
    "dict": lambda **more: DataLoader(Subset(COLUMNS, {0: 5, 1: 7}), 2, **more),
    "never drawn": lambda **more: DataLoader(Subset(COLUMNS, [3, 4, 99]), 2, sampler=[0, 1], **more),
    "slices": lambda **more: DataLoader(COLUMNS, batch_sampler=[[slice(0, 2), slice(5, 7)], [1, 2]], **more),
    "pairs": lambda **more: DataLoader(TensorDataset(COLUMNS.tensors[0]), 2, sampler=[(0, 1), (4, 2)], **more),
    "bools": lambda **more: DataLoader(COLUMNS, 2, sampler=[True, True], **more),
    "lists": lambda **more: DataLoader(COLUMNS, 2, sampler=[[0, 1], [5, 6]], **more),
}


@pytest.mark.parametrize("more", [{}, {"num_workers": 1, "worker_init_fn": abs}], ids=["here", "worker"])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_indices_are_read_the_ordinary_way(name, more):
    assert_matches_unwrapped(lambda: UNUSUAL[name](**more))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("seed", [None, 0])
def test_a_samplers_error_comes_after_its_batches(workers, seed):
    class Failing:
        def __iter__(self):
            yield from range(5)
            raise ValueError("no more")

    got = []
    with pytest.raises(ValueError, match="no more"):
        got.extend(
            map(int, CudaPrefetcher(DataLoader(range(9), sampler=Failing(), num_workers=workers), "cpu", seed=seed))
        )
    assert got == [0, 1, 2, 3, 4]


def test_a_datasets_stop_iteration_ends_the_epoch_as_it_does_unwrapped():
    assert_matches_unwrapped(lambda: DataLoader(Holding(iter(()), next), 2))


def test_plan_takes_the_samplers_own_keys():
    assert "sample by sample" in str(CudaPrefetcher(DataLoader({"a": torch.ones(1)}, sampler=["a"]), "cpu").plan())


def test_torchs_warnings_are_still_given(monkeypatch):
    class Unsplit(IterableDataset):
        def __len__(self):
            return 3

        def __iter__(self):
            return iter(range(3))

    loader = CudaPrefetcher(DataLoader(Unsplit(), None, num_workers=2), "cpu")
    with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 3"):
        assert (len(loader), sum(1 for _ in loader)) == (3, 6)
    monkeypatch.setattr(DataLoader, "check_worker_number_rationality", lambda _: warnings.warn("many", stacklevel=1))
    with pytest.warns(UserWarning, match="many"):
        iter(loader)


class Cropping(Draws):
    def __init__(self, seed):
        import albumentations

        super().__init__(8)
        self.crops = [albumentations.Compose([albumentations.RandomCrop(1, 1)], seed=seed) for _ in range(2)]

    def __getitem__(self, index):
        return [int(crop(image=np.arange(256, dtype=np.uint8).reshape(16, 16))["image"].item()) for crop in self.crops]


@pytest.mark.filterwarnings("error:cuda-prefetch. the dataset keeps")
@pytest.mark.parametrize("own_seed", [None, 7])
def test_seed_reaches_albumentations(own_seed):
    def run(workers):
        with CudaPrefetcher(DataLoader(Cropping(own_seed), 2, num_workers=workers), "cpu", seed=0) as loader:
            return [list(loader) for _ in range(2)]

    epochs = run(0)
    assert_same(run(2), epochs)
    assert flat(epochs[0]) != flat(epochs[1])
    assert all(torch.equal(*batch) for batch in epochs[0]) == (own_seed is not None)  # Twins stay in step.
    assert Cropping(7)[0] == Cropping(7)[0]


def test_a_generator_that_seed_cannot_reach_is_named():
    with pytest.warns(UserWarning, match="generator of its own"):
        iter(CudaPrefetcher(DataLoader(Holding(np.random.default_rng(), np.random.Generator.random)), "cpu", seed=0))


SCALE = 1
SETTINGS = types.ModuleType("the_scripts_settings")


class Holder(Dataset):
    """Its samples show whatever `read` finds in it."""

    offset = 0

    def __init__(self, held, read):
        self.held, self.read, self.steps = held, read, [[0]]

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return (self.read(self.held) + self.steps[0][0] + self.offset + SETTINGS.shift) * SCALE


def _set(owner, key, value):
    owner[key] = value


def _imported(held):
    import the_scripts_settings

    return the_scripts_settings.size


_MANY = 30_000
# What the dataset holds, how it reads that, and an edit after which the sum is another.
HARD_TO_SEE = {
    "a step beside many paths": (
        lambda: [Path(str(number)) for number in range(_MANY)],
        len,
        lambda dataset, patch: _set(dataset.steps[0], 0, 5),
    ),
    "a step beside many records": (
        lambda: [{"label": 1} for _ in range(_MANY)],
        len,
        lambda dataset, patch: _set(dataset.steps[0], 0, 5),
    ),
    "the last of many records": (
        lambda: [{"label": 1} for _ in range(_MANY)],
        lambda held: held[-1]["label"],
        lambda dataset, patch: _set(dataset.held[-1], "label", 5),
    ),
    "one list among many numbers": (
        lambda: [*range(777), [1], *range(_MANY)],
        lambda held: held[777][0],
        lambda dataset, patch: _set(dataset.held[777], 0, 5),
    ),
    "one value of a large array": (
        lambda: np.ones(20 << 20, np.uint8),
        lambda held: int(held[1]),
        lambda dataset, patch: _set(dataset.held, 1, 5),
    ),
    "a list in an array": (
        lambda: np.array([[1], None], object),
        lambda held: held[0][0],
        lambda dataset, patch: _set(dataset.held[0], 0, 5),
    ),
    "a bytearray": (lambda: bytearray(b"a"), sum, lambda dataset, patch: _set(dataset.held, 0, 5)),
    "a PIL image": (
        lambda: Image.new("L", (2, 2), 1),
        lambda held: held.getpixel((0, 0)),
        lambda dataset, patch: dataset.held.putpixel((0, 0), 5),
    ),
    "an object that a long list repeats": (
        lambda: [[1]] * _MANY + [[2]] * _MANY,
        lambda held: held[-1][0],
        lambda dataset, patch: _set(dataset.held[-1], 0, 5),
    ),
    "a module that is held": (
        lambda: SETTINGS,
        lambda held: held.size,
        lambda _, patch: patch.setattr(SETTINGS, "size", 5),
    ),
    "a module that is imported late": (lambda: 1, _imported, lambda _, patch: patch.setattr(SETTINGS, "size", 5)),
    "a built-in method's dict": (
        lambda: {0: 1}.get,
        lambda held: held(0),
        lambda dataset, _: _set(dataset.held.__self__, 0, 5),
    ),
    "a function's attribute": (
        lambda: _imported,
        lambda held: held.size,
        lambda _, patch: patch.setattr(_imported, "size", 5),
    ),
    "a BytesIO": (
        lambda: io.BytesIO(b"a"),
        lambda held: held.getvalue()[0],
        lambda dataset, _: dataset.held.write(b"b"),
    ),
    "a generator's seed": (
        torch.Generator,
        lambda held: held.initial_seed() % 99,
        lambda dataset, _: dataset.held.manual_seed(5),
    ),
    "the last of many arrays": (
        lambda: [np.ones(8 << 20, np.uint8) for _ in range(10)],
        lambda held: int(held[-1][7]),
        lambda dataset, patch: _set(dataset.held[-1], 7, 5),
    ),
    "a step beside a lazy module": (
        lambda: torch.nn.LazyLinear(3),
        callable,
        lambda dataset, _: _set(dataset.steps[0], 0, 5),
    ),
    "a patch to Pillow": (
        lambda: "L",
        lambda held: Image.new(held, (1, 1)).width,
        lambda dataset, patch: patch.setattr(Image, "new", lambda mode, size, new=Image.new: new(mode, (5, 5))),
    ),
    "a class attribute": (lambda: 1, int, lambda dataset, patch: patch.setattr(Holder, "offset", 5)),
    "a global": (lambda: 1, int, lambda dataset, patch: patch.setitem(globals(), "SCALE", 5)),
    "a module's setting": (lambda: 1, int, lambda dataset, patch: patch.setattr(SETTINGS, "shift", 5)),
}
SETTINGS.shift, SETTINGS.size, _imported.size = 0, 1, 1
sys.modules[SETTINGS.__name__] = SETTINGS


@pytest.mark.filterwarnings("ignore:.*generator of its own")
@pytest.mark.parametrize("name", HARD_TO_SEE)
def test_an_edit_that_is_hard_to_see_reaches_the_workers(monkeypatch, name):
    make, read, edit = HARD_TO_SEE[name]
    dataset = Holder(make(), read)
    with CudaPrefetcher(DataLoader(dataset, 2, num_workers=1), "cpu", seed=0) as loader:
        before = flat(loader)
        edit(dataset, monkeypatch)
        assert flat(loader) == flat(DataLoader(dataset, 2)) != before


@pytest.mark.parametrize(
    ("name", "persistent", "are_kept"),
    [
        ("a step beside many paths", False, True),
        ("a step beside many records", False, False),
        ("a step beside many records", True, True),
    ],
)
def test_workers_are_kept_if_all_can_be_checked_or_they_are_persistent(monkeypatch, name, persistent, are_kept):
    make, read, edit = HARD_TO_SEE[name]
    dataset = Holder(make(), read)
    with CudaPrefetcher(DataLoader(dataset, 2, num_workers=1, persistent_workers=persistent), "cpu", seed=0) as loader:
        before, workers = flat(loader), workers_now()
        assert flat(loader) == before
        assert (workers_now() == workers) == are_kept
        edit(dataset, monkeypatch)
        assert flat(loader) != before


def test_the_usual_datasets_keep_their_workers(folder):
    transform = transforms.Compose([v2.RandomResizedCrop(8), transforms.RandAugment(), transforms.ToTensor()])
    dataset = datasets.ImageFolder(folder, transform)
    dataset.table = pd.DataFrame({"path": [path for path, _ in dataset.samples], "label": dataset.targets})
    dataset.samples *= 50_000
    with CudaPrefetcher(DataLoader(dataset, 4, sampler=range(8), num_workers=1), "cpu", seed=0) as loader:
        list(loader)
        workers = workers_now()
        list(loader)
        assert workers_now() == workers


class Noise:
    """An iterable, and a sampler, that draws as it goes."""

    def __iter__(self):
        return (int(torch.randint(8, ())) for _ in range(12))


@pytest.mark.parametrize(
    "make",
    [
        lambda: DataLoader(Draws(), 4, shuffle=True),
        lambda: DataLoader(Stream(), 2),
        lambda: DataLoader(TensorDataset(torch.arange(8)), 2, sampler=Noise()),
        lambda: (torch.rand(3) for _ in range(6)),
    ],
    ids=["samples", "stream", "rows", "generator"],
)
def test_with_no_workers_the_loop_and_the_loader_draw_in_the_same_order(device, make):
    def run(loader):
        seed_all()
        return [(batch, generator_states()) for batch in loader]

    assert_same(run(CudaPrefetcher(make(), device)), run(make()))
