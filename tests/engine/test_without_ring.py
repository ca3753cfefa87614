"""An install without the C++ extension. .ci/installs also runs this file in a real one."""

import pytest
import torch
from helpers import Draws, Stream, assert_matches_unwrapped
from torch.utils.data import DataLoader, TensorDataset

from prefetch import ArrayDataset, CudaPrefetcher, Generated, _native

pytestmark = pytest.mark.filterwarnings("ignore:.*without its C\\+\\+ extension")


@pytest.fixture(autouse=True)
def no_ring(monkeypatch):
    monkeypatch.setattr(_native, "_EXTENSION", "prefetch._not_built")
    for remembered in (_native.has_ring, _native._say_once):
        remembered.cache_clear()
    yield
    _native.has_ring.cache_clear()


@pytest.mark.parametrize("dataset", [Draws(), Stream(), TensorDataset(torch.arange(9)), ArrayDataset(x=torch.ones(9))])
def test_the_stock_loader_is_iterated(dataset, device):
    plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 4, num_workers=1), device)
    assert "without its C++ extension" in str(plan)


def test_it_says_so_once():
    with pytest.warns(UserWarning, match="iterated as it is") as caught:
        for _ in range(2):
            list(CudaPrefetcher(DataLoader(range(4))))
    assert len(caught) == 1


def test_batch_transform_dtype_and_the_report_work(device):
    plain = DataLoader([torch.ones(3, 2, 2)] * 4, 2)
    loader = CudaPrefetcher(plain, device, batch_transform=lambda batch: 2 * batch, dtype=torch.float16)
    assert [(batch.dtype, batch.device.type, batch.sum().item()) for batch in loader] == [
        (torch.float16, device, 48)
    ] * 2
    assert loader.report().batches == 2


def test_generated_batches_need_no_ring(device):
    def run():
        made = Generated(lambda generator: torch.rand(2, generator=generator, device=generator.device), 3)
        return torch.stack(list(CudaPrefetcher(made, device, seed=0)))

    assert torch.equal(run(), run())


@pytest.mark.parametrize(
    "option", [{"offload": True}, {"seed": 0}, {"cache": "host"}, {"on_error": "replace"}, {"augment": abs}]
)
def test_an_option_that_needs_the_ring_is_refused_with_the_reason(option):
    with pytest.raises(ValueError, match=rf"{next(iter(option))}=.* cannot be used: .*C\+\+ extension"):
        CudaPrefetcher(DataLoader(range(4)), **option)
