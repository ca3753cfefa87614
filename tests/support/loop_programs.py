"""Generated training loops, run on a prefetcher and on a model of what it must give.

Without seed= the model is the unwrapped loader. With it, the model counts epochs in plain Python and
makes each with a new prefetcher that has no workers and no past, so that it can have nothing stale.
"""

import contextlib
import itertools
import random
import warnings

import torch
from helpers import generator_states, seed_all
from hypothesis import strategies as st
from torch.utils import data

from prefetch import CudaPrefetcher

SIZE = 12


class Samples(data.Dataset):
    def __init__(self, draws):
        self.values, self.offset, self.draws = list(range(SIZE)), 0, draws

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index] + self.offset + (1000 * int(torch.randint(99, ())) if self.draws else 0)


class Curriculum(Samples):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return len(self.values) - self.epoch % 3

    def __getitem__(self, index):
        return super().__getitem__(index) + 100_000 * self.epoch


class Streamed(data.IterableDataset):
    def __init__(self):
        self.values, self.offset = list(range(SIZE)), 0

    def __iter__(self):
        info = data.get_worker_info()
        return (
            value + self.offset
            for value in self.values[slice(info.id, None, info.num_workers) if info else slice(None)]
        )


class OwnShuffle:
    """Every pass over it shows in the next."""

    def __init__(self):
        self.draws, self.indices = random.Random(0), list(range(8))

    def __len__(self):
        return len(self.indices)

    def __iter__(self):
        return iter(self.draws.sample(self.indices, len(self.indices)))


SAMPLERS = {
    "in order": data.SequentialSampler,
    "shuffle": data.RandomSampler,
    "weighted": lambda _: data.WeightedRandomSampler([1.0] * 4 + [0.0] * 4, 7),
    "subset": lambda _: data.SubsetRandomSampler([0, 1, 2, 3, 4]),
    "distributed": lambda _: data.DistributedSampler(range(9), 2, 1),
    "own": lambda _: OwnShuffle(),
}
EDITS = ("sampler", "batch size", "grow", "offset", "one value")

setups = st.fixed_dictionaries(
    {
        "dataset": st.sampled_from(["samples", "curriculum", "rows", "stream"]),
        "sampler": st.sampled_from(list(SAMPLERS)),
        "workers": st.sampled_from([0, 0, 0, 1, 2]),
        "persistent": st.booleans(),
        "depth": st.integers(1, 3),
        "cache": st.booleans(),
        "seed": st.sampled_from([None, 3]),
    }
)
steps = st.one_of(
    st.tuples(st.just("iter"), st.integers(0, 1)),
    st.tuples(st.just("next"), st.integers(0, 1), st.integers(1, 5)),
    st.tuples(st.just("break"), st.integers(0, 1)),
    st.tuples(st.just("epoch")),
    st.tuples(st.sampled_from(["set_epoch", "sampler.set_epoch"]), st.integers(0, 2)),
    st.tuples(st.just("edit"), st.sampled_from(EDITS)),
    st.tuples(st.sampled_from(["save", "load", "close"])),
)
programs = st.tuples(setups, st.lists(steps, min_size=2, max_size=9).map(lambda chosen: [*chosen, ("epoch",)]))


def make_loader(setup, workers):
    kind, is_seeded = setup["dataset"], setup["seed"] is not None
    is_persistent = bool(workers) and setup["persistent"] and kind != "rows"
    settings = {"num_workers": workers, "persistent_workers": is_persistent}
    if kind == "stream":
        return data.DataLoader(Streamed(), 3, **settings)
    if kind == "rows":
        dataset = data.Subset(data.TensorDataset(torch.arange(40)), list(range(SIZE)))
    else:
        # Without workers a loader is read ahead in this process, so its draws interleave differently. And we tell
        # persistent workers of the epoch, which torch does not.
        has_epochs = kind == "curriculum" and (is_seeded or not is_persistent)
        dataset = (Curriculum if has_epochs else Samples)(draws=is_seeded or workers > 0)
    return data.DataLoader(dataset, 3, sampler=SAMPLERS[setup["sampler"]](dataset), **settings)


def edit(loader, what):
    dataset, sampler = loader.dataset, loader.sampler
    values = dataset.indices if isinstance(dataset, data.Subset) else dataset.values
    if what == "sampler" and hasattr(sampler, "weights"):
        sampler.weights = sampler.weights.flip(0)
    elif what == "sampler" and hasattr(sampler, "indices"):
        sampler.indices[:] = [(index + 3) % 9 for index in sampler.indices]
    elif what == "batch size" and not isinstance(dataset, Streamed):
        loader.batch_sampler.batch_size = 6 - loader.batch_sampler.batch_size % 4
    elif what == "grow":
        values.append(len(values))
    elif what == "offset" and isinstance(dataset, data.Subset):
        dataset.dataset.tensors[0].add_(50)
    elif what == "offset":
        dataset.offset += 50
    elif what == "one value":
        values[1] = (values[1] + 20) % 40


