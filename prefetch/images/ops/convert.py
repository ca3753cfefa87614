"""Changes of form, and elementwise functions. They cost no pass: the last resample looks the levels up."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from ..model.closeness import JUMP, TIES
from ..model.levels import DTYPES, LARGEST_INTEGER
from ..model.recorded import PIL, TENSOR, RecordedImage, TooInexact, Unsupported
from ..model.unhooked import unhooked
from ..model.view import View

Elementwise = Callable[[torch.Tensor], torch.Tensor]


def elementwise(recorded: RecordedImage, key: Hashable | None, function: Elementwise) -> RecordedImage:
    """Any function of each pixel's own value and channel. See Levels.then for the key."""

    def apply(values: torch.Tensor) -> torch.Tensor:
        return unhooked(lambda: function(values)).as_subclass(torch.Tensor)

    levels = recorded.levels.then(key, apply)
    table = levels.table
    if levels.dtype not in DTYPES or table.requires_grad or not table.is_cpu:
        raise Unsupported(f"makes {levels.dtype} pixels, or ones that need a gradient; do it in batch_transform=")
    if table.shape not in ((recorded.channels, 1, 256), (3, 1, 256)):
        raise Unsupported("changes the image's shape; give one number, or one a channel")
    if levels.dtype == torch.int64 and abs(levels.values).max() >= LARGEST_INTEGER:
        raise Unsupported("makes integers of more than 53 bits")
    if recorded.in_floats and not recorded.levels.keeps_fractions(key, apply):
        raise TooInexact("is not linear, and follows a step that mixes float pixels; put it before ToTensor or ToDtype")
    if not recorded.exact and levels.has_jump and not recorded.levels.has_jump:
        recorded = recorded.after_op(TIES, JUMP)
    steps, erasures = recorded.steps, recorded.erasures
    if recorded.has_value_padding:
        view: View = steps[-1]  # type: ignore[assignment]
        fill = torch.tensor(view.fill[: recorded.channels], dtype=torch.float64, device="cpu")
        fill = apply(fill.to(recorded.levels.dtype).view(-1, 1, 1)).flatten().expand(3)
        steps = (*steps[:-1], view._replace(fill=tuple(fill.double().tolist())))
    if erasures:
        erasures = tuple(part._replace(values=apply(part.values.clone())) for part in erasures)
    return recorded._replace(channels=len(table), steps=steps, levels=levels, erasures=erasures)


def _hashable(value: Any) -> Hashable:
    if hasattr(value, "tolist"):
        if len(value.reshape(-1)) > 3 or any(side > 1 for side in value.shape[1:]):
            raise Unsupported("has a mean or std for each pixel; do it in batch_transform=")
        return value.dtype, _hashable(value.tolist())
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) is float else _hashable(item) for item in value])
    return value


def pointwise(recorded: RecordedImage, *args: Any, **kwargs: Any) -> RecordedImage:
    """The last call itself, which must be elementwise."""
    if recorded.form == PIL:
        raise Unsupported("needs a tensor; put ToTensor before it")
    call = recorded.calls[-1]
    return elementwise(
        recorded, (call.function, _hashable(call.args), *call.kwargs, _hashable([*call.kwargs.values()])), call.__call__
    )


def point(recorded: RecordedImage, lut: Sequence[float]) -> RecordedImage:
    """Pillow's Image.point, with a list."""
    if len(lut) != 256 * recorded.channels:
        raise Unsupported("has a table of the wrong length")
    table = torch.tensor([round(value) for value in lut], device="cpu").clamp(0, 255).byte().view(-1, 256)
    return elementwise(recorded, None, lambda image: table.gather(1, image.flatten(1).long()).view(image.shape))


def grayscale_to_rgb(recorded: RecordedImage) -> RecordedImage:
    if recorded.channels == 3:
        return recorded
    return elementwise(recorded, "three channels", lambda image: image.repeat(3, 1, 1))


def pil_to_tensor(recorded: RecordedImage) -> RecordedImage:
    if recorded.form != PIL:
        raise Unsupported("needs a PIL image")
    return recorded._replace(form=TENSOR)


def to_tensor(recorded: RecordedImage) -> RecordedImage:
    dtype = torch.get_default_dtype()
    return elementwise(pil_to_tensor(recorded), dtype, lambda levels: levels.to(dtype).div(255))


def to_pil_image(recorded: RecordedImage, mode: str | None = None) -> RecordedImage:
    if recorded.form == PIL or mode not in (None, "RGB" if recorded.channels == 3 else "L"):
        raise Unsupported("makes an image that is neither RGB nor grey")
    if recorded.levels.dtype in (torch.float32, torch.float64):
        # NumPy's cast, as in torchvision. It wraps values that are out of range, and torch's need not.
        recorded = elementwise(
            recorded, "to PIL", lambda image: torch.from_numpy((image.numpy() * 255).astype("uint8"))
        )
    if recorded.levels.dtype != torch.uint8:
        raise Unsupported(f"takes {recorded.levels.dtype} pixels; give it uint8 or float32")
    return recorded._replace(form=PIL)
