"""A wrapped loader with code of its own keeps that code, and gets our workers underneath."""

import itertools
import threading
import time

import psutil
import pytest
import torch
from helpers import Draws, assert_matches_unwrapped, assert_same, epochs_of, generator_states, seed_all, write_folder
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher, compare, diagnose

RECIPE = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
MOVED = ["RandomResizedCrop", "ToTensor"]


class Passing(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Editing(DataLoader):
    """Its code was written for CPU tensors."""

    def __iter__(self):
        for images, labels in super().__iter__():
            images[:, 0] = 0
            yield torch.from_numpy(images.numpy() * 2), torch.arange(9)[labels]


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return itertools.chain.from_iterable(itertools.repeat(self.sampler))


class Endless(DataLoader):
    """It keeps one iterator, which it asks for directly, and ends its workers itself."""

    batches = None

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        vars(self)["batch_sampler"] = Repeating(self.batch_sampler)

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        if self.batches is None:
            self.batches = self._get_iterator()
        return itertools.islice(self.batches, len(self))

    def close(self):
        if hasattr(self.batches, "_workers"):
            self.batches._shutdown_workers()


class Holding:
    def __init__(self, *args, **kwargs):
        self.parts = {"train": DataLoader(*args, **kwargs)}

    def __iter__(self):
        return ({"x": images, "y": labels} for images, labels in self.parts["train"])


class Zipping:
    def __init__(self, *args, **kwargs):
        self.loaders = DataLoader(*args, **kwargs), DataLoader(*args, **kwargs)

    def __iter__(self):
        return zip(*self.loaders)


class Building:
    """It makes its DataLoader afresh for each epoch."""

    def __init__(self, *args, **kwargs):
        self.make = lambda: DataLoader(*args, **kwargs)

    def __iter__(self):
        return iter(self.make())


KINDS = [Passing, Editing, Endless, Holding, Zipping, Building]


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}], ids=len)
@pytest.mark.parametrize("kind", KINDS)
def test_its_dataloader_is_served(folder, kind, settings, device):
    plan = assert_matches_unwrapped(lambda: kind(ImageFolder(folder, RECIPE), 6, True, **settings), device, 2)
    assert plan.offloaded == MOVED
    assert ("Triton" in str(plan)) == (device == "cuda" and kind is not Editing)
    assert ("the batches are read on the CPU" in str(plan)) == (device == "cuda" and kind is Editing)


def test_a_batch_that_is_passed_on_makes_no_round_trip(folder, gpu):
    with CudaPrefetcher(Passing(ImageFolder(folder, RECIPE), 6, num_workers=1)) as loader:
        list(loader)
        before = gpu.downloaded
        assert [type(images) is torch.Tensor and images.is_cuda for images, _ in loader] == [True] * 4
        assert gpu.downloaded == before


@pytest.mark.parametrize("kind", KINDS)
def test_compare_plan_and_diagnose_work_before_the_first_epoch(folder, kind):
    def make():
        seed_all()
        return kind(ImageFolder(folder, RECIPE), 6, True)

    want, loader = epochs_of(make()), CudaPrefetcher(make(), "cpu")
    assert loader.plan().offloaded == (MOVED if kind is not Building else [])
    result = compare(loader, 3)
    assert (result.matches, result.plan.offloaded, "first DataLoader alone" in str(result)) == (True, MOVED, True)
    assert_same(epochs_of(loader), want)
    assert diagnose(loader, lambda batch: None, batches=2).bound == "input"


@pytest.mark.parametrize("options", [{"cache": "host"}, {"offload": True}, {"on_error": "replace"}], ids=str)
def test_the_options_for_samples_reach_it(tmp_path, options):
    photos = ImageFolder(write_folder(tmp_path), RECIPE)
    plan = assert_matches_unwrapped(lambda: Holding(photos, 6, num_workers=1), epochs=2, **options)
    assert ("24 images" in str(plan)) == ("cache" in options)
    (tmp_path / "class0" / "000.jpg").write_bytes(b"")
    if "on_error" in options:
        with CudaPrefetcher(Holding(photos, 6), "cpu", **options) as loader, pytest.warns(UserWarning, match="000.jpg"):
            assert (len(list(loader)), loader.report().failed) == (4, 1)


def test_the_options_for_batches_come_after_its_code(folder):
    photos = ImageFolder(folder, RECIPE)
    want = [(images.half() + 1, labels) for images, labels in epochs_of(Editing(photos, 6))[0]]
    options = {"batch_transform": lambda batch: (batch[0].half() + 1, batch[1])}
    assert_same(epochs_of(CudaPrefetcher(Editing(photos, 6), "cpu", **options))[0], want)


def test_its_own_draws_and_the_loops_keep_their_order(device):
    class Drawing(DataLoader):
        def __iter__(self):
            return ((batch, torch.rand(1)) for batch in super().__iter__())

    runs, loader = [], Drawing(Draws(), 4, num_workers=1)
    for way in (loader, CudaPrefetcher(loader, device)):
        seed_all()
        runs.append([(batch, torch.rand(1)) for batch in way])
    assert_same(*runs)


def test_plan_shows_each_dataloader_by_itself(folder):
    both = Zipping(ImageFolder(folder, RECIPE), 6)
    both.loaders = both.loaders[0], DataLoader(ImageFolder(folder, transforms.ToTensor()), num_workers=1)
    with CudaPrefetcher(both, "cpu") as loader:
        list(loader)
        rows = [line.split()[:2] for line in str(loader.plan()).splitlines()]
    assert [where for step, where in rows if step == "ToTensor"] == ["caller", "1"]


