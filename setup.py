"""The C++ extensions. Everything else about the package is in pyproject.toml.

Each is optional: one that does not compile is left out, and docs/install.md says what happens without it.
With PREFETCH_REQUIRE_EXTENSIONS=1 that is an error, as it must be for a wheel that others will install.
"""

import os
import subprocess
import sys
from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup


def own_libjpeg() -> tuple[str, ...]:
    """Linker flags that bind us to the libjpeg that we are built with.

    torchvision 0.19 brings an older one of the same name, which the loader would otherwise give us. A wheel's own
    copy gets a name of its own, and so do conda's.
    """
    if (
        os.environ.get("PREFETCH_FOR_WHEEL")
        or os.environ.get("LDFLAGS")
        or any(Path(sys.base_prefix).glob("lib/libjpeg*"))
    ):
        return ()
    path = Path(subprocess.getoutput(f"{os.environ.get('CXX', 'c++')} -print-file-name=libjpeg.so.62"))
    return (f"-Wl,--auxiliary={os.path.normpath(path)}",) if path.is_absolute() and path.exists() else ()


def extension(
    name: str,
    *headers: str,
    libraries: tuple[str, ...] = (),
    flags: tuple[str, ...] = (),
    linking: tuple[str, ...] = (),
):
    return Pybind11Extension(
        f"prefetch._{name}",
        [f"csrc/{name}_module.cpp"],
        depends=sorted(str(path) for pattern in headers for path in Path("csrc").glob(pattern)),
        libraries=list(libraries),
        extra_compile_args=["-O3", *flags],
        extra_link_args=list(linking),
        cxx_std=17,
        optional=os.environ.get("PREFETCH_REQUIRE_EXTENSIONS") != "1",
    )


extensions = [
    extension(
        "core",
        *("fetcher.h", "mapping.h", "objects.h", "opens.h", "permutation.h", "ring.h", "seal.h"),
        libraries=("dl", "pthread"),
        flags=("-pthread",),
    ),
    extension("jpeg", "jpeg*.h", libraries=("jpeg",), linking=own_libjpeg()),
    extension("scan", "scan*.h"),
    # A fused multiply-add rounds once where Pillow rounds twice. Without traps, loops with choices vectorise.
    extension("pixels", "pixels/*.h", flags=("-ffp-contract=off", "-fno-trapping-math")),
]

# The ring needs Linux, and the other extensions serve only loaders that have one.
setup(ext_modules=extensions if sys.platform == "linux" else [], options={"build_ext": {"parallel": len(extensions)}})
