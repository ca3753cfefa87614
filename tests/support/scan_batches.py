"""Puts JPEGs through the GPU decoder without a loader, on a real GPU or the simulated one."""

import contextlib
import io
import warnings
from unittest import mock

import numpy as np
import torch
from jpegs import mutated, random_window, small_files, stock
from PIL import Image

from prefetch import _jpeg
from prefetch.images.model.launch import Memory
from prefetch.images.model.payload import Payload
from prefetch.images.sources.gpu_jpeg import launches
from prefetch.images.sources.gpu_jpeg.decoder import Decoder
from prefetch.images.sources.gpu_jpeg.layout import COLUMNS, TARGET
from prefetch.images.sources.gpu_jpeg.scans import place_scan
from prefetch.monitor.stats import BatchStats


class Batch:
    """A window of each file. `placed` has None for a file that is left to the CPU."""

    def __init__(self, files, windows):
        self._parts, self._size = [], 0
        self.files, self.windows, self.payload = files, windows, Payload(self, BatchStats())
        self.placed = [place_scan(file, window, self.payload) for file, window in zip(files, windows, strict=True)]
        self.jobs = self.payload.jobs()

    def allocate(self, size):
        self._parts.append(np.full(-(-size // 8) * 8, 0xA5, np.uint8))
        self._size += len(self._parts[-1])
        return self._size - len(self._parts[-1]), self._parts[-1][:size]

    def packed(self):
        return np.concatenate(self._parts)

    def start(self, decoder, *, has_triton=True):
        host = self.packed()
        packed = torch.from_numpy(host).cuda()
        self.scratch = packed.new_full((self.payload.scratch,), 0xA5)
        steps = decoder.run(self.jobs[0], Memory(packed, self.scratch, packed), host, has_triton=has_triton)
        torch.cuda.synchronize()
        host[:] = 0xA5  # The slot is not the decoder's any more.
        return steps

    def run_kernels(self):
        """The kernels alone, with nothing mended. Returns their flags."""
        packed = torch.from_numpy(self.packed()).cuda()
        self.scratch = packed.new_full((self.payload.scratch,), 0xA5)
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


def finish(steps):
    """Returns how often the decoder had to wait for the device."""
    return sum(torch.cuda.synchronize() or 1 for _ in steps)


@contextlib.contextmanager
def noted_flags():
    """Yields a list that gets each batch's flags."""
    decode, flags = launches.decode, []
    with mock.patch.object(launches, "decode", lambda *args: flags.append(decode(*args)) or flags[-1]):
        yield flags


def faulty(spoiled=(), flagged=(), decode=launches.decode):
    """The kernels, but with wrong pixels for some images, and flags for some."""

    def decode_badly(packed, table, totals, scratch):
        flags = decode(packed, table, totals, scratch)
        rows = np.ndarray((totals.images, COLUMNS), np.int64, packed.cpu().numpy(), table)
        for image in range(totals.images):
            scratch[rows[image, TARGET] :][:3] ^= 128 * (image in spoiled)
            flags[image : image + 1] |= image in flagged
        return flags

    return decode_badly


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
    with noted_flags() as flags, warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", ".*the GPU could not decode")
        finish(batch.start(Decoder()))
    assert batch.wrong() == []
    return made, flags[0].cpu().tolist()