def test_compare_takes_graphs():
    from torch_geometric import data, loader

    graphs = [data.Data(x=torch.rand(3, 2), name=str(number)) for number in range(8)]
    assert compare(loader.DataLoader(graphs, 4), 2).matches


def test_with_seed_it_resumes(folder):
    loader, resumed = (CudaPrefetcher(Passing(Draws(), 4, True, num_workers=1), "cpu", seed=1) for _ in range(2))
    next(batches := iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert_same(list(resumed), list(batches))


def test_an_option_that_cannot_reach_it_is_refused(folder):
    started = Endless(ImageFolder(folder, RECIPE), 6)
    next(iter(started))
    with pytest.raises(ValueError, match=r"cache= cannot be used.*started before it was wrapped"):
        list(CudaPrefetcher(started, "cpu", cache="host"))


def test_other_threads_and_the_loop_itself_keep_torchs_iterators():
    kinds = []

    def look():
        kinds.append(type(iter(DataLoader(range(2)))).__module__)

    class Looking(Passing):
        def __iter__(self):
            (thread := threading.Thread(target=look)).start()
            thread.join()
            return super().__iter__()

    for _ in CudaPrefetcher(Looking(range(1)), "cpu"):
        look()
    assert kinds == ["torch.utils.data.dataloader"] * 2


def test_close_is_the_loaders_too_but_the_end_of_a_block_is_not():
    want = epochs_of(Endless(Draws(), 4, True, num_workers=1), 2)
    seed_all()
    with CudaPrefetcher(Endless(Draws(), 4, True, num_workers=1), "cpu") as loader:
        first = list(loader)
    assert_same([first, list(loader)], want)
    (pid,) = [worker.pid for worker in loader.batches._workers]
    loader.close()
    assert not psutil.pid_exists(pid)
    assert len(list(loader)) == 6


def test_an_option_that_was_not_given_does_not_hide_the_loaders_member():
    class Own(Passing):
        seed, depth = 5, 7

        def decode(self, batch):
            return -batch

    loader = CudaPrefetcher(Own(range(2)), "cpu", depth=3)
    loader.seed += 1
    assert (loader.decode(1), loader.seed, loader.loader.seed, loader.depth, loader.cache) == (-1, 6, 6, 3, None)
    assert loader.state_dict()["seed"] is None
    with pytest.raises(AttributeError, match="depth is fixed"):
        loader.depth = 1


class Slow(Draws):
    def __getitem__(self, index):
        until = time.process_time() + 0.01
        while time.process_time() < until:
            pass
        return index


def causes_of(loader):
    with CudaPrefetcher(loader, "cpu") as wrapped:
        list(wrapped)
        return [advice.cause for advice in wrapped.report().advice], wrapped.report().workers


def test_report_blames_what_it_can_see():
    class Sleepy(DataLoader):
        def __iter__(self):
            return (time.sleep(0.1) or batch for batch in super().__iter__())

    causes, workers = causes_of(Passing(Slow(), 4, num_workers=1))
    assert (workers, "slow-storage" in causes) == (1, False)
    assert causes_of(Sleepy(range(4)))[0][0] == "slow-loader-code"
    pipe = IterableWrapper(range(8)).map(Slow().__getitem__)
    assert causes_of(DataLoader(pipe, num_workers=1)) == (["opaque-loader"], 0)


TIMM = {
    "defaults": {},
    "validation": {"is_training": False},
    "multi-epochs": {"use_multi_epochs_loader": True, "re_prob": 0.5},
    "RandAugment and mixup": {"auto_augment": "rand-m9-mstd0.5-inc1", "collate_fn": {"mixup_alpha": 0.8}},
    "no prefetcher": {"use_prefetcher": False},
}


@pytest.mark.parametrize("name", TIMM)
def test_timms_own_loader(photos, name, device):
    from timm.data import FastCollateMixup, create_dataset, create_loader

    def make():
        settings = {"is_training": True, "device": torch.device(device), **TIMM[name]}
        if "collate_fn" in settings:
            settings["collate_fn"] = FastCollateMixup(cutmix_alpha=1, num_classes=3, **settings["collate_fn"])
        return create_loader(create_dataset("", str(photos)), (3, 32, 32), 4, **settings)

    want, states = epochs_of(make(), 2), generator_states()
    with CudaPrefetcher(make(), device) as loader:
        assert_same((epochs_of(loader, 2), generator_states()), (want, states))
        plan = loader.plan()
        assert plan.offloaded
        assert not plan.on_cpu
        assert ("Triton" in str(plan)) == (device == "cuda")
        assert compare(loader, 2).matches


def test_compare_takes_a_prepared_loader_and_one_of_a_single_batch():
    from accelerate.data_loader import prepare_data_loader

    assert compare(prepare_data_loader(DataLoader(Draws(), 4, True), num_processes=1, process_index=0), 2).batches == 2
    assert str(compare(DataLoader(Draws(), 100))).startswith("The one batch is identical")


def test_a_dataloader_inside_that_is_wrapped_already_is_left_to_its_wrapper(folder):
    holder = Holding(ImageFolder(folder, RECIPE), 6)
    inner = holder.parts["train"] = CudaPrefetcher(holder.parts["train"], "cpu")
    with CudaPrefetcher(holder, "cpu") as outer:
        assert (len(list(outer)), inner.plan().offloaded) == (4, MOVED)
        assert "it is not a DataLoader" in str(outer.plan())
