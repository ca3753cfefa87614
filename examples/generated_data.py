"""Fit a function on fresh points, drawn on the device where they are used."""

from __future__ import annotations

import torch
from torch import nn

from prefetch import CudaPrefetcher, Generated


def sample(generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    points = torch.randn(256, 8, generator=generator, device=generator.device)
    return points, points.sin().sum(1, keepdim=True)


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = CudaPrefetcher(Generated(sample, steps=300), device, seed=0)
    model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in (1, 2, 3):
        for points, targets in loader:
            loss = nn.functional.mse_loss(model(points), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
