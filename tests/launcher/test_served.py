"""A script whose DataLoaders are all served cannot tell, on the CPU."""

import copy
import gc
import itertools
import pickle
import sys
import traceback
import warnings
import weakref
from unittest import mock

import psutil
import pytest
import torch
from helpers import Draws, Stream, assert_same, epochs_of, generator_states, launched, seed_all, write_folder
from torch.utils.data import DataLoader, TensorDataset, dataloader
from torch.utils.data.datapipes.iter import IterableWrapper
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher, compare
from prefetch.assembly import Assembly
from prefetch.engine import Engine
from prefetch.transport.stand_ins import watch

RECIPE = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])


def assert_cannot_tell(script, **choices):
    """Gives the summary."""
    seed_all()
    want = script(), generator_states()
    with launched(**choices) as summary, warnings.catch_warnings():
        warnings.filterwarnings("error", "cuda-prefetch")
        seed_all()
        assert_same((script(), generator_states()), want)
        return summary()


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("data", ["photos", "draws", "stream", "rows"])
def test_the_batches_and_the_draws_are_the_same(folder, data, settings):
    dataset = {
        "photos": ImageFolder(folder, RECIPE),
        "draws": Draws(),
        "stream": Stream(),
        "rows": TensorDataset(torch.arange(20.0)),
    }[data]

    def script():
        loader = DataLoader(dataset, 4, shuffle=data != "stream" or None, **settings)
        first = next(iter(loader))
        both = [] if "persistent_workers" in settings else list(zip(loader, loader))
        return first, both, [[(batch, torch.rand(1)) for batch in loader] for _ in range(2)]

    summary = assert_cannot_tell(script)
    assert "batches" in summary
    assert ("Moved to native code: RandomResizedCrop, ToTensor." in summary) == (data == "photos")


def test_with_no_workers_the_script_gets_the_datasets_own_objects():
    def script():
        rows = [{"x": torch.zeros(3, 4, 4)} for _ in range(3)]
        for (row,), own in zip(DataLoader(rows, collate_fn=list), rows):
            assert row is own
            row["x"] += 1
        with torch.inference_mode():
            return rows, [batch["x"].is_inference() for batch in DataLoader(rows)]

    assert "6 batches" in assert_cannot_tell(script)


def test_the_loader_is_left_as_it_was():
    with launched():
        loader = DataLoader(Draws(), 4, num_workers=1)
        before = dict(vars(loader))
        list(loader)
        assert vars(loader) == before
        assert_same(epochs_of(pickle.loads(pickle.dumps(loader))), epochs_of(copy.deepcopy(loader)))


@pytest.mark.parametrize("workers", [0, 1])
def test_the_iterators_members(workers):
    names = (
        "_dataset _num_yielded _num_workers _drop_last _auto_collation _dataset_kind _base_seed _pin_memory _timeout"
    )

    def script():
        loader = DataLoader(range(40), 2, shuffle=True, num_workers=workers)
        batches = iter(loader)
        seen = [next(batches), next(batches._sampler_iter), batches._next_index(), next(batches), len(batches)]
        seen += [getattr(batches, name) for name in names.split()]
        seen += [batches._index_sampler is loader.batch_sampler, hasattr(batches, "_workers"), list(batches)]
        with pytest.raises(NotImplementedError):
            pickle.dumps(batches)
        return seen, isinstance(batches, dataloader._MultiProcessingDataLoaderIter)

    assert "18 batches" in assert_cannot_tell(script)


def test_a_framework_can_end_the_workers():
    def script():
        loader = DataLoader(Draws(), 4, num_workers=2, persistent_workers=True)
        first, workers = list(loader), [worker.pid for worker in loader._iterator._workers if worker.is_alive()]
        loader._iterator._shutdown_workers()
        loader._iterator = None
        return first, [psutil.pid_exists(pid) for pid in workers], list(loader), list(loader)

    assert "18 batches" in assert_cannot_tell(script)


def test_an_iterator_that_is_built_by_hand_is_served():
    def script():
        return list(dataloader._MultiProcessingDataLoaderIter(DataLoader(Draws(), 4, num_workers=1)))

    assert "6 batches" in assert_cannot_tell(script)


def test_a_dropped_loader_takes_its_workers_and_its_dataset_along():
    with launched():
        dataset = Draws()
        dataset.loader = loader = DataLoader(dataset, 4, num_workers=1)
        next(batches := iter(loader))
        (pid,) = [worker.pid for worker in batches._workers]
        del batches
        assert not psutil.pid_exists(pid)
        gone = weakref.ref(dataset)
        del dataset, loader
        gc.collect()
        assert gone() is None


def test_a_thousand_loaders_hold_few_files_and_get_few_lines():
    with launched() as summary:
        loaders, before = [DataLoader(range(size), 500) for size in range(1, 1001)], psutil.Process().num_fds()
        assert sum(len(batch) for loader in loaders for batch in loader) == 500500
        assert psutil.Process().num_fds() - before < 30
        assert len(summary().splitlines()) < 15


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_is_the_one_that_the_script_would_have_had(tmp_path, workers):
    (write_folder(tmp_path, 3) / "class1" / "001.jpg").write_bytes(b"no image")

    def script():
        with pytest.raises(OSError, match="cannot identify") as caught:
            list(DataLoader(ImageFolder(tmp_path, RECIPE), 2, num_workers=workers))
        assert "on_error" not in str(caught.value)
        return caught.type

    assert_cannot_tell(script)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="there `raise` gives the traceback as it was caught")
