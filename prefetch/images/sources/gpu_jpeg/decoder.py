"""The main process's share of decoding on the GPU: it launches the kernels, and has Pillow make what they flag.

No window is delivered unless its flag has come back as 0, or Pillow made it.
"""

from __future__ import annotations

import io
import weakref
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from ...._errors import WarnOnce
from ...model.launch import Memory
from ...model.payload import DeviceState, Waits
from ...model.shortcut import Shortcut
from .layout import BYTES, COLUMNS, HEADER, HEIGHT, LEFT, TARGET, TOP, WIDTH, Totals, file_of

# So many of the first batch's images are compared with Pillow's, at a few milliseconds each.
CHECKED_IMAGES = 32
# The main process decodes flagged images one by one, so even this share of them holds a fast GPU up.
_SLOW_SHARE, _SLOW_COUNT = 0.02, 32
_ADVICE = 'Pass decode="cpu", and please report this.'


class ScanJob(NamedTuple):
    table: int
    totals: Totals

    def run(self, memory: Memory, host: np.ndarray, state: DeviceState) -> Waits | None:
        if not self.totals.images:
            return None
        if Decoder not in state.kept:
            state.kept[Decoder] = Decoder()
        decoder: Decoder = state.kept[Decoder]
        return decoder.run(self, memory, host, has_triton=state.kernels.is_on)


def reference(scan: np.ndarray) -> torch.Tensor:
    """The bytes that the kernels are to write for the image that was sent as these."""
    words = scan.view(np.uint32)
    top, left, height, width = words[[TOP, LEFT, HEIGHT, WIDTH]].tolist()
    window = Image.open(io.BytesIO(file_of(words))).crop((left, top, left + width, top + height))
    pixels = np.zeros((height, width, 4), np.uint8)
    pixels[..., :3] = window.convert("RGB")
    return torch.from_numpy(pixels).flatten()


class Decoder:
    def __init__(self) -> None:
        self._kernels = Shortcut("the main process decodes the images, which gives the right pixels slowly")
        self._checking: weakref.WeakSet[Waits] = weakref.WeakSet()  # A check whose batch is dropped goes with it.
        self._images = self._flagged = 0
        self._warn = WarnOnce()

    def run(self, job: ScanJob, memory: Memory, host: np.ndarray, *, has_triton: bool) -> Waits | None:
        """Queue the decoding. After the waits, every window is right."""
        table = np.ndarray((job.totals.images, COLUMNS), np.int64, host, job.table)
        places = [slice(start, start + size) for start, size in table[:, [HEADER, BYTES]].tolist()]
        targets, packed, scratch = table[:, TARGET].tolist(), memory.packed, memory.scratch
        flags = self._launch(job, packed, scratch) if has_triton and self._kernels.is_on else None
        if flags is None:
            for place, target in zip(places, targets):
                _put(reference(host[place]), scratch, target)
            return None
        samples = []
        if not (self._kernels.checked or self._checking):
            for place, target in zip(places[:CHECKED_IMAGES], targets):
                want = reference(host[place])
                samples.append((want, scratch[target : target + len(want)].to("cpu", non_blocking=True)))

        def confirm() -> Waits:
            yield True
            flagged = flags.numpy() != 0
            if samples:
                agrees = all(is_flagged or torch.equal(*pair) for is_flagged, pair in zip(flagged, samples))
                self._kernels.judge("" if agrees else "the GPU's first images differ from Pillow's", [Decoder], _ADVICE)
            self._count(len(flagged), int(flagged.sum()))
            # Batches that were queued before the check failed are made again too.
            again = np.flatnonzero(flagged | (not self._kernels.is_on)).tolist()
            # The slot may hold another batch by now, so these images' own bytes come back from the device.
            scans = [packed[places[image]].to("cpu", non_blocking=True) for image in again]
            if scans:
                yield True
            for image, scan in zip(again, scans):
                _put(reference(scan.numpy()), scratch, targets[image])

        waits = confirm()
        if samples:
            self._checking.add(waits)
        return waits

    def _launch(self, job: ScanJob, packed: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor | None:
        from . import launches  # Only here: a worker has no use for the kernels.

        try:
            return launches.decode(packed, job.table, job.totals, scratch).to("cpu", non_blocking=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._kernels.judge(
                f"Triton cannot run the JPEG kernels here ({type(error).__name__}: {error})", (), _ADVICE
            )
            return None

    def _count(self, images: int, flagged: int) -> None:
        self._images += images
        self._flagged += flagged
        if self._flagged >= max(_SLOW_COUNT, _SLOW_SHARE * self._images):
            self._warn(
                "slow",
                f"the GPU could not decode {self._flagged} of {self._images} JPEGs, which are damaged or repeat "
                'a pattern, so the main process did. decode="cpu" may be faster for this dataset.',
            )


def _put(pixels: torch.Tensor, scratch: torch.Tensor, target: int) -> None:
    scratch[target : target + len(pixels)].copy_(pixels.pin_memory(), non_blocking=True)
