"""A ResNet training step with AMP, and its ceiling: the same step on a batch that is already on the GPU."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torchvision
from support.common import BATCH, SIDE, TINY, rate

LAYOUT = {"dtype": torch.bfloat16, "memory_format": torch.channels_last}


@functools.cache
def step_and_ceiling(name: str) -> tuple[Callable[[Any], None], float]:
    torch.backends.cudnn.benchmark = True
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 9, SIDE), nn.Flatten()) if TINY else torchvision.models.get_model(name)
    model.to("cuda", memory_format=torch.channels_last)
    if TINY:  # The simulated GPU has no autocast.
        model.bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.01, 0.9, fused=True)

    def step(batch: Any) -> None:
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(batch[0].to(**LAYOUT)), batch[1])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    batch = torch.randn(BATCH, 3, SIDE, SIDE, device="cuda").to(**LAYOUT), torch.randint(9, (BATCH,), device="cuda")
    return step, rate(itertools.repeat(batch), 1.5, step, turn=3).batches
