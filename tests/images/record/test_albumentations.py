"""albumentations, wrapped and unwrapped, on the same draws."""

import os
import warnings

import numpy as np
import pytest
import torch
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, default_collate

from prefetch import CudaPrefetcher

pytest.importorskip("albumentations")
import albumentations as A
import cv2
from albumentations_recipes import CLOSE, EXACT, Scenes, compose

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore::UserWarning")]


def both_ways(make, collate_fn=list, device="cuda", **options):
    """One batch from each loader, and the plan."""
    want = next(iter(DataLoader(make(), 8, collate_fn=collate_fn)))
    with CudaPrefetcher(DataLoader(make(), 8, collate_fn=collate_fn), device, **options) as prefetcher:
        (got,) = prefetcher
        return got, want, prefetcher.plan()


def assert_all_moved(plan):
    assert "ToTensorV2" in plan.offloaded
    assert len(plan.offloaded) > 1
    assert not plan.on_cpu


def assert_close(got, want):
    """Images are rarely a level off, masks differ only at ties and gain no value, and the rest is identical."""
    for ours, theirs in zip(got, want, strict=True):
        apart = (ours.pop("image").cpu().int() - theirs.pop("image")).abs()
        assert apart.max() <= 1
        assert apart.float().mean() < 0.05
        mask, their_mask = ours.pop("mask").cpu(), theirs.pop("mask")
        assert (mask != their_mask).sum() <= 2
        assert set(mask.unique().tolist()) <= {0, 3, 40, 101, 255}
        assert_same(ours, theirs)


@pytest.mark.parametrize("name", EXACT)
def test_transforms_that_give_the_same_pixels(name):
    got, want, plan = both_ways(lambda: Scenes(compose(EXACT[name], A.Normalize, A.ToTensorV2)))
    assert_same(got, want, "cuda")
    assert_all_moved(plan)
    assert len(plan.offloaded) == 3


@pytest.mark.parametrize("name", CLOSE)
def test_transforms_that_are_within_a_level(name):
    got, want, plan = both_ways(lambda: Scenes(compose(CLOSE[name], A.ToTensorV2)))
    assert_close(got, want)
    assert_all_moved(plan)


@pytest.mark.parametrize("name", ["resized-crop", "pad", "contrast", "erasing", "rotate90"])
def test_grey_images(name):
    got, want, plan = both_ways(lambda: Scenes(compose(EXACT[name], A.Normalize(0.4, 0.2), A.ToTensorV2), mode="L"))
    assert_same(got, want)
    assert_all_moved(plan)


@pytest.mark.parametrize("shift", [0.5, -1.5])
@pytest.mark.parametrize("border", [cv2.BORDER_CONSTANT, cv2.BORDER_REFLECT_101])
def test_a_mask_whose_every_pixel_is_a_tie_is_not_shifted(shift, border):
    class Halfway(Scenes):
        def __getitem__(self, index):
            self.transform[0].translate_px = None
            self.transform[0].scale = {"x": 2.0, "y": 2.0 + shift}
            return super().__getitem__(index)

    got, want, plan = both_ways(lambda: Halfway(compose(A.Affine(border_mode=border, p=1), A.ToTensorV2), [(33, 33)]))
    assert torch.equal(got[0]["mask"].cpu(), want[0]["mask"])
    assert_all_moved(plan)


