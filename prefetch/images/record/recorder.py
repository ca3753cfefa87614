"""What the hooks share while one loader's batches are read.

The user's code runs as it is. A hooked operation on an image returns a lazy image whose recording is one call
longer. Anything else has the pixels computed then and there, and recording starts again from its result. What
reaches the device is therefore the longest recorded tail of each sample's own path.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from ..._patching import Original, Switch
from ..._stock_code import Skipped, stock_code
from ...monitor.stats import BatchStats
from ..explain.notes import TOO_HEAVY, Names, Notes
from ..model import ledger
from ..model.recorded import Call, Calls, Lowering, RecordedImage, TooInexact, Unsupported
from ..model.shortcut import Shortcut
from ..model.unhooked import SWITCH, Unhooked
from ..run import costs, large_images
from ..sources.files import Files
from .living import Living, Recording

# Stacks real tensors for default_collate, or gives None to leave them to torch.
Stack = Callable[[Sequence[torch.Tensor]], torch.Tensor | None]
# (recorder, a torch function, args, kwargs) -> its result, or None if it needs the pixels.
Rule = Callable[["Recorder", Original, Sequence[Any], dict[str, Any]], Any]

# Its value is the recorder of the batch that this thread is reading, if any.
active: Switch[Recorder] = SWITCH

# With no GPU, recording an image in memory with fewer pixels takes longer than the library's own work.
FEWEST_PIXELS_ON_CPU = 100 * 100
# On a GPU each image repeats the steps that it shares with others. Past this many, those are computed once instead.
_MOST_REPEATS_ON_DEVICE = 16
AFTER_MIXING = "comes after MixUp or CutMix; move it before, or into batch_transform="
_RECIPES_LAST = 200  # Samples, and then to the end of the batch.
# What the sources and the back ends call in place of a recorded function. A script's version would show in the pixels.
CALLED_INSTEAD = (
    (Image.Image, "convert", "copy", "crop", "paste", "resize", "tobytes"),
    (Image, "fromarray", "frombytes", "new"),
    (torch, "from_numpy", "stack"),
    (np, "array", "asarray"),
)


class Settings(NamedTuple):
    """They change only between batches."""

    why_off: str  # Why the dataset's own transforms are not to be recorded, or "".
    exact: bool  # Whether the batch is to have the stock bits.
    may_send: bool  # Whether a GPU may have to finish it.
    must_save_cpu: bool  # Whether to record only what saves time on the CPU.
    must_move: bool  # Whether to record all that can be, whatever it costs.
    tensor_rules: Mapping[Original, Rule]  # By torch function.
    draws: Shortcut  # Whether we may make the draws of torchvision's crops and flips.


@dataclass(slots=True)
class BatchState:
    """With the recorder's `stats` and `notes`, what lasts for one batch."""

    stack: Stack
    is_paused: bool
    is_collating: bool = False  # With a function of the user's.
    ends_in_collate: object = None  # A transform whose result nothing but that function will see.


