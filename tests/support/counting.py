"""Counts a loader's decodes, resizes and bytes held, without patching anything, which would turn its shortcuts off."""

import collections
import contextlib
import gc
import random
import sys
import tempfile
import types
import warnings

import image_programs
import numpy as np
import torch
from helpers import assert_same, epochs_of, photo
from PIL import Image

from prefetch import CudaPrefetcher
from prefetch.images.model.levels import Levels
from prefetch.images.record.tensor.lazy_tensors import LazyTensor
from prefetch.images.run import canvas
from prefetch.images.sources.jpeg import Jpeg
from prefetch.monitor.stats import BatchStats

_PILLOWS = type(Image.new("L", (1, 1)).im)

# By a function's code: what one call of it adds, given its arguments.
_COUNTED = {
    Image._getdecoder.__code__: lambda given: {"decodes": given["decoder_name"] in ("jpeg", "zip")},
    Jpeg.decode.__code__: lambda given: {"decodes": 1},
    torch._ops.OpOverloadPacket.__call__.__code__: lambda given: {"decodes": "decode_" in str(given["self"])},
    torch.nn.functional.interpolate.__code__: lambda given: {"resizes": len(given["input"])},
    canvas.draw.__code__: lambda given: {
        "resizes": sum(bool(getattr(s, "method", 0)) for s in given["recorded"].steps)
    },
    canvas.resample.__code__: lambda given: {"resizes": 1},
}


@contextlib.contextmanager
def counted():
    """In this thread."""
    counts = collections.Counter()

    def profile(frame, event, function):
        if event == "call" and (count := _COUNTED.get(frame.f_code)):
            counts.update({name: int(number) for name, number in count(frame.f_locals).items()})
        elif event == "c_call" and function.__name__ == "resize" and type(function.__self__) is _PILLOWS:
            counts["resizes"] += 1

    sys.setprofile(profile)
    try:
        yield counts
    finally:
        sys.setprofile(None)


def work_of(loader):
    with counted() as counts:
        epochs_of(loader)
    return counts


def bytes_held(*roots):
    """Of the files, arrays, images and tensors that can be reached from these."""
    seen, todo, storages, total = {}, list(roots), {}, 0
    while todo:
        value = todo.pop()
        if id(value) in seen or isinstance(value, (type, types.ModuleType, Levels, BatchStats)):
            continue
        seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            todo += value.__closure__ or ()
        elif isinstance(value, bytes):
            total += len(value)
        elif isinstance(value, np.ndarray):
            total += value.nbytes * (value.base is None)
            todo.append(value.base)
        elif isinstance(value, _PILLOWS):
            total += value.size[0] * value.size[1] * (4 if value.bands > 1 else 1)
        elif isinstance(value, torch.Tensor) and not isinstance(value, LazyTensor):
            storages[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        else:
            todo += gc.get_referents(value)
    return total + sum(storages.values())


def _counts_of(made, root, wrap):
    loader, held = image_programs.loader_of(made, root, witness=False), []
    collate = loader.collate_fn
    loader.collate_fn = lambda samples: held.append(bytes_held(samples)) or collate(samples)
    with counted() as counts:
        batches = epochs_of(image_programs.copies(wrap(loader)))
    return batches, counts, max(held), len(batches[0][0][0])


def program(seed):
    """What a dataset keeps is computed once more when it is used again, and another thread's work is not counted."""
    made = image_programs.program(random.Random(seed))
    steps = tuple(step for step in made.steps if "keep" not in step[0] and "threads" not in step[0])
    return image_programs.Program(made.file, made.opener, steps, made.collate)


def outcome(seed):
    """It raises if wrapping takes more work or much more memory. The stock loader may have "refused" the program."""
    made = program(seed)
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        images = [photo(240, 300, seed + number) for number in range(image_programs.SAMPLES)]
        root = image_programs.write_files(folder, [made.file], images)
        try:
            want, stock, stock_bytes, results = _counts_of(made, root, lambda loader: loader)
        except (IndexError, NotImplementedError, RuntimeError, TypeError, ValueError):
            return "refused"
        epochs_of(
            CudaPrefetcher(image_programs.loader_of(made, root, witness=False), "cpu")
        )  # The checks on first use.
        got, ours, our_bytes, _ = _counts_of(made, root, lambda loader: CudaPrefetcher(loader, "cpu"))
    assert_same(got, want)
    assert ours["resizes"] <= stock["resizes"], (ours, stock)
    assert ours["decodes"] <= stock["decodes"] + 2, (ours, stock)  # It may take a batch to find that views share it.
    assert our_bytes <= 2.5 * stock_bytes + 2 * results * (36 << 10), (our_bytes, stock_bytes)
    return "counted"