def every_target(mask, index):
    return {
        "second": np.dstack([mask, mask + 50, 200 - mask]),
        "edges": mask.astype(np.float32) / 7,
        "masks": [mask, mask // 2],
        "note": f"sample {index}",
    }


def segmentation():
    steps = [
        A.Resize(40, 44),
        A.OneOf([A.HorizontalFlip(), A.VerticalFlip()]),
        EXACT["crop"],
        EXACT["hsv"],
        EXACT["contrast"],
    ]
    return compose(*steps, A.Normalize, A.ToTensorV2)


def test_stacked_images_and_masks_from_workers():
    class Pairs(Scenes):
        def __getitem__(self, index):
            result = super().__getitem__(index)
            return result["image"], result["mask"].long(), result["mask"].float().unsqueeze(0), result["second"]

    def loader():
        return DataLoader(Pairs(segmentation(), extra=every_target), 2, num_workers=2)

    with CudaPrefetcher(loader()) as prefetcher:
        assert_same(list(prefetcher), list(loader()), "cuda")
        assert_all_moved(prefetcher.plan())


def test_targets_that_cannot_move_stay_aligned():
    got, want, plan = both_ways(lambda: Scenes(segmentation(), extra=every_target))
    assert_same(got, want)
    assert_all_moved(plan)


class Peeks(A.HorizontalFlip):
    def get_params_dependent_on_data(self, params, data):
        return {"level": int(data["image"].mean() + data["mask"].mean())}

    def apply(self, img, level, **params):
        return np.minimum(img, level)


ON_CPU = {
    "unknown": lambda: A.MedianBlur(3, p=1),
    "subclass": lambda: Peeks(p=1),
    "lambda": lambda: A.Lambda(image=lambda image, **_: 255 - image),
    "area": lambda: A.Resize(20, 25, cv2.INTER_AREA),
    "mean": lambda: A.RandomBrightnessContrast(brightness_by_max=False, p=1),
    "noise": lambda: A.CoarseDropout(fill="random", p=1),
    "channels": lambda: A.SelectiveChannelTransform([A.InvertImg(p=1)], channels=[1], p=1),
}


@pytest.mark.parametrize("name", ON_CPU)
def test_the_tail_after_a_step_on_the_cpu_still_moves(name):
    steps = [A.VerticalFlip(p=1), ON_CPU[name], A.Resize(30, 31), A.Normalize, A.ToTensorV2]
    got, want, plan = both_ways(lambda: Scenes(compose(*steps, seed=1)))
    assert_same(got, want)
    assert {"Normalize", "ToTensorV2"} <= set(plan.offloaded)
    assert "VerticalFlip" in plan.on_cpu


def test_a_crop_that_draws_from_the_mask_still_moves_the_image():
    got, want, plan = both_ways(
        lambda: Scenes(compose(EXACT["d4"], A.CropNonEmptyMaskIfExists(20, 21), A.Normalize, A.ToTensorV2))
    )
    assert_same(got, want)
    assert_all_moved(plan)


def test_a_compose_that_returns_arrays_is_told_how_to_move():
    with pytest.warns(UserWarning, match="end that same Compose with ToTensorV2"):
        got, want, plan = both_ways(lambda: Scenes(compose(EXACT["resize"], A.Normalize)))
    assert_same(got, want)
    assert not plan.offloaded


def test_a_skipped_conversion_gives_real_arrays():
    got, want, _ = both_ways(lambda: Scenes(compose(EXACT["resize"], A.ToTensorV2(p=0.5))))
    assert {type(sample["image"]) for sample in want} == {np.ndarray, torch.Tensor}
    assert_same(got, want)


def test_replay_compose_is_left_alone():
    class Replayed(Scenes):
        def __getitem__(self, index):
            image = self.inputs(index)["image"]
            first = self.transform(image=image)
            return first["image"], A.ReplayCompose.replay(first["replay"], image=image)["image"]

    def make():
        transform = A.ReplayCompose([EXACT["resized-crop"](), A.ToTensorV2()])
        transform.set_random_seed(0)
        return Replayed(transform)

    got, want, plan = both_ways(make, default_collate)
    assert_same(got, want)
    assert not plan.offloaded


def test_without_a_gpu_opencv_does_the_work():
    got, want, plan = both_ways(lambda: Scenes(compose(CLOSE["affine"], A.Normalize, A.ToTensorV2)), device="cpu")
    assert_same(got, want)
    assert not plan.offloaded


@pytest.mark.parametrize("habit", ["none", "reuse", "read", "write"])
@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize(
    "levels", [lambda: A.Normalize(0.4, 0.3), A.ToFloat, lambda: A.Normalize(normalization="image")]
)
def test_without_a_gpu_the_last_two_steps_are_done_on_the_way_into_the_batch(levels, mode, habit):
    def make():
        steps = compose(CLOSE["affine"], levels, A.ToTensorV2)
        dataset = Meddling(steps, [(137, 152), (100, 100)], mode, extra=every_target if mode == "RGB" else None)
        dataset.habit = habit
        return dataset

    with warnings.catch_warnings():
        warnings.filterwarnings("error", "cuda-prefetch")
        got, want, plan = both_ways(make, device="cpu")
    assert_same(got, want)
    assert "Affine" in plan.on_cpu
    if habit != "read":
        assert ("ToTensorV2" in plan.offloaded) == (getattr(levels(), "normalization", "standard") == "standard")


def test_a_large_photo_is_shrunk_before_it_is_sent():
    got, want, plan = both_ways(lambda: Scenes(compose(EXACT["resize"], A.Normalize, A.ToTensorV2), [(1100, 1000)]))
    assert_same(got, want)
    assert list(plan.on_cpu) == ["Resize"]
    assert "Normalize" in plan.offloaded


def test_albumentations_raises_its_own_errors():
    dataset = Scenes(compose(A.HorizontalFlip(p=1), A.Crop(0, 0, 500, 500), A.ToTensorV2))
    with pytest.raises(ValueError, match="Values for crop should be non negative"):
        list(CudaPrefetcher(DataLoader(dataset)))


class Meddling(Scenes):
    """Reuses its input, changes its transform, and reads or changes the result."""

    habit = "none"

    def __getitem__(self, index):
        inputs = self.inputs(index)
        result = self.transform(**inputs)
        if not isinstance(result["image"], torch.Tensor):
            return result
        # Unwrapped, the result shares the input's memory if nothing was done to it.
        if self.habit == "reuse" and result["image"].dtype == torch.float32:
            inputs["image"][:] = 0
        elif self.habit == "read":
            result["sum"] = float(result["image"].double().sum() + result["mask"].double().sum())
        elif self.habit == "write":
            result["mask"][result["mask"] == 3] = 4
        elif self.habit == "retune":
            for step in self.transform:
                if isinstance(step, A.Resize):
                    step.height += 1
            result["image"] = result["image"].numpy().copy()
        return result


leaves = st.sampled_from([*EXACT.values(), *ON_CPU.values()])
containers = st.sampled_from([A.OneOf, A.Sequential, A.SomeOf, A.RandomOrder, A.Compose])
trees = st.recursive(
    leaves,
    lambda parts: st.builds(
        lambda kind, steps: lambda: kind([step() for step in steps], p=0.8),
        containers,
        st.lists(parts, min_size=1, max_size=3),
    ),
    max_leaves=3,
)
endings = st.sampled_from([[A.Normalize], [A.ToFloat], [A.Normalize, EXACT["d4"]], [A.Normalize, EXACT["pad"]], []])


@settings(max_examples=int(os.environ.get("PREFETCH_PROGRAMS", "40")), deadline=None, derandomize=True, database=None)
@given(
    st.lists(trees, max_size=5),
    endings,
    st.sampled_from(["none", "reuse", "read", "write", "retune"]),
    st.integers(0, 99),
)
def test_generated_programs(steps, ending, habit, seed):
    def make():
        dataset = Meddling(compose(*steps, *ending, A.ToTensorV2, seed=seed), [(37, 52), (64, 41)], extra=every_target)
        dataset.habit = habit
        return dataset

    try:
        list(DataLoader(make(), 8, collate_fn=list))
    except Exception as error:
        with pytest.raises(type(error)):
            list(CudaPrefetcher(DataLoader(make(), 8, collate_fn=list)))
    else:
        got, want, plan = both_ways(make)
        assert_same(got, want)
        if habit in ("none", "reuse") and len(ending) < 2:
            assert "ToTensorV2" in plan.offloaded
