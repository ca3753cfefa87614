"""What can be known about a loader's samplers."""

from __future__ import annotations

import copy
import numbers
from typing import Any

from torch.utils import data
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, SequentialSampler

from .._stock_code import is_stock

# Iterating these changes nothing but their generator.
_STATELESS = (BatchSampler, RandomSampler, SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


def length_of(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def samplers_in(outer: Any) -> list[Any]:
    """The sampler and batch sampler of a loader or sampler, and those that they wrap."""
    found: list[Any] = []
    queue = [outer]
    while queue:
        holder = queue.pop()
        for name in ("batch_sampler", "sampler"):
            inner = getattr(holder, name, None)
            if inner is not None and not any(inner is known for known in found):
                found.append(inner)
                queue.append(inner)
    return found


def stock_sampler(loader: DataLoader[Any]) -> Any:
    """The sampler, if it is torch's own and takes each sample once, in batches made by torch."""
    batches = index_sampler(loader)
    sampler = batches.sampler if type(batches) is BatchSampler else None
    if sampler is None or not (is_stock(batches, "__iter__") and is_stock(sampler, "__iter__")):
        return None
    if type(sampler) is RandomSampler:
        whole = not sampler.replacement and sampler.num_samples == len(sampler.data_source)
        return sampler if whole else None
    return sampler if type(sampler) in (SequentialSampler, DistributedSampler) else None


def is_shuffled(sampler: Any) -> bool:
    return type(sampler) is RandomSampler or (type(sampler) is DistributedSampler and sampler.shuffle)


def covers_dataset(loader: DataLoader[Any]) -> bool:
    """Whether the sampler is torch's own, and may give any index of the dataset and no other."""
    sampler = stock_sampler(loader)
    covered = length_of(sampler.dataset if type(sampler) is DistributedSampler else sampler)
    return sampler is not None and covered == length_of(loader.dataset)


def rehearsal_of(loader: DataLoader[Any]) -> list[Any] | None:
    """The index sampler and then all of the loader's samplers, to iterate without the user's own noticing."""
    chain = [index_sampler(loader), *samplers_in(loader)]
    if all(type(sampler) in _STATELESS and is_stock(sampler, "__iter__") for sampler in chain):
        return chain
    held = [value for sampler in chain for value in getattr(sampler, "__dict__", {}).values()]
    shared = {id(value): value for value in held if isinstance(value, (data.Dataset, DataLoader))}
    try:
        return copy.deepcopy(chain, {**shared, id(loader.dataset): loader.dataset})
    except Exception:  # It holds a lock, a running generator or the like.
        return None


class _Told(int):
    """An epoch that we gave a sampler. The user's set_epoch replaces it, which shows even if the number is the same."""

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


class SamplerEpochs:
    """Tells a loader's samplers the epoch, and notices when somebody else does, as Lightning does."""

    def __init__(self, loader: Any) -> None:
        self.samplers = [sampler for sampler in samplers_in(loader) if hasattr(sampler, "set_epoch")]
        self._left: list[Any] = [0] * len(self.samplers)  # Each one's epoch, as we last left it.
        self._asked: int | None = None

    def tell(self, epoch: int) -> None:
        for sampler in self.samplers:
            sampler.set_epoch(epoch)
        self._asked = None
        self.remember()

    def remember(self) -> None:
        for sampler in self.samplers:
            # A sampler that saves its own state keeps a plain int, which weights_only=True can load.
            if type(getattr(sampler, "__dict__", {}).get("epoch")) is int and not hasattr(sampler, "state_dict"):
                sampler.epoch = _Told(sampler.epoch)
        self._left = [getattr(sampler, "epoch", 0) for sampler in self.samplers]

    def notice(self) -> None:
        for sampler, left in zip(self.samplers, self._left):
            now = getattr(sampler, "epoch", 0)
            if isinstance(now, numbers.Integral) and (now != left or type(left) is _Told is not type(now)):
                self._asked = int(now)
        self.remember()

    def asked_for(self) -> int | None:
        """The epoch that was set on a sampler since the last call, if any."""
        self.notice()
        asked, self._asked = self._asked, None
        return asked
