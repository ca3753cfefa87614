"""The back end for a GPU: it puts the pixels and a program into the slot, and runner.py runs that."""

from __future__ import annotations

from ...monitor.stats import CPU, DEVICE, BatchStats
from ..model.payload import Payload, Slot
from ..model.recorded import RecordedImage, RecordedTensor, WholeBatch
from ..model.shortcut import Shortcut
from .backend import Filled
from .blends import taken_apart
from .plan import Plan
from .program import ImageWork, compile_program
from .samples import SamplePicker

DIFFERS = "this version of a library does a step in a way that we do not know"


class DeviceBackend:
    def __init__(self, kernels: Shortcut) -> None:
        self._steps = Shortcut("the libraries' own code makes the images, on the CPU", is_shared=True)
        self._picker = SamplePicker(self._steps, kernels)

    @property
    def is_on(self) -> bool:
        return self._steps.is_on

    def needs_no_calls(self, image: RecordedImage) -> bool:
        return self._picker.has_right_steps(image)

    def fill(self, plan: Plan, slot: Slot, stats: BatchStats) -> Filled:
        payload = Payload(slot, stats)
        plain, blended, outputs = taken_apart(plan)
        examples = [_recorded_singly(tensor) for _, tensor in plain]
        samples = self._picker.samples(examples, payload)
        # A WholeBatch has no calls, and its steps have passed here, whatever another worker has found since.
        moves = self.is_on or any(isinstance(tensor.rows, WholeBatch) for _, tensor in plan)
        paths = [names for tensor in examples for names in (*(image.names for image in tensor.images), tensor.names)]
        for names in dict.fromkeys(paths):
            for name in names:
                stats.place(name, *((DEVICE,) if moves else (CPU, DIFFERS)))
        if not moves:
            stats.kept_exact = True
            return [tensor.replay() for _, tensor in plan], None
        program = compile_program(plain, payload)
        return outputs, ImageWork(payload.jobs(), program, payload.scratch, samples, blended)


def _recorded_singly(tensor: RecordedTensor) -> RecordedTensor:
    return tensor._replace(rows=[tensor.rows.first]) if isinstance(tensor.rows, WholeBatch) else tensor