class Recorder:
    """Others may read its fields, and only its methods set them."""

    def __init__(self, settings: Settings, files: Files) -> None:
        self.settings, self.files = settings, files
        self._is_stopped = False
        self.recipes: dict[Hashable, object] = {}  # What usual_recipe.py has learnt.
        self._samples = 0  # Since it began to.
        self.living = Living(self._may_compute)
        self._repeats: dict[int, tuple[int, object]] = {}  # In this sample, by the id of steps that it keeps alive.
        self.start_batch(BatchStats(), lambda tensors: None, is_paused=True)

    def start_batch(self, stats: BatchStats, stack: Stack, *, is_paused: bool) -> None:
        self.batch = BatchState(stack, is_paused)
        if self._samples >= _RECIPES_LAST:
            self.recipes, self._samples = {}, 0
        self.stats, self.notes = stats, Notes(stats, warns=not self.settings.exact)
        self.records = not self.settings.why_off and not is_paused
        self.living.start_batch()
        self.files.start_batch(stats, is_paused=is_paused or self._is_stopped)

    def record_for(self, *, device: bool) -> None:
        """From the next batch on."""
        if self.settings.exact and self.settings.may_send != device:
            self.settings = self.settings._replace(may_send=device, must_save_cpu=not device)
            self.recipes = {}

    def pause(self) -> None:
        """For the rest of this batch."""
        self.batch.is_paused, self.records, self.files.is_lazy = True, False, False

    def stop(self, reason: str) -> None:
        """From the next batch on, record nothing, as with offload=False."""
        self.settings, self._is_stopped = self.settings._replace(why_off=reason), True

    @contextlib.contextmanager
    def always(self) -> Iterator[None]:
        """Record, even if the dataset's own transforms are to stay on the CPU."""
        before = self.settings, self.records
        if not self._is_stopped:
            self.settings, self.records = self.settings._replace(why_off="", must_save_cpu=False), True
        try:
            yield
        finally:
            self.settings, self.records = before

    def end_sample(self) -> None:
        """Let go of pixels that nothing reads any more."""
        self._samples += 1
        self._repeats.clear()
        results = self.living.end_sample()
        if results and not self.settings.exact:
            ledger.current.ledger.shows |= not all(image.exact for result in results for image in result.images())
        self.notes.end_sample()

    def _may_compute(self, names: Names) -> bool:
        if not self.settings.must_move:
            self.notes.hold_back(names, self.notes.cause or TOO_HEAVY)
        return not self.settings.must_move

    def is_kept(self, recording: Recording) -> bool:
        """Whether an earlier batch used it too. Its owner means to pay for it once, so it should be computed."""
        before, recording.used_in = recording.used_in, self.stats
        return before is not None and before is not recording.used_in

    def is_worth_starting(self, pixels: int = 0, *, of_tensor: bool = False) -> bool:
        """For a real image of this size. Most work on tensors would have to be torch's own, to stay exact."""
        if self.settings.must_save_cpu and (of_tensor or pixels < FEWEST_PIXELS_ON_CPU):
            self.notes.gains_nothing()
            ledger.spend(costs.PASSING_A_CALL_ON)
            return False
        return True

    def lowered(
        self, recorded: RecordedImage, lowering: Lowering, call: Call, *, takes_blends: bool = False
    ) -> RecordedImage:
        """The image one call further on. Raises Unsupported if the call has to be made for real."""
        active.value = None
        try:
            require_stock(call.function)
            if recorded.blend and not takes_blends:
                raise Unsupported(AFTER_MIXING)
            if torch.is_autocast_enabled("cpu"):
                raise Unsupported("runs under torch.autocast; call it outside")
            call = Call(call.function, call.args, call.kwargs, torch.get_default_dtype())
            result = recorded.lowered(lowering, call)
            if self.settings.may_send:
                large_images.require_sendable(result)
        except Unsupported as error:
            ledger.spend(costs.RECORDING_A_CALL[recorded.form])
            self.stats.kept_exact |= isinstance(error, TooInexact)
            raise
        except Exception as error:
            # If the arguments are wrong, the real function is about to say so in its own words.
            raise Unsupported("has arguments that the GPU version does not take") from error
        finally:
            active.value = self
        work = costs.in_library(recorded, result)
        ledger.save(work - costs.RECORDING_A_CALL[result.form])
        cast(Calls, result.calls).work += work
        steps, repeats = recorded.steps, self._repeats
        if len(steps) > 1 and result.steps is not steps and self.settings.may_send:
            count = repeats.get(id(steps), (0,))[0] + 1
            repeats[id(steps)] = count, steps
            if count > _MOST_REPEATS_ON_DEVICE:
                raise Unsupported("makes many images of one that is already augmented; crop first, and then augment")
        return result


def replaced_for(skipped: Skipped) -> str:
    """What the script has replaced that stands in the way of recording this function, or ""."""
    return stock_code(skipped, *CALLED_INSTEAD).replaced()


def require_stock(skipped: Skipped) -> None:
    if name := replaced_for(skipped):
        raise Unsupported(f"is not recorded while {name} is replaced; do that work in a transform instead")


_IMMUTABLE = {int, float, bool, str, type(None)}


def frozen(value: Any) -> Any:
    """A copy of an argument, since the caller may change it before the call is replayed."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind([item if type(item) in _IMMUTABLE else frozen(item) for item in value])
    if kind is dict:
        return {key: item if type(item) in _IMMUTABLE else frozen(item) for key, item in value.items()}
    if isinstance(value, torch.Tensor):
        with Unhooked():
            return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value
