"""Looks inside a training step on a GPU."""

from __future__ import annotations

import os
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch

_LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)) + os.sep, warnings.__file__)


def host_syncs(step: Callable[[], Any]) -> list[str]:
    """The file and line of each call in the step that makes the host wait for the GPU."""
    places: list[str] = []

    def note(message: Any, *_: Any) -> None:
        if "called a synchronizing" in str(message):
            frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(_LIBRARIES)]
            places.extend(f"{frame.filename}:{frame.lineno}" for frame in frames[-1:])

    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = note  # type: ignore[assignment]
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return list(dict.fromkeys(places))


def gpu_seconds(step: Callable[[], Any], repeats: int) -> float:
    """How long the GPU is at work in one step."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(repeats):
                step()
            torch.cuda.synchronize()
    events = (event for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA)
    return sum(event.device_time_total for event in events) / 1e6 / repeats