def test_a_datasets_traceback_has_none_of_our_frames():
    class Failing(Draws):
        def __getitem__(self, index):
            raise KeyError(index)

    with launched(), pytest.raises(KeyError) as caught:
        list(DataLoader(Failing()))
    names = [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert [name for name in names if name not in ("_fn", "_next_data")][1:] == ["__next__", "__getitem__"]


def test_a_wrapped_loader_is_left_alone_and_so_is_compares_stock_side(folder):
    class Own(DataLoader):
        def __iter__(self):
            return super().__iter__()

    with launched() as summary:
        for kind in (DataLoader, Own):
            with CudaPrefetcher(kind(ImageFolder(folder, RECIPE), 8), "cpu") as loader:
                assert len(list(loader)) == 3
                assert loader.plan().offloaded
                assert compare(loader, 2).matches
        assert not summary()


def test_a_loader_that_cannot_be_served_runs_as_it_is():
    StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def script():
        return list(DataLoader(IterableWrapper(range(5)), 2, True)), list(StatefulDataLoader(Draws(), 4))

    summary = assert_cannot_tell(script)
    assert "ran as it is, because torch seeds and shards a DataPipe" in summary
    assert "StatefulDataLoader(Draws of 22) ran as it is, because it has an iterator of its own" in summary
    with launched() as summary:
        assert (len(list(CudaPrefetcher(StatefulDataLoader(Draws(), 4), "cpu"))), summary()) == (6, "")


def test_a_loader_inside_a_dataset(folder):
    class Unbatching(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.chain.from_iterable(x for x, _ in DataLoader(ImageFolder(folder, RECIPE), 5))

    for workers in (0, 1):
        assert_cannot_tell(lambda: list(DataLoader(Unbatching(), 4, num_workers=workers)))  # noqa: B023


def test_the_summary_says_why_and_asks_for_no_edit(folder):
    recipe = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor(), lambda x: x - x.mean()])
    summary = assert_cannot_tell(lambda: list(DataLoader(ImageFolder(folder, recipe), 8)))
    assert f"Not moved: RandomResizedCrop, ToTensor, <lambda>, because mean at {__file__}" in summary
    assert summary.endswith("reads the pixels.")


def test_the_cache_lasts_from_epoch_to_epoch_and_skips_loaders_that_it_does_not_suit(tmp_path):
    photos = ImageFolder(write_folder(tmp_path), RECIPE)

    def script():
        loader, rows = DataLoader(photos, 8, num_workers=1), DataLoader(TensorDataset(torch.ones(4)), collate_fn=list)
        return [list(loader), list(rows), list(loader)]

    assert "The cache holds 24 images" in assert_cannot_tell(script, cache="host")


def test_a_compiled_model_on_the_cpu_takes_a_watched_batch_whole():
    images = torch.rand(2, 3, 4, 4)
    model = torch.compile(lambda x: x.to(torch.double).mean(1) * 2, backend="eager", fullgraph=True)
    assert_same(model(watch(images.clone(), mock.Mock())), images.double().mean(1) * 2)


@pytest.mark.parametrize("workers", [0, 1])
def test_tensors_that_share_memory_still_do(folder, workers):
    def collate(samples):
        images, words = torch.stack([image for image, _ in samples]), torch.arange(12).view(2, 6)
        return {"x": images, "same": images, "part": images[1:], "in": words[:, :-1], "out": words[:, 1:]}

    def script():
        batches = list(DataLoader(ImageFolder(folder, RECIPE), 8, collate_fn=collate, num_workers=workers))
        for batch in batches:
            batch["x"].neg_(), batch["out"].mul_(2)
        return batches, [batch["in"].stride() for batch in batches]

    assert "3 batches" in assert_cannot_tell(script)


def test_an_iterator_that_was_shut_down_stops():
    def script():
        batches = iter(DataLoader(Draws(), 4, num_workers=1))
        batches._shutdown_workers()
        return list(batches), iter(DataLoader(range(9), 2))._dataset_fetcher.fetch([3, 5])

    assert_cannot_tell(script)


@pytest.mark.parametrize("moment", [Assembly, Engine])
def test_the_collector_may_end_an_old_iterator_while_a_new_one_starts(moment):
    name = "_pipeline_on" if moment is Assembly else "start"
    theirs = getattr(moment, name)

    def script():
        loader, batches = DataLoader(Draws(), 4, num_workers=1), []
        list(loader)
        old = [iter(loader), iter(loader)]
        del old[0]
        with mock.patch.object(moment, name, lambda *args: old.clear() or theirs(*args)):
            batches += loader
        return batches, list(loader)

    assert_cannot_tell(script)


def test_a_script_may_compile_its_whole_loop(folder):
    def epoch(loader):
        total = 0
        for images, _ in loader:
            total = total + images.sum()
        return total

    def script():
        torch.compiler.reset()
        return torch.compile(epoch, backend="eager")(DataLoader(ImageFolder(folder, RECIPE), 12, num_workers=1))

    assert "Moved to native code" in assert_cannot_tell(script)


def test_training_and_validation_get_lines_of_their_own(folder):
    with launched() as summary:
        for _, recipe in itertools.product(range(2), (RECIPE, transforms.Compose([transforms.ToTensor()]))):
            list(DataLoader(ImageFolder(folder, recipe)))
        assert summary().count("48 batches") == 2


def test_a_dataset_need_not_know_its_length():
    class Keyed:
        def __getitem__(self, key):
            return key

        def __len__(self):
            raise RuntimeError("unknown")

    assert "Keyed): 2 batches" in assert_cannot_tell(lambda: [x for x in DataLoader(Keyed(), sampler=[3, 1])])
