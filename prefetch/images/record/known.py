"""Which transforms can be recorded, and how each is driven."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2
from torchvision.transforms._presets import ImageClassification
from torchvision.transforms.v2._transform import _RandomApplyTransform

from ..._torch_private import has_call_hooks
from ..ops.convert import to_pure_tensor
from . import active, known_timm
from .stand_ins import recorded_of
from .tracing import Amended, recording, traced

Driver = Callable[[Any, Any], Any]  # (transform, image) -> image

_IN_BOTH_VERSIONS = (
    *("CenterCrop", "Pad", "RandomCrop", "RandomHorizontalFlip", "RandomResizedCrop", "RandomVerticalFlip"),
    *("Resize", "RandomAffine", "RandomPerspective", "RandomRotation", "ColorJitter", "GaussianBlur"),
    *("Grayscale", "RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomGrayscale"),
    *("RandomInvert", "RandomPosterize", "RandomSolarize", "RandomErasing", "ConvertImageDtype"),
    *("Normalize", "PILToTensor", "ToTensor"),
)
_POLICIES = ("AutoAugment", "RandAugment", "TrivialAugmentWide")
_CONTAINERS = ("RandomApply", "RandomChoice", "RandomOrder")

# A subclass may choose other parameters. If it overrides anything else, it may do other pixel work.
_MAY_OVERRIDE = {"__init__", "__repr__", "__str__", "extra_repr", "get_params", "make_params"}


def _entry(kind: type) -> Any:
    return kind.forward if issubclass(kind, torch.nn.Module) else kind.__call__


def _direct(functional: Any, image: Any, *args: Any, **kwargs: Any) -> Any:
    return functional(image, *args, **kwargs)


def _v2(method: Callable[..., Any]) -> Driver:
    """What Transform.forward does, for one image and without the cost of flattening it."""

    def drive(transform: Any, image: Any) -> Any:
        if recorded_of(image) is None:
            return transform(image)
        transform.check_inputs([image])
        if isinstance(transform, _RandomApplyTransform) and torch.rand(1).item() >= _as_float32(transform.p):
            return image
        kinds = transform._transformed_types
        if kinds is not v2.Transform._transformed_types and not transform._needs_transform_list([image])[0]:
            return image
        return method(Amended(transform, _call_kernel=_direct), image, transform.make_params([image]))

    return drive


@functools.lru_cache(maxsize=64)
def _as_float32(number: float) -> float:
    return torch.tensor(number, dtype=torch.get_default_dtype(), device="cpu").item()


def _v2_policy(transform: Any, image: Any) -> Any:
    apply = functools.partial(traced(type(transform)._apply_image_or_video_transform), transform)
    return type(transform).forward(Amended(transform, _apply_image_or_video_transform=apply), image)


def _container(transform: Any, image: Any) -> Any:
    children = [functools.partial(active.recorder().run, child) for child in transform.transforms]
    return _entry(type(transform))(Amended(transform, transforms=children), image)


def compose(transform: Any, image: Any) -> Any:
    run = active.recorder().run
    for child in transform.transforms:
        image = run(child, image)
    return image


def _identity(transform: Any, image: Any) -> Any:
    return image


_to_pure_tensor = recording(to_pure_tensor, torch.Tensor.as_subclass)

_DRIVERS: dict[type, Driver] = {
    **{getattr(v1, name): traced(_entry(getattr(v1, name))) for name in _IN_BOTH_VERSIONS + _POLICIES},
    **{
        getattr(v2, name): _v2(traced(getattr(v2, name).transform))
        for name in (*_IN_BOTH_VERSIONS, "ToDtype", "ToImage")
    },
    **{getattr(v2, name): _v2_policy for name in _POLICIES},
    **{getattr(version, name): _container for name in _CONTAINERS for version in (v1, v2)},
    v1.Compose: compose,
    v2.Compose: compose,
    v2.ToPureTensor: _v2(lambda transform, image, parameters: _to_pure_tensor(image, torch.Tensor)),
    v2.Identity: _identity,
    torch.nn.Identity: _identity,
    ImageClassification: traced(ImageClassification.forward),
}


@functools.lru_cache(maxsize=512)
def _driver_of_class(kind: type) -> Driver | str:
    for base in kind.__mro__:
        driver = _DRIVERS.get(base) or known_timm.driver_of_class(base)
        if driver is not None:
            own = {name for added in kind.__mro__ if added not in base.__mro__ for name in vars(added)}
            changed = [name for name in sorted(own - _MAY_OVERRIDE) if callable(getattr(base, name, None))]
            if changed:
                return f"overrides {base.__name__}.{changed[0]}; use {base.__name__} itself, or move it first"
            return driver
    return "is not a transform that the device knows; use torchvision's own, or move it first"


def driver_of(transform: Any) -> Driver | str:
    """The transform's driver, or a reason that completes "<transform> ..."."""
    driver = _driver_of_class(transform.__class__)
    if isinstance(driver, str):
        return driver
    settings = vars(transform)
    if "forward" in settings or "transform" in settings:
        return "has had a method replaced; move it first"
    if isinstance(transform, torch.nn.Module) and has_call_hooks(transform):
        return "has a forward hook; remove the hook"
    # torchvision looks these up by the image's exact type, which a stand-in does not have.
    if isinstance(settings.get("fill"), dict) or isinstance(settings.get("dtype"), dict):
        return "has a dict of fills or dtypes; give a single one"
    return driver


def driver_of_hooked(transform: Any) -> Driver:
    """For a hooked method, which runs only if the subclass, if any, has chosen to call it."""
    return _DRIVERS[v1.ToTensor if isinstance(transform, v1.ToTensor) else ImageClassification]


def is_container(driver: Driver) -> bool:
    return driver is compose or driver is _container


def is_wholly_known(transform: Any) -> bool:
    driver = driver_of(transform)
    if isinstance(driver, str):
        return False
    return not is_container(driver) or all(map(is_wholly_known, transform.transforms))
