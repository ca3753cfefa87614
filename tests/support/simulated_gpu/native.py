"""Builds the C++ in machine/, once for each version of it, and keeps it in Triton's cache."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

_SOURCES = Path(__file__).with_name("machine")
# A fused multiply-add would round once where the kernel rounds twice.
_FLAGS = "-std=c++20 -shared -fPIC -O3 -march=native -fwrapv -ffp-contract=off -fno-trapping-math -fno-math-errno"


@functools.cache
def library(source, name):
    from triton.runtime.cache import get_cache_manager

    target = subprocess.check_output(["c++", "-march=native", "-dM", "-E", "-x", "c++", "/dev/null"])
    texts = [path.read_bytes() for path in sorted(_SOURCES.iterdir())]
    cache = get_cache_manager(hashlib.sha256(b"".join([_FLAGS.encode(), target, *texts])).hexdigest())
    if cache.get_file(name) is None:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, name)
            subprocess.run(["c++", *_FLAGS.split(), f"-Wl,-soname,{name}", _SOURCES / source, "-o", built], check=True)
            cache.put(built.read_bytes(), name)
    return ctypes.CDLL(cache.get_file(name))
