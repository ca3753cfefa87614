"""Other libraries' loaders, wrappers and trainers, each with the real package, in one process."""

import io
import itertools
import tarfile

import pytest
import torch
from helpers import Draws, Pictures, assert_matches_unwrapped, assert_same, epochs_of, picture, seed_all
from torch.utils.data import DataLoader, IterableDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher

RECIPE = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
MOVED = ["RandomResizedCrop", "ToTensor"]


@pytest.fixture
def stateful():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_is_offloaded(stateful, folder, workers, device):
    def make():
        seed_all()
        return stateful(ImageFolder(folder, RECIPE), 6, shuffle=True, num_workers=workers)

    assert assert_matches_unwrapped(make, device, 2, offload=True).offloaded == MOVED


class Counting(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < 12:
            self.at += 1
            yield self.at
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("is_stream", [False, True])
def test_a_stateful_loaders_state_is_its_own_and_never_runs_ahead(stateful, is_stream, workers):
    def make():
        seed_all()
        return stateful(Counting() if is_stream else range(12), 2, not is_stream or None, num_workers=workers)

    inner = make()
    loader = CudaPrefetcher(inner, "cpu", augment=None)
    list(loader)
    batches = iter(loader)
    assert len(list(itertools.islice(batches, 2))) == 2
    states, rest = (loader.state_dict(), inner.state_dict()), list(batches)
    for state, resumed in zip(states, (make(), CudaPrefetcher(make(), "cpu"))):
        resumed.load_state_dict(state)
        assert_same(list(resumed), rest)
    assert len(rest) == 4


def test_a_stateful_loader_with_seed_resumes_its_draws_too(stateful):
    def make(workers):
        with pytest.warns(UserWarning, match="Save the CudaPrefetcher's state_dict"):
            return CudaPrefetcher(stateful(Draws(), 4, shuffle=True, num_workers=workers), "cpu", seed=0)

    with make(1) as loader, make(0) as resumed:
        list(loader)
        batches = iter(loader)
        next(batches)
        resumed.load_state_dict(loader.state_dict())
        assert_same(list(resumed), list(batches))


@pytest.mark.parametrize("seed", [None, 0])
def test_any_loader_with_a_state_resumes_by_it(seed):
    loader, resumed = (CudaPrefetcher(Counting(), "cpu", seed=seed) for _ in range(2))
    assert list(itertools.islice(loader, 5)) == [1, 2, 3, 4, 5]
    resumed.load_state_dict(loader.state_dict())
    assert list(resumed) == [6, 7, 8, 9, 10, 11, 12]


@pytest.fixture(scope="module")
def shard(tmp_path_factory):
    path = tmp_path_factory.mktemp("shards") / "0.tar"
    with tarfile.open(path, "w") as archive:
        for number in range(12):
            picture(40, 50 + number, number).save(file := io.BytesIO(), "JPEG")
            for name, data in ((f"{number}.jpg", file.getvalue()), (f"{number}.cls", b"%d" % number)):
                entry = tarfile.TarInfo(name)
                entry.size = len(data)
                archive.addfile(entry, io.BytesIO(data))
    return str(path)


LATER_STAGES = {
    "none": lambda loader: loader,
    "with_epoch": lambda loader: loader.with_epoch(5),
    "regrouping": lambda loader: loader.unbatched().shuffle(5, seed=1).batched(3),
    "own": lambda loader: loader.map(lambda batch: (torch.from_numpy(batch[0].numpy() * 2), batch[1])),
}


@pytest.mark.parametrize("stages", LATER_STAGES)
def test_a_web_loader_is_offloaded(shard, stages, device):
    import webdataset

    def make():
        samples = webdataset.WebDataset(shard, shardshuffle=False).decode("pil").to_tuple("jpg", "cls")
        return LATER_STAGES[stages](
            webdataset.WebLoader(samples.map_tuple(RECIPE, int).batched(4), None, num_workers=1)
        )

    assert assert_matches_unwrapped(make, device, offload=True).offloaded == MOVED


def test_plan_says_why_a_loader_is_iterated_as_it_is():
    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    assert "has its own way of iterating" in str(CudaPrefetcher(Own(range(3)), "cpu").plan())
    assert "it is not a DataLoader" in str(CudaPrefetcher([1], "cpu").plan())


def test_a_write_reaches_the_wrapped_loader():
    from timm.data import FastCollateMixup, create_loader

    mixer = FastCollateMixup(mixup_alpha=50.0, label_smoothing=0, num_classes=8)
    settings = {"collate_fn": mixer, "num_workers": 0, "persistent_workers": False, "device": torch.device("cpu")}
    loader = CudaPrefetcher(create_loader(Pictures(), (3, 16, 16), 4, is_training=True, **settings), "cpu")
    loader.mixup_enabled = False
    assert next(iter(loader))[1].max() == 1
    loader.note = loader.loader._note = "a"
    loader._note = "b"
    assert (loader.loader.note, loader.loader._note, loader._note) == ("a", "b", "b")


@pytest.fixture
def accelerator():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    yield Accelerator(cpu=True)
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


def marked(batch):
    return [-batch[0], *batch[1:]]


@pytest.mark.parametrize("order", ["wrap only", "prepare, then wrap", "wrap, then prepare"])
@pytest.mark.parametrize("seed", [None, 0])
def test_skip_first_batches_keeps_the_prefetcher_and_the_order(accelerator, order, seed):
    from accelerate import skip_first_batches

    def make():
        loader = DataLoader(Draws(), 4, shuffle=True)
        loader = accelerator.prepare(loader) if order == "prepare, then wrap" else loader
        loader = CudaPrefetcher(loader, "cpu", seed=seed, batch_transform=marked)
        loader = accelerator.prepare(loader) if order == "wrap, then prepare" else loader
        loader.set_epoch(1)
        return loader

    want, later = epochs_of(make())[0], skip_first_batches(make(), 2)
    got = epochs_of(later)[0]
    assert (type(later), len(later), want[0][0].sum() < 0) == (CudaPrefetcher, 4, True)
    assert_same([batch[0] for batch in got], [batch[0] for batch in want[2:]])
    if seed is not None:
        assert_same(got, want[2:])


@pytest.mark.cuda
def test_a_prepared_loader_goes_to_the_accelerators_device(accelerator):
    for placed in (True, False):
        loader = accelerator.prepare_data_loader(DataLoader(range(4), 2), device_placement=placed)
        assert [batch.device.type for batch in CudaPrefetcher(loader)] == ["cpu", "cpu"]


def test_the_hugging_face_trainer_resumes_on_the_same_batches(tmp_path, accelerator):
    from transformers import Trainer, TrainingArguments

    class PrefetchingTrainer(Trainer):
        def get_train_dataloader(self):
            return CudaPrefetcher(super().get_train_dataloader(), seed=self.args.seed)

    class Rows(Pictures):
        def __getitem__(self, index):
            return dict(zip(("pixel_values", "labels"), super().__getitem__(index)))

    class Model(torch.nn.Linear):
        def forward(self, pixel_values, labels):
            seen.append([pixel_values.clone(), labels.clone()])
            return {"loss": super().forward(pixel_values.mean((2, 3))).sum()}

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False}
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 3}
    arguments, runs = TrainingArguments(tmp_path, save_steps=4, **sizes, **quiet), []
    for checkpoint in (None, str(tmp_path / "checkpoint-4")):
        runs.append(seen := [])
        PrefetchingTrainer(Model(3, 1), arguments, train_dataset=Rows(RECIPE, repeat=3)).train(checkpoint)
    assert len(runs[0]) == 18
    assert_same(runs[1], runs[0][8:])


def test_the_hugging_face_trainers_default_loader_gives_the_same_weights(tmp_path, accelerator):
    """It has no workers, so the dataset and dropout draw from one generator."""
    from transformers import Trainer, TrainingArguments

    class PrefetchingTrainer(Trainer):
        def get_train_dataloader(self):
            return CudaPrefetcher(super().get_train_dataloader())

    class Rows(Pictures):
        def __getitem__(self, index):
            return {"pixel_values": super().__getitem__(index)[0] + torch.rand(())}

    class Model(torch.nn.Linear):
        def forward(self, pixel_values):
            return {"loss": super().forward(torch.nn.functional.dropout(pixel_values).mean((2, 3))).square().sum()}

    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    arguments, weights = TrainingArguments(tmp_path, per_device_train_batch_size=2, **quiet), []
    for kind in (Trainer, PrefetchingTrainer):
        torch.manual_seed(0)
        kind(model := Model(3, 1), arguments, train_dataset=Rows(RECIPE, repeat=3)).train()
        weights.append(model.weight.detach())
    assert torch.equal(*weights)
