"""The public class. It joins the parts and holds no mechanism."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from . import frameworks
from ._options import Cache, Options, check_count
from .datasets.sharded import batches_of
from .engine import Engine
from .readers.base import is_data_loader
from .tools.inquiry import plan_of, report_of
from .tools.plan import Plan
from .tools.report import Report


class CudaPrefetcher(DataLoader[Any]):
    """The batches of `loader`, on the device and ahead of time.

    Args:
        loader: A DataLoader, or any iterable of batches.
        device: The default is the CUDA device that is current at the first iter(), else the CPU.
        offload: Run the dataset's own torchvision transform on the device. "auto" does so on a GPU.
            True does so on any device, and raises if nothing can move.
        augment: More torchvision transforms, drawn per sample and run on the device, for a dataset
            that yields PIL images or uint8 tensors.
        batch_transform: Takes each batch on the device and returns another, on the side stream.
        dtype: Of the images. The default is what the transform would have given.
        memory_format: Of the images.
        depth: How many batches wait on the device.
        seed: Makes every draw a function of seed, rank, epoch and batch number. It buys exact
            resume, no stall between epochs, and the restart of killed workers.
        cache: "host", "device" or a Cache: keep decoded images, or arrays, in that memory.
        on_error: "replace" puts another sample in the place of one that fails.
        decode: "gpu" has the GPU decode JPEGs, to the same pixels, so that few workers are needed.
        rebuild: For Lightning, which passes DataLoader arguments when it rebuilds a loader.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str | int | None = None,
        *,
        offload: bool | Literal["auto"] = "auto",
        augment: Callable[[Any], Any] | Sequence[Callable[[Any], Any]] | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
        depth: int = 2,
        seed: int | None = None,
        cache: Literal["host", "device"] | Cache | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        decode: Literal["cpu", "gpu"] = "cpu",
        **rebuild: Any,
    ) -> None:
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
            raise TypeError(f"{type(loader).__name__} is a dataset; wrap DataLoader(dataset, batch_size=...) instead")
        if not isinstance(loader, Iterable) or isinstance(loader, (str, bytes)):
            raise TypeError(f"loader must be a DataLoader or an iterable of batches, not {type(loader).__name__}")
        if rebuild:
            loader = frameworks.rebuilt(loader, rebuild)
        options = Options(
            device, offload, augment, batch_transform, dtype, memory_format, depth, seed, cache, on_error, decode
        )
        base = frameworks.base_of_prepared(loader)
        vars(self).update(
            vars(options),  # Lightning rebuilds a loader from attributes named like its arguments.
            loader=loader,
            _is_prepared=base is not None,
            # Reading ahead of Accelerate's other loaders would sync gradients on the wrong batch.
            _engine=Engine(
                loader if base is None else base,
                options,
                reads_ahead=base is not None or not frameworks.is_prepared(loader),
            ),
            _defaults=None if is_data_loader(loader) else DataLoader(frameworks.Batches(loader), batch_size=None),
        )
        vars(self)["dataset"] = self.dataset

    loader: Any
    _engine: Engine

    @property
    def device(self) -> torch.device | None:
        """Where the batches are. Without `device=`, None until the first iter()."""
        return self._engine.device or self._engine.options.device

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        return frameworks.iterate_prepared(self.loader, self._engine) if self._is_prepared else self._engine.start()

    def __len__(self) -> int:
        exact = batches_of(self._engine.loader)
        return len(self.loader) if exact is None else exact

    def __enter__(self) -> CudaPrefetcher:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the workers and free the ring and the cache. A later iter() starts afresh."""
        self._engine.close()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iter()'s epoch, and tell the sampler and the dataset, in the workers too."""
        check_count("epoch", epoch, 0)
        if self._is_prepared:
            self.loader.iteration = int(epoch)
        self._engine.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch. Without `seed=` it holds none."""
        return self._engine.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iter() go on from a saved position."""
        self._engine.load_state_dict(state)

    def plan(self) -> Plan:
        """What runs where, and why anything stays on the CPU. Before the first batch it tries one."""
        return plan_of(self._engine)

    def report(self) -> Report:
        """Where the time has gone so far, and what to change."""
        return report_of(self._engine)

    @property
    def multiprocessing_context(self) -> Any:
        return self.__getattr__("multiprocessing_context")

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        self.loader.multiprocessing_context = context

    def __getattr__(self, name: str) -> Any:
        if name == "__dataset":  # Lightning's note of a loader's `dataset` argument.
            name = "dataset"
        if name.startswith("_") or "loader" not in vars(self):
            raise AttributeError(f"'CudaPrefetcher' object has no attribute {name!r}")
        if name in frameworks.LOADER_ARGUMENTS and self._defaults is not None and not hasattr(self.loader, name):
            return getattr(self._defaults, name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in frameworks.LOADER_ARGUMENTS and self._defaults is None:
            setattr(self.loader, name, value)
        elif name == "loader" or name in Options.__dataclass_fields__:
            raise AttributeError(f"{name} is fixed when a CudaPrefetcher is made; make another")
        else:
            object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings and position, and none of the processes or memory."""
        return {"loader": self.loader, "options": vars(self._engine.options), "state": self.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        CudaPrefetcher.__init__(self, saved["loader"], **saved["options"])
        if saved["options"]["seed"] is not None:
            self.load_state_dict(saved["state"])
