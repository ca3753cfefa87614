"""A masked language model on RNA-like sequences, streamed from text files.

    python examples/masked_sequences.py
    torchrun --standalone --nproc-per-node 2 examples/masked_sequences.py

The files are split over ranks and workers before they are parsed. Workers pad each batch, and the
masking runs on the device, on the side stream.
"""

from __future__ import annotations

import argparse
import os
import random
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from prefetch import CudaPrefetcher, Sharded

BASES = "ACGU"
PAD, MASK, IGNORED, LONGEST = 4, 5, -100, 48


def write_shards(folder: Path) -> dict[Path, int]:
    """Uneven files of sequences in which a base tends to repeat, and the lines in each."""
    draws, counts = random.Random(0), {}
    for number in range(8):
        runs = (draws.choices(BASES, k=draws.randint(3, LONGEST // 6)) for _ in range(draws.randint(200, 400)))
        lines = ["".join(base * draws.randint(3, 6) for base in bases) + "\n" for bases in runs]
        path = folder / f"shard-{number}.txt"
        path.write_text("".join(lines), encoding="utf-8")
        counts[path] = len(lines)
    return counts


def read(path: Path) -> Iterator[torch.Tensor]:
    with open(path, encoding="utf-8") as lines:
        for line in lines:
            yield torch.tensor([BASES.index(base) for base in line.strip()])


def pad(sequences: list[torch.Tensor]) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=PAD)


def mask(tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    hidden = (torch.rand(tokens.shape, device=tokens.device) < 0.15) & (tokens != PAD)
    return tokens.masked_fill(hidden, MASK), tokens.masked_fill(~hidden, IGNORED)


class Model(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.tokens = nn.Embedding(MASK + 1, width)
        self.neighbours = nn.Conv1d(width, width, 5, padding=2)  # In place of position embeddings.
        self.layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0, batch_first=True)
        self.head = nn.Linear(width, len(BASES))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.neighbours(self.tokens(tokens).mT).mT
        return self.head(self.layer(hidden, src_key_padding_mask=tokens == PAD))


def train(shards: dict[Path, int], device: torch.device, epochs: int) -> None:
    stream = Sharded(shards, read, shuffle=256, length=list(shards.values()))
    loader = CudaPrefetcher(DataLoader(stream, 32, num_workers=2, collate_fn=pad), device, batch_transform=mask, seed=0)
    torch.manual_seed(0)
    model: nn.Module = Model().to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for epoch in range(1, epochs + 1):
        total, started = torch.zeros((), device=device), time.perf_counter()
        for tokens, targets in loader:
            loss = nn.functional.cross_entropy(model(tokens).mT, targets, ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.detach()
        mean, speed = total.item() / len(loader), len(stream) / (time.perf_counter() - started)
        print(f"rank {os.environ.get('RANK', 0)}, epoch {epoch}: loss {mean:.3f}, {speed:,.0f} sequences/s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=3)
    epochs = parser.parse_args().epochs
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    with tempfile.TemporaryDirectory() as folder:  # Every rank writes the same files for itself.
        train(write_shards(Path(folder)), device, epochs)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
