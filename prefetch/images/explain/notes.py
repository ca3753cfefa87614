"""Notes, in a batch's stats, which transforms have to run on the CPU and why. No result depends on them."""

from __future__ import annotations

import torch

from ...monitor.stats import CPU, HELD, BatchStats
from ..model.recorded import Unsupported
from . import callers

Names = tuple[str, ...]  # Of transforms, as plan() shows them.

PAUSED = "recording this pipeline saves less work than it takes"
TOO_HEAVY = "each sample would keep its far larger original in memory; shrink and flip it before ToTensor or ToDtype"
NO_GAIN = "with no GPU, the library's own code is quicker for a tensor or a small image that is already in memory"


class Notes:
    """For one batch. Others may read its fields, and only its methods set them."""

    def __init__(self, stats: BatchStats, *, warns: bool) -> None:
        """If it `warns`, a transform that could have moved is worth a warning."""
        self._stats, self._held = stats, HELD if warns else CPU
        self.step: object = None  # The transform that a Compose is running, unless it only holds others.
        self.composes = 0  # How many have been entered so far.
        self.depth = 0  # How many are running.
        self.cause = ""  # Why this sample's pixels were last computed.
        self.unplaced: Names = ()  # Transforms that have left a real image's pixels alone.

    def end_sample(self) -> None:
        self.cause, self.unplaced = "", ()

    def enter_compose(self) -> object:
        """Gives what leave_compose() needs."""
        self.composes += 1
        self.depth += 1
        return self.step

    def leave_compose(self, outer: object) -> None:
        self.step = outer
        self.depth -= 1

    def enter_step(self, step: object) -> str:
        """Gives its name."""
        holds_others = "transforms" in getattr(step, "__dict__", ()) or type(step) is torch.nn.Sequential
        self.step = None if holds_others else step
        return self._listed(name_of(step))

    def _listed(self, name: str) -> str:
        if name not in self._stats.transforms:
            self._stats.transforms[name] = set()
        return name

    def named(self, names: Names, operation: str) -> Names:
        """These names and that of the transform that is running, or else of the operation."""
        transform = self.step if self.step is not None else callers.running_transform()
        name = operation if transform is None else name_of(transform)
        return names if name in names else (*names, self._listed(name))

    def add_unplaced(self, names: Names) -> None:
        self.unplaced += names

    def take_unplaced(self) -> Names:
        names, self.unplaced = self.unplaced, ()
        return names

    def gains_nothing(self) -> None:
        self.cause = NO_GAIN

    def hold_back(self, names: Names, cause: str) -> None:
        """Note that these transforms ran on the CPU, though they could have moved."""
        self.cause = cause
        for name in names:
            self._stats.place(name, self._held, cause)

    def refuse(self, names: Names, operation: str, error: Unsupported) -> None:
        """Note that the running operation cannot be recorded, and so holds back the transforms before it."""
        transform = self.step if self.step is not None else callers.running_transform()
        name = operation if transform is None else name_of(transform)
        if is_torchvisions(transform):
            self.hold_back((*names, name), f"{name} {error}")
        else:
            call = callers.caller_of(operation)
            self.hold_back(names, f"{call.text} {error if call.is_users else without_advice(str(error))}")
            self._stats.place(name, CPU, self.cause)

    def pixels_read(self, names: Names, operation: str, *, of_tensor: bool) -> None:
        """Note that code has asked for the pixels of an image that these transforms made."""
        if not names:
            return
        edit = "it on whole batches in batch_transform="
        if is_torchvisions(self.step):
            cause = f"{name_of(self.step)} has no GPU version for this input; put it first, or run {edit}"
        else:
            call, first = callers.caller_of(operation), "" if of_tensor else "it before the other transforms, or do "
            cause = f"{call.text} reads the pixels" + f"; do {first}{edit}" * call.is_users
        self.hold_back(names, cause)


def without_advice(reason: str) -> str:
    """A reason's edit follows a semicolon."""
    return reason.partition("; ")[0]


def name_of(transform: object) -> str:
    # A module takes long to find that it lacks an attribute.
    owner = type(transform) if isinstance(transform, torch.nn.Module) else None
    name = vars(owner).get("__name__") if owner else getattr(transform, "__name__", None)
    return name if isinstance(name, str) else type(transform).__name__


def is_torchvisions(transform: object) -> bool:
    return type(transform).__module__.startswith("torchvision.") and type(transform).__name__ != "Lambda"
