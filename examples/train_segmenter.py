"""Trains a small segmenter on shapes that it draws itself. It takes under a minute on two CPU cores.

The dataset and its transforms are ordinary torchvision. The image and its mask go through the same random draws, and
with a GPU both are resized, cropped and flipped there.

    python examples/train_segmenter.py --sheet shapes.png
"""

import argparse
import random
import time

import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors, utils
from torchvision.transforms import v2

from prefetch import CudaPrefetcher

CLASSES = ("background", "disc", "square", "triangle")
IGNORED = 255  # The mask's value where a crop reaches outside the picture.


class Shapes(Dataset):
    """Shapes of any colour, so that only their outline tells them apart."""

    def __init__(self, seeds: range, transform: v2.Transform) -> None:
        self.seeds, self.transform = seeds, transform

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        draws = random.Random(self.seeds[index])
        image = Image.new("RGB", (96, 96), tuple(draws.randrange(90) for _ in range(3)))
        mask = Image.new("L", image.size)
        for left, top in draws.sample([(0, 0), (48, 0), (0, 48), (48, 48)], 3):
            label, radius = draws.randint(1, 3), draws.randint(14, 20)
            x, y = (corner + draws.randint(radius, 48 - radius) for corner in (left, top))
            colour = tuple(draws.randrange(110, 256) for _ in range(3))
            for canvas, ink in ((image, colour), (mask, label)):
                sides = (60, 4, 3)[label - 1]
                ImageDraw.Draw(canvas).regular_polygon((x, y, radius), sides, fill=ink)
        return self.transform(image, tv_tensors.Mask(mask))


def block(inputs: int, outputs: int, stride: int = 1, dilation: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.near = block(3, 12, stride=2)
        self.far = nn.Sequential(block(12, 24, stride=2), block(24, 24), block(24, 24, dilation=2), block(24, 12))
        self.head = nn.Conv2d(24, len(CLASSES), 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        near = self.near(images)
        far = nn.functional.interpolate(self.far(near), near.shape[-2:])
        return nn.functional.interpolate(self.head(torch.cat([near, far], 1)), images.shape[-2:], mode="bilinear")


@torch.no_grad()
def mean_iou(model: nn.Module, loader: CudaPrefetcher) -> float:
    model.eval()
    count = len(CLASSES)
    pairs = (masks.flatten() * count + model(images).argmax(1).flatten() for images, masks in loader)
    confusion = torch.stack([pair.bincount(minlength=count**2) for pair in pairs]).sum(0).view(count, count)
    return (confusion.diag() / (confusion.sum(0) + confusion.sum(1) - confusion.diag())).mean().item()


@torch.no_grad()
def save_sheet(model: nn.Module, loader: CudaPrefetcher, path: str) -> None:
    """Rows of images, true masks and predicted masks."""
    images, masks = (tensor[:8] for tensor in next(iter(loader)))
    palette = torch.tensor([[0, 0, 0], [1, 0.3, 0.3], [0.3, 1, 0.3], [0.4, 0.4, 1]], device=images.device)
    coloured = [palette[labels].permute(0, 3, 1, 2) for labels in (masks[:, 0], model(images).argmax(1))]
    utils.save_image(torch.cat([images * 0.25 + 0.5, *coloured]), path, pad_value=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--samples", type=int, default=1600, help="training samples an epoch")
    parser.add_argument("--sheet", help="save some predictions as this image file")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    to_tensors = [
        v2.ToImage(),
        v2.ToDtype({tv_tensors.Image: torch.float32, tv_tensors.Mask: torch.int64}, scale=True),
        v2.Normalize([0.5] * 3, [0.25] * 3),
    ]
    crop = v2.RandomCrop(64, pad_if_needed=True, fill={tv_tensors.Mask: IGNORED, "others": 0})
    augmented = v2.Compose([v2.RandomResize(56, 80), v2.RandomHorizontalFlip(), crop, *to_tensors])
    training = Shapes(range(arguments.samples), augmented)
    held_out = Shapes(range(10**6, 10**6 + 128), v2.Compose([v2.Resize(64), *to_tensors]))
    train_loader = CudaPrefetcher(DataLoader(training, 32, shuffle=True, num_workers=1))
    test_loader = CudaPrefetcher(DataLoader(held_out, 32))
    print(train_loader.plan())

    model = Segmenter().to(train_loader.device)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, arguments.epochs * len(train_loader))
    started = time.perf_counter()
    print(f"before training: mean IoU {mean_iou(model, test_loader):.2f}")
    for epoch in range(arguments.epochs):
        model.train()
        for images, masks in train_loader:
            loss = nn.functional.cross_entropy(model(images), masks[:, 0], ignore_index=IGNORED)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        seconds = time.perf_counter() - started
        print(
            f"epoch {epoch + 1}: loss {loss.item():.3f}, mean IoU {mean_iou(model, test_loader):.2f}, {seconds:.0f} s"
        )
    if arguments.sheet:
        save_sheet(model, test_loader, arguments.sheet)


if __name__ == "__main__":
    main()
