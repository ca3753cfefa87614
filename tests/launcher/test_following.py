"""Beside a GPU, a served batch is on the CPU as far as the script can see, and on the GPU when it asks."""

import copy
import io
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from helpers import DECODES_ON_GPU, assert_same, epochs_of, generator_states, launched, seed_all
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms, tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from prefetch.transport.side_stream import SideStream
from prefetch.transport.stand_ins import Deferred, Watched

pytestmark = pytest.mark.cuda

RECIPE = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])
LATER = 6  # A batch by which the workers' queue holds nothing from before the first move.


def both_ways(script, **choices):
    """Gives the summary."""
    seed_all()
    want = script(), generator_states()
    with launched(**choices) as summary:
        seed_all()
        assert_same((script(), generator_states()), want)
        return summary()


def later_batch(loader):
    for number, batch in enumerate(loader):
        if number == LATER:
            return batch
        batch[0].cuda()


def saved(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def moved_and_changed(x):
    one, two = x.cuda(), x.to("cuda")
    one.add_(1)
    return one.cpu(), two.cpu(), x.clone()


def changed_and_moved(x):
    x[0].zero_()
    x += 1
    return x.cuda().cpu()


def on_a_stream(x):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        moved = x.to("cuda", non_blocking=True) * 2
    torch.cuda.current_stream().wait_stream(stream)
    return moved.cpu()


def assigned(x):
    other = torch.zeros(1)
    other.data = x
    return other + 1


USES = {
    "assigned": assigned,
    "in a later worker": lambda x: [batch + 0 for batch in DataLoader([x], num_workers=1)],
    "looks": lambda x: [str(x.device), x.is_cuda, x.is_cpu, x.shape, x.stride(), len(x), x.is_pinned(), str(type(x))],
    "numpy": lambda x: (x.numpy(), np.asarray(x), np.from_dlpack(x), x.tolist(), repr(x), f"{x[0, 0, 0, 0]:.3f}"),
    "pin": lambda x: (x.pin_memory().is_pinned(), x.is_pinned(), x.pin_memory().cuda().cpu(), x.pin_memory() + 1),
    "model": lambda x: torch.nn.Conv2d(3, 2, 3)(x).detach(),
    "gradient": lambda x: torch.autograd.grad((x.requires_grad_() ** 2).sum(), x),
    "parameter": lambda x: torch.nn.Parameter(x).detach(),
    "constructors": lambda x: (torch.as_tensor(x) + 0, torch.Tensor(x) + 0, tv_tensors.Image(x), type(x)(2).shape),
    "copies": lambda x: (copy.deepcopy(x), copy.copy(x), pickle.loads(pickle.dumps(x))),
    "saved": saved,
    "queue": lambda x: pickle.loads(ForkingPickler.dumps(x)),
    "lists": lambda x: (torch.cat([x, x]), list(x)),
    "moved and changed": moved_and_changed,
    "changed and moved": changed_and_moved,
    "casts": lambda x: (x.to("cuda", torch.half).cpu(), x.float().cuda().cpu(), x.to(torch.half), x.to("cpu") is x),
    "layout": lambda x: x.to(device=0, memory_format=torch.channels_last).stride(),
    "like": lambda x: x.to(torch.zeros(1, device="cuda", dtype=torch.double)).cpu(),
    "static": lambda x: torch.empty(x.shape, device="cuda").copy_(x).cpu(),
    "stream": on_a_stream,
}


@pytest.mark.parametrize("use", USES)
def test_any_use_gives_what_it_would_have(folder, use):
    kinds = []

    def script():
        loader = DataLoader(ImageFolder(folder, RECIPE), 2, shuffle=True)
        torch.cuda.init()
        results = []
        for pick in (lambda loader: next(iter(loader)), later_batch):
            images, labels = pick(loader)
            kinds.append(type(images).__mro__[1])
            results += [USES[use](images), torch.arange(5)[labels], type(labels) is torch.Tensor]
        return results

    both_ways(script)
    assert kinds[2:] == [Watched, Deferred]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_move_finds_the_work_done(folder, gpu, workers):
    counts = []

    def script():
        results = []
        for images, labels in DataLoader(ImageFolder(folder, RECIPE), 2, num_workers=workers):
            assert images.size(0) == 2
            before = gpu.uploaded + gpu.downloaded, gpu.counts["launch"]
            results.append(images.to("cuda", non_blocking=True))
            counts.append((gpu.uploaded + gpu.downloaded - before[0], gpu.counts["launch"] - before[1]))
            results.append(labels)
        return results

    assert "Moved to cuda:0: RandomResizedCrop, ToTensor." in both_ways(script)
    assert counts[12:] == [(2 * 3 * 16 * 16 * 4, 0)] + [(0, 0)] * 11
    assert gpu.counts["launch"] > 12


def test_a_script_that_stays_on_the_cpu_touches_no_gpu(folder, gpu):
    def script():
        return [(type(x) is torch.Tensor, x) for x, _ in DataLoader(ImageFolder(folder, RECIPE), 2, num_workers=1)]

    assert "Moved to native code" in both_ways(script)
    assert not gpu.is_initialized


def test_a_script_with_a_gpu_that_keeps_its_batches_on_the_cpu_takes_no_gpu_memory(folder, gpu):
    torch.cuda.init()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.max_memory_reserved()
    both_ways(lambda: [x.mean() for x, _ in DataLoader(ImageFolder(folder, RECIPE), 2, num_workers=1)])
    assert (torch.cuda.max_memory_reserved(), gpu.uploaded) == (before, 0)


def test_we_follow_a_script_that_changes_its_ways(photos):
    deferred = []

    def script():
        results, loader = [], DataLoader(ImageFolder(photos, RECIPE), 1, sampler=[*range(9)] * 7)
        for number, (images, _) in enumerate(loader):
            deferred.append(isinstance(images, Deferred))
            results.append(images + 0 if number == 8 or 20 <= number < 40 else images.cuda())
        return results

    both_ways(script)
    assert (all(deferred[65:83]), any(deferred[87:103]), all(deferred[115:])) == (True, False, True)


def test_batches_that_the_script_keeps_come_back_from_the_gpu(folder):
    most = []

    def script():
        kept = []
        for images, _ in DataLoader(ImageFolder(folder, RECIPE), 1):
            images.cuda()
            kept.append(images)
            most.append(sum(isinstance(one, Deferred) for one in kept))
        return [one + 0 for one in kept]

    both_ways(script)
    assert 0 < max(most) <= 5


def test_masks_that_are_read_stay_on_the_cpu_while_the_images_move(folder):
    steps = v2.Compose([v2.Resize((12, 14)), v2.ToImage()])
    photos = ImageFolder(folder, lambda image: steps(image, tv_tensors.Mask(torch.ones(image.size[::-1]).byte())))
    last = []

    def script():
        results = []
        for (images, masks), _ in DataLoader(photos, 2, num_workers=1):
            last[:] = isinstance(images, Deferred), isinstance(masks, Deferred)
            results.append((images.cuda(), masks.numpy()))
        return results

    both_ways(script)
    assert last == [True, False]


def test_a_list_of_images_keeps_its_classes_and_strides(folder):
    def script():
        loader = DataLoader(ImageFolder(folder, v2.Compose([v2.RandomCrop(30), v2.ToImage()])), 2, collate_fn=list)
        moved = [(image.stride(), image.to("cuda")) for batch in loader for image, _ in batch]
        return moved, [image.stride() for _, image in moved]

    assert "Moved to cuda:0" in both_ways(script)


def test_a_step_that_the_gpu_does_not_do_exactly_stays_on_the_cpu(folder):
    blur = transforms.RandomApply([transforms.GaussianBlur(5)])
    recipe = transforms.Compose([transforms.RandomResizedCrop(16), blur, transforms.ToTensor()])
    summary = both_ways(lambda: [x.cuda() for x, _ in DataLoader(ImageFolder(folder, recipe), 3, num_workers=1)])
    assert "Moved to cuda:0" in summary
    assert "only its own library gives bit for bit" in summary


def test_images_that_the_dataset_finishes_are_copied_ahead(gpu):
    uploads = []

    def script():
        results = []
        for images in DataLoader([torch.full((3, 4, 4), n) for n in range(8)], num_workers=1):
            before = gpu.uploaded
            results.append(images.cuda())
            uploads.append(gpu.uploaded - before)
        return results

    torch.cuda.init()
    both_ways(script)
    assert uploads[8:] == [3 * 4 * 4 * 8] + [0] * 7


def test_tensors_that_are_on_the_gpu_stay_there():
    def script():
        rows = TensorDataset(torch.arange(8.0, device="cuda"), torch.arange(8))
        loaders = DataLoader(rows, 2), DataLoader(rows, 2, collate_fn=lambda batch: batch[0])
        return [(part, part.device.type) for loader in loaders for batch in loader for part in batch]

    both_ways(script)


@pytest.mark.parametrize("choices", [{"cache": "device"}, {"cache": "host"}, {"decode": "gpu"}], ids=str)
def test_the_options(folder, choices):
    if "decode" in choices and not DECODES_ON_GPU:
        pytest.skip("needs a newer Triton")

    def script():
        loader = DataLoader(ImageFolder(folder, RECIPE), 6, num_workers=1)
        return [x.cuda() for _ in range(2) for x, _ in loader], [x + 0 for _ in range(2) for x, _ in loader]

    summary = both_ways(script, **choices)
    assert ("The cache holds 24 images" if "cache" in choices else "The GPU decoded") in summary


def test_pin_memory_gives_pinned_batches(folder, monkeypatch):
    """The simulated GPU sees only one thread, so torch's own loader does not pin there."""
    monkeypatch.setattr("prefetch.serving.iterators._can_pin", lambda: True)
    want = epochs_of(DataLoader(ImageFolder(folder, RECIPE), 3, num_workers=1))[0]
    with launched():
        seed_all()
        for got, stock in zip(DataLoader(ImageFolder(folder, RECIPE), 3, num_workers=1, pin_memory=True), want):
            assert all(tensor.is_pinned() for tensor in got)
            kind = type(got[0])
            assert_same([tensor.cuda(non_blocking=True) for tensor in got], stock)
    assert issubclass(kind, Deferred)


def test_a_collate_function_may_make_its_batch_on_the_gpu(folder):
    def collate(samples):
        batch = torch.zeros(len(samples), 3, 16, 16, device=0)
        for at, (image, _) in enumerate(samples):
            batch[at] = image
        return batch

    both_ways(lambda: [(x, x.is_cuda) for x in DataLoader(ImageFolder(folder, RECIPE), 8, collate_fn=collate)])


def test_the_loops_waits_are_timed_while_its_batches_stay_on_the_cpu(folder, monkeypatch):
    torch.cuda.init()
    timed, theirs = [], SideStream.hand_over
    monkeypatch.setattr(SideStream, "hand_over", lambda *call, **_: timed.append(len(call[2])) or theirs(*call, **_))
    with launched():
        for images, _ in DataLoader(ImageFolder(folder, RECIPE), 3):
            images.cuda(), images.sum()
    assert (len(timed), timed[-1]) == (7, 0)
