"""What is hooked in torch, and the rule by which a lazy tensor records each torch function."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ...._patching import Hook, Original
from ...._torch_private import COLLATE_FUNCTIONS
from ..recorder import Rule
from . import blends, calls, padded_batches, shapes, values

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


def _joined(*tables: dict[Original, Rule]) -> dict[Original, Rule]:
    """A function's rules are asked in this order."""
    rules: dict[Original, Rule] = {}
    for table in tables:
        for function, rule in table.items():
            rules[function] = functools.partial(_either, rules[function], rule) if function in rules else rule
    return rules


RULES = _joined(padded_batches.RULES, blends.RULES, shapes.RULES, values.RULES)
