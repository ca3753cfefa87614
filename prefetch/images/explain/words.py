"""Words for where each transform ran and what decoded the files, for plan() and the warnings."""

from __future__ import annotations

from ...monitor.stats import CPU, DEVICE, HELD, BatchStats, Placement
from ..sources.jpeg import has_window_decoder

Transforms = dict[str, set[Placement]]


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


def transform_rows(transforms: Transforms, here: str, moved_to: str, backend: str) -> list[tuple[str, str, str]]:
    """plan()'s step, place and note for each transform. The dataset runs `here`, and `backend` at `moved_to`."""
    moved, on_cpu = offloaded(transforms), reasons(transforms, CPU, HELD)
    rows = []
    for name in transforms:
        if name in moved:
            but = f"; not for some samples: {on_cpu[name]}" if name in on_cpu else ""
            rows.append((name, moved_to, f"offloaded to {backend}{but}"))
        elif name in on_cpu:
            rows.append((name, here, f"not offloaded: {on_cpu[name]}"))
    return rows


def why_nothing_moves(transforms: Transforms) -> str:
    whys = dict.fromkeys(why for placed in transforms.values() for _, why in sorted(placed) if why)
    return (
        held_back(transforms)
        or "; ".join(whys)
        or "no image goes through Pillow or torchvision on its way to a tensor; transform the images with those, "
        "or have the dataset return uint8 images and give the transforms as augment="
    )


def decoder_of(stats: BatchStats, is_lazy: bool) -> tuple[str, str]:
    if "gpu" in stats.decoders:
        return "gpu", "only the crop window" + ("; other files on the CPU" if len(stats.decoders) > 1 else "")
    if ours := sorted(stats.decoders - {"pillow", "opencv", "cache"}):
        return " and ".join(ours), "only the crop window" + "; other files by Pillow" * ("pillow" in stats.decoders)
    if stats.decoders - {"cache"} == {"opencv"}:
        return "opencv", "by the dataset's own code"
    if stats.decoders <= {"cache"}:
        return "pillow", "from the cache" if stats.decoders else "by the dataset's own code"
    if is_lazy and not has_window_decoder():
        return "pillow", (
            "built without libjpeg-turbo, which is quicker: install libjpeg-dev (Debian, Ubuntu) or "
            "libjpeg-turbo-devel (Fedora), then reinstall cuda-prefetch"
        )
    return "pillow", "whole images"
