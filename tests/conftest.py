import pytest
import torch
from helpers import write_folder


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("cuda"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """An ImageFolder of 24 small JPEGs."""
    return write_folder(tmp_path_factory.mktemp("images"))
