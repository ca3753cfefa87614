"""The C++ extensions. Everything else about the package is in pyproject.toml.

Each is optional: one that does not compile is left out, and docs/install.md says what happens without it.
"""

from pathlib import Path

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup


def extension(name: str, *headers: str, libraries: tuple[str, ...] = (), flags: tuple[str, ...] = ()):
    return Pybind11Extension(
        f"prefetch._{name}",
        [f"csrc/{name}_module.cpp"],
        depends=sorted(str(path) for pattern in headers for path in Path("csrc").glob(pattern)),
        libraries=list(libraries),
        extra_compile_args=list(flags),
        cxx_std=17,
        optional=True,
    )


extensions = [
    extension("core", "mapping.h", "permutation.h", "ring.h", libraries=("dl", "pthread"), flags=("-O3", "-pthread")),
    extension("jpeg", "jpeg*.h", libraries=("jpeg",)),
]
if Path("csrc/scan_module.cpp").exists():
    extensions.append(extension("scan", "scan*.h", flags=("-O3",)))

setup(ext_modules=extensions)
