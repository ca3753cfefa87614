"""Offload: a worker records what the transforms would do, and a back end does it for the whole batch.

The rest of the package uses these names and no others. docs/architecture.md follows a photo through the folders.
"""

from .explain.words import Transforms, decoder_of, held_back, offloaded, reasons, transform_rows, why_nothing_moves
from .loading import ImageLoading
from .model.payload import Waits
from .packing import is_recorded, pack_images
from .record.torchvision.datasets import why_not_cacheable
from .run.plan import Output
from .run.program import ImageWork
from .run.runner import ImageRunner
from .run.style import image_places, restyled, takes_images_only
from .run.tolerance import Bounds
from .setup import ImageSetup
from .sources.cache.owner import ImageCache

__all__ = [
    "Bounds",
    "ImageCache",
    "ImageLoading",
    "ImageRunner",
    "ImageSetup",
    "ImageWork",
    "Output",
    "Transforms",
    "Waits",
    "decoder_of",
    "held_back",
    "image_places",
    "is_recorded",
    "offloaded",
    "pack_images",
    "reasons",
    "restyled",
    "takes_images_only",
    "transform_rows",
    "why_not_cacheable",
    "why_nothing_moves",
]
