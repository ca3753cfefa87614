"""The contract that every kind of source meets.

A Source is the thing that the user wrapped, with its settings as they are at one iter(). It stays in
the main process. Its Reader turns tasks into batches, and is sent to the workers if there are any.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch.utils.data import DataLoader

from .._errors import WarnOnce
from .._options import Options
from .._seeding import OwnDraws, generators_of, seed_globals
from .._stock_code import StockCode, is_stock
from .._torch_private import ITERATION, LOADER_CODE, Settings
from ..epochs.order import Order
from ..epochs.schedule import Epoch, Task
from ..images import ImageCache, ImageSetup
from ..monitor.stats import BatchStats
from .ahead.seen import SeenFiles

if TYPE_CHECKING:
    from ..transport.writer import Room


_LOADER_CODE = StockCode(*LOADER_CODE)


class Exhausted(Exception):
    """This reader's stream has ended."""


class DataCache(Protocol):
    """What `cache=` keeps from the first iter() to close()."""

    on_host: bool

    @property
    def bytes(self) -> int: ...

    def close(self) -> None: ...


class Inside(Protocol):
    """A context in which the DataLoaders that a loader's own code iterates get our workers."""

    is_expected: bool  # Whether the loader can be seen to have one.
    gives_new_tensors: bool  # Whether all that the loader yields is known to be nobody else's.

    @property
    def why_not(self) -> str:
        """Why none has been served, or ""."""

    def start(self, device: torch.device) -> None:
        """With the place for which the loader's batches are bound."""

    def check_served(self) -> None:
        """After a batch. Raises if there is an option that cannot do without."""

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None: ...


class Reader:
    is_stream = False  # Only read() can tell where an epoch ends.
    makes_new_tensors = False  # If not, the source may write to a batch's tensors again.
    runs_user_code = False  # So it may take long, and its batches may hold stand-ins for images.
    runs_on_device = False  # read() queues work on the device, which belongs on the side stream.

    def __init__(self, dataset: Any, images: ImageSetup) -> None:
        self.dataset = dataset
        self.images = images
        self.worker: int | None = None
        self.coming: Callable[[], Sequence[Task]] = tuple  # The tasks that are known to follow the one being read.
        self.seen_files: SeenFiles | None = None  # If its files are to be read ahead.
        self._before_sample: Callable[[int], None] | None = None

    def start(self, worker: int | None = None, before_sample: Callable[[int], None] | None = None) -> None:
        """Called once, in the process that will read. `before_sample` takes a place in the batch, and may raise."""
        self.worker, self._before_sample = worker, before_sample

    def begin(self, epoch: Epoch) -> None:
        """Called at iter(), if there are no workers."""

    def read(self, task: Task, stats: BatchStats, writer: Room | None) -> Any:
        """One batch. The default collate may stack it straight into the `writer`'s memory."""
        raise NotImplementedError

    def _draws(self, epoch: Epoch, seed: int) -> contextlib.AbstractContextManager[None]:
        """The generators that a batch draws from. The main process's own are left as they were."""
        if epoch.repeatable and self.worker is None:
            return OwnDraws(seed, generators_of(self.images.device), once=True)
        if epoch.repeatable:
            seed_globals(seed)
        return contextlib.nullcontext()


class Source:
    takes_over = False  # Our workers run the loader's dataset and collate function.
    needs_ring = False
    is_by_sample = False  # Python code runs for each sample.
    knows_coming_samples = False  # So their files can be read ahead.

    def __init__(self, loader: Any, options: Options, inside: Inside | None = None) -> None:
        self.loader = loader
        self.options = options
        self.inside = inside

    def afresh(self) -> Source:
        return type(self)(self.loader, self.options, self.inside)

    @property
    def description(self) -> str:
        """For plan()."""
        raise NotImplementedError

    @staticmethod
    def accepts(loader: Any, options: Options) -> bool:
        raise NotImplementedError

    def check(self) -> None:
        """Refuses, at construction, the options that can never work."""
        if self.options.on_error == "replace":
            raise ValueError(
                'on_error="replace" needs a DataLoader over a map-style dataset, and a StatefulDataLoader also needs '
                "seed=. Any other loader cannot go on after it has raised, so catch the error inside your dataset."
            )
        if self.options.cache is not None and not self.is_by_sample:
            raise ValueError("cache= needs a DataLoader, so that it can see the dataset open its files")

    def open_cache(self, images: ImageSetup, cache: DataCache | None) -> DataCache | None:
        """At each iter(), with what the call before returned."""
        if self.options.cache is None or isinstance(cache, ImageCache):
            return cache
        return images.open_cache(self.loader.dataset)

    @property
    def workers(self) -> int:
        return self.loader.num_workers if self.takes_over else 0

    @property
    def shares_draws(self) -> bool:
        """Whether reading may draw from the training loop's generators. Without seed=, no batch is then read early."""
        return not self.workers

    def order(self) -> Order:
        raise NotImplementedError

    def reader(self, images: ImageSetup) -> Reader:
        raise NotImplementedError

    def worker_settings(self) -> list[Any]:
        """Workers that were started with other values than these cannot serve this source."""
        loader = self.loader
        held = [id(loader.dataset), id(loader.collate_fn), id(loader.worker_init_fn)]
        return [type(self), self.workers, loader.prefetch_factor, loader.timeout, loader.drop_last, *held]

    def split(self, group: Any) -> Sequence[Any]:
        """The batches of a task that was for several."""
        raise NotImplementedError

    def before_epoch(self, warn: WarnOnce) -> None:
        if self.workers:
            self.loader.check_worker_number_rationality()

    def after_batch(self, delivered: int) -> None:
        """`delivered` counts this iterator's batches."""

    def why_nothing_moves(self) -> str:
        """If the kind of source is the reason that no transform is offloaded."""
        return ""


def is_data_loader(loader: Any) -> bool:
    return issubclass(type(loader), DataLoader)  # Accelerate's loaders fool isinstance.


def why_torch_must_read(dataset: Any) -> str:
    """Why our workers cannot take the place of torch's, or ""."""
    if isinstance(dataset, (torch.utils.data.IterDataPipe, torch.utils.data.MapDataPipe)):
        return "torch seeds and shards a DataPipe in a way of its own"
    return (replaced := _LOADER_CODE.replaced()) and f"{replaced} has been replaced, and our workers would skip it"


def is_plain_loader(loader: Any) -> bool:
    """Whether we know all that iterating this loader does."""
    if not is_data_loader(loader) or why_torch_must_read(loader.dataset):
        return False
    if type(loader) is Settings:
        return True
    is_inherited = all(getattr(type(loader), name) is getattr(DataLoader, name) for name in ITERATION)
    return is_inherited and is_stock(loader, *ITERATION)
