"""Finds a stream that every worker or rank reads whole, and random draws that workers or epochs repeat."""

from __future__ import annotations

import contextlib
import hashlib
import warnings
from typing import Any

import torch
import torch.distributed as dist

from .._seeding import OwnDraws
from .._torch_private import copy_of_loader
from ..epochs.order import Sampled
from ..prefetcher import CudaPrefetcher
from ..readers.base import is_plain_loader
from ..transport import tree
from .causes import Advice

_DRAWS = 32  # Of one sample in a batch: enough that two workers hardly agree by chance.


def fingerprint(batch: Any) -> bytes:
    tensors, rebuild = tree.flatten(batch)
    digest = hashlib.blake2b(
        repr(rebuild([None] * len(tensors)) if type(batch) in (list, tuple, dict) or not tensors else "").encode()
    )
    for tensor in tensors:
        dense = tensor.detach().to_dense().cpu().as_subclass(torch.Tensor)
        digest.update(dense.reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def duplicated(prints: list[bytes], workers: int, is_stream: bool) -> Advice | None:
    """`prints` are of an epoch's first batches. Under DDP every rank must call this."""
    way = "Read it with prefetch.Sharded, which splits it before it is parsed."
    # Workers take turns, so each batch comes once from each. A stream that never changes proves nothing.
    rounds = [set(prints[first : first + workers]) for first in range(0, len(prints) - workers + 1, workers or 1)]
    if (
        is_stream
        and workers > 1
        and rounds
        and all(len(same) == 1 for same in rounds)
        and (len(rounds) == 1 or rounds[0] != rounds[1])
    ):
        return Advice(
            "duplicated-stream",
            f"All {workers} workers yield the same batches, so each sample comes {workers} times. {way}",
            workers,
        )
    if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        others: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(others, prints[:4])
        if len(set(prints[:4])) > 1 and all(other == others[0] for other in others):
            way = way if is_stream else "Give the DataLoader a DistributedSampler."
            return Advice("duplicated-stream", f"All {len(others)} ranks get the same batches. {way}", len(others))
    return None


def repeated_draws(loader: Any) -> Advice | None:
    """Has two workers augment one sample again and again, in two epochs, and looks for equal batches."""
    plain = loader.loader if isinstance(loader, CudaPrefetcher) else loader
    if not is_plain_loader(plain) or not plain.num_workers or plain.batch_sampler is None:
        return None
    if isinstance(plain.dataset, torch.utils.data.IterableDataset):
        return None
    workers = min(plain.num_workers, 2)
    with OwnDraws(0, once=True), warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        task = next(Sampled(plain).rehearsed(0, 0, 0) or iter(()), None)
        if task is None:
            return None
        batches = [[next(iter(task[0]))] * _DRAWS] * (2 * workers)
        probe = copy_of_loader(plain, batch_sampler=batches, num_workers=workers, generator=None, in_order=True)
        if isinstance(loader, CudaPrefetcher) and loader.seed is not None:
            probe = stack.enter_context(CudaPrefetcher(probe, "cpu", seed=loader.seed, offload=False))
        first, second = ([fingerprint(batch) for batch in probe] for _ in range(2))
    if first[0] == first[workers]:  # Nothing is drawn.
        return None
    places = ["in every worker"] * (workers > 1 and first[0::2] == first[1::2]) + ["in every epoch"] * (first == second)
    text = (
        f"The augmentations repeat the same random draws {' and '.join(places)}, because each worker starts from a "
        "copy of one generator. For albumentations, pass seed= to CudaPrefetcher. For a generator of your own, seed "
        "it in worker_init_fn from torch.utils.data.get_worker_info().seed."
    )
    return Advice("repeated-draws", text, 1.0) if places else None
