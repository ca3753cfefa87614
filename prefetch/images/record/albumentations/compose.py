"""Records an albumentations Compose that ends in ToTensorV2.

A NumPy array cannot be lazy, so the Compose's own code runs on a copy of its tree whose leaves are
ours. While an image or mask is being recorded, that code holds a placeholder: an array with the right
shape and dtype and no pixels. Only albumentations' own containers, and the draws of transforms that
have a lowering, ever see one. Before any other code runs, the real arrays are computed.

Every draw is albumentations' own, and it moves boxes and keypoints itself. Each image and mask is
given the same draws, so they stay aligned whichever of them can be recorded.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from ...._stock_code import is_stock
from ....monitor.stats import CPU, HELD
from ..._private import albumentations_method
from ...explain.notes import PAUSED
from ...model import ledger
from ...model.recorded import PIL, TENSOR, Unsupported
from ...model.unhooked import Unhooked
from ...run import costs
from ...run.large_images import sends_too_much
from ..recorder import Recorder
from ..tensor.lazy_tensors import lazy_tensor_for
from .lowerings import LOWERINGS, Drawn, draws_from_pixels
from .targets import Target

Data = dict[str, Any]

# The last release. Its transforms' insides are read here, and a later one under its name is another library.
_VERSION = "2.0.8"
_STACKING = 0.5  # For the ledger: a byte of a tensor whose channels lie side by side.
_CONTAINERS = ("Compose", "Sequential", "OneOf", "OneOrOther", "SomeOf", "RandomOrder")
_SKIPPED = ("__call__", "apply", "apply_to_mask")
_OPENCV_IS_QUICKER = "without a GPU, OpenCV is the quickest way to run albumentations"
_ENDS_IN_ARRAYS = (
    "the albumentations Compose returns NumPy arrays, which cannot wait for the GPU; end that same Compose "
    "with ToTensorV2()"
)


def compose(recorder: Recorder, original: Callable[..., Data], transform: Any, *args: Any, **data: Any) -> Data:
    """The hook on Compose.__call__."""
    stats, version = recorder.stats, sys.modules["albumentations"].__version__
    started, itemised = time.perf_counter(), stats.itemised()
    try:
        with Unhooked():
            leaves = _leaves(transform) if version == _VERSION else list(transform.transforms)
            for leaf in leaves:  # So that plan() lists them in order, whichever of them this sample draws.
                stats.transforms.setdefault(type(leaf).__name__, set())
            where, reason = _why_not_recorded(recorder, version, transform, leaves)
            if recorder.settings.exact and (where == HELD or not (reason or _ends_in_levels(transform))):
                where, reason = CPU, _OPENCV_IS_QUICKER
            if reason or args:
                for leaf in leaves:
                    stats.place(type(leaf).__name__, where, reason)
                return original(transform, *args, **data)
            return (_RunOnCpu if recorder.settings.exact else _Run)(original, recorder).whole(transform, data)
    finally:
        stats.transform += time.perf_counter() - started - (stats.itemised() - itemised)


def _why_not_recorded(recorder: Recorder, version: str, transform: Any, leaves: list[Any]) -> tuple[str, str]:
    if recorder.settings.why_off:
        return CPU, recorder.settings.why_off
    if recorder.batch.is_paused:
        return CPU, PAUSED
    if version != _VERSION:
        return HELD, f"albumentations is at {version}, and only {_VERSION} can move; install that"
    if not _is_container(transform):
        return HELD, f"{type(transform).__name__} has code of its own; use a plain Compose, without save_applied_params"
    if not is_stock(transform, "__call__"):
        return HELD, "a method of albumentations' Compose has been replaced; do that work in a transform instead"
    if not any(_name(leaf) == "ToTensorV2" for leaf in reversed(leaves)):
        return HELD, _ENDS_IN_ARRAYS
    return "", ""


def _ends_in_levels(compose: Any) -> bool:
    return [*map(_name, compose.transforms[-2:])] in (["Normalize", "ToTensorV2"], ["ToFloat", "ToTensorV2"])


def _name(transform: Any) -> str:
    """Empty for a class that is not albumentations' own."""
    kind = type(transform)
    return kind.__name__ if kind.__module__.startswith("albumentations.") else ""


