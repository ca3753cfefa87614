"""The first use of recorded steps on a GPU: an image with each kind of call and op is also made the stock way.

The process that records it compares that with what its steps give on the CPU, which shows a library that has changed.
It then sends the stock image along, and the main process compares it with the kernels' result.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import TypeGuard

import numpy as np
import torch

from ..model import ledger
from ..model.launch import Launch, Memory, Target
from ..model.payload import Payload
from ..model.recorded import RecordedImage, RecordedTensor, Row, Step
from ..model.shortcut import Shortcut
from ..model.unhooked import Unhooked
from ..ops import OPS
from ..sources.memory import KnownWindow
from .execute import by_kernel, by_reference, execute, run_now
from .program import Program
from .tolerance import Case, Sample, tolerance_of

_FEWEST_IMAGES = 4
# A worker does not hear whether its samples were used, and a batch that is read ahead may be dropped.
_BATCHES_THAT_SEND_AGAIN = (8, 64)
ADVICE = "Pass offload=False to keep the transforms on the CPU, and please report this."


def replayed(image: RecordedImage) -> torch.Tensor:
    made = image.replay()
    if isinstance(made, torch.Tensor):
        return made.as_subclass(torch.Tensor).reshape(-1, *made.shape[-2:]).contiguous()
    return torch.from_numpy(np.atleast_3d(np.array(made))).permute(2, 0, 1).contiguous()


def _excess_on_cpu(image: RecordedImage, stock: torch.Tensor) -> float:
    source, window = image.source, image.first_view.window()
    local = image._replace(source=KnownWindow(source.height, source.width, window, source.read(window)))
    (made,) = run_now([RecordedTensor(image.shape, image.levels.dtype, [local])])
    return tolerance_of(image).excess(made, stock)


def _first_wrong_call(image: RecordedImage) -> str:
    while image.parent is not None and image.parent.calls and _excess_on_cpu(image.parent, replayed(image.parent)):
        image = image.parent
    return "one of them" if image.parent is None else image.calls[-1].name


def _cases_of(images: Sequence[RecordedImage]) -> set[Case]:
    calls = {call.function: call for image in images for call in image.calls}.values()
    steps = {step.op if isinstance(step, Step) else step.method for image in images for step in image.steps}
    return {*(("call", call.name) for call in calls), *(("step", kind) for kind in steps)}


def _is_comparable(row: Row) -> TypeGuard[RecordedImage]:
    return isinstance(row, RecordedImage) and not row.closeness.has_outliers


class SamplePicker:
    def __init__(self, steps: Shortcut, kernels: Shortcut) -> None:
        """A worker's copy of `kernels` knows what had been checked when it was started."""
        self._steps, self._kernels = steps, kernels
        self._batches = 0

    def _new(self, images: Sequence[RecordedImage]) -> set[Case]:
        return _cases_of(images) - self._steps.checked - self._kernels.checked

    def has_right_steps(self, image: RecordedImage) -> bool:
        """For an image that stands for others which could not be made the stock way later."""
        if self._new([image]):
            with contextlib.suppress(OSError), Unhooked():
                self._steps.judge(_fault_of_steps(image, replayed(image), image.names), (), ADVICE)
        return self._steps.is_on

    def samples(self, tensors: Sequence[RecordedTensor], payload: Payload) -> list[Sample]:
        """A few images without outliers, that have all that is new. Most batches have nothing new, and give none."""
        decoders, balance = set(payload.stats.decoders), ledger.current.ledger.balance
        samples = self._picked(tensors, payload)
        payload.stats.decoders = decoders  # plan() is about the batch, and not about its check.
        ledger.current.ledger.balance = balance  # So is the question of whether recording pays.
        self._batches += 1
        if self._batches in _BATCHES_THAT_SEND_AGAIN:
            self._steps.checked.clear()
        return samples

    def _picked(self, tensors: Sequence[RecordedTensor], payload: Payload) -> list[Sample]:
        new = self._new([row for tensor in tensors for row in filter(_is_comparable, tensor.rows)])
        if not new:
            return []
        candidates = [
            (number, at, row, _cases_of([row]))
            for number, tensor in enumerate(tensors)
            for at, row in enumerate(tensor.rows)
            if _is_comparable(row)
        ]
        fewest = 0 if self._steps.checked else _FEWEST_IMAGES
        samples: list[Sample] = []
        while candidates and self._steps.is_on and (new or len(samples) < fewest):
            best = max(range(len(candidates)), key=lambda at: len(candidates[at][3] & new))
            number, at, image, cases = candidates.pop(best)
            with contextlib.suppress(OSError):  # The file of an image that is cached on the device may be gone.
                stock, names = replayed(image), (*image.names, *tensors[number].names)
                self._steps.judge(_fault_of_steps(image, stock, names), cases, ADVICE)
                offset = payload.put(stock.view(-1).view(torch.uint8).numpy())
                described = tolerance_of(image), _listed(names), frozenset(cases)
                samples.append(Sample(number, at, tuple(stock.shape), stock.dtype, offset, *described))
                new -= cases
        return samples


