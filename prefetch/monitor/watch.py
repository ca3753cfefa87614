"""Slow is never silent, and neither is failing: the warnings and limits of a running loader."""

from __future__ import annotations

from collections import deque
from typing import Any

from .. import _machine
from .._errors import WarnOnce
from .._options import Options
from ..datasets.sharded import Sharded
from ..epochs import order
from ..images.batch import image_places
from ..images.placement import held_back, why_nothing_moves
from ..readers.kinds import Kind
from ..transport.staging import Staged
from .meter import Meter
from .stats import DEVICE

_HUGE = 20_000_000  # Samples, at which torch's shuffle takes seconds and a gigabyte.

# on_error="replace" gives up when, of about the last _WINDOW samples, more than _MOST_FAILING
# distinct ones failed. A few bad files in a tiny dataset do not count as that.
_WINDOW, _MOST_FAILING, _ALWAYS_ALLOWED = 1000, 0.1, 10


class Watch:
    def __init__(self, loader: Any, kind: Kind, options: Options) -> None:
        self._loader, self._kind, self._options = loader, kind, options
        self._warn = WarnOnce()
        self._workers = 0
        self._is_checked = False
        self._window: deque[tuple[int, list[str]]] = deque()
        self._samples = 0

    def before_start(self, workers: int) -> None:
        loader, self._workers = self._loader, workers
        dataset = getattr(loader, "dataset", loader)
        if isinstance(dataset, Sharded):
            dataset._warn_of_uneven_ranks()
        if self._kind is Kind.MAP and self._options.seed is None and order.is_shuffled(order.stock_sampler(loader)):
            size = len(dataset)
            if size >= _HUGE:
                self._warn(
                    "shuffle",
                    f"keeping torch's order means shuffling all {size:,} indices before each epoch's first batch, in "
                    f"{_machine.size_text(8 * size)} or more. With seed= the shuffle takes no time and no memory.",
                )

    def after_batch(self, staged: Staged, meter: Meter, is_gpu: bool) -> None:
        stats = staged.parcel.stats
        if stats is None:
            return
        if self._options.on_error == "replace":
            self._check_failures(stats.samples, stats.failures)
        if not self._is_checked:
            self._check_first(staged, meter, is_gpu)
            self._is_checked = True
        if stats.transforms and (message := held_back(stats.transforms)):
            self._warn("offload", f"{message}. See plan().")

    def _check_first(self, staged: Staged, meter: Meter, is_gpu: bool) -> None:
        transforms, offload = meter.total.transforms, self._options.offload
        has_moved = any((DEVICE, "") in placements for placements in transforms.values())
        if offload is True and not has_moved:
            raise ValueError(
                f"offload=True, but nothing can move: {why_nothing_moves(getattr(self._loader, 'dataset', None), transforms)}."
            )
        if not is_gpu or not (transforms or image_places(staged.tensors)):
            return
        has_own_transform = transforms or any(
            "transform" in name for name in _settings(getattr(self._loader, "dataset", None))
        )
        if offload is not False and not has_moved and has_own_transform:
            cause = why_nothing_moves(getattr(self._loader, "dataset", None), transforms)
            self._warn("offload", f"the images are transformed on the CPU: {cause}.")
        is_loading_here = not self._workers and self._kind is not Kind.OPAQUE and self._options.cache is None
        if is_loading_here and (meter.total.decoders or has_own_transform):
            self._warn(
                "workers",
                "the DataLoader has no workers, so the GPU waits while this process loads images. "
                f"Give it num_workers={max(1, int(_machine.cores()))}.",
            )

    def _check_failures(self, samples: int, failures: list[tuple[str, str]]) -> None:
        self._window.append((samples, [sample for sample, _ in failures]))
        self._samples += samples
        while self._samples - self._window[0][0] >= _WINDOW:
            self._samples -= self._window.popleft()[0]
        if not failures:
            return
        failing = len({sample for _, failed in self._window for sample in failed})
        if failing > max(_ALWAYS_ALLOWED, _MOST_FAILING * self._samples):
            raise RuntimeError(
                f"{failing} of the last {self._samples} samples failed, which is over the {_MOST_FAILING:.0%} that "
                f'on_error="replace" allows. Check that the data is still there. The last: {failures[-1][1]}'
            )
        self._warn("replaced", f"sample {failures[0][0]} was replaced; report() names all such. {failures[0][1]}")


def _settings(dataset: Any) -> list[str]:
    """The names of the attributes that are set, on a dataset and on those that it wraps."""
    found = {name: value for name, value in getattr(dataset, "__dict__", {}).items() if value is not None}
    return [*found, *(_settings(found["dataset"]) if "dataset" in found else [])]
