"""Plants bugs in a copy of the checkout, one at a time, and says which test catches each.

The exit status is 1 if one slips through. Bugs in csrc/ need what building needs: pip install setuptools pybind11.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# The tests of images and streams. Each bug names the file to try first, which only saves time.
NET = "kernels thresholds layouts floats gpu_decode scan_kernels script_streams device_cache cache decode ops"
NET += " native_backend opencv_ops masks whole_programs"


class Bug(NamedTuple):
    file: str  # Under prefetch/images/, unless it starts with a slash.
    right: str
    wrong: str
    first: str


BUGS = {
    "a resize is wrong past pixel 32": Bug(
        "ops/weights.py", "+ (u.to(tl.float64) + 0.5) * scale", "+ (u + tl.where(u > 32, 0.51, 0.5)) * scale", "kernels"
    ),
    "a resize stops antialiasing past 3x": Bug(
        "ops/weights.py", "tl.maximum(scale, 1.0)", "tl.minimum(tl.maximum(scale, 1.0), 3.0)", "kernels"
    ),
    "contrast takes the mean of its last block": Bug(
        "ops/tone.py", "sums += tl.where", "sums = 0 * sums + tl.where", "kernels"
    ),
    "equalize counts the overhang": Bug(
        "ops/tone.py", "start - area, 0)", "tl.minimum(start - area, 4000), 0)", "kernels"
    ),
    "autocontrast misses the last pixel": Bug("ops/tone.py", "area - 1)", "tl.maximum(area - 2, 0))", "kernels"),
    "torch's weight bits come from one block": Bug(
        "ops/weights.py", "BLOCK), resized - 1)", "BLOCK), tl.minimum(resized - 1, 1))", "kernels"
    ),
    "a blur repeats the edge": Bug("ops/kernels/common.py", "tl.abs(position))", "tl.maximum(position, 0))", "kernels"),
    "a row lacks its last program": Bug(
        "ops/op.py",
        "-(-table[:, self.sides].prod(1).astype(np.int64) //",
        "-((1 - table[:, self.sides].prod(1).astype(np.int64).clip(2)) //",
        "kernels",
    ),
    "floats are rounded to 16ths of a level": Bug(
        "ops/kernels/common.py",
        "tl.store(at + 1, green, live)",
        "tl.store(at + 1, tl.floor(green * 16 + 0.5) / 16, live)",
        "floats",
    ),
    "version 2 blends as version 1 does": Bug(
        "ops/kernels/common.py", "tl.fma(base, rest, level * share)", "base * rest + level * share", "kernels"
    ),
    "a warp finds positions in float32": Bug(
        "ops/homography.py", "    top, t_y = _split(y)", "    top, t_y = _split(y.to(tl.float32).to(tl.float64))", "ops"
    ),
    "OpenCV's resize clips a column early": Bug(
        "ops/opencv/resize.py",
        "tl.where((left >= 0) & (left < columns - 1)",
        "tl.where((left >= 0) & (left < 300)",
        "opencv_ops",
    ),
    "an IDCT constant is one off": Bug("sources/gpu_jpeg/idct.py", "* 2446", "* 2447", "scan_kernels"),
    "DC sums stop at a program's edge": Bug(
        "sources/gpu_jpeg/huffman.py",
        "wanted &= lane > head",
        "wanted &= (lane > head) & (lane - head < 64)",
        "scan_kernels",
    ),
    "only the first flagged image is made again": Bug(
        "sources/gpu_jpeg/decoder.py", "zip(again, scans)", "zip(again, scans[:1])", "gpu_decode"
    ),
    "the canvas stops antialiasing past 8x": Bug(
        "/csrc/pixels/taps.h", "std::max(scale, 1.0)", "std::clamp(scale, 1.0, 8.0)", "thresholds"
    ),
    "the canvas keeps a bit too few for torch": Bug("/csrc/pixels/taps.h", ">= 1 << 15", ">= 1 << 14", "thresholds"),
    "a JPEG window has no margin": Bug("/csrc/jpeg.h", "kMargin = 4", "kMargin = 0", "decode"),
    "only short periods count as flat": Bug("/csrc/scan.h", "kLongestPeriod = 80", "kLongestPeriod = 5", "gpu_decode"),
    "planes are taken for interleaved": Bug("run/plan.py", " and image_shape == tensor.shape[-3:]", "", "layouts"),
    "the cast comes before MixUp": Bug("run/plan.py", "tensor.mixes or ", "", "native_backend"),
    "float64 is narrowed in one step": Bug("run/plan.py", " or tensor.dtype == torch.float64", "", "layouts"),
    "a shrunk photo is cropped twice": Bug(
        "model/view.py", "self.origin - first, self.step", "self.origin, self.step", "thresholds"
    ),
    "a window lacks the filter's reach": Bug(
        "model/view.py", "max(scale, 1) + 1", "min(max(scale, 1), 4) + 1", "thresholds"
    ),
    "a cached batch ignores padding values": Bug(
        "model/view.py",
        "self.method, down_first, self.padding,",
        "self.method, down_first, self.padding % VALUE,",
        "cache",
    ),
    "a cached batch is rounded": Bug("run/program.py", "batch.first.in_floats", "False", "floats"),
    "the device cache forgets the gaps": Bug(
        "sources/cache/device.py", "(offset - runs[-1][1] if joins else 0)", "0", "device_cache"
    ),
    "the host cache sends the wrong rows": Bug(
        "sources/cache/images.py", "(top * widths + left) * 3", "(top.clip(0, 99) * widths + left) * 3", "cache"
    ),
    "a kept result is changed in place": Bug("run/stock.py", "and call.name not in _CROPS:", "and False:", "costs"),
    "views forget where a shared resize starts": Bug("model/view.py", "Axis(first - start, 1,", "Axis(0, 1,", "costs"),
    "a lighter image loses its later steps": Bug(
        "run/originals.py", "*later.steps[count:])", "*later.steps[count + 1 :])", "costs"
    ),
    "old batches are not recorded on a new stream": Bug(
        "/prefetch/transport/script_streams.py",
        "in list(self._delivered)",
        "in list(self._delivered)[:2]",
        "script_streams",
    ),
}


def catcher(bug: Bug, copy: Path) -> str:
    """The first test that fails, or ""."""
    path = copy / (bug.file[1:] if bug.file.startswith("/") else f"prefetch/images/{bug.file}")
    source = path.read_text()
    if source.count(bug.right) != 1:
        sys.exit(f"{bug.file} has {source.count(bug.right)} of {bug.right!r}, so this list needs mending")
    path.write_text(source.replace(bug.right, bug.wrong))
    if path.suffix == ".h":
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(
            build, cwd=copy, env={**os.environ, "PREFETCH_REQUIRE_EXTENSIONS": "1"}, check=True, capture_output=True
        )
    files = [next(copy.glob(f"tests/**/test_{name}.py")) for name in dict.fromkeys([bug.first, *NET.split()])]
    command = [sys.executable, "-m", "pytest", "-x", "-q", "--tb=line", *files]
    result = subprocess.run(command, cwd=copy, capture_output=True, text=True)
    if result.returncode > 1 or "CompilationError" in result.stdout:
        sys.exit(f"The tests did not run:\n{result.stdout}{result.stderr}")
    return next(iter(re.findall(r"^(?:FAILED|ERROR) tests/(.*?)(?: - |$)", result.stdout, re.M)), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="plant only the bugs whose names have one of these")
    words, slipped = parser.parse_args().words, 0
    for name, bug in BUGS.items():
        if not words or any(word in name for word in words):
            with tempfile.TemporaryDirectory() as folder:
                copy = shutil.copytree(ROOT, Path(folder, "copy"), ignore=shutil.ignore_patterns(".*"))
                test = catcher(bug, copy)
            slipped += not test
            print(f"{name}: {test or 'SLIPPED THROUGH'}", flush=True)
    sys.exit(bool(slipped))


if __name__ == "__main__":
    main()
