"""Generated datasets that open, keep, reuse, change and combine images, and a check that wrapping changes nothing.

A program is a few steps that run for every sample, on a list of live images and tensors. To cover more, add to STEPS:
a step takes its operand and a random.Random, and returns a new value, or None if it only changes or looks at one.
"""

import copy
import dataclasses
import io
import pathlib
import pickle
import random
import threading
import warnings
from collections.abc import Callable

import numpy as np
import torch
import torchvision
from helpers import MEAN, STD, assert_same, epochs_of, generator_states, picture
from PIL import Image, ImageDraw, ImageEnhance, ImageFilter, ImageOps
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets.folder import default_loader
from torchvision.transforms import functional as F1
from torchvision.transforms import v2
from torchvision.transforms.functional import pil_to_tensor, to_pil_image, to_tensor
from torchvision.transforms.v2 import functional as F2

from prefetch import CudaPrefetcher

SAMPLES, HEIGHT, WIDTH = 4, 14, 18


def _save(image, path, kind):
    turned = Image.Exif()
    turned[0x0112] = 6
    mode, form, options = {
        "plain": ("RGB", "JPEG", {"subsampling": image.width % 3, "dpi": (50, 60)}),
        "grey": ("L", "JPEG", {}),
        "turned": ("RGB", "JPEG", {"exif": turned}),
        "restarts": ("RGB", "JPEG", {"restart_marker_blocks": 3, "quality": 92}),
        "progressive": ("RGB", "JPEG", {"progressive": True}),
        "png": ("RGB", "PNG", {"compress_level": 1}),
        "grey png": ("L", "PNG", {"compress_level": 1}),
        "palette": ("P", "PNG", {"compress_level": 1}),
        "webp": ("RGB", "WEBP", {"method": 0}),
        "bmp": ("RGB", "BMP", {}),
        "phone": ("RGB", "MPO", {"save_all": True, "append_images": [image.resize((5, 4))]}),
    }[kind]
    image.convert(mode).save(path, form, **options)


FILES = ("plain", "grey", "turned", "restarts", "progressive", "png", "grey png", "palette", "webp", "bmp", "phone")


def write_files(root, kinds=FILES, images=None):
    """A file of each kind for each sample, and the plain ones in any case."""
    root = pathlib.Path(root)
    for index, image in enumerate(images or [picture(HEIGHT, WIDTH, index) for index in range(SAMPLES)]):
        for kind in {*kinds, "plain"}:
            _save(image, root / f"{kind}{index}", kind)
    return root


def decode_rgb(path, **options):
    """Before torchvision 0.20, decode_image took no path."""
    return torchvision.io.decode_image(torchvision.io.read_file(str(path)), torchvision.io.ImageReadMode.RGB, **options)


def _in_with(path):
    with Image.open(path) as image:
        return image.convert("RGB")


def _loaded_then_closed(path):
    with open(path, "rb") as file:
        image = Image.open(file)
        image.load()
    return image


