"""Builds and runs the C++ programs in native/."""

import os
import platform
import subprocess

from helpers import ROOT, SUPPORT

ADDRESS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
FUZZ_COUNT = int(os.environ.get("FUZZ_COUNT", 20_000))


def build_and_run(tmp_path, name, flags, *arguments):
    program = tmp_path / name
    source = SUPPORT / "native" / f"{name}.cpp"
    compiler = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-g", "-Wall", "-Werror", "-pthread"]
    subprocess.run([*compiler, "-I", ROOT / "csrc", source, "-o", program, "-ldl", *flags], check=True)
    # The sanitizers of older compilers cannot start under newer kernels' address randomisation.
    fixed = ["setarch", platform.machine(), "-R"]
    if subprocess.run([*fixed, "true"], capture_output=True).returncode:
        fixed = []
    result = subprocess.run([*fixed, program, *map(str, arguments)], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    print(result.stdout)
    return [int(word) for word in result.stdout.split() if word.isdigit()]
