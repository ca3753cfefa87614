"""decode="gpu", beside bare nvImageCodec and decoding in the workers."""

from __future__ import annotations

import argparse
import functools
import itertools
import time
from typing import Any

import numpy as np
import peers
import torch
from common import BATCH, MEAN, STD, endless, needs_gpu, photos, rate, run, standard
from photos import Contenders, compare, compare_training
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from training import LAYOUT, step_and_ceiling

from prefetch import CudaPrefetcher
from prefetch.transport.gpu_decode import OPTIONS

VALIDATION = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.PILToTensor()])


def bare(arguments: argparse.Namespace) -> None:
    """From files in memory, parsed beforehand, called as decode="gpu" calls it: one thread, a batch at a time."""
    from nvidia import nvimgcodec as codec

    paths = [path for path, _ in photos(arguments.data, None, BATCH).samples]
    whole = [codec.CodeStream(np.fromfile(path, np.uint8)) for path in paths]
    boxes = [transforms.RandomResizedCrop.get_params(Image.open(path), (0.08, 1), (3 / 4, 4 / 3)) for path in paths]
    regions = [codec.Region(top, left, top + height, left + width) for top, left, height, width in boxes]
    crops = [stream.get_sub_code_stream(region=region) for stream, region in zip(whole, regions)]
    settings, side = codec.DecodeParams(apply_exif_orientation=False), torch.cuda.Stream()
    step, ceiling = step_and_ceiling("resnet50")
    batch = torch.zeros(BATCH, 3, 224, 224, device="cuda").to(**LAYOUT), torch.zeros(BATCH, device="cuda").long()
    cases = [("HW_GPU_ONLY", 1, OPTIONS), ("HW_GPU_ONLY", 4, OPTIONS), ("HW_GPU_ONLY", 1, ":fancy_upsampling=1")]
    for kind, threads, options in (*cases, ("HYBRID_CPU_GPU", 16, OPTIONS), ("CPU_ONLY", 16, OPTIONS)):
        decoder = codec.Decoder(0, threads, [codec.Backend(getattr(codec.BackendKind, kind))], options)
        decode = functools.partial(decoder.decode, params=settings, cuda_stream=side.cuda_stream)
        rates = [rate(itertools.repeat(files), 0.3, decode).batches * BATCH for files in (whole, crops)]
        print(f"{kind}, {threads} threads, {options}: whole {rates[0]:,.0f} images/s, crops {rates[1]:,.0f}")
        if (kind, threads, options) == cases[0]:
            both = rate((decode(whole) and batch for _ in itertools.count()), 1, step).batches
            print(f"  while ResNet-50 trains: {both * BATCH:,.0f} images/s, {both / ceiling:.1%} of its ceiling")


def _contenders(arguments: argparse.Namespace, **options: Any) -> Contenders:
    dataset = photos(arguments.data, standard())
    return {
        "ours": lambda workers: peers.ours(dataset, workers, decode="gpu", **options),
        "decode=cpu": lambda workers: peers.ours(dataset, workers, **options),
    }


def alone(arguments: argparse.Namespace) -> None:
    dataset = photos(arguments.data, standard())
    others = {
        "GPU only": lambda n: peers.ours(dataset, n, decode="gpu", seed=0),
        "stock": lambda n: peers.stock(dataset, n),
    }
    compare({**_contenders(arguments), **others}, arguments.seconds)


def train(arguments: argparse.Namespace) -> None:
    compare_training(_contenders(arguments, **LAYOUT), {"resnet50": 2, "resnet18": 4}, arguments.seconds)


def pixels(arguments: argparse.Namespace) -> None:
    """Saves the differences for `agreement`, which needs no GPU but downloads a model."""
    loader = DataLoader(ImageFolder(arguments.data, VALIDATION), 50)
    ours, theirs = (
        torch.cat([images.cpu() for images, _ in each]) for each in (CudaPrefetcher(loader, decode="gpu"), loader)
    )
    change = ours.short() - theirs.short()
    means = change.abs().float().mean((1, 2, 3))
    print(f"mean difference {means.mean():.3f} levels; worst photo {means.max():.2f}; worst pixel {change.abs().max()}")
    np.savez_compressed(arguments.out / "decode-change.npz", change=change.numpy())


def agreement(arguments: argparse.Namespace) -> None:
    import timm

    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    theirs = torch.stack([image for image, _ in ImageFolder(arguments.data, VALIDATION)])
    ours = theirs + torch.from_numpy(np.load(arguments.out / "decode-change.npz")["change"])
    with torch.no_grad():
        normalise = transforms.Normalize(MEAN, STD)
        guesses = [
            torch.cat([model(normalise(part / 255)).argmax(1) for part in each.split(20)]) for each in (ours, theirs)
        ]
    print(f"ResNet-50's top-1 agrees on {(guesses[0] == guesses[1]).sum()} of {len(ours)} photos")


def guard(arguments: argparse.Namespace) -> None:
    """10,000 batches of 8 while a model trains. Every batch and a changing set of guard tensors are checked."""
    dataset = ImageFolder(arguments.data, VALIDATION)
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 32, 7, 4), torch.nn.AdaptiveAvgPool2d(1)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)
    with CudaPrefetcher(DataLoader(dataset, 8, num_workers=4), decode="gpu", seed=0) as loader:
        first = [images for images, _ in loader]
        guards, wrong, reserved, started = {}, torch.zeros((), device="cuda"), [], time.perf_counter()
        for number, (images, _) in enumerate(itertools.islice(endless(loader), 10_000)):
            optimizer.zero_grad()
            model(images / 255).mean().backward()
            optimizer.step()
            wrong += (images != first[number % len(first)]).any()
            if number % 7 in guards:
                wrong += (guards[number % 7] != number - 7).any()
            guards[number % 7] = torch.full((100_000 * (1 + number % 11),), number, device="cuda", dtype=torch.int32)
            if number in (999, 9999):
                free, total = torch.cuda.mem_get_info()
                reserved.append((total - free) / 1e6)
    memory = f"{reserved[0]:.0f} MB of the GPU in use after 1,000 and {reserved[1]:.0f} MB after 10,000"
    print(f"{wrong.item():.0f} corrupt batches or guards in {time.perf_counter() - started:.0f} s; {memory}")


if __name__ == "__main__":
    on_gpu = {"pixels": pixels, "alone": alone, "train": train, "bare": bare, "guard": guard}
    run({**{name: needs_gpu(part) for name, part in on_gpu.items()}, "agreement": agreement}, __doc__)
