"""Collate functions that fill a new tensor, or mix the images."""

import random

import numpy as np
import pytest
import torch
from helpers import MEAN, STD, assert_matches_unwrapped, photo
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder

pytestmark = pytest.mark.filterwarnings("ignore:cuda-prefetch.*on the CPU")

CROP = [T.RandomResizedCrop(20), T.ColorJitter(0.4)]
BYTES = T.Compose([*CROP, T.PILToTensor()])
FLOATS = T.Compose(
    [*CROP, T.ToTensor(), T.Normalize(MEAN, STD), T.RandomErasing(0.5, value="random"), T.RandomErasing()]
)


def plan_of(folder, recipe, collate, device, size=6, **settings):
    def make():
        return DataLoader(ImageFolder(folder, recipe), size, True, collate_fn=collate, **settings)

    return assert_matches_unwrapped(make, device, offload=True if device == "cuda" and moves(collate) else "auto")


def moves(collate):
    return not getattr(collate, "__name__", "").startswith("stays")


def images_of(samples):
    return [image for image, _ in samples]


def copies(samples):
    batch = torch.empty(len(samples), *samples[0][0].shape, dtype=samples[0][0].dtype)
    for at, image in enumerate(images_of(samples)):
        batch[at].copy_(image)
    return batch


def adds(samples):
    batch = torch.zeros((len(samples) + 1, 3, 20, 20), dtype=torch.uint8, device="cpu")
    for at, image in enumerate(images_of(samples)):
        batch[at] += image
    return batch


def pads(samples):
    batch = torch.full([len(samples), 3, 24, 27], 7, dtype=samples[0][0].dtype)
    for image, place in zip(images_of(samples), batch):
        place[:3, :20, :20].copy_(image)
    return batch


def stays_added_twice(samples):
    batch = adds(samples)
    batch[0] += samples[1][0]
    return batch


def stays_added_to_ones(samples):
    batch = torch.ones((len(samples), 3, 20, 20), dtype=torch.uint8)
    for at, image in enumerate(images_of(samples)):
        batch[at] += image
    return batch


def stays_shared_with_numpy(samples):
    batch = torch.zeros((len(samples), 3, 20, 20), dtype=torch.uint8)
    array = batch.numpy()
    for at, image in enumerate(images_of(samples)):
        batch[at] = image
    return torch.from_numpy(array + 1)


def stays_beyond_a_byte(samples):
    images = images_of(samples)
    return torch.stack([(one.float() + two.float()).round().byte() for one, two in zip(images, images[::-1])])


def mixes_by_rolling(samples):
    """As torchvision's reference training does."""
    batch, share = default_collate(samples)[0].clone(), random.random()
    rolled = batch.roll(1, 0)
    rolled.mul_(1.0 - share)
    return batch.mul_(share).add_(rolled)


def cuts_by_rolling(samples):
    batch, top, left = default_collate(samples)[0], random.randrange(9), random.randrange(9)
    batch[:, :, top:15, left:11] = batch.roll(1, 0)[:, :, top:15, left:11]
    return batch


def crops_what_is_erased(samples):
    return default_collate(samples)[0][..., 4:13, 7:]


def mixes_by_flipping(samples):
    batch, share = default_collate(samples)[0], np.float32(random.random())
    return (batch * share + batch.flip(0) * (1 - share)).half()


def mixes_at_random(samples):
    batch = default_collate(samples)[0]
    return 0.3 * batch + 0.7 * batch[torch.randperm(len(batch))], batch


def mixes_some(samples):
    images = images_of(samples)
    return torch.stack([one if at % 3 else one + two for at, (one, two) in enumerate(zip(images, images[::-1]))])


def cuts_from_elsewhere(samples):
    images = images_of(samples)
    for one, two in zip(images[::2], images[1::2]):
        one[:, :5, 2:9] = two[:, 10:15, 13:]
    return images


def stays_read_after_mixing(samples):
    batch = mixes_by_rolling(samples)
    return batch * 2, batch[0].flip(-1), batch.sum()


def stays_mixed_twice(samples):
    batch = cuts_by_rolling(samples)
    return batch + batch.roll(2, 0)


def stays_changed_through_a_view(samples):
    batch = default_collate(samples)[0]
    first = batch[0]
    batch.add_(batch.roll(1, 0))
    return first, batch


OF_BYTES = [copies, adds, pads, cuts_by_rolling, cuts_from_elsewhere]
OF_BYTES += [stays_added_twice, stays_added_to_ones, stays_shared_with_numpy, stays_beyond_a_byte]
OF_FLOATS = [
    copies,
    crops_what_is_erased,
    mixes_by_rolling,
    cuts_by_rolling,
    mixes_by_flipping,
    mixes_at_random,
    mixes_some,
]
OF_FLOATS += [stays_read_after_mixing, stays_mixed_twice, stays_changed_through_a_view]


@pytest.mark.parametrize(
    ("recipe", "collate"),
    [*((BYTES, collate) for collate in OF_BYTES), *((FLOATS, collate) for collate in OF_FLOATS)],
    ids=lambda value: getattr(value, "__name__", "bytes" if value is BYTES else "floats"),
)
def test_the_batch_is_the_stock_one(photos, recipe, collate, device):
    plan = plan_of(photos, recipe, collate, device)
    assert ("RandomResizedCrop" in plan.on_cpu) != moves(collate)


@pytest.mark.parametrize("last", ["tensor", "array"])
@pytest.mark.parametrize("mode", ["fast_collate", "batch", "elem", "pair", "half"])
def test_timms_collate_functions(photos, mode, last, device):
    from timm.data import FastCollateMixup, ToNumpy, loader

    mixing = {"mixup_alpha": 4, "cutmix_alpha": 4, "prob": 0.8, "mode": mode, "num_classes": 3}
    collate = loader.fast_collate if mode == "fast_collate" else FastCollateMixup(**mixing)
    recipe = BYTES if last == "tensor" else T.Compose([*CROP, ToNumpy()])
    plan = plan_of(photos, recipe, collate, device, 2, num_workers=1)
    assert "RandomResizedCrop" in plan.offloaded
    assert not plan.on_cpu


def test_other_code_gets_the_array_of_timms_to_numpy(folder):
    from timm.data import ToNumpy, loader

    class Checking(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image.astype(np.uint8), label

    recipe = T.Compose([*CROP, ToNumpy()])
    for make in (
        lambda: DataLoader(Checking(folder, recipe), 6, collate_fn=loader.fast_collate),
        lambda: DataLoader(ImageFolder(folder, recipe), 6, collate_fn=list),
    ):
        assert "ToNumpy" in assert_matches_unwrapped(make).on_cpu


def test_mixed_photos_at_their_real_size(tmp_path, device):
    from timm.data import FastCollateMixup

    (tmp_path / "a").mkdir()
    for number in range(4):
        photo(*((1500, 2000) if number else (375, 500)), number).save(tmp_path / "a" / f"{number}.jpg")
    recipe = T.Compose([T.RandomResizedCrop(224), T.PILToTensor()])
    assert plan_of(tmp_path, recipe, FastCollateMixup(0.8, 1.0, mode="elem", num_classes=1), device, 4).offloaded
