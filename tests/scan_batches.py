"""Puts JPEGs through the GPU decoder without a loader, on a real GPU or the simulated one."""

import contextlib
import dataclasses
import functools
import io
import os
import warnings
from unittest import mock

import numpy as np
import torch
from jpegs import mutated, random_window, small_files, stock
from PIL import Image

from prefetch import _jpeg
from prefetch.images.backends.protocol import Memory
from prefetch.images.decode.gpu import launches
from prefetch.images.decode.gpu.decoder import Decoder, reference
from prefetch.images.decode.gpu.layout import COLUMNS, HEADER, TARGET, words_in
from prefetch.images.decode.gpu.scans import place_scan
from prefetch.images.sink import Sink


class Batch:
    """A window of each file. `placed` has None for a file that is left to the CPU."""

    def __init__(self, files, windows):
        self._parts, self._size = [], 0
        self.files, self.windows, self.sink = files, windows, Sink(self)
        self.placed = [place_scan(file, window, self.sink) for file, window in zip(files, windows, strict=True)]
        self.jobs = self.sink.seal()

    def allocate(self, size):
        self._parts.append(np.full(-(-size // 8) * 8, 0xA5, np.uint8))
        self._size += len(self._parts[-1])
        return self._size - len(self._parts[-1]), self._parts[-1][:size]

    def packed(self):
        return np.concatenate(self._parts)

    def start(self, decoder, *, has_triton=True):
        host = self.packed()
        packed = torch.from_numpy(host).cuda()
        self.scratch = packed.new_full((self.sink.scratch,), 0xA5)
        confirm = decoder.run(self.jobs[0], Memory(packed, self.scratch, packed, host), has_triton=has_triton)
        torch.cuda.synchronize()
        host[:] = 0xA5  # The slot is not the decoder's any more.
        return confirm

    def run_kernels(self):
        """The kernels alone, with nothing mended. Returns their flags."""
        packed = torch.from_numpy(self.packed()).cuda()
        self.scratch = packed.new_full((self.sink.scratch,), 0xA5)
        return launches.decode(packed, *self.jobs[0], self.scratch).cpu().tolist()

    def wrong(self):
        """The numbers of the windows on the device that differ from Pillow's."""
        scratch, found = self.scratch.cpu().numpy(), []
        for number, (file, window, placed) in enumerate(zip(self.files, self.windows, self.placed)):
            if placed is not None:
                _, origin, *strides = placed
                first = origin + window.top * placed.row + window.left * placed.pixel
                got = np.ndarray((window.height, window.width, 3), np.uint8, scratch, first, strides)
                found += [] if np.array_equal(got, stock(file, window)) else [number]
        return found


def _sparse_load(load, pointers, mask, other, dtype):
    """The interpreter's own load is as slow for a masked lane as for a live one, and late rounds have few live."""
    if mask.size < 1024 or 2 * np.count_nonzero(mask) > mask.size:
        return load(pointers, mask, other, dtype)
    live, values = np.nonzero(mask), other.astype(dtype)
    values[live] = load(pointers[live], mask[live], other[live], dtype)
    return values


@contextlib.contextmanager
def quick_interpreter(tiles=None):
    """The interpreter pays for each operation of each program, so it gets few and wide ones. Yields all the flags."""
    decode, flags = launches.decode, []
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"

    def wide(packed, table, totals, scratch):
        sizes = (min(1 << count.bit_length(), most) for count, most in zip(totals[1:], (1 << 16, 1 << 15, 1 << 10)))
        with mock.patch.object(
            launches, "TILES", tiles or launches.Tiles(*sizes) if is_interpreted else launches.TILES
        ):
            flags.append(decode(packed, table, totals, scratch))
        return flags[-1]

    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(launches, "decode", wide))
        if is_interpreted:
            from triton.runtime import interpreter

            builder, memory = interpreter.interpreter_builder, interpreter._interpreter
            patches.enter_context(mock.patch.object(memory, "load", functools.partial(_sparse_load, memory.load)))
            # Looking for overflow triples the cost of arithmetic, and reports nothing outside debug mode.
            options = dataclasses.replace(builder.options, sanitize_overflow=False)
            patches.enter_context(mock.patch.object(builder, "options", options))
        yield flags


def by_reference(spoiled=(), flagged=()):
    """What can stand in for launches.decode where the kernels are not the point. It is much quicker."""

    def decode(packed, table, totals, scratch):
        host = packed.cpu().numpy()
        for image, row in enumerate(np.ndarray((totals.images, COLUMNS), np.int64, host, table).tolist()):
            pixels = reference(words_in(host, row[HEADER])) ^ int(image in spoiled)
            scratch[row[TARGET] : row[TARGET] + len(pixels)].copy_(pixels)
        return torch.tensor([image in flagged for image in range(totals.images)], dtype=torch.int32).cuda()

    return decode


def decode_mutants(count, seed):
    """Mutates files until the GPU has `count` of them, and checks each. Returns (files made, the GPU's flags)."""
    draws, originals = np.random.default_rng(seed), small_files()
    files, windows, made = [], [], 0
    while len(files) < count:
        file, made = mutated(originals[made % len(originals)], draws), made + 1
        size = _jpeg.probe(file)  # Any other file is Pillow's from the start.
        if size is not None and size[0] * size[1] < 1 << 18:
            Image.open(io.BytesIO(file)).load()  # A file that is put off till later must hide no error.
            window = random_window(*size[:2], draws)
            if Batch([file], [window]).placed[0]:
                files.append(file)
                windows.append(window)
    batch = Batch(files, windows)
    with quick_interpreter() as flags, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*the GPU could not decode")
        batch.start(Decoder())()
    assert batch.wrong() == []
    return made, flags[0].cpu().tolist()