def _copy(transform: Any) -> Any:
    """copy.copy, at a fifth of the cost."""
    clone = object.__new__(type(transform))
    clone.__dict__.update(transform.__dict__)
    return clone


def _is_container(transform: Any) -> bool:
    return _name(transform) in _CONTAINERS and not (transform.save_applied_params or transform.replay_mode)


def _leaves(container: Any) -> list[Any]:
    return [leaf for part in container.transforms for leaf in (_leaves(part) if _is_container(part) else [part])]


class _Run:
    """One call of a Compose."""

    def __init__(self, call_compose: Callable[..., Data], recorder: Recorder) -> None:
        self._call_compose = call_compose
        self._recorder, self._stats = recorder, recorder.stats
        self._held = CPU if recorder.settings.exact else HELD  # With no GPU it is not worth a warning.
        self._targets: dict[str, Target] = {}

    def whole(self, transform: Any, data: Data) -> Data:
        data = self._mirrored(transform)(**data)
        self._compute(data, self._targets, _ENDS_IN_ARRAYS)
        return data

    def _mirrored(self, transform: Any) -> Callable[..., Data]:
        if not _is_container(transform):
            return functools.partial(self._leaf, transform)
        mirror = _copy(transform)
        mirror.transforms = [self._mirrored(part) for part in transform.transforms]
        return functools.partial(self._call_compose, mirror) if _name(transform) == "Compose" else mirror

    def _compute(self, data: Data, keys: Iterable[str], reason: str, where: str = "") -> None:
        for key in [key for key in keys if key in self._targets]:
            target = self._targets.pop(key)
            data[key] = target.computed()
            ledger.spend(target.work)
            for step, name in zip(target.steps, target.names):
                if not step.is_mask:
                    self._stats.place(name, where or self._held, reason)

    def _leaf(self, transform: Any, /, **data: Any) -> Data:
        name, base = _name(transform), sys.modules["albumentations"].BasicTransform
        kind = type(transform)
        draws_as_usual = kind.__call__ is base.__call__ and kind.should_apply is base.should_apply
        if not draws_as_usual or transform.replay_mode or transform.deterministic or not is_stock(transform, *_SKIPPED):
            return self._on_cpu(transform, data)
        transform.params = {}
        if not transform.should_apply(force_apply=data.pop("force_apply", False)):
            return data
        if name not in LOWERINGS and name != "ToTensorV2":
            return self._on_cpu(transform, {**data, "force_apply": True})
        if roles := draws_from_pixels(transform):
            self._compute(data, roles, f"{name} draws from the pixels; move it first")
        params = transform.update_transform_params(params=transform.get_params(), data=data)
        params.update(transform.get_params_dependent_on_data(params=params, data=data))
        transform.params = params

        done = {}
        settings = _copy(transform)  # A dataset may change them before a step is replayed.
        for key, value in data.items():
            method = albumentations_method(transform, key)
            if method in ("apply", "apply_to_mask") and value is not None:
                drawn = Drawn(settings, params, is_mask=method == "apply_to_mask")
                done[key] = self._tensor(key, value, drawn) if name == "ToTensorV2" else self._step(key, data, drawn)
        rest = transform.apply_with_params(params, **{key: data[key] for key in data if done.get(key) is None})
        return {key: rest[key] if key in rest else done[key] for key in data}

    def _on_cpu(self, transform: Any, data: Data, reason: str = "") -> Data:
        name = getattr(transform, "__name__", type(transform).__name__)
        reason = reason or f"{name} has no kernel; move it first, or leave it out"
        self._compute(data, self._targets, reason)
        self._stats.place(name, CPU, reason)
        result: Data = transform(**data)
        return result

    def _target(self, key: str, value: Any, drawn: Drawn) -> Target | None:
        target = self._targets.get(key) or Target.of(value, is_mask=drawn.is_mask)
        if target is None and not drawn.is_mask:
            name = type(drawn.transform).__name__
            if not any(where == HELD for where, _ in self._stats.transforms[name]):
                self._stats.place(name, self._held, _why_not_an_image(value))
        return target

    def _step(self, key: str, data: Data, drawn: Drawn) -> np.ndarray | None:
        """What takes the target's place, or None if albumentations is to do the step."""
        target, name = self._target(key, data[key], drawn), type(drawn.transform).__name__
        if target is None:
            return None
        try:
            recorded = LOWERINGS[name](target.recorded, drawn)
        except (Unsupported, TypeError, ValueError, AttributeError) as error:
            reason = f"{name} {error}" if isinstance(error, Unsupported) else f"{name} has unusual arguments"
            self._compute(data, [key], reason)
            if not drawn.is_mask:
                self._stats.place(name, self._held, reason)
            return None
        work = costs.in_library(target.recorded, recorded)
        ledger.save(work - costs.RECORDING_A_CALL[PIL])
        target = self._targets[key] = Target(target.array, recorded, (*target.steps, drawn), target.work + work)
        if not sends_too_much(recorded):
            return target.placeholder()
        self._compute(data, [key], "a photo of over a megapixel is shrunk before it is sent", CPU)
        array: np.ndarray = data[key]
        return array

    def _tensor(self, key: str, value: Any, drawn: Drawn) -> torch.Tensor | None:
        target = self._targets.pop(key, None) or Target.of(value, is_mask=drawn.is_mask)
        if target is None:
            return None
        recorded = target.finished()
        ledger.save(recorded.size * _STACKING - costs.RECORDING_A_CALL[TENSOR])
        shape = (recorded.height, recorded.width) if drawn.is_mask else None
        tensor: torch.Tensor = lazy_tensor_for(recorded, shape=shape)
        return tensor


