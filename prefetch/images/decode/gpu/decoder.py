"""The main process's share of decoding on the GPU: it launches the kernels, and has Pillow make what they flag.

No window is delivered unless its flag has come back as 0, or Pillow made it.
"""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from PIL import Image

from ...._errors import WarnOnce
from .layout import COLUMNS, HEADER, HEIGHT, LEFT, TARGET, TOP, WIDTH, Totals, file_of, words_in

if TYPE_CHECKING:
    from ...sink import Context, Memory

# So many of the first batch's images are compared with Pillow's, at a few milliseconds each.
CHECKED_IMAGES = 32
# The main process decodes flagged images one by one, so even this share of them holds a fast GPU up.
_SLOW_SHARE, _SLOW_COUNT = 0.02, 32


class ScanJob(NamedTuple):
    table: int
    totals: Totals

    def run(self, memory: Memory, context: Context) -> Callable[[], bool] | None:
        if not self.totals.images:
            return None
        if Decoder not in context.kept:
            context.kept[Decoder] = Decoder()
        return context.kept[Decoder].run(self, memory, has_triton=context.backend.name == "Triton")


def reference(words: np.ndarray) -> torch.Tensor:
    """The bytes that the kernels are to write for the image at the start of `words`."""
    top, left, height, width = words[[TOP, LEFT, HEIGHT, WIDTH]].tolist()
    window = Image.open(io.BytesIO(file_of(words))).crop((left, top, left + width, top + height))
    pixels = np.zeros((height, width, 4), np.uint8)
    pixels[..., :3] = window.convert("RGB")
    return torch.from_numpy(pixels).flatten()


class Decoder:
    def __init__(self) -> None:
        self._is_trusted = True
        self._is_checked = False
        self._images = self._flagged = 0
        self._warn = WarnOnce()

    def run(self, job: ScanJob, memory: Memory, *, has_triton: bool) -> Callable[[], bool] | None:
        """Queue the decoding. What this returns is for when the device has finished, and says if pixels changed."""
        table = np.ndarray((job.totals.images, COLUMNS), np.int64, memory.host, job.table)
        headers, targets = table[:, HEADER].tolist(), table[:, TARGET].tolist()
        packed, scratch = memory.packed, memory.scratch
        flags = self._launch(job, packed, scratch) if has_triton and self._is_trusted else None
        if flags is None:
            for header, target in zip(headers, targets):
                _put(reference(words_in(memory.host, header)), scratch, target)
            return None
        samples = []
        if not self._is_checked:
            self._is_checked = True
            for header, target in zip(headers[:CHECKED_IMAGES], targets):
                want = reference(words_in(memory.host, header))
                samples.append((want, scratch[target : target + len(want)].to("cpu", non_blocking=True)))

        def confirm() -> bool:
            flagged = flags.numpy() != 0
            if any(not is_flagged and not torch.equal(*pair) for is_flagged, pair in zip(flagged, samples)):
                self._give_up("the GPU's first images differ from Pillow's; please report this")
            self._count(len(flagged), int(flagged.sum()))
            # Batches that were queued before the check failed are made again too.
            again = np.flatnonzero(flagged | (not self._is_trusted)).tolist()
            if again:
                host = packed.cpu().numpy()  # The slot may hold another batch by now.
                for image in again:
                    _put(reference(words_in(host, headers[image])), scratch, targets[image])
            return bool(again)

        return confirm

    def _launch(self, job: ScanJob, packed: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor | None:
        from . import launches  # Only here: a worker has no use for the kernels.

        try:
            return launches.decode(packed, job.table, job.totals, scratch).to("cpu", non_blocking=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._give_up(f"Triton cannot run the JPEG kernels here ({type(error).__name__}: {error})")
            return None

    def _give_up(self, reason: str) -> None:
        self._is_trusted = False
        self._warn(
            "broken",
            f'{reason}. The main process decodes instead, which gives the right pixels slowly. Pass decode="cpu".',
        )

    def _count(self, images: int, flagged: int) -> None:
        self._images += images
        self._flagged += flagged
        if self._flagged >= max(_SLOW_COUNT, _SLOW_SHARE * self._images):
            self._warn(
                "slow",
                f"the GPU could not decode {self._flagged} of {self._images} JPEGs, which are damaged or have very "
                'large flat areas, so the main process did. decode="cpu" may be faster for this dataset.',
            )


def _put(pixels: torch.Tensor, scratch: torch.Tensor, target: int) -> None:
    scratch[target : target + len(pixels)].copy_(pixels)