def _listed(names: Sequence[str]) -> str:
    return ", ".join(dict.fromkeys(filter(None, names))) or "the recorded calls"


def _fault_of_steps(image: RecordedImage, stock: torch.Tensor, names: Sequence[str]) -> str:
    if not _excess_on_cpu(image, stock):
        return ""
    return (
        f"our steps for {_listed(names)} differ from the stock result, since this version of its library does "
        f"{_first_wrong_call(image)} in a way that we do not know"
    )


class KernelCheck:
    """One batch's samples in the main process."""

    def __init__(self, samples: Sequence[Sample], host: np.ndarray, written: Sequence[torch.Tensor]) -> None:
        self.cases = frozenset[Case]().union(*(sample.cases for sample in samples))
        self._samples, self._written = samples, written
        self._got: list[torch.Tensor] = []
        self._stock = []
        for sample in samples:
            size = math.prod(sample.shape) * sample.dtype.itemsize
            values = torch.from_numpy(host[sample.stock : sample.stock + size].copy())
            self._stock.append(values.view(sample.dtype).view(sample.shape))

    def collect(self) -> None:
        """Queues copies to the host, which `fault` may read once the device has finished."""
        for sample in self._samples:
            image = self._written[sample.output].reshape(-1, *sample.shape)[sample.row]
            self._got.append(image.contiguous().to("cpu", non_blocking=True, copy=True))

    def fault(self, program: Program, memory: Memory, targets: Sequence[Target]) -> str:
        """Or "". If there is one, the targets are left with anything in them."""
        for sample, got, stock in zip(self._samples, self._got, self._stock):
            if excess := sample.tolerance.excess(got, stock):
                culprits: list[str] = []
                execute(program, memory, targets, functools.partial(_compare, culprits))
                return (
                    f"an image that the GPU made by {sample.transforms} differs from the stock result by up to "
                    f"{excess:.0f} of 255 levels, where {sample.tolerance.levels:.0f} are allowed"
                    + "".join(f" (the {op} kernel is wrong here)" for op in culprits[:1])
                )
        return ""


def _compare(culprits: list[str], launch: Launch, memory: Memory, target: Target | None) -> None:
    """A launcher that notes the first op whose kernel departs from its reference."""
    if culprits:
        return
    spare = memory._replace(scratch=memory.scratch.clone())
    spare_target = None if target is None else target._replace(flat=target.flat.zero_().clone())
    by_reference(launch, spare, spare_target)
    by_kernel(launch, memory, target)
    if target is None or spare_target is None:
        # An op may leave anything in the image that it read.
        pairs = zip(OPS[launch.op].results(launch, memory), OPS[launch.op].results(launch, spare))
        differs = any((one.float() - other.float()).abs().max() > 1 for one, other in pairs)
    else:
        share = 1e-2 if launch.in_floats else 0
        differs = not torch.allclose(target.flat.double(), spare_target.flat.double(), share, share, True)
    if differs:
        culprits.append(launch.op)
