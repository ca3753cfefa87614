"""An embedding model on rows of five token ids and a label, read from a memory-mapped file.

Nothing here depends on the file's size: with seed= the shuffle takes no memory, and each batch is one gather.
"""

from __future__ import annotations

import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from prefetch import ArrayDataset, CudaPrefetcher

ROWS, TOKENS = 500_000, 1000


def write_rows(path: Path) -> Path:
    draws = np.random.default_rng(0)
    tokens = draws.integers(0, TOKENS, (ROWS, 5))
    np.save(path, np.column_stack([tokens, draws.normal(size=TOKENS)[tokens].sum(1) > 0]))
    return path


def train(path: Path) -> None:
    rows = np.load(path, mmap_mode="r")
    dataset = ArrayDataset(tokens=rows[:, :5], label=rows[:, 5])
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = CudaPrefetcher(DataLoader(dataset, 1024, shuffle=True), device, seed=0)

    model = nn.Sequential(nn.EmbeddingBag(TOKENS, 16), nn.Linear(16, 2)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for epoch in (1, 2):
        right, started = torch.zeros((), device=device), time.perf_counter()
        for batch in loader:
            scores = model(batch["tokens"])
            optimizer.zero_grad()
            nn.functional.cross_entropy(scores, batch["label"]).backward()
            optimizer.step()
            right += (scores.argmax(1) == batch["label"]).sum()
        print(
            f"epoch {epoch}: accuracy {right.item() / ROWS:.1%}, {ROWS / (time.perf_counter() - started):,.0f} rows/s"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        train(write_rows(Path(folder, "rows.npy")))
