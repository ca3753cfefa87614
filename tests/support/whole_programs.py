"""One search over everything: a dataset, its files and their sizes, and all of the prefetcher's options, from one seed.

The dataset is one of image_programs.py's, which may do anything, or a Compose over an ImageFolder or CIFAR's arrays,
which is what the shortcuts serve. It runs for two epochs. `python benchmarks search_programs` tries thousands.
"""

import contextlib
import dataclasses
import random
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import image_programs
import numpy as np
import recipes
import simulated_gpu
import torch
from helpers import MEAN, STD, Bound, epochs_of, failed_checks, generator_states, photo
from image_programs import FILES, SAMPLES, copied, copies, decode_rgb, write_files
from meddling import MEDDLING
from torch.utils._pytree import tree_flatten
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.transforms import v2

from prefetch import Cache, CudaPrefetcher
from prefetch.images.run.style import image_places

# The longest side, and how often it is drawn. The last two are past a megapixel, and a phone's.
_SIDES = {2: 3, 20: 30, 70: 30, 260: 25, 520: 10, 1300: 2, 4000: 0.3}
_LOOKS = {
    "photo": lambda image: image,
    "dark": lambda image: image.point(lambda level: level // 24),
    "mask": lambda image: image.point(lambda level: level // 128),
    "on white": lambda image: image.crop((0, 0, image.width, image.height // 2 + 1)).transform(
        image.size, 0, (1, 0, 0, 0, 1, 0), fillcolor="white"
    ),
}


@dataclasses.dataclass(frozen=True)
class Recipe:
    source: str  # "folder", "decode_image" or "arrays".
    is_v1: bool
    side: int
    form: str  # What the ops work on: "PIL", "uint8" or "float".
    ops: tuple[str, ...]
    ending: tuple[str, ...]

    def transform(self):
        t, table = v1 if self.is_v1 else v2, recipes.ops(self.side) | recipes.pillow_filters(self.side)
        table["flip"] = lambda t: t.RandomHorizontalFlip()
        ops, to_float = [table[name](t) for name in self.ops], t.ConvertImageDtype(torch.float32)
        if self.form == "PIL":
            steps = [*ops, t.ToTensor()]
        else:
            steps = [t.PILToTensor()] * (self.source != "decode_image")
            steps += [*ops, to_float] if self.form == "uint8" else [to_float, *ops]
        endings = {
            "normalize": t.Normalize(MEAN[:1], STD[:1]),
            "pad and crop": t.RandomCrop(self.side * 5 // 8 + 1, 4),
            "flip": t.RandomHorizontalFlip(),
            "erase": t.RandomErasing(0.7, value="random"),
            "threshold": t.Lambda(lambda image: (image > 0.3).float()),
        }
        return t.Compose([*steps, *map(endings.get, self.ending)])

    def levels(self, name):
        return recipes.levels_of(name, self.is_v1, self.form, 1 << 30)

    def bound(self):
        level = 1 / 255 / (STD[0] if "normalize" in self.ending else 1)
        outliers = self.form != "PIL" and any(name in recipes.NEAREST_WARPS for name in self.ops)
        levels = sum(map(self.levels, self.ops))
        return Bound(levels, level, self.form == "float", outliers or (levels > 0 and "threshold" in self.ending))


def _recipe(draws, longest):
    source = draws.choice(["folder"] * 4 + ["decode_image"] + ["arrays"] * (longest < 100))
    form = draws.choice(["uint8", "float"] + ["PIL"] * 3 * (source != "decode_image"))
    recipe = Recipe(source, draws.random() < 0.5, draws.choice([8, 24, 24, 57, 224]), form, (), ())
    names = [*recipes.OPS, *(recipes.PILLOW_FILTERS if form == "PIL" else ())]
    names = [name for name in names if form != "float" or name not in recipes.FOR_UINT8_ONLY]
    if draws.random() < 0.4:  # As the usual recipes, which are drawn by shortcuts.
        ops = [draws.choice(["resized-crop", "resized-crop", "resize-centre", "flip"]), "flip"][: draws.randint(1, 2)]
    else:
        ops = draws.choices(names, k=draws.randint(1, 4))
        ops.insert(draws.randint(0, len(ops)) * (longest < 1000), draws.choice(["resized-crop", "resize-centre"]))
    # The docs bound an inexact op on uint8 by itself, since later ones stretch it. Ties in a warp grow likewise.
    is_last = [recipe.levels(name) or (form != "PIL" and name in recipes.NEAREST_WARPS) for name in ops]
    ops = ops[: next((at + 1 for at, last in enumerate(is_last) if last), None)]
    ending = [name for name in ("threshold", "normalize", "pad and crop", "flip", "erase") if draws.random() < 0.3]
    return dataclasses.replace(recipe, ops=tuple(ops), ending=tuple(ending))


@dataclasses.dataclass(frozen=True)
class Program:
    dataset: Recipe | image_programs.Program
    file: str
    sizes: tuple[tuple[int, int], ...]
    look: str
    device: str
    workers: int
    options: dict
    meddling: str  # How the script has changed the libraries, or "".


def program(seed):
    draws = random.Random(seed)
    (longest,) = draws.choices(list(_SIDES), _SIDES.values())
    dataset = _recipe(draws, longest) if draws.random() < 0.55 or longest > 2000 else image_programs.program(draws)
    file = getattr(dataset, "file", None) or draws.choice([*FILES, *FILES[:1] * 6])
    if getattr(dataset, "source", "") == "decode_image" and file == "bmp":
        file = "png"
    shortest = longest * 3 // 4 if longest > 1000 else max(longest // draws.choice([2, 2, 2, 50]), 1)
    sizes = [(draws.randint(shortest, longest), draws.randint(shortest, longest)) for _ in range(SAMPLES)]
    if longest > 2000:
        sizes = [(3000, 4000), *[(375, 500)] * 3][:: draws.choice([1, -1])]
    elif draws.random() < 0.4 or getattr(dataset, "source", "") == "arrays":
        sizes = sizes[:1] * SAMPLES
    device = draws.choice(["cuda", "cuda", "cpu"])
    options = {
        "offload": draws.choice(["auto", True]),
        "cache": draws.choice([None, None, "host", "device", Cache(draws.choice(["host", "device"]), 3 * longest**2)]),
        "decode": draws.choice(["cpu", "gpu"]) if device == "cuda" else "cpu",
        "dtype": draws.choice([None, None, None, torch.float16, torch.bfloat16, torch.float32, torch.float64]),
        "memory_format": draws.choice([None, None, torch.channels_last, torch.contiguous_format]),
        "seed": draws.choice([None, None, seed]),
        "depth": draws.randint(1, 3),
    }
    if options["cache"] == "host" and seed % 3:
        options["cache"] = "disk"
    look = draws.choice(["photo", "photo", *_LOOKS])
    workers = draws.choice([0, 0, 1, 2])
    meddling = draws.choice(list(MEDDLING)) if draws.random() < 0.25 else ""
    return Program(dataset, file, tuple(sizes), look, device, workers, options, meddling)


def _stacked_if_alike(samples):
    is_alike = len({image.shape for image, _ in samples}) == 1
    return torch.utils.data.default_collate(samples) if is_alike else [list(column) for column in zip(*samples)]


def _loader(made, root, images):
    dataset, settings = made.dataset, {"num_workers": made.workers, "shuffle": True}
    if not isinstance(dataset, Recipe):
        # The cache keeps only the orientation of what torchvision's own loader opens.
        return image_programs.loader_of(dataset, root, with_info=not made.options["cache"], **settings)
    if dataset.source == "arrays":
        stock = datasets.CIFAR10.__new__(datasets.CIFAR10)
        stock.data, stock.targets = np.stack(images), list(range(SAMPLES))
        stock.transform, stock.target_transform = dataset.transform(), None
    else:
        opener = {"loader": decode_rgb} if dataset.source == "decode_image" else {}
        is_ours = lambda path: Path(path).name[:-1] == made.file  # noqa: E731
        stock = datasets.ImageFolder(root.parent, dataset.transform(), is_valid_file=is_ours, **opener)
    is_plain = len(set(made.sizes)) == 1 or {"resized-crop", "resize-centre"} & set(dataset.ops)
    is_plain = is_plain and "choice" not in dataset.ops
    return DataLoader(stock, 2, collate_fn=None if is_plain else _stacked_if_alike, **settings)


def _problem(got, want, made):
    """In one batch."""
    (got, structure), (want, stock_structure) = tree_flatten(got), tree_flatten(want)
    if structure != stock_structure:
        return "another structure"
    places = [at for at, leaf in enumerate(want) if isinstance(leaf, torch.Tensor)]
    restyled = [places[at] for at in image_places([want[at] for at in places])]
    # With no GPU, and unless offload is asked for, every recipe is exact.
    is_exact = not isinstance(made.dataset, Recipe) or (made.device, made.options["offload"]) == ("cpu", "auto")
    for at, (ours, theirs) in enumerate(zip(got, want)):
        if type(ours) is not type(theirs) or (at not in places and ours != theirs):
            return f"{ours!r:.200} for {theirs!r:.200}"
        if at not in places:
            continue
        if at in restyled:
            theirs, layout = theirs.to(made.options["dtype"] or theirs.dtype), made.options["memory_format"]
            if layout and not ours.is_contiguous(memory_format=layout):
                return f"tensor {at} is not in {layout}"
        if ours.device.type != made.device:
            return f"tensor {at} is on {ours.device}"
        if problem := (Bound() if is_exact or theirs.ndim < 3 else made.dataset.bound()).problem(ours, theirs):
            return f"in tensor {at}, {problem}"
    return ""


def _two_epochs(loader, forgets=False):
    """Or the error. A stock loader's had better forget its traceback, which would keep the workers alive."""
    try:
        return [batch for epoch in epochs_of(copies(loader), 2) for batch in epoch], generator_states()
    except (IndexError, NotImplementedError, RuntimeError, TypeError, ValueError) as error:
        return error.with_traceback(None) if forgets else error


def _meddled(made, loader):
    start = MEDDLING.get(made.meddling, lambda transform: contextlib.nullcontext())
    return start(getattr(loader.dataset, "transform", None))


def _wrapped(made, root, images, options):
    loader = _loader(made, root, images)
    if options["cache"] == "disk":  # Beside `root`, it would pass for one of the ImageFolder's classes.
        options = {**options, "cache": Cache("disk", directory=root)}
    with _meddled(made, loader), CudaPrefetcher(loader, made.device, **options) as prefetcher:
        got = _two_epochs(prefetcher)
        return got, not isinstance(got, Exception) and bool(prefetcher.plan().offloaded)


def outcome(seed):
    """Whether the images "moved" or "stayed", or the stock loader "refused". It raises if wrapping changes anything."""
    made = program(seed)
    images = [_LOOKS[made.look](photo(*size, seed + number)) for number, size in enumerate(made.sizes)]
    simulates = made.device == "cuda" and not torch.cuda.is_available()
    with (
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(),
        failed_checks() as fault,
        contextlib.ExitStack() as simulation,
        # Or else few of the small images would be recorded with no GPU.
        mock.patch("prefetch.images.record.recorder.FEWEST_PIXELS_ON_CPU", 0) if seed % 2 else contextlib.nullcontext(),
    ):
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "cuda-prefetch.*Triton cannot run")
        (root := Path(folder, "files")).mkdir()
        write_files(root, [made.file], images)
        stock = _loader(made, root, images)
        if not isinstance(made.dataset, Recipe):
            # A stock worker shares a tensor's memory, so the dataset's later changes to it would reach the batch.
            stock.collate_fn = lambda samples, collate=stock.collate_fn: copied(collate(samples))
        if made.options["seed"] is None:
            with _meddled(made, stock):
                want = _two_epochs(stock, forgets=True)
        else:  # The draws are then the prefetcher's own, and the stock code makes the pixels.
            with _meddled(made, stock), CudaPrefetcher(stock, "cpu", offload=False, seed=seed) as unchanged:
                want = _two_epochs(unchanged)
        if simulates:
            simulation.enter_context(simulated_gpu.running())
        got, has_moved = _wrapped(made, root, images, made.options)
        if "nothing can move" in str(got if isinstance(got, Exception) else ""):
            got, has_moved = _wrapped(made, root, images, {**made.options, "offload": "auto"})
        assert not fault.value, fault.value.decode()
        if isinstance(want, Exception):
            assert type(got) is type(want), f"{got!r:.300} for {want!r:.300}"
            return "refused"
        if isinstance(got, Exception):
            raise got
        assert len(got[0]) == len(want[0])
        for number, pair in enumerate(zip(got[0], want[0])):
            assert not (problem := _problem(*pair, made)), f"batch {number}: {problem}"
        assert got[1] == want[1], "the generators are left in other states"
    return "moved" if has_moved else "stayed"
