"""What is hooked in torch, and the rule by which a lazy tensor records each torch function."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...._patching import Hook, Original
from ...._torch_private import COLLATE_FUNCTIONS
from ..recorder import Rule
from . import calls, padded_batches, shapes, values

COLLATING = [Hook(*COLLATE_FUNCTIONS, calls.collate, key=torch.Tensor)]

# These take a tensor's memory without asking its class.
RECORDING = [
    Hook("torch", "to_dlpack", calls.with_pixels),
    Hook("torch.utils.dlpack", "to_dlpack", calls.with_pixels),
    Hook("torch.nn", "Parameter.__new__", calls.parameter),
    Hook("torch", "Tensor.data", calls.with_pixels),
]


def _either(first: Rule, second: Rule, *call: Any) -> Any:
    result = first(*call)
    return second(*call) if result is None else result


_USUAL = shapes.RULES | values.RULES

# A padding collate function's rules are asked first.
RULES: dict[Original, Rule] = _USUAL | {
    function: functools.partial(_either, rule, _USUAL[function]) if function in _USUAL else rule
    for function, rule in padded_batches.RULES.items()
}
