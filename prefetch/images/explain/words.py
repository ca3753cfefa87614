"""Words for where each transform ran and what decoded the files, for plan() and the warnings."""

from __future__ import annotations

from ...monitor.stats import BESIDE, CPU, DEVICE, HELD, BatchStats, Placement
from ..sources.jpeg import has_window_decoder
from .notes import without_advice

Transforms = dict[str, set[Placement]]

_LIBRARIES = {"pillow": "Pillow", "opencv": "OpenCV", "torchvision": "torchvision", "torchcodec": "TorchCodec"}


def reasons(transforms: Transforms, *places: str, advice: bool = True) -> dict[str, str]:
    found = {}
    for name, placed in transforms.items():
        whys = {why if advice else without_advice(why) for where, why in placed if where in places}
        if name and whys:
            found[name] = "; ".join(sorted(whys))
    return found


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
        elif (BESIDE, "") in transforms[name]:
            rows.append((name, here, "it works on boxes, points or labels, and not on pixels"))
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
    name, how = _decoder_of(stats, is_lazy)
    return name, how + "; the cache gave the others" * ("cache" in stats.decoders and name != "cache")


def _decoder_of(stats: BatchStats, is_lazy: bool) -> tuple[str, str]:
    decoders = stats.decoders - {"cache"}
    others = [name for name in _LIBRARIES if name in decoders]
    but = f"; some files by {' and '.join(_LIBRARIES[name] for name in others)}" if others else ""
    how = "only the crop window" if stats.decodes_windows else "whole images"
    if "gpu" in decoders:
        return "gpu", how + ("; some files on the CPU" if len(decoders) > 1 else "")
    if ours := sorted(decoders.difference(others)):
        return " and ".join(ours), how + but
    if not decoders:
        unseen = "the dataset has its pixels already, or decodes them with code that we do not see"
        return ("cache", "every image was there") if stats.decoders else ("none", unseen)
    if others != ["pillow"]:
        return " and ".join(others), "whole images"
    if is_lazy and not has_window_decoder():
        return "pillow", (
            "built without libjpeg-turbo, which is quicker: install libjpeg-dev (Debian, Ubuntu) or "
            "libjpeg-turbo-devel (Fedora), then reinstall cuda-prefetch"
        )
    return "pillow", "whole images"
