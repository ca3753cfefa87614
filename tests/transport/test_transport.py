"""Every kind of tensor crosses as the stock loader gives it, and next() never waits for the caller's step."""

import warnings

import numpy as np
import pytest
import torch
from helpers import MEAN, STD, Pictures, assert_same, epochs_of
from torch.utils.data import DataLoader
from torchvision import transforms, tv_tensors
from torchvision.transforms import v2

from prefetch import CudaPrefetcher, Generated
from prefetch.images.run.runner import ImageRunner

SECOND = 2_000_000_000  # In cycles, roughly.
RECIPE = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])

pytestmark = pytest.mark.filterwarnings("ignore:.*(prototype|beta|deprecated|invariant)")

KINDS = {
    "dense": lambda: torch.eye(3),
    "requires_grad": lambda: torch.eye(3).requires_grad_(),
    "expanded": lambda: torch.ones(3, requires_grad=True).expand(3, 3).detach().requires_grad_(),
    "sparse": lambda: torch.eye(3).to_sparse(),
    "csr": lambda: torch.eye(3).to_sparse_csr(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)]),
    "jagged": lambda: torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    "quantized": lambda: torch.quantize_per_tensor(torch.eye(3), 0.5, 1, torch.quint8),
}


def values_of(tensor):
    if tensor.is_nested:
        return tensor.values() + 0
    return tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense() + 0


def waits_for_the_step(loader):
    batches = iter(loader)
    for _ in range(6):
        next(batches)
    torch.cuda.synchronize()
    torch.cuda._sleep(3 * SECOND)
    step = torch.cuda.current_stream().record_event()
    for _ in range(3):
        next(batches)
    return step.query()


@pytest.mark.cuda
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("source", ["loader", "generated"])
def test_no_kind_of_tensor_makes_next_wait_or_is_freed_too_soon(kind, source):
    make = KINDS[kind]
    plain = (
        Generated(lambda _: make(), 12) if source == "generated" else DataLoader(range(12), collate_fn=lambda _: make())
    )
    loader = CudaPrefetcher(plain)
    got = [(batch.is_cuda, batch.requires_grad, values_of(batch)) for batch in loader]
    assert_same(got, [(True, make().requires_grad, values_of(make()))] * 12)
    # torch cannot pin a quantized tensor, and a Generated's work comes after the caller's.
    assert (kind, source) == ("quantized", "generated") or not waits_for_the_step(loader)


@pytest.mark.cuda
def test_torchvisions_own_batch_transform_does_not_wait_for_the_step():
    transform = v2.Compose([v2.Normalize(MEAN, STD), v2.MixUp(num_classes=24)])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*makes the host wait")
        assert not waits_for_the_step(
            CudaPrefetcher(DataLoader(Pictures(RECIPE, repeat=6), 2), batch_transform=transform)
        )


@pytest.mark.cuda
@pytest.mark.parametrize("syncs", [False, True])
def test_a_sync_in_ones_own_batch_transform_is_named_once(syncs):
    def own(batch):
        warnings.warn("the user's own", stacklevel=1)
        return batch / batch.max().item() if syncs else batch / batch.max()

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = CudaPrefetcher([torch.ones(2)] * 4, batch_transform=v2.Lambda(own))
        assert len([*loader, *loader]) == 8
    messages = [str(warning.message) for warning in caught]
    assert messages.count("the user's own") == 8
    assert sum(f"{__file__}:{own.__code__.co_firstlineno + 2}" in message for message in messages) == syncs
    assert torch.cuda.get_sync_debug_mode() == 0


