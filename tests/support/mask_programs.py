"""Random segmentation and detection pipelines, against the unwrapped loader. Run it to search at length:

PYTHONPATH=tests/support python -m simulated_gpu tests/support/mask_programs.py 2000 references
"""

import random
import sys
import warnings
from typing import NamedTuple

import numpy as np
import torch
from helpers import MEAN, STD, Bound, epochs_of, generator_states, picture
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from prefetch import CudaPrefetcher

PALETTES = {
    torch.uint8: [0, 1, 7, 254],
    torch.bool: [False, True],
    torch.int8: [-3, 0, 90],
    torch.int16: [0, 3, 255],
    torch.int32: [-1, 0, 300, 70000],
    torch.int64: [0, 5, 20],
    torch.float32: [0.0, 0.5, 1.0],
}


def mask_of(shape, dtype, seed):
    """Blocks with ragged edges, so that a shift of one pixel shows."""
    draws = np.random.default_rng(seed)
    rows, columns = (np.arange(side) // 3 for side in shape[-2:])
    coarse = draws.integers(0, 99, (*shape[:-2], rows[-1] + 1, columns[-1] + 1))
    places = coarse[..., rows[:, None], columns] + (draws.random(shape) < 0.1)
    palette = torch.tensor(PALETTES[dtype], dtype=dtype)
    return tv_tensors.Mask(palette[torch.from_numpy(places) % len(palette)])


class Scenes(Dataset):
    def __init__(self, transform, parts=("mask",), dtype=torch.uint8, form="PIL", sizes=((37, 52), (44, 31), (33, 33))):
        self.transform, self.parts, self.dtype, self.form, self.sizes = transform, parts, dtype, form, sizes
        self.pictures = [[picture(*size, 9 * index + turn) for turn in range(3)] for index, size in enumerate(sizes)]

    def __len__(self):
        return len(self.sizes)

    def _image(self, index, turn):
        first, second = self.pictures[index][turn : turn + 2]
        if self.form == "clip":
            return tv_tensors.Video(torch.stack([v2.functional.pil_to_tensor(frame) for frame in (first, second)]))
        return first if self.form == "PIL" else tv_tensors.Image(torch.from_numpy(np.array(first)).permute(2, 0, 1))

    def __getitem__(self, index):
        size, count = self.sizes[index], 1 + index % 3
        corners = torch.tensor([[1.0, 2, 15, 20], [10, 8, 30, 28], [24, 24, 29, 30]])[:count]
        makers = {
            "mask": lambda: mask_of(size, self.dtype, index),
            "plane": lambda: mask_of((1, *size), self.dtype, index),
            "masks": lambda: mask_of((count, *size), self.dtype, index),
            "boxes": lambda: tv_tensors.BoundingBoxes(corners, format="XYXY", canvas_size=size),
            "labels": lambda: torch.arange(count),
            "keypoints": lambda: tv_tensors.KeyPoints(corners.view(count, 2, 2).clone(), canvas_size=size),
            "second": lambda: self._image(index, 1),
        }
        sample = self._image(index, 0), {part: makers[part]() for part in self.parts}
        return self.transform(*sample) if self.transform else sample


def as_lists(samples):
    return tuple(zip(*samples))


def _largest(tensors):
    return tuple(max(sides) for sides in zip(*(tensor.shape for tensor in tensors)))


def by_copy(tensors, fill):
    batch = tensors[0].new(len(tensors), *_largest(tensors)).fill_(fill)
    for tensor, place in zip(tensors, batch):
        place[..., : tensor.shape[-2], : tensor.shape[-1]].copy_(tensor)
    return batch


def by_assignment(tensors, fill):
    batch = tensors[0].new_full((len(tensors), *_largest(tensors)), fill)
    for at, tensor in enumerate(tensors):
        batch[at, ..., : tensor.shape[-2], : tensor.shape[-1]] = tensor
    return batch


def by_pad(tensors, fill):
    height, width = _largest(tensors)[-2:]
    sides = [(0, width - tensor.shape[-1], 0, height - tensor.shape[-2]) for tensor in tensors]
    return torch.stack([torch.nn.functional.pad(tensor, side, value=fill) for tensor, side in zip(tensors, sides)])


def padding(way):
    def collate(samples):
        images, targets = as_lists(samples)
        fill = {torch.bool: 0, torch.int8: -1}
        planes = {part: [target.pop(part) for target in targets] for part in ("mask", "plane") if part in targets[0]}
        return (
            way(images, 0),
            {part: way(masks, fill.get(masks[0].dtype, 255)) for part, masks in planes.items()},
            targets,
        )

    return collate


class Program(NamedTuple):
    loader: DataLoader
    bound: Bound  # For the images.
    warps: bool
    fill: int


def program(seed):
    draws = random.Random(seed)
    dtype, form = draws.choice(list(PALETTES)), draws.choice(["PIL", "PIL", "tensor", "clip"])
    detects = draws.random() < 0.5
    parts = ["masks", "boxes", "labels"] if detects else [draws.choice(["mask", "plane"])]
    parts += [part for part in ("keypoints", "second") if draws.random() < 0.2]
    fill = draws.choice({torch.bool: [0, 1], torch.uint8: [0, 255]}.get(dtype, [0, -100, 77]))
    fills = {tv_tensors.Mask: fill, "others": draws.choice([0, (123, 117, 104)])}
    mode = draws.choice([Mode.NEAREST, Mode.NEAREST_EXACT, Mode.BILINEAR, Mode.BILINEAR])
    moves = [
        v2.RandomHorizontalFlip(),
        v2.RandomVerticalFlip(),
        v2.RandomCrop(draws.randint(20, 45), draws.choice([None, 3]), pad_if_needed=True, fill=fills),
        v2.Pad(draws.randint(0, 4), padding_mode=draws.choice(["edge", "symmetric", "reflect"])),
        v2.CenterCrop(draws.randint(20, 50)),
        v2.RandomZoomOut(fills, (1, 2)),
        *([v2.Compose([v2.RandomIoUCrop(0.6, trials=2), v2.SanitizeBoundingBoxes()])] * 2 if detects else []),
    ]
    resizes = [
        v2.RandomResize(20, 60, mode),
        v2.RandomShortestSize([24, 40], 50, mode),
        v2.ScaleJitter((40, 40), (0.5, 2), mode),
        v2.RandomResizedCrop((24, 30), interpolation=mode),
    ]
    warps = [
        v2.RandomRotation(30, Mode.BILINEAR, fill=fills),
        v2.RandomAffine(20, (0.1, 0.1), (0.8, 1.2), 5, Mode.BILINEAR, fills),
        v2.RandomPerspective(0.3, 1, fill=fills),
    ]
    colours = [v2.RandomPhotometricDistort(), v2.ColorJitter(0.3, 0.3), v2.RandomChannelPermutation()]
    steps = draws.sample(moves + resizes + warps + colours, draws.randint(1, 4))
    if form != "PIL":  # Only a warp is inexact on these, and its bound is known where no step stretches it.
        steps = [step for step in steps if step not in warps] + [step for step in steps if step in warps][:1]
    bound = Bound(2 * (form != "PIL" and steps[-1] in warps))
    ending = [v2.ToImage()] if form == "PIL" else []
    if draws.random() < 0.7:
        dtypes = {tv_tensors.Mask: draws.choice([None, torch.int64]), "others": None}
        dtypes |= dict.fromkeys((tv_tensors.Image, tv_tensors.Video), torch.float32)
        ending += [v2.ToDtype(dtypes, scale=True), v2.Normalize(MEAN, STD)]
        bound = bound._replace(level=1 / 255 / min(STD))
    ending += [v2.ToPureTensor()] * (draws.random() < 0.5)
    collates = [as_lists] + [padding(way) for way in (by_copy, by_assignment, by_pad) if form != "clip"]
    collate = draws.choice(collates + [default_collate] * 2 * (not detects and "keypoints" not in parts))
    if collate is default_collate:
        steps.append(v2.RandomCrop(28, pad_if_needed=True, fill=fills))
    loader = DataLoader(Scenes(v2.Compose(steps + ending), parts, dtype, form), 3, collate_fn=collate)
    return Program(loader, bound, any(step in warps for step in steps), fill)


def _problem(got, want, made):
    if not isinstance(want, torch.Tensor):
        return "" if got == want else f"{got} for {want}"
    if (type(got), got.shape, got.dtype) != (type(want), want.shape, want.dtype):
        return f"{type(got)} {got.shape} {got.dtype} for {type(want)} {want.shape} {want.dtype}"
    if vars(got) != vars(want):
        return f"{vars(got)} for {vars(want)}"
    got, want = got.cpu().as_subclass(torch.Tensor), want.as_subclass(torch.Tensor)
    if torch.equal(got, want):
        return ""
    if want.ndim < 2 or want.shape[-1] <= 4:
        return "boxes, keypoints or labels differ"
    allowed = {*PALETTES[made.loader.dataset.dtype], made.fill, 0, 255, -1}
    if set(want.unique().tolist()) <= allowed:
        if not set(got.unique().tolist()) <= allowed:
            return "a mask has a new value"
        return Bound(outliers=made.warps).problem(got[..., None, :, :], want[..., None, :, :])
    return made.bound.problem(got, want)


def outcome(seed, device):
    """What is wrong with the program's batch, or "", and its plan. The plan is None if the stock loader fails too."""
    made = program(seed)
    try:
        want, states = epochs_of(made.loader, seed=seed), generator_states()
    except (RuntimeError, ValueError, TypeError):
        return "", None
    with warnings.catch_warnings(), CudaPrefetcher(made.loader, device) as prefetcher:
        warnings.filterwarnings("ignore", "cuda-prefetch")
        got = epochs_of(prefetcher, seed=seed)
        problems = ["other draws"] * (generator_states() != states)
        plan = prefetcher.plan()
    (got, got_layout), (want, want_layout) = tree_flatten(got), tree_flatten(want)
    if got_layout != want_layout:
        problems.append("another structure")
    made = made._replace(bound=Bound(), warps=False) if device == "cpu" else made
    problems += filter(None, (_problem(*pair, made) for pair in zip(got, want)))
    dataset = made.loader.dataset
    return (problems and f"seed {seed}: {problems}, {dataset.form} {dataset.dtype} {dataset.transform}") or "", plan


if __name__ == "__main__":
    torch.set_num_threads(1)
    faults, held, ran = 0, {}, 0
    for seed in range(int(sys.argv[1])):
        for device in ("cpu", "cuda")[: 1 + torch.cuda.is_available()]:
            fault, plan = outcome(seed, device)
            if fault:
                faults += 1
                print(device, fault, flush=True)
        ran += plan is not None
        for reason in plan.on_cpu.values() if plan and device == "cuda" else ():
            held.setdefault(reason, set()).add(seed)
    print(*(f"{len(seeds)} held, as in {min(seeds)}: {reason}" for reason, seeds in held.items()), sep="\n")
    print(f"{faults} faults in {ran} programs")
    sys.exit(bool(faults))
