"""One line around a DataLoader: the same batches, sooner, augmented on the GPU.

The names here are the whole public interface. Every module below is private.
"""

from . import _moved
from ._errors import ImageDecodeError
from ._options import Cache
from ._version import __version__ as __version__
from .datasets.arrays import ArrayDataset
from .datasets.generated import Generated
from .datasets.sharded import Sharded
from .prefetcher import CudaPrefetcher
from .tools.compare import compare
from .tools.diagnose import diagnose
from .tools.preview import preview

__all__ = [
    "ArrayDataset",
    "Cache",
    "CudaPrefetcher",
    "Generated",
    "ImageDecodeError",
    "Sharded",
    "compare",
    "diagnose",
    "preview",
]

_moved.keep_old_names()
for _public in (ArrayDataset, Cache, CudaPrefetcher, Generated, Sharded):
    _public.__module__ = __name__  # Pickles then name no private module.
