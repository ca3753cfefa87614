"""One line around a DataLoader: the same batches, sooner, augmented on the GPU.

The names here are the whole public interface. Every module below is private.
"""

from ._errors import ImageDecodeError
from ._options import Cache
from .diagnostics.diagnose import diagnose
from .diagnostics.preview import preview
from .prefetcher import CudaPrefetcher
from .sources.arrays import ArrayDataset
from .sources.generated import Generated
from .sources.sharded import Sharded

__all__ = ["ArrayDataset", "Cache", "CudaPrefetcher", "Generated", "ImageDecodeError", "Sharded", "diagnose", "preview"]
