"""Ways in which a script changes the libraries. Each shows in the batches, so a shortcut that skips it is caught.

An entry takes the loader's transform, which may be None, and gives a context within which the change holds.
"""

import builtins
import contextlib
import functools
import io
from unittest import mock

import torch
from PIL import Image, ImageEnhance, ImageOps, JpegImagePlugin
from torch.utils.data import BatchSampler, RandomSampler
from torch.utils.data._utils import collate, fetch
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.datasets import folder
from torchvision.transforms import _functional_pil, _functional_tensor, v2
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2


def marked(value):
    """Without any call that could itself be wrapped here."""
    if isinstance(value, Image.Image):
        value.load()
        return value._new(value.im.transpose(Image.Transpose.FLIP_TOP_BOTTOM))
    if isinstance(value, torch.Tensor):
        return value.flip(-2) if value.ndim > 2 else value
    return type(value)(map(marked, value)) if type(value) in (list, tuple) else value


def wrapping(owner, name, change=marked):
    def start(transform):
        theirs = getattr(owner, name)

        @functools.wraps(theirs)
        def ours(*args, **kwargs):
            return change(theirs(*args, **kwargs))

        is_static = isinstance(vars(owner).get(name), staticmethod)
        return mock.patch.object(owner, name, staticmethod(ours) if is_static else ours)

    return start


def both(*starts):
    @contextlib.contextmanager
    def start(transform):
        with contextlib.ExitStack() as stack:
            for each in starts:
                stack.enter_context(each(transform))
            yield

    return start


def _other_file(path, mode="r", *args, _open=open, **kwargs):
    """As a script that decrypts its files, or fetches them from elsewhere. It takes only what Pillow's callers give."""
    if mode != "rb" or args or kwargs or not str(path).endswith(("0", "0.jpg")):
        return _open(path, mode, *args, **kwargs)
    with _open(path, "rb") as file:
        turned, image = io.BytesIO(), Image.open(file)
        marked(image).save(turned, image.format)
    turned.seek(0)
    return turned


class _TurnedJpeg(JpegImagePlugin.JpegImageFile):
    def load_end(self):
        self.im = self.im.transpose(Image.Transpose.FLIP_TOP_BOTTOM)


@contextlib.contextmanager
def _opener(name):
    Image.init()
    with mock.patch.dict(Image.OPEN), mock.patch.object(Image, "ID", [name, *Image.ID]):
        Image.register_open(name, _TurnedJpeg, lambda start: start[:2] == b"\xff\xd8")
        yield


@contextlib.contextmanager
def _defaults(function, defaults):
    before, function.__defaults__ = function.__defaults__, defaults
    try:
        yield
    finally:
        function.__defaults__ = before


def _steps(transform):
    return getattr(transform, "transforms", [])


@contextlib.contextmanager
def _hooks(transform):
    modules = [step for step in _steps(transform) if isinstance(step, torch.nn.Module)][:1]
    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_hook(lambda module, inputs, result: marked(result)))
        yield


@contextlib.contextmanager
def _own_method(transform):
    with contextlib.ExitStack() as stack:
        for step in [step for step in _steps(transform) if hasattr(step, "forward")][:1]:
            stack.enter_context(wrapping(step, "forward")(None))
        yield


def _hook_on_all(transform):
    def hook(module, inputs, result):
        return marked(result) if "Crop" in type(module).__name__ else None

    return torch.nn.modules.module.register_module_forward_hook(hook)


def _reversed_batches(batches):
    return (batch[::-1] for batch in batches)


_V2_PARAMS = "make_params" if hasattr(v2.Transform, "make_params") else "_get_params"
_REDUCING = functools.partialmethod(Image.Image.resize, reducing_gap=1.0)

MEDDLING = {
    "Image.open": wrapping(Image, "open"),
    "the built-in open": lambda transform: mock.patch.object(builtins, "open", _other_file),
    "open in torchvision": lambda transform: mock.patch.object(folder, "open", _other_file, create=True),
    "an opener before Pillow's": lambda transform: _opener("MINE"),
    "an opener in place of Pillow's": lambda transform: _opener("JPEG"),
    "load_end": lambda transform: mock.patch.object(JpegImagePlugin.JpegImageFile, "load_end", _TurnedJpeg.load_end),
    "pil_loader": wrapping(folder, "pil_loader"),
    "Image.convert": wrapping(Image.Image, "convert"),
    "Image.copy": wrapping(Image.Image, "copy"),
    "Image.crop": wrapping(Image.Image, "crop"),
    "Image.resize": wrapping(Image.Image, "resize"),
    "a partial of Image.resize": lambda transform: mock.patch.object(Image.Image, "resize", _REDUCING),
    "the defaults of Image.resize": lambda transform: _defaults(Image.Image.resize, (None, None, 1.0)),
    "Image.transpose": wrapping(Image.Image, "transpose"),
    "Image.tobytes": wrapping(Image.Image, "tobytes", lambda data: data[::-1]),
    "Image.point": wrapping(Image.Image, "point"),
    "Image.blend": wrapping(Image, "blend"),
    "ImageOps._lut": wrapping(ImageOps, "_lut"),
    "enhance": wrapping(ImageEnhance._Enhance, "enhance"),
    "resized_crop": wrapping(F1, "resized_crop"),
    "the resize of PIL images": wrapping(_functional_pil, "resize"),
    "to_tensor": wrapping(F1, "to_tensor"),
    "the normalize of tensors": wrapping(_functional_tensor, "normalize"),
    "torch.from_numpy": wrapping(
        torch, "from_numpy", lambda tensor: tensor.flip(0) if tensor.shape[2:] == (3,) else tensor
    ),
    "torch.stack": wrapping(torch, "stack"),
    "a kernel of version 2": lambda transform: mock.patch.dict(
        F2._utils._KERNEL_REGISTRY[F2.normalize], {torch.Tensor: lambda image, **_: marked(image)}
    ),
    "a crop's draws": both(
        wrapping(v1.RandomResizedCrop, "get_params", lambda box: (0, 0, *box[2:])),
        wrapping(v2.RandomResizedCrop, _V2_PARAMS, lambda box: {**box, "top": 0}),
    ),
    "a flip's forward": both(
        wrapping(v1.RandomHorizontalFlip, "forward"), wrapping(v2.RandomHorizontalFlip, "forward")
    ),
    "Compose": both(wrapping(v1.Compose, "__call__"), wrapping(v2.Compose, "forward")),
    "a hook on a transform": _hooks,
    "a hook on all modules": _hook_on_all,
    "a method of one transform": _own_method,
    "__getitem__": both(wrapping(datasets.DatasetFolder, "__getitem__"), wrapping(datasets.CIFAR10, "__getitem__")),
    "the collate of tensors": lambda transform: mock.patch.dict(
        collate.default_collate_fn_map, {torch.Tensor: lambda batch, **_: marked(torch.stack(batch))}
    ),
}
# With seed= the order is ours, and the options that need our workers are refused.
OF_THE_LOADER = {
    "the fetcher": wrapping(fetch._MapDatasetFetcher, "fetch"),
    "DataLoader.__iter__": wrapping(torch.utils.data.DataLoader, "__iter__", lambda batches: map(marked, batches)),
    "BatchSampler": wrapping(BatchSampler, "__iter__", _reversed_batches),
    "RandomSampler": wrapping(RandomSampler, "__iter__", lambda indices: iter(sorted(indices))),
}
