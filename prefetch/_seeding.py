"""Seeds, and running code on random generators of its own.

Saved states depend on `key_of` and `batch_seed`: changing either changes the state format.
"""

from __future__ import annotations

import hashlib
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

_LOW_63 = (1 << 63) - 1


def key_of(*parts: int | str) -> int:
    digest = hashlib.blake2b(" ".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") & _LOW_63


def batch_seed(key: int, number: int) -> int:
    # torch's CPU generator keeps only 32 bits of a seed. An odd stride never repeats them in an epoch.
    return (key + number * (key >> 31 | 1)) & _LOW_63


def set_epoch_seed(key: int) -> int:
    """For a set_epoch that draws, so that every copy of the dataset draws alike."""
    return key_of("set_epoch", key)


def seed_globals(seed: int) -> None:
    random.seed(seed)
    torch.default_generator.manual_seed(seed)  # torch.manual_seed would also reseed every GPU.
    np.random.seed([seed & 0xFFFFFFFF, seed >> 32, 1])  # Without the 1, it would repeat `random`.


def seed_worker(base_seed: int, worker: int) -> None:
    """As a DataLoader's worker seeds itself."""
    random.seed(base_seed + worker)
    torch.manual_seed(base_seed + worker)
    np.random.seed(np.random.SeedSequence([worker, base_seed & 0xFFFFFFFF, base_seed >> 32, 0]).generate_state(4))


def generators_of(device: torch.device) -> list[torch.Generator]:
    return [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []


class OwnDraws:
    """Within `with`, the global generators and `others` follow `seed`; outside they are untouched.

    A second `with` goes on where the first stopped, unless `once` says that there will be none.
    """

    def __init__(self, seed: int, others: Sequence[torch.Generator] = (), *, once: bool = False) -> None:
        self._seed = seed
        self._others = others
        self._once = once
        self._inside: Any = None

    def __enter__(self) -> None:
        self._outside = self._save()
        if self._inside is not None:
            self._load(self._inside)
            return
        seed_globals(self._seed)
        for place, generator in enumerate(self._others, 1):
            generator.manual_seed(self._seed ^ place * 0x5BD1E995)

    def __exit__(self, *_: object) -> None:
        if not self._once:
            self._inside = self._save()
        self._load(self._outside)

    def _save(self) -> Any:
        states = [generator.get_state() for generator in (torch.default_generator, *self._others)]
        return random.getstate(), np.random.get_state(legacy=False), states

    def _load(self, saved: Any) -> None:
        random.setstate(saved[0])
        state = saved[1]
        if state["bit_generator"] == "MT19937":  # NumPy reads a list ten times faster than an array.
            state = {**state, "state": {**state["state"], "key": state["state"]["key"].tolist()}}
        np.random.set_state(state)
        for generator, generator_state in zip((torch.default_generator, *self._others), saved[2]):
            generator.set_state(generator_state)
