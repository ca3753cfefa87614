"""What runs where, and why."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .._notes import DEVICE, HELD, Placement
from ..sources.kinds import Kind

Transforms = dict[str, set[Placement]]


@dataclass(frozen=True)
class Plan:
    """Prints as a table.

    Attributes:
        offloaded: The class names of the transforms that run on the device.
        on_cpu: For each transform that runs on the CPU, for some samples or all, the reason.
        decoder: "libjpeg-turbo" or "pillow".
    """

    offloaded: list[str]
    on_cpu: dict[str, str]
    decoder: str
    _rows: list[tuple[str, str, str]]

    def __repr__(self) -> str:
        rows = [("Step", "Where", "Note"), *self._rows]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        return "\n".join(f"{step:<{widths[0]}}  {where:<{widths[1]}}  {note}".rstrip() for step, where, note in rows)


def reasons(transforms: Transforms, *places: str) -> dict[str, str]:
    found = {name: sorted({why for where, why in placed if where in places}) for name, placed in transforms.items()}
    return {name: "; ".join(whys) for name, whys in found.items() if name and whys}


def offloaded(transforms: Transforms) -> list[str]:
    return list(reasons(transforms, DEVICE))


def held_back(transforms: Transforms) -> str:
    """A sentence on the transforms that could move and do not, or ""."""
    if not any(where == HELD for placements in transforms.values() for where, _ in placements):
        return ""
    held = reasons(transforms, HELD)
    return (
        held and f"{', '.join(held)} must run on the CPU, because {'; and '.join(dict.fromkeys(held.values()))}"
    ) or ""


def why_nothing_moves(loader: Any, kind: Kind, transforms: Transforms) -> str:
    if kind is Kind.OPAQUE:
        return f"a {type(loader).__name__} is iterated as it is; wrap a plain DataLoader, or use augment="
    known = held_back(transforms) or "; ".join(why for placed in transforms.values() for _, why in placed if why)
    if known:
        return known
    dataset = getattr(loader, "dataset", None)
    while hasattr(dataset, "dataset"):
        dataset = dataset.dataset  # type: ignore[union-attr]
    packages = {type(value).__module__.partition(".")[0] for value in getattr(dataset, "__dict__", {}).values()}
    if "albumentations" in packages:
        return "albumentations runs only on the CPU; use the same transforms from torchvision.transforms.v2"
    return (
        "the dataset calls no torchvision Compose; put its transforms in one, or have it return uint8 images "
        "and give them as augment="
    )
