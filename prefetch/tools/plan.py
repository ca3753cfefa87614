"""What runs where, and why."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """Prints as a table.

    Attributes:
        offloaded: The class names of the transforms that run on the device.
        on_cpu: For each transform that runs on the CPU, for some samples or all, the reason.
        decoder: "gpu", "libjpeg-turbo", or the library that decoded, such as "pillow" or "opencv". It is "none" if
            no decoding was seen, and "cache" if the cache had every image.
    """

    offloaded: list[str]
    on_cpu: dict[str, str]
    decoder: str
    _rows: list[tuple[str, str, str]]

    def __repr__(self) -> str:
        rows = [("Step", "Where", "Note"), *self._rows]
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        return "\n".join(f"{step:<{widths[0]}}  {where:<{widths[1]}}  {note}".rstrip() for step, where, note in rows)
