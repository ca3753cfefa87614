import multiprocessing
import os

# Tests run side by side, and torch's threads would spin while they wait for a core.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import simulated_gpu
import torch
from helpers import failed_checks, photo, write_folder

if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    simulated_gpu.prepare()
# The tests' datasets are closures, which Python 3.14's default could not send.
multiprocessing.set_start_method("fork", force=True)
HAS_GPU = torch.cuda.is_available()


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu(reason): needs what the simulated GPU lacks, and is skipped there")
    config.addinivalue_line("markers", "fails_a_check: makes a shortcut's check on first use fail, on purpose")
    config.addinivalue_line("filterwarnings", "error:cuda-prefetch.*Triton cannot run")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.cuda)
        if not HAS_GPU and (marker := item.get_closest_marker("real_gpu")):
            item.add_marker(pytest.mark.skip(reason=f"needs a real GPU: {marker.args[0]}"))


@pytest.fixture(autouse=True)
def _simulate_for_cuda_tests(request):
    if HAS_GPU or not request.node.get_closest_marker("cuda"):
        yield
        return
    with simulated_gpu.running():
        yield


@pytest.fixture(autouse=True)
def _no_check_fails(request):
    """The ordinary way gives the same pixels, so a test that ignores warnings would pass even with wrong kernels."""
    with failed_checks() as found:
        yield
    assert bool(found.value) == bool(request.node.get_closest_marker("fails_a_check")), found.value.decode()


@pytest.fixture
def gpu():
    """The simulated GPU's counts and settings, for what a real one cannot show."""
    if HAS_GPU:
        pytest.skip("looks inside the simulated GPU; run it with CUDA_VISIBLE_DEVICES=")
    return simulated_gpu.gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """An ImageFolder of 24 small JPEGs."""
    return write_folder(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """An ImageFolder of 12 JPEGs of ImageNet's size, for which recording always pays."""
    root = tmp_path_factory.mktemp("photos")
    for number in range(12):
        (root / f"class{number % 3}").mkdir(exist_ok=True)
        photo(375 - number, 500, number).save(root / f"class{number % 3}" / f"{number}.jpg")
    return root
