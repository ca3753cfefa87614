"""The two C++ extensions. Everything else about the package is in pyproject.toml."""

from pybind11.setup_helpers import Pybind11Extension
from setuptools import setup

setup(
    ext_modules=[
        Pybind11Extension(
            "prefetch._core",
            ["csrc/core_module.cpp"],
            depends=["csrc/mapping.h", "csrc/permutation.h", "csrc/ring.h"],
            libraries=["dl"],
            extra_compile_args=["-O3", "-pthread"],
            extra_link_args=["-pthread"],
            cxx_std=17,
        ),
        # Without libjpeg-turbo's headers this one is left out, and Pillow decodes.
        Pybind11Extension(
            "prefetch._jpeg",
            ["csrc/jpeg_module.cpp"],
            depends=["csrc/jpeg.h"],
            libraries=["jpeg"],
            cxx_std=17,
            optional=True,
        ),
    ]
)
