"""What the tensors that stand in for others share: images/'s lazy ones, and transport/'s that seem to be on the CPU.

Each answers for its shape and dtype, and turns into the ordinary tensor when other code wants its values.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torchvision import tv_tensors

from . import _torch_private as private

CPU = torch.device("cpu")
KINDS = (torch.Tensor, tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)

METADATA = {
    *(getattr(torch.Tensor, name) for name in ("dim", "size", "numel", "nelement", "element_size", "__len__")),
    *(torch.Tensor.is_floating_point, torch.is_floating_point, torch.Tensor.is_complex, torch.numel),
    *(
        getattr(torch.Tensor, name).__get__
        for name in (
            *("layout", "requires_grad", "grad_fn", "is_leaf", "itemsize", "nbytes", "is_cpu", "is_cuda"),
            *("is_meta", "is_mkldnn", "is_nested", "is_quantized", "is_sparse"),
        )
    ),
}


class _LikeTheRealClass(type(torch.Tensor)):  # type: ignore[misc]
    """torchvision looks `fill=` and `dtype=` up by an input's exact class, and so may the user's code."""

    def __hash__(cls) -> int:
        return hash(cls.__bases__[-1])

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.__bases__[-1]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[-1](*map(cls._for_constructor, args), **kwargs)


def classes_for(base: type, make_real: Callable[[Any], Any], module: str | None = None) -> dict[type, Any]:
    """A subclass of `base` for each of the real classes. `make_real` gets each argument of a constructor."""

    def class_for(kind: type) -> type:
        # tv_tensors.wrap(pixels, like=stand_in) calls `wrap`, or as_subclass in older versions.
        def wrap(tensor: torch.Tensor, like: Any, **kwargs: Any) -> Any:
            return tensor.as_subclass(kind)

        members = {"wrap": staticmethod(wrap), "_for_constructor": staticmethod(make_real)}
        return _LikeTheRealClass(kind.__name__, (base, kind), {**members, "__module__": module or kind.__module__})

    return {kind: class_for(kind) for kind in KINDS}


def without_values(kind: type, shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Any:
    tensor = private.tensor_without_data(kind, shape, strides, dtype=dtype, device=CPU)
    private.refuse_data_pointer(tensor)  # C++ code that we cannot catch then raises, and does not crash.
    return tensor


def become(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """The same object, as an ordinary tensor with the value's memory."""
    with private.without_subclass_functions():
        private.swap_tensor_impl(tensor, value.detach())
    tensor.__class__ = type(tensor).__bases__[-1]


def call_on_values(
    func: Any, args: Sequence[Any], kwargs: dict[str, Any], base: type, value_of: Callable[[Any], torch.Tensor]
) -> Any:
    """The call, with each instance of `base` replaced."""
    found = []

    def replaced(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return value_of(tensor)

    args, kwargs = private.tree_map_only(base, replaced, (args, kwargs))
    if found:
        return func(*args, **kwargs)
    # One inside a container that the walk above does not know is caught again at dispatch.
    with private.without_subclass_functions():
        return func(*args, **kwargs)
