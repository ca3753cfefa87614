"""On a GPU, a few images of a prefetcher's first batch are also made the stock way, and compared.

This guards against GPUs, drivers and library versions on which the kernels were never tested.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch.utils.data import get_worker_info

from .backends.protocol import Backend, Launch, Memory, Target
from .backends.reference import ReferenceBackend
from .closeness import INEXACT_LEVELS, OUTLIERS
from .execute import compute, execute
from .ops import OPS
from .pixels import Part
from .program import Program
from .recorded import Bulk, RecordedImage, RecordedTensor, Step
from .setup import ImageSetup
from .sink import Sink

_IMAGES = 4
_FLOAT_LEVELS = 0.1  # What float32 loses in a large warp. It counts only for an image that is all but flat.
# Which of a process's batches carry samples. The later two are in case the first was read ahead and then dropped.
_TURNS = (0, 8, 64)

# By a setup's id, the batches with images that this process has packed. A worker that is forked after the check
# inherits a count that is past all turns.
_counts: dict[int, int] = {}


class Tolerance(NamedTuple):
    level: float  # The most that one level changes a value.
    levels: float
    outliers: float
    of_range: float = 0  # A share of the stock image's own range, which is allowed on top.

    def excess(self, got: torch.Tensor, want: torch.Tensor) -> float:
        """The largest difference in levels if the two are too far apart, else 0."""
        if got.shape != want.shape:
            return math.inf
        floats = [torch.finfo(side.dtype).eps for side in (got, want) if side.dtype.is_floating_point]
        got, want = got.double().nan_to_num(), want.to(got.dtype).double().nan_to_num()
        # A vectorised function may round its last bit differently in a table and in an image.
        allowed = (self.levels * self.level if self.levels else 0) + 2 * max(floats, default=0) * want.abs()
        allowed += self.of_range * (want.max() - want.min())
        difference = (got - want).abs()
        beyond, may_be = int((difference > allowed).sum()), math.ceil(self.outliers * want[0].numel()) * len(want)
        return difference.max().item() / (self.level or 1) if beyond > may_be else 0


class Sample(NamedTuple):
    output: int
    row: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    stock: int  # The offset of the stock result in the slot.
    tolerance: Tolerance
    steps: str
    suspect: str  # The first call whose recorded steps do not give the stock result even on the CPU, if any.


def tolerance_of(image: RecordedImage) -> Tolerance:
    level, closeness = image.levels.slope, image.closeness
    if image.exact:
        return Tolerance(level, 0, 0)
    outliers = OUTLIERS if closeness.has_outliers else 0
    if image.in_floats:
        return Tolerance(level, closeness.levels + _FLOAT_LEVELS, outliers, INEXACT_LEVELS / 255)
    return Tolerance(level, closeness.levels, outliers)


def _name(image: RecordedImage) -> str:
    function = image.calls[-1].function
    return getattr(function, "__name__", type(function).__name__)


def stock_pixels(image: RecordedImage) -> torch.Tensor:
    made = image.replay()
    if isinstance(made, torch.Tensor):
        return made.as_subclass(torch.Tensor).reshape(-1, *made.shape[-2:]).contiguous()
    return torch.from_numpy(np.atleast_3d(np.array(made))).permute(2, 0, 1).contiguous()


def _differs_on_cpu(image: RecordedImage, stock: torch.Tensor) -> bool:
    origin, window = image.origin, image.first_view.window()
    local = image._replace(origin=Part(origin.height, origin.width, window, origin.read(window)))
    (made,) = compute([RecordedTensor((image.channels, image.height, image.width), image.levels.dtype, [local])])
    return bool(tolerance_of(image).excess(made, stock))


def _suspect(image: RecordedImage, stock: torch.Tensor) -> str:
    if not image.calls or not _differs_on_cpu(image, stock):
        return ""
    while image.parent is not None and image.parent.calls and _differs_on_cpu(image.parent, stock_pixels(image.parent)):
        image = image.parent
    return _name(image) if image.parent is not None else ""


def _set_count(setup: ImageSetup, count: int) -> None:
    if id(setup) not in _counts:
        weakref.finalize(setup, _counts.pop, id(setup))
    _counts[id(setup)] = count


def finish(setup: ImageSetup) -> None:
    _set_count(setup, _TURNS[-1] + 1)


def samples_of(tensors: Sequence[RecordedTensor], sink: Sink, setup: ImageSetup) -> list[Sample]:
    """A few images without outliers, of as many kinds as there are. Most batches, and other workers, give none."""
    worker, count = get_worker_info(), _counts.get(id(setup), 0)
    if setup.device.type != "cuda" or (worker is not None and worker.id):
        return []
    _set_count(setup, count + 1)
    if count not in _TURNS:
        return []
    candidates = [
        (number, at, row, {(number, "")} | {(-1, str(s.op if isinstance(s, Step) else s.method)) for s in row.steps})
        for number, tensor in enumerate(tensors)
        if not isinstance(tensor.rows, Bulk)
        for at, row in enumerate(tensor.rows)
        if isinstance(row, RecordedImage) and not row.closeness.has_outliers
    ]
    samples: list[Sample] = []
    covered: set[tuple[int, str]] = set()
    while candidates and len(samples) < _IMAGES:
        best = max(range(len(candidates)), key=lambda at: len(candidates[at][3] - covered))
        number, at, image, covers = candidates.pop(best)
        covered |= covers
        stock = stock_pixels(image)
        steps = ", ".join(dict.fromkeys(filter(None, (*image.names, *tensors[number].names)))) or "the recorded steps"
        offset = sink.put(stock.view(-1).view(torch.uint8).numpy())
        described = (tolerance_of(image), steps, _suspect(image, stock))
        samples.append(Sample(number, at, tuple(stock.shape), stock.dtype, offset, *described))
    return samples


class SelfCheck:
    """One batch's samples in the main process."""

    def __init__(self, samples: Sequence[Sample], host: np.ndarray) -> None:
        self._samples = samples
        self._got: list[torch.Tensor] = []
        self._stock = []
        for sample in samples:
            size = math.prod(sample.shape) * sample.dtype.itemsize
            values = torch.from_numpy(host[sample.stock : sample.stock + size].copy())
            self._stock.append(values.view(sample.dtype).view(sample.shape))

    def collect(self, outputs: Sequence[torch.Tensor]) -> None:
        """Queues copies to the host, which `verdict` may read once the device has finished."""
        self._got = []
        for sample in self._samples:
            output = outputs[sample.output]
            image = output.reshape(-1, *sample.shape)[sample.row]
            self._got.append(image.contiguous().to("cpu", non_blocking=True, copy=True))

    def verdict(self, program: Program, memory: Memory, targets: Sequence[Target], backend: Backend) -> str:
        """The error message, or ""."""
        for sample, got, stock in zip(self._samples, self._got, self._stock):
            excess = sample.tolerance.excess(got, stock)
            if not excess:
                continue
            step = f"The step is {sample.suspect}, which this version of its library does in a way that we do not know"
            if not sample.suspect:
                comparing = _Comparing(backend)
                execute(program, memory, targets, comparing)
                step = f"The step is the {comparing.culprit} kernel" if comparing.culprit else "No single step shows it"
            return (
                f"an image that the GPU made by {sample.steps} differs from the stock result "
                f"by up to {excess:.0f} of 255 "
                f"levels, where {sample.tolerance.levels:.0f} are allowed. {step}. Pass offload=False to keep the "
                "transforms on the CPU, and please report this."
            )
        return ""


class _Comparing:
    """Finds the first launch in which a back end departs from the reference."""

    name = "comparing"

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.culprit = ""

    def launch(self, launch: Launch, memory: Memory, target: Target | None) -> None:
        if self.culprit:
            return
        spare = memory._replace(scratch=memory.scratch.clone())
        spare_target = None if target is None else target._replace(flat=target.flat.zero_().clone())
        ReferenceBackend().launch(launch, spare, spare_target)
        self._backend.launch(launch, memory, target)
        if target is None or spare_target is None:
            # An op may leave anything in the image that it read.
            pairs = zip(OPS[launch.op].results(launch, memory), OPS[launch.op].results(launch, spare))
            differs = any((one.float() - other.float()).abs().max() > 1 for one, other in pairs)
        else:
            share = 1e-2 if launch.in_floats else 0
            differs = not torch.allclose(target.flat.double(), spare_target.flat.double(), share, share, True)
        if differs:
            self.culprit = launch.op
