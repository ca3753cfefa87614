"""Takes real photos through the compiled kernels on the simulated GPU, beside the stock loader, and counts the work.

Every batch must have the stock loader's very bits, or the exit status is 1. The figures are counts of sm_90 PTX
instructions, one for each time that a warp executes one, and of the bytes that threads load and store. They are not
times, and say nothing of caches or of what ptxas makes of the PTX.
"""

# ruff: noqa: E402
from __future__ import annotations

import argparse
import collections
import sys
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import simulated_gpu

simulated_gpu.prepare()

import torch
from PIL import Image, ImageDraw
from simulated_gpu.kernels import Work
from support.common import TINY, heavy, run, standard, validation, write_mosaics
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher

RECIPES = {"standard": standard, "validation": validation, "heavy": heavy}
warnings.filterwarnings("error", "cuda-prefetch.*(Triton|on the CPU|Pillow)")  # Any other way gives the same bits.


def work_of(dataset: Any, batch_size: int, decode: str = "cpu", **settings: Any) -> tuple[list[Work], str]:
    """Each launch of an epoch, and what decoded its files."""
    loader = DataLoader(dataset, batch_size, **settings)
    torch.manual_seed(0)
    stock = list(loader)
    torch.manual_seed(0)
    with simulated_gpu.running() as gpu, CudaPrefetcher(loader, decode=decode) as prefetcher:
        for number, (got, want) in enumerate(zip(prefetcher, stock, strict=True)):
            if not all(torch.equal(ours.cpu(), theirs) for ours, theirs in zip(got[0], want[0], strict=True)):
                sys.exit(f"Batch {number} differs from the stock loader's.")
        return [work for work in gpu.work if "probe" not in work.kernel], prefetcher.plan().decoder


def print_kernels(launches: Iterable[Work], images: int) -> None:
    totals: dict[str, torch.Tensor] = collections.defaultdict(lambda: torch.zeros(4, dtype=torch.int64))
    for work in launches:
        for name in (work.kernel, "all"):
            totals[name] += torch.tensor([1, work.instructions, work.loaded, work.stored])
    totals["all"] = totals.pop("all")
    print(f"  {'kernel':20}{'launches':>9}{'instructions':>15}{'bytes loaded':>15}{'bytes stored':>15}  (an image)")
    for name, total in totals.items():
        print(f"  {name:20}{total[0]:9}" + "".join(f"{count / images:15,.0f}" for count in total[1:].tolist()))


def each_recipe(root: Path, batch_size: int) -> None:
    for name, recipe in RECIPES.items():
        for decode in ("cpu", "gpu"):
            dataset = ImageFolder(root, recipe())
            launches, decoder = work_of(dataset, batch_size, decode)
            print(f'{name}, decode="{decode}": {len(dataset)} images, decoded by {decoder}, have the stock bits')
            print_kernels(launches, len(dataset))


def photos(arguments: argparse.Namespace) -> None:
    each_recipe(arguments.data, 100)


def large(arguments: argparse.Namespace) -> None:
    """12-megapixel mosaics of the photos."""
    with tempfile.TemporaryDirectory() as scratch:
        each_recipe(write_mosaics(arguments.data, Path(scratch), 1 if TINY else 4), 2)


def mixed(arguments: argparse.Namespace) -> None:
    """31 images of 200 x 150 and one of 1,600 x 1,200, in one batch and in two."""
    recipes = {
        "jitter, then crop": [transforms.ColorJitter(0.4), transforms.RandomCrop(64)],
        "rotate, then crop": [transforms.RandomRotation(15), transforms.RandomCrop(64)],
        "a list at full size": [transforms.RandomHorizontalFlip()],
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "all").mkdir()
        source = ImageFolder(arguments.data)
        for number, size in enumerate([(200, 150)] * 31 + [(1600, 1200)]):
            source[number % len(source)][0].resize(size).save(Path(scratch, "all", f"{number:02}.jpg"))
        for name, steps in recipes.items():
            dataset = ImageFolder(scratch, transforms.Compose([*steps, transforms.ToTensor()]))
            together, apart = (
                sum(work.instructions for work in work_of(dataset, size, collate_fn=lambda got: [*zip(*got)])[0])
                for size in (32, 31)
            )
            print(f"{name}: {together:,} instructions together, {together / apart:.2f} times those apart")


def _flat_images(photo: Image.Image) -> dict[str, Image.Image]:
    def on(colour: Any, size: tuple[int, int], inner: tuple[int, int]) -> Image.Image:
        image = Image.new("RGB", size, colour)
        image.paste(photo.resize(inner), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2))
        return image

    page = Image.new("RGB", (1240, 1754), "white")
    for y in range(170, 880, 25):
        ImageDraw.Draw(page).text(
            (120, y), f"Line {y} of a page that is half full of text. " * 3, "black", font_size=16
        )
    sides = (300, 500, 700, 1000, 2000, 3000)
    return {
        **{f"product, {side} x {side}": on("white", (side, side), (side * 4 // 5, side * 2 // 5)) for side in sides},
        "padded, 640 x 640": on((114,) * 3, (640, 640), (640, 360)),
        "letterbox, 1920 x 1080": on("black", (1920, 1080), (1920, 804)),
        "page, 1240 x 1754": page,
        "gradient, 1000 x 1000": Image.linear_gradient("L").resize((1000, 1000)).convert("RGB"),
    }


def flat(arguments: argparse.Namespace) -> None:
    """The longest path through `settle`, which a batch waits for: its launches' longest warps, added up."""
    recipe = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])

    def paths(root: Path) -> Iterable[tuple[int, str]]:
        dataset = ImageFolder(root, recipe)
        for number in range(len(dataset)):
            launches, decoder = work_of(Subset(dataset, [number]), 1, "gpu")
            yield sum(work.longest for work in launches if work.kernel == "huffman.settle"), decoder

    usual = sorted(path for path, decoder in paths(arguments.data) if decoder == "gpu")
    median = usual[len(usual) // 2]
    print(f"{len(usual)} photos: a median of {median:,} instructions, and at most {usual[-1] / median:.1f} times that")
    for name, image in _flat_images(ImageFolder(arguments.data)[0][0]).items():
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "all").mkdir()
            for number, options in enumerate(({}, {"subsampling": 0}, {"optimize": True})):
                image.save(Path(scratch, "all", f"{number}.jpg"), quality=90, **options)
            found = [f"{path / median:.1f}x" if way == "gpu" else "the worker" for path, way in paths(Path(scratch))]
        print(f"{name}: {found[0]} at 4:2:0, {found[1]} at 4:4:4, {found[2]} with its own tables", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    run({"photos": photos, "large": large, "mixed": mixed, "flat": flat}, __doc__)
