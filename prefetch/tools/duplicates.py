"""Finds a stream that every worker, or every rank, reads whole."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
import torch.distributed as dist

from ..transport import tree
from .causes import Advice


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