class _RunOnCpu(_Run):
    """Only the last two transforms are recorded. The canvas does them exactly, on the way into the batch."""

    def whole(self, transform: Any, data: Data) -> Data:
        mirror, (*first, levels, to_tensor) = _copy(transform), transform.transforms
        mirror.transforms = [*first, functools.partial(self._levels, levels), functools.partial(self._last, to_tensor)]
        for part in first:
            for leaf in _leaves(part) if _is_container(part) else [part]:
                self._stats.place(type(leaf).__name__, CPU, _OPENCV_IS_QUICKER)
        data = self._call_compose(mirror, **data)
        self._compute(data, self._targets, _ENDS_IN_ARRAYS)
        return data

    def _levels(self, transform: Any, /, **data: Any) -> Data:
        target = Target.of(data.get("image"), is_mask=False)
        is_standard = getattr(transform, "normalization", "standard") == "standard"
        if target and is_standard and self._recorder.is_worth_starting(target.recorded.height * target.recorded.width):
            return self._leaf(transform, **data)
        return self._on_cpu(transform, data)

    def _last(self, transform: Any, /, **data: Any) -> Data:
        return self._leaf(transform, **data) if self._targets else self._on_cpu(transform, data)

    def _on_cpu(self, transform: Any, data: Data, reason: str = _OPENCV_IS_QUICKER) -> Data:
        return super()._on_cpu(transform, data, reason)

    def _tensor(self, key: str, value: Any, drawn: Drawn) -> torch.Tensor | None:
        return super()._tensor(key, value, drawn) if key in self._targets else None


def _why_not_an_image(value: Any) -> str:
    if isinstance(value, np.ndarray):
        channels = value.shape[2] if value.ndim > 2 else 1
        return f"its image has {channels} channels of {value.dtype}; give it 1 or 3 of uint8, and put Normalize last"
    return f"its image is a {type(value).__name__}; put ToTensorV2 last"