def _drafted(path):
    image = Image.open(path)
    image.draft("RGB", (WIDTH // 2, HEIGHT // 2))
    return image


class Remote:
    """No more than Pillow asks of a file. It counts the bytes that it serves."""

    def __init__(self, data):
        self._file, self.served = io.BytesIO(data), 0
        self.seek, self.tell, self.readline = self._file.seek, self._file.tell, self._file.readline

    def read(self, size=None):
        part = self._file.read(size)
        self.served += len(part)
        return part


def _with_another_tile(path):
    image = Image.open(path)
    if image.format == "JPEG" and image.mode == "RGB":
        image.tile = [type(image.tile[0])(*image.tile[0][:3], ("RGB", "RGB"))]
    return image


OPENERS = {
    "default_loader": default_loader,
    "path": Image.open,
    "with": _in_with,
    "closed": _loaded_then_closed,
    "bytes": lambda path: ImageOps.exif_transpose(Image.open(io.BytesIO(path.read_bytes()))),
    "draft": _drafted,
    "remote": lambda path: Image.open(Remote(path.read_bytes())),
    "another tile": _with_another_tile,
    "read_image": lambda path: torchvision.io.read_image(str(path)),
    "decode_image": lambda path: decode_rgb(path, apply_exif_orientation=True),
    "decode_jpeg": lambda path: torchvision.io.decode_jpeg(torchvision.io.read_file(str(path))),
    "real image": lambda path: Image.fromarray(np.array(Image.open(path))),
    "real tensor": lambda path: torch.from_numpy(np.array(default_loader(path))).permute(2, 0, 1),
    "array": lambda path: to_tensor(np.array(Image.open(path))),
}


@dataclasses.dataclass(frozen=True)
class Step:
    takes: type
    run: Callable
    moves: bool = True  # Whether it is recorded, given a suitable operand.


def _size(draws):
    return [draws.randint(3, 12), draws.randint(3, 12)]


def _box(draws):
    left, top = draws.randint(-1, 2), draws.randint(-1, 2)
    return left, top, left + draws.randint(2, 9), top + draws.randint(2, 9)


def _version(draws):
    return draws.choice([v1, v2])


def _composed(make):
    """One of torchvision's transforms, of either version, with or without a Compose."""

    def run(image, draws):
        version = _version(draws)
        transform = make(version, draws)
        return (version.Compose([transform]) if draws.random() < 0.7 else transform)(image)

    return run


def _enhanced(image, draws):
    enhancer = getattr(ImageEnhance, draws.choice(["Brightness", "Color", "Contrast", "Sharpness"]))(image)
    return enhancer.enhance(draws.uniform(0, 2))


def _painted_between(image, draws):
    enhancer = ImageEnhance.Contrast(image)
    image.paste(9, (0, 0, 2, 2))
    return enhancer.enhance(0.5)


def _with_changed_arguments(tensor, draws):
    mean, offset = [0.5], torch.ones(1, 1, 1)
    result = F1.normalize(tensor.float(), mean, [2.0]) + offset
    mean[0] = 9.0
    offset.zero_()
    return result


def _from_two_threads(value, draws):
    if isinstance(value, Image.Image):
        value.load()  # Pillow itself cannot load one file from two threads.
    results = []
    threads = [threading.Thread(target=lambda: results.append(np.array(value))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert np.array_equal(*results, equal_nan=True)


def _set_pixel(image, draws):
    image.load()[0, 0] = 7


def _read_after_a_change(image, draws):
    pixels = image.load()
    draws.choice([lambda: image.thumbnail((2, 2)), lambda: image.paste(7, (0, 0, 9, 9))])()
    return Image.new(image.mode, (3, 3), pixels[0, 0])


def _with_a_palette(image, draws):
    grey = image.convert("L").resize((9, 9))
    grey.putpalette([level * 7 % 256 for level in range(768)])
    return grey.resize((5, 4)).convert("RGB")


def _in_other_modes(work, draws):
    before = torch.get_default_dtype()
    torch.set_default_dtype(draws.choice([torch.float32, torch.float64]))
    try:
        with torch.inference_mode(draws.random() < 0.5), torch.autocast("cpu", enabled=draws.random() < 0.5):
            return work()
    finally:
        torch.set_default_dtype(before)


def _read_in_other_modes(tensor, draws):
    _in_other_modes(lambda: tensor.amax().item(), draws)
    tensor.numpy()[..., 0] = tensor.is_inference()


def _assigned_to_data(tensor, draws):
    other = torch.empty(0, dtype=tensor.dtype)
    other.data = tensor
    return other


def _erased(tensor, draws):
    tensor[..., 1:3, : draws.randint(1, 3)] = draws.randint(0, 9)


def _added_in_place(tensor, draws):
    tensor += 3


def _through_numpy(tensor, draws):
    tensor.numpy()[..., 0] = 5


_FILTERS = [Image.Resampling(number) for number in range(6)]
_PER_CHANNEL = torch.tensor(MEAN).view(3, 1, 1)

PILLOW_STEPS = {
    "crop": lambda image, draws: image.crop(_box(draws)),
    "resize": lambda image, draws: image.resize(_size(draws), draws.choice(_FILTERS)),
    "resize a box": lambda image, draws: image.resize(_size(draws), box=(0.5, 0, image.width - 0.25, image.height)),
    "transpose": lambda image, draws: image.transpose(Image.Transpose(draws.randrange(7))),
    "rotate": lambda image, draws: image.rotate(draws.choice([0, 90, 17.5]), expand=draws.random() < 0.5, fillcolor=99),
    "shear": lambda image, draws: image.transform(image.size, Image.Transform.AFFINE, (1, 0.3, 0, 0, 1, 1), 2),
    "blur": lambda image, draws: image.filter(ImageFilter.GaussianBlur(draws.uniform(0, 2))),
    "point": lambda image, draws: image.point(lambda level: level * 0.7 + 9),
    "copy": lambda image, draws: image.copy(),
    "convert": lambda image, draws: image.convert(draws.choice(["RGB", "L"])),
    "exif_transpose": lambda image, draws: ImageOps.exif_transpose(image),
    "autocontrast": lambda image, draws: ImageOps.autocontrast(image),
    "equalize": lambda image, draws: ImageOps.equalize(image),
    "expand": lambda image, draws: ImageOps.expand(image, (1, 2), draws.choice([0, 77, "red"])),
    "invert": lambda image, draws: ImageOps.invert(image),
    "posterize": lambda image, draws: ImageOps.posterize(image, draws.randint(1, 8)),
    "solarize": lambda image, draws: ImageOps.solarize(image),
    "fit": lambda image, draws: ImageOps.fit(ImageOps.mirror(image), _size(draws)),
    "enhance": _enhanced,
    "to_tensor": lambda image, draws: to_tensor(image),
    "pil_to_tensor": lambda image, draws: pil_to_tensor(image),
    "ToImage": lambda image, draws: v2.Compose([v2.Resize(_size(draws)), v2.ToImage()])(image),
    "resize to a tensor": lambda image, draws: v1.Compose([v1.Resize(_size(draws)), v1.PILToTensor()])(image),
    "resize to floats": lambda image, draws: v1.Compose([v1.Resize(_size(draws)), v1.ToTensor()])(image),
    "RandomResizedCrop": _composed(lambda t, draws: t.RandomResizedCrop(_size(draws))),
    "ColorJitter": _composed(lambda t, draws: t.ColorJitter(0.4, 0.4, 0.4, 0.2)),
    "Grayscale": _composed(lambda t, draws: t.Grayscale(draws.choice([1, 3]))),
    "TrivialAugmentWide": _composed(lambda t, draws: t.TrivialAugmentWide()),
    "RandomPerspective": _composed(lambda t, draws: t.RandomPerspective(p=1, fill=50)),
    "fill by type": lambda image, draws: v2.Compose([v2.Pad(1, {Image.Image: 200, "others": 0})])(image),
}
PILLOW_READS = {
    "paste": lambda image, draws: image.paste(draws.randrange(256), (0, 0, 2, 3)),
    "draw": lambda image, draws: ImageDraw.Draw(image).line((0, 0, 5, 5), 200),
    "set a pixel": _set_pixel,
    "thumbnail": lambda image, draws: image.thumbnail((6, 6)),
    "exif_transpose in place": lambda image, draws: ImageOps.exif_transpose(image, in_place=True),
    "edit the metadata": lambda image, draws: image.info.update(note=draws.random()),
    "array": lambda image, draws: Image.fromarray(255 - np.asarray(image)),
    "other filter": lambda image, draws: image.filter(ImageFilter.EDGE_ENHANCE),
    "other mode": lambda image, draws: image.convert("RGBA").resize((5, 6)).convert("RGB"),
    "with a cutoff": lambda image, draws: ImageOps.autocontrast(image, 5),
    "pickle": lambda image, draws: pickle.loads(pickle.dumps(image)),
    "paint between": _painted_between,
    "threads": _from_two_threads,
    "read after a change": _read_after_a_change,
    "putpalette": _with_a_palette,
    "to_tensor in other modes": lambda image, draws: _in_other_modes(lambda: to_tensor(image), draws).flip(-1),
}
SHARED_STEPS = {
    "RandomCrop": _composed(lambda t, draws: t.RandomCrop(3, draws.choice([None, 1]), padding_mode="edge")),
    "CenterCrop": _composed(lambda t, draws: t.CenterCrop(_size(draws))),
    "flips": _composed(lambda t, draws: draws.choice([t.RandomHorizontalFlip, t.RandomVerticalFlip])()),
    "Pad": _composed(lambda t, draws: t.Pad([1, 2], padding_mode=draws.choice(["constant", "edge", "symmetric"]))),
    "TenCrop": lambda image, draws: draws.choice(draws.choice([F1, F2]).ten_crop(image, [2, 2])),
    "same size": lambda image, draws: draws.choice([F1, F2]).resize(image, F2.get_size(image)),
}
TENSOR_STEPS = {
    "arithmetic": lambda x, draws: x * 2 - 1,
    "reversed": lambda x, draws: 1 - x / 255,
    "by channel": lambda x, draws: (x - _PER_CHANNEL) / _PER_CHANNEL,
    "clamp": lambda x, draws: x.clamp(min=1, max=200).neg(),
    "threshold": lambda x, draws: (x > 0.5).float(),
    "in place": lambda x, draws: x.mul_(2),
    "plus equals": _added_in_place,
    "cast": lambda x, draws: x.to(draws.choice([torch.float32, torch.float16, torch.int64])),
    "float": lambda x, draws: x.float(),
    "contiguous": lambda x, draws: draws.choice([x.contiguous, lambda: x.to(memory_format=torch.contiguous_format)])(),
    "clone": lambda x, draws: x.clone(),
    "detach": lambda x, draws: x.detach().cpu(),
    "unsqueeze": lambda x, draws: x[None] if draws.random() < 0.5 else x.unsqueeze(0),
    "there and back": lambda x, draws: x.unsqueeze(0).flatten(0, 0).squeeze(0),
    "slice": lambda x, draws: x[..., 1:, : draws.randint(2, 5)],
    "assign": _erased,
    "flip": lambda x, draws: x.flip(draws.choice([-1, -2])),
    "pad": lambda x, draws: torch.nn.functional.pad(x, (0, 2, 1, 0), value=draws.randint(0, 1)),
    "stack and take": lambda x, draws: draws.choice(list(torch.stack([x, x.flip(-1)]))),
    "stack": lambda x, draws: torch.stack([x, x]),
    "cat": lambda x, draws: torch.cat([x[None], x[None]])[1:],
    "wrap": lambda x, draws: tv_tensors.Image(x),
    "ToPureTensor": lambda x, draws: v2.ToPureTensor()(x),
    "scale": _composed(lambda t, draws: t.ConvertImageDtype(torch.float32)),
    "dtype by type": lambda x, draws: v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, True)(x),
    "Normalize": lambda x, draws: _version(draws).Normalize(MEAN, STD)(x.float()),
    "Normalize in place": lambda x, draws: v1.Compose([v1.Normalize([0.5], [0.2], inplace=True)])(x),
    "RandomErasing": _composed(lambda t, draws: t.RandomErasing(0.9, value="random", inplace=draws.random() < 0.5)),
    "ToPILImage": lambda x, draws: to_pil_image(x),
    "resize bytes": lambda x, draws: F2.resize(x.byte(), _size(draws), draws.choice([0, 2, 3])),
    "recolour bytes": lambda x, draws: _version(draws).ColorJitter(0.4, 0, 0.4, 0.2)(x.byte()),
    "changed arguments": _with_changed_arguments,
}
TENSOR_READS = {
    "first": lambda x, draws: x[0],
    "to three channels": lambda x, draws: x.repeat(3, 1, 1),
    "as three channels": lambda x, draws: x.expand(3, -1, -1).clone(),
    "view": lambda x, draws: x.contiguous().view(-1).view(x.shape),
    "view of a stack": lambda x, draws: torch.stack([x] * draws.randint(1, 2))[0].view(-1).view(x.shape),
    "change a clone": lambda x, draws: x.expand(3, -1, -1).clone().cumsum_(0),
    "mean": lambda x, draws: x - x.amax(),
    "permute": lambda x, draws: x.transpose(-1, -2),
    "numpy": _through_numpy,
    "fill": lambda x, draws: x.fill_(3),
    "unsqueeze_": lambda x, draws: x.unsqueeze_(0),
    "to_dlpack": lambda x, draws: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x)),
    "data": _assigned_to_data,
    "Parameter": lambda x, draws: torch.nn.Parameter(x.float()).detach(),
    "constructors": lambda x, draws: draws.choice([torch.as_tensor, torch.asarray, torch.tensor])(x),
    "deepcopy": lambda x, draws: copy.deepcopy(x),
    "pickle a tensor": lambda x, draws: pickle.loads(pickle.dumps(x)),
    "wrap like": lambda x, draws: tv_tensors.wrap(torch.ones(1, 2, 2), like=tv_tensors.Image(x)),
    "dress like": lambda x, draws: torch.ones(1, 2, 2).as_subclass(type(x)) + 1,
    "tensor in threads": _from_two_threads,
    "read in other modes": _read_in_other_modes,
    "divide in other modes": lambda x, draws: _in_other_modes(lambda: x / 3, draws).clone(),
    "signed zero": lambda x, draws: (1 / (x.float() * 0).neg()).clamp(-9, 9),
    "change all eight bits": lambda x, draws: F2.posterize(x, 8).add_(1),
}
STEPS = {
    **{name: Step(Image.Image, run) for name, run in PILLOW_STEPS.items()},
    **{name: Step(Image.Image, run, False) for name, run in PILLOW_READS.items()},
    **{name: Step(object, run) for name, run in SHARED_STEPS.items()},
    **{name: Step(torch.Tensor, run) for name, run in TENSOR_STEPS.items()},
    **{name: Step(torch.Tensor, run, False) for name, run in TENSOR_READS.items()},
}
# These need more than their operand, so the dataset does them itself.
_OF_THE_DATASET = ["keep for later epochs", "keep for the next sample", "combine", "close"]


def _stacked(column):
    return torch.stack(column) if len({(x.shape, x.dtype) for x in column}) == 1 else list(column)


def _mixed(column):
    images = _stacked(column)
    if isinstance(images, list) or images.ndim != 4 or images.dtype != torch.float32:
        return images
    return [mix(num_classes=2)(images, torch.arange(len(images)))[0] for mix in (v2.MixUp, v2.CutMix)]


def _laid_out(column):
    images = _stacked(column)
    if isinstance(images, list) or images.ndim != 4:
        return images
    return images.to(memory_format=torch.channels_last).float().div_(2)


def _changed_afterwards(column):
    images = _stacked(column)
    column[0].zero_()
    return images, column[0]


COLLATES = {
    "list": list,
    "stack": _stacked,
    "default": lambda column: default_collate(column) if len({(x.shape, x.dtype) for x in column}) == 1 else column,
    "mix": _mixed,
    "layout": _laid_out,
    "augment": lambda column: (_stacked(column), [v1.Compose([v1.RandomCrop(1), v1.Pad(1)])(x) for x in column]),
    "change afterwards": _changed_afterwards,
}


@dataclasses.dataclass(frozen=True)
class Program:
    file: str
    opener: str
    # The step's name, which of the live values it takes, whether that one stays alive, and its seed.
    steps: tuple[tuple[str, int, bool, int], ...]
    collate: str = "stack"


def program(draws):
    common = ["to_tensor", "pil_to_tensor", "resize to a tensor", "resize to floats", "ToImage", *_OF_THE_DATASET]
    names = draws.choices([*STEPS, *common, *common, *common[:-1]], k=draws.randint(3, 10))
    steps = tuple((name, draws.randrange(3), draws.random() < 0.5, draws.randrange(100)) for name in names)
    file, opener = draws.choice([*FILES, *FILES[:1] * 4]), draws.choice(list(OPENERS))
    if file not in FILES[:5] and opener == "decode_jpeg":
        opener = "read_image"
    if file == "bmp" and opener in ("read_image", "decode_image"):
        opener = "path"
    return Program(file, opener, steps, draws.choice(list(COLLATES)))


_CLASS_NAMES = {kind: kind.__name__ for kind in (torch.Tensor, tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)}
_WITNESS = v1.Compose([v1.RandomResizedCrop(4), v1.ToTensor()])


def _described(value, with_info):
    if isinstance(value, Image.Image):
        return f"{type(value).__name__} {value.mode} {value.size} {with_info and sorted(value.info.items(), key=str)}"
    return f"{_CLASS_NAMES.get(type(value))} {value.dtype} {tuple(value.shape)}"


class Programmed(Dataset):
    def __init__(self, program, root, witness=True, with_info=True):
        self.program, self.root, self.witness, self.with_info = program, root, witness, with_info
        self.kept = {}

    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        program, log = self.program, []
        opener = program.opener
        live = [OPENERS[opener](self.root / f"{program.file}{index}")]
        for number, (name, which, stays, seed) in enumerate(program.steps):
            takes = STEPS[name].takes if name in STEPS else object
            if not any(isinstance(value, takes) for value in live):
                live.append(pil_to_tensor(live[-1]) if takes is torch.Tensor else default_loader(self.root / "plain0"))
            places = [at for at, value in enumerate(live) if isinstance(value, takes)]
            at = places[-1 - which % len(places)]
            try:
                result = self._run(name, number, index, live, at, random.Random(seed))
            except Exception as error:
                log.append(f"{name} raised {type(error).__name__}")
                continue
            if result is not None:
                log.append(f"{name}: {_described(result, self.with_info)}")
                live.append(result)
                if not stays:
                    del live[at]
            del result
        tensors = [pil_to_tensor(value) if isinstance(value, Image.Image) else value for value in live]
        return tensors, log, _WITNESS(default_loader(self.root / "plain1")) if self.witness else 0

    def _run(self, name, number, index, live, at, draws):
        value = live[at]
        if name == "keep for later epochs":
            return self.kept.setdefault((number, index), value)
        if name == "keep for the next sample":
            earlier, self.kept[number] = self.kept.get(number, value), value
            return earlier
        if name == "close":
            if isinstance(value, Image.Image) and not any("keep" in step[0] for step in self.program.steps):
                twin = value.copy()
                live[:] = [twin if other is value else other for other in live]
                value.close()
            return None
        if name == "combine":
            other = live[at - 1]
            return Image.blend(value, other, 0.3) if isinstance(value, Image.Image) else value + other
        return STEPS[name].run(value, draws)


def loader_of(program, root, witness=True, with_info=True, **settings):
    def collate(samples):
        tensors, logs, witnesses = zip(*samples)
        columns = [COLLATES[program.collate](list(column)) for column in zip(*tensors)]
        return columns, list(logs), default_collate(witnesses)

    return DataLoader(Programmed(program, root, witness, with_info), 2, collate_fn=collate, **settings)


def copied(value):
    if isinstance(value, torch.Tensor):
        clone = value.clone()
        if clone.is_floating_point():
            clone.nan_to_num_(0.5)  # Its result would be a plain tensor, whatever the class.
        return clone
    return type(value)(map(copied, value)) if isinstance(value, (list, tuple)) else value


def copies(loader):
    """With no workers, a batch may hold tensors that the dataset keeps and changes later."""
    return type("Copies", (), {"__iter__": lambda self: map(copied, loader)})()


def check(program, root, device="cpu", *, witness=True, **options):
    """Two epochs of the same batches, logs and generator states. Returns the plan."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            want, want_states = epochs_of(copies(loader_of(program, root, witness)), 2), generator_states()
        except (RuntimeError, TypeError, ValueError, NotImplementedError):
            return None  # Its collate function cannot take what its steps make.
        with CudaPrefetcher(loader_of(program, root, witness), device, **options) as prefetcher:
            got = epochs_of(copies(prefetcher), 2)
            assert generator_states() == want_states
            plan = prefetcher.plan()
    assert [batch[1] for epoch in got for batch in epoch] == [batch[1] for epoch in want for batch in epoch]
    assert_same(got, want)
    assert not witness or "ToTensor" in plan.offloaded
    return plan
