"""The public class. It joins the parts and holds no mechanism."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from . import _native
from ._moved import public
from ._options import Cache, Options, check_count, checked_device
from ._torch_private import LOADER_ATTRIBUTES
from .datasets.generated import Generated
from .datasets.sharded import batches_of
from .engine import Engine
from .frameworks import accelerate, adapter_for, lightning
from .frameworks.adapter import Adapter
from .readers.base import is_data_loader
from .tools.inquiry import plan_of, report_of
from .tools.plan import Plan
from .tools.report import Report

# The private attributes of torch and Lightning, which must not take the wrapper for the loader itself.
_NOT_FORWARDED = ("__", *LOADER_ATTRIBUTES)


@public
class CudaPrefetcher(DataLoader[Any]):
    """The batches of `loader`, on the device and ahead of time.

    Args:
        loader: A DataLoader, or any iterable of batches.
        device: The default is the CUDA device that is current at the first iter(), else the CPU.
        offload: Take over the dataset's image operations. "auto" runs them on a GPU, and elsewhere runs in
            C++ those that give exactly the stock result. True takes all that it can, and raises if that is none.
        augment: More torchvision transforms, drawn per sample and run on the device, for a dataset
            that yields PIL images or uint8 tensors.
        batch_transform: Takes each batch on the device and returns another, on the side stream.
        dtype: Of the images. The default is what the transform would have given.
        memory_format: Of the images.
        depth: How many batches wait on the device.
        seed: Makes every draw a function of seed, rank, epoch and batch number. It buys exact
            resume, no stall between epochs, and the restart of killed workers.
        cache: "host", "device", "disk" or a Cache: keep decoded images there, or arrays in either memory.
        on_error: "replace" puts another sample in the place of one that fails.
        decode: "gpu" has the GPU decode JPEGs, to the same pixels, so that few workers are needed.
        read_files_ahead: On slow storage, have threads read the coming samples' files into the page cache.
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
        cache: Literal["host", "device", "disk"] | Cache | None = None,
        on_error: Literal["raise", "replace"] = "raise",
        decode: Literal["cpu", "gpu"] = "cpu",
        read_files_ahead: bool = True,
        **rebuild: Any,
    ) -> None:
        if isinstance(loader, Dataset) and not isinstance(loader, IterableDataset):
            raise TypeError(f"{type(loader).__name__} is a dataset; wrap DataLoader(dataset, batch_size=...) instead")
        if not isinstance(loader, Iterable) or isinstance(loader, (str, bytes)):
            raise TypeError(f"loader must be a DataLoader or an iterable of batches, not {type(loader).__name__}")
        if rebuild:
            loader = lightning.rebuilt(loader, rebuild)
        place = None if device is None else checked_device(device)
        cached = cache if cache is None or isinstance(cache, Cache) else Cache(cache)
        images = offload, augment, batch_transform, dtype, memory_format
        options = Options(place, *images, depth, seed, cached, on_error, decode, read_files_ahead)
        if not _native.has_ring():
            _native.check_without_ring(options, is_generated=isinstance(getattr(loader, "dataset", loader), Generated))
        vars(self).update(
            vars(options),  # Lightning rebuilds a loader from attributes named like its arguments.
            loader=loader,
            _options=options,
            _adapter=adapter_for(loader, options),
            _skipped=0,
            _defaults=None if is_data_loader(loader) else DataLoader(lightning.Batches(loader), batch_size=None),
        )
        vars(self)["dataset"] = self.dataset
        accelerate.divert("prepare_data_loader", _prepare)
        accelerate.divert("skip_first_batches", _skip_first_batches)

    loader: Any
    _options: Options
    _adapter: Adapter
    _skipped: int

    @property
    def _engine(self) -> Engine:
        return self._adapter.engine

    @property
    def device(self) -> torch.device | None:
        """Where the batches are. Without `device=`, None until the first iter()."""
        return self._engine.device or self._engine.options.device

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self._skipped:
            self._engine.policy.skip(self._skipped)
        return self._adapter.iterate()

    def __len__(self) -> int:
        exact = batches_of(self._engine.loader)
        return max((len(self.loader) if exact is None else exact) - self._skipped, 0)

    def __enter__(self) -> CudaPrefetcher:
        return self

    def __exit__(self, *_: object) -> None:
        self._adapter.close()

    def close(self) -> None:
        """End the workers and free the ring and the cache. A later iter() starts afresh.

        If the loader has a close() of its own, that is called too, which the end of a `with` block does not do.
        """
        self._engine.close()
        if not inspect.isgenerator(self.loader) and callable(own := getattr(self.loader, "close", None)):
            own()
        self._adapter.close()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next iter()'s epoch, and tell the sampler and the dataset, in the workers too."""
        check_count("epoch", epoch, 0)
        self._adapter.set_epoch(int(epoch))

    def state_dict(self) -> dict[str, Any]:
        """The position after the last delivered batch. Without `seed=` it is the loader's own state, if any."""
        return self._adapter.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iter() go on from a saved position."""
        self._adapter.load_state_dict(state)

    def plan(self) -> Plan:
        """What runs where, and why anything stays on the CPU. Before the first batch it tries one."""
        return plan_of(self._engine, self._adapter.inner_engines)

    def report(self) -> Report:
        """Where the time has gone so far, and what to change."""
        return report_of(self._engine, self._adapter.inner_engines)

    @property
    def multiprocessing_context(self) -> Any:
        return self.__getattr__("multiprocessing_context")

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        self.loader.multiprocessing_context = context

    def _is_the_loaders(self, name: str) -> bool:
        """Whether this attribute is to be read from the wrapped loader, and written to it."""
        if "loader" not in vars(self) or name in vars(self) or hasattr(type(self), name):
            return False
        if not name.startswith("_"):
            return True
        return name in getattr(self.loader, "__dict__", ()) and not name.startswith(_NOT_FORWARDED)

    def _shows_the_loaders(self, option: str) -> bool:
        """Whether the loader has a member of this option's name, which we hide only if the option was given."""
        default = _DEFAULTS.get(option, self)
        return "loader" in vars(self) and vars(self).get(option) == default and hasattr(self.loader, option)

    def __getattr__(self, name: str) -> Any:
        if name == "__dataset":  # Lightning's note of a loader's `dataset` argument.
            return self.dataset
        if name == "num_workers":
            accelerate.refuse_rebuilding(sys._getframe(1))
        if name != "multiprocessing_context" and not self._is_the_loaders(name):
            raise AttributeError(f"'CudaPrefetcher' object has no attribute {name!r}")
        if name in lightning.LOADER_ARGUMENTS and self._defaults is not None and not hasattr(self.loader, name):
            return getattr(self._defaults, name)
        return getattr(self.loader, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "loader" or (name in Options.__dataclass_fields__ and not self._shows_the_loaders(name)):
            raise AttributeError(f"{name} is fixed when a CudaPrefetcher is made; make another")
        if name == "dataset" and "loader" in vars(self):
            self.loader.dataset = value
        # A subclass's new attributes are its own, and so are those that the loader has no room for.
        elif self._is_the_loaders(name) and (
            hasattr(self.loader, name) or (type(self) is CudaPrefetcher and hasattr(self.loader, "__dict__"))
        ):
            setattr(self.loader, name, value)
            return
        object.__setattr__(self, name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the same settings and position, and none of the processes or memory."""
        return {"loader": self.loader, "options": vars(self._options), "state": self._engine.state_dict()}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        CudaPrefetcher.__init__(self, saved["loader"], **saved["options"])
        if saved["options"]["seed"] is not None:
            self.load_state_dict(saved["state"])


_DEFAULTS = dict(CudaPrefetcher.__init__.__kwdefaults__ or {})


class _Option:
    """The wrapper's dict keeps the option itself, for Lightning."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: CudaPrefetcher | None, owner: type | None = None) -> Any:
        if wrapper is None or self._name not in vars(wrapper):
            raise AttributeError(self._name)
        return (
            getattr(wrapper.loader, self._name) if wrapper._shows_the_loaders(self._name) else vars(wrapper)[self._name]
        )

    def __set__(self, wrapper: CudaPrefetcher, value: Any) -> None:
        setattr(wrapper.loader, self._name, value)


for _name in Options.__dataclass_fields__.keys() - {"device"}:
    setattr(CudaPrefetcher, _name, _Option(_name))


def _prepare(prepare: Callable[..., Any], dataloader: Any, *arguments: Any, **named: Any) -> Any:
    """Accelerate prepares the wrapped loader, and we wrap the result."""
    if not isinstance(dataloader, CudaPrefetcher):
        return prepare(dataloader, *arguments, **named)
    if not is_data_loader(dataloader.loader):
        raise TypeError("Accelerate can shard only a DataLoader; leave this CudaPrefetcher out of prepare()")
    prepared = CudaPrefetcher(prepare(dataloader.loader, *arguments, **named), **vars(dataloader._options))
    if dataloader._options.seed is not None and dataloader._engine.policy.position.upcoming() != (0, 0):
        prepared.load_state_dict(dataloader.state_dict())
    return prepared


def _skip_first_batches(skip: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    if not isinstance(dataloader, CudaPrefetcher):
        return skip(dataloader, num_batches)
    if dataloader._options.seed is None:
        return CudaPrefetcher(skip(dataloader.loader, num_batches), **vars(dataloader._options))
    # The order is the engine's own, so the same engine starts its epoch later.
    later = object.__new__(type(dataloader))
    vars(later).update(vars(dataloader), _skipped=dataloader._skipped + num_batches)
    return later