def tell(loader, epoch):
    for holder in (loader.sampler, loader.dataset):
        if hasattr(holder, "set_epoch"):
            holder.set_epoch(epoch)


def values_of(batches):
    return [(batch[0] if isinstance(batch, list) else batch).tolist() for batch in batches]


def run_unseeded(setup, program, wrap):
    seed_all()
    loader = make_loader(setup, setup["workers"])
    options = {"depth": setup["depth"], "cache": "host" if setup["cache"] and setup["dataset"] == "rows" else None}
    subject, live, log = CudaPrefetcher(loader, "cpu", **options) if wrap else loader, {}, []
    reads_here = not setup["workers"] or setup["dataset"] == "rows"
    for step, *arguments in program:
        if step in ("edit", "set_epoch", "sampler.set_epoch") and (reads_here or loader.persistent_workers):
            live.clear()
        if step == "iter":
            live[arguments[0]] = iter(subject)
        elif step == "next" and arguments[0] in live:
            log.append(values_of(itertools.islice(live[arguments[0]], arguments[1])))
        elif step == "break":
            live.pop(arguments[0], None)
        elif step == "epoch":
            log.append(values_of(subject))
        elif step == "set_epoch" and wrap:
            subject.set_epoch(*arguments)
        elif step in ("set_epoch", "sampler.set_epoch"):
            tell(loader, *arguments)
        elif step == "edit" and not (arguments == ["grow"] and loader.persistent_workers):  # Torch's would fail.
            edit(loader, *arguments)
    live.clear()
    if wrap:
        subject.close()
    return log, generator_states()


class Model:
    def __init__(self, setup):
        self.loader = make_loader(setup, setup["workers"] if setup["dataset"] == "stream" else 0)
        self.seed, self.is_stream = setup["seed"], setup["dataset"] == "stream"
        self.upcoming = (0, 0)

    def epoch(self, number):
        with CudaPrefetcher(self.loader, "cpu", seed=self.seed) as fresh:
            fresh.set_epoch(number)
            return values_of(fresh)


def check_seeded(setup, program):
    loader, model = make_loader(setup, setup["workers"]), Model(setup)
    options = {"depth": setup["depth"], "cache": "host" if setup["cache"] and setup["dataset"] == "rows" else None}
    has_past = setup["sampler"] == "own" and not model.is_stream  # Then no epoch can be made twice.
    batches, rest, place, saved = None, [], None, None

    def take(count):
        nonlocal rest, place
        got, want, rest = values_of(itertools.islice(batches, count)), rest[:count], rest[count:]
        assert got == want
        if got:
            place, model.upcoming = (place[0], place[1] + len(got)), (place[0] + 1, 0)

    def start(first):
        nonlocal batches, rest, place
        old, had_more, place = batches, bool(rest), model.upcoming
        batches, rest = iter(subject), model.epoch(place[0])[place[1] :]
        if old is not None and had_more:
            with contextlib.suppress(RuntimeError):
                next(old, None)
                raise AssertionError("the iterator before went on, or ended without a word")
        take(first)

    with CudaPrefetcher(loader, "cpu", seed=setup["seed"], **options) as subject:
        for step, *arguments in program:
            if step in ("edit", "set_epoch", "sampler.set_epoch", "load", "close", "break"):
                batches = None
            if step == "iter":
                start(1 if has_past else arguments[0])
            elif step == "next" and batches is not None:
                take(arguments[1])
            elif step == "epoch":
                start(99)
            elif step == "set_epoch" or (step == "sampler.set_epoch" and hasattr(loader.sampler, "set_epoch")):
                (subject if step == "set_epoch" else loader.sampler).set_epoch(*arguments)
                model.upcoming = model.upcoming if model.upcoming[0] == arguments[0] else (arguments[0], 0)
            elif step == "edit":
                for each in (loader, model.loader):
                    edit(each, *arguments)
                saved = None  # It is refused if the length or the batch size has changed.
                if model.upcoming[1]:
                    subject.set_epoch(model.upcoming[0] + 1)
                    model.upcoming = (model.upcoming[0] + 1, 0)
            elif step == "save" and batches is not None and rest and place[1] and not has_past:
                saved = subject.state_dict(), place
            elif step == "load" and saved is not None:
                subject.load_state_dict(saved[0])
                model.upcoming = saved[1]
            elif step == "close":
                subject.close()


def check(program):
    setup, loop = program
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if setup["seed"] is None:
            assert run_unseeded(setup, loop, wrap=True) == run_unseeded(setup, loop, wrap=False)
        else:
            check_seeded(setup, loop)