@pytest.mark.cuda
@pytest.mark.parametrize("workers", [0, 1])
def test_without_a_ring_batches_keep_their_types_and_do_not_wait(monkeypatch, workers):
    monkeypatch.setattr("prefetch.assembly.has_ring", lambda: False)
    monkeypatch.setattr("prefetch.readers.has_ring", lambda: False)
    plain = DataLoader([(tv_tensors.Image(torch.rand(3, 2, 2)), torch.eye(3)[1:, 1])] * 12, None, num_workers=workers)
    loader = CudaPrefetcher(plain)
    assert_same(list(loader), list(plain), "cuda")
    assert not waits_for_the_step(loader)


@pytest.fixture
def confirms(monkeypatch):
    """Every other batch takes the device a while, and is then mended. The fourth fails."""
    run, log = ImageRunner.run, []

    def run_slowly(*args):
        outputs, first = run(*args)
        number = sum(entry[0] == "run" for entry in log)
        log.append(("run", number))
        if number % 2:
            return outputs, first
        torch.cuda._sleep(SECOND // 5)
        finished = torch.cuda.current_stream().record_event()

        def confirm():
            assert finished.query()
            yield from first or ()
            log.append(("confirm", number))
            if number == 4:
                raise OSError("damaged")
            outputs[0].fill_(number)

        return outputs, confirm()

    monkeypatch.setattr(ImageRunner, "run", run_slowly)
    return log


@pytest.mark.cuda
def test_a_batch_is_confirmed_later_and_in_order(confirms, monkeypatch):
    def transform(batch):
        order.append(len(order))
        return batch[0] + 1, order[-1]

    order, loader = [], DataLoader(Pictures(RECIPE, repeat=3), 2)
    want = [
        (images + 1 if number % 2 else 0 * images + number + 1, number)
        for number, (images, _) in enumerate(epochs_of(loader)[0])
    ]
    torch.manual_seed(0)
    monkeypatch.setattr("prefetch.readers.base.Source.shares_draws", False)  # Workers would be ready at their own pace.
    batches = iter(CudaPrefetcher(loader, batch_transform=transform))
    got = [next(batches)]
    assert confirms == [("run", 0), ("confirm", 0), ("run", 1), ("run", 2)]
    got += [next(batches) for _ in range(3)]
    with pytest.raises(OSError, match="damaged"):
        next(batches)
    assert_same([*got, next(batches)], [*want[:4], (want[5][0], 4)])


def odd_layouts(_):
    base, array = torch.arange(24.0).view(2, 3, 4), np.arange(24).reshape(2, 3, 4)
    frozen = np.arange(3)
    frozen.flags.writeable = False
    tensors = [
        base.permute(2, 0, 1),
        base[:, 1],
        base[..., ::2],
        base[0, 0].expand(5, 4),
        base.flatten().unfold(0, 4, 2),
    ]
    return [
        *tensors,
        base[:1].transpose(0, 1),
        frozen,
        array.T,
        array.transpose(1, 0, 2),
        array[:, ::-2],
        np.broadcast_to(frozen, (2, 3)),
    ]


@pytest.mark.parametrize("workers", [0, 1])
def test_strides_and_writability_are_the_stock_loaders(workers, device):
    def layouts(batch):
        return [
            part.to(device).stride() if torch.is_tensor(part) else (part.strides, part.flags.writeable)
            for part in batch
        ]

    loader = DataLoader([0], num_workers=workers, collate_fn=odd_layouts)
    (got,), (want,) = CudaPrefetcher(loader, device), loader
    assert_same(got, want, device)
    assert layouts(got) == layouts(want)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("offload", ["auto", True])
def test_any_other_device_gets_finished_batches(workers, offload):
    def transform(batch):
        assert all(part.is_meta for part in batch)
        return batch

    loader = DataLoader(Pictures(RECIPE), 4, num_workers=workers)
    with CudaPrefetcher(loader, "meta", offload=offload, batch_transform=transform, dtype=torch.half) as prefetcher:
        got = [(images.device.type, images.shape, images.dtype, labels.is_meta) for images, labels in prefetcher]
    assert got == [("meta", (4, 3, 8, 8), torch.half, True)] * 2
