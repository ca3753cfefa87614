"""Images that travel with masks, boxes, keypoints and one another, against the unwrapped loader."""

import mask_programs
import pytest
import torch
from helpers import MEAN, STD, assert_matches_unwrapped, assert_same, epochs_of, picture
from mask_programs import PALETTES, Scenes, as_lists, by_assignment, by_copy, by_pad, mask_of, padding
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images.run import runner

pytestmark = pytest.mark.cuda

FILLS = {tv_tensors.Mask: 1, "others": (123, 117, 104)}
ENDING = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]
DETECTION = ("masks", "boxes", "labels", "keypoints")


@pytest.fixture
def programs(monkeypatch):
    """The programs that reach the device."""
    seen, run = [], runner.ImageRunner.run
    monkeypatch.setattr(runner.ImageRunner, "run", lambda *args: seen.append(args[1].program) or run(*args))
    return seen


def made_on_device(program):
    return sum(len(buffer.outputs) for buffer in program.buffers)


def launches(program):
    return len(program.launches) + sum(len(buffer.launches) for buffer in program.buffers)


def moves_whole(loader):
    plan = assert_matches_unwrapped(lambda: loader, "cuda")
    assert plan.offloaded
    assert not plan.on_cpu


@pytest.mark.parametrize("first", range(0, 40, 20))
def test_random_pipelines_give_the_unwrapped_loaders_batches(first, programs):
    outcomes = [mask_programs.outcome(seed, device) for seed in range(first, first + 20) for device in ("cpu", "cuda")]
    assert not [fault for fault, _ in outcomes if fault]
    assert sum(plan is not None and bool(plan.offloaded) and not plan.on_cpu for _, plan in outcomes[1::2]) >= 12


@pytest.mark.parametrize("dtype", PALETTES)
def test_the_segmentation_recipe_moves_masks_of_any_dtype(dtype, programs):
    steps = [v2.RandomResize(20, 70), v2.RandomHorizontalFlip(), v2.RandomCrop(40, pad_if_needed=True, fill=FILLS)]
    moves_whole(DataLoader(Scenes(v2.Compose(steps + ENDING), dtype=dtype), 3))
    assert made_on_device(programs[0]) == 2


@pytest.mark.parametrize(
    "steps",
    [
        [v2.RandomPhotometricDistort(p=1), v2.RandomZoomOut(FILLS, p=1), v2.RandomIoUCrop(), v2.RandomVerticalFlip()],
        [v2.ScaleJitter((50, 50), (0.5, 2)), v2.RandomCrop(50, pad_if_needed=True, fill=FILLS)],
        [v2.RandomShortestSize([40, 48], 60), v2.RandomHorizontalFlip()],
    ],
    ids=["ssd", "large-scale-jitter", "multiscale"],
)
def test_the_detection_recipes_move_images_and_instance_masks(steps, programs):
    ending = [*ENDING, v2.ConvertBoundingBoxFormat("XYXY"), v2.SanitizeBoundingBoxes(), v2.ToPureTensor()]
    moves_whole(DataLoader(Scenes(v2.Compose(steps + ending), DETECTION), 3, collate_fn=as_lists, num_workers=1))
    assert made_on_device(programs[0]) >= 5


def test_a_semantic_mask_passes_through_sanitizing(programs):
    steps = [v2.Resize(30), v2.SanitizeBoundingBoxes(min_size=9), *ENDING]
    moves_whole(DataLoader(Scenes(v2.Compose(steps), ("mask", "boxes", "labels")), 3, collate_fn=as_lists))
    assert made_on_device(programs[0]) == 6


def test_a_second_image_and_a_clip_share_the_draw(programs):
    steps = [v2.RandomCrop(25), v2.RandomHorizontalFlip(1), v2.ToDtype(torch.float32, scale=True)]
    moves_whole(DataLoader(Scenes(v2.Compose(steps), ("second", "mask"), form="clip"), 3))
    assert made_on_device(programs[0]) == 3


def test_unequal_sizes_cost_no_more_launches_than_a_stack(programs):
    sizes = [(30 + index, 50 - index) for index in range(9)]
    stacked = DataLoader(Scenes(v2.Compose([v2.Resize((20, 24)), *ENDING]), sizes=sizes), 9)
    unequal = Scenes(v2.Compose([v2.Resize(20), *ENDING]), sizes=sizes)
    moves_whole(stacked)
    for collate in (as_lists, padding(by_copy), padding(by_assignment), padding(by_pad)):
        moves_whole(DataLoader(unequal, 9, collate_fn=collate))
    assert [launches(program) for program in programs] == [2] * 5
    assert [made_on_device(program) for program in programs] == [2, 18, 2, 2, 2]


def test_images_that_share_a_buffer_can_be_changed_one_by_one(programs):
    loader = DataLoader(Scenes(v2.Compose([v2.Resize(20), *ENDING, v2.ToPureTensor()])), 3, collate_fn=as_lists)
    ((first, second, third), _), want = next(iter(CudaPrefetcher(loader, "cuda"))), next(iter(loader))[0]
    weight = torch.ones((), device="cuda", requires_grad=True)
    loss = (first * weight).sum()
    second.zero_()
    loss.backward()
    assert_same([first, third], [want[0], want[2]])


@pytest.mark.filterwarnings("ignore:cuda-prefetch")
@pytest.mark.parametrize("misuse", ["overlap", "other view", "read between", "change source"])
def test_a_padded_batch_acts_as_real_memory(misuse, programs):
    def collate(samples):
        images = [image for image, _ in samples]
        batch = images[0].new_full((3, 3, 60, 60), 0.5)
        early = batch.unsqueeze(0) if misuse == "other view" else batch[1, :, 5:]
        for image, place in zip(images, batch):
            place[:, 2 : 2 + image.shape[1], : image.shape[2]].copy_(image)
            if misuse == "overlap":
                place[:, -image.shape[1] :, -image.shape[2] :] = image
            elif misuse == "read between":
                place.sub_(place.mean())
            elif misuse == "change source":
                image.mul_(2)
        return batch, early, images

    assert_matches_unwrapped(lambda: DataLoader(Scenes(v2.Compose(ENDING)), 3, collate_fn=collate), "cuda")


@pytest.mark.parametrize(("dtype", "fill"), [(torch.uint8, 255), (torch.int64, -100), (torch.int32, 9)])
def test_a_warped_mask_differs_only_at_ties_and_has_no_new_value(dtype, fill, programs):
    warp = v2.RandomAffine(
        40, (0.1, 0.1), (0.7, 1.3), 9, v2.InterpolationMode.BILINEAR, {tv_tensors.Mask: fill, "others": 0}
    )
    loader = DataLoader(Scenes(v2.Compose([warp, v2.ToImage()]), dtype=dtype, sizes=[(60, 70)] * 4), 4)
    (((images, target),),), (((stock_images, stock_target),),) = (
        epochs_of(CudaPrefetcher(loader, "cuda")),
        epochs_of(loader),
    )
    assert made_on_device(programs[0]) == 2
    assert_same(images, stock_images)
    assert (target["mask"].cpu() != stock_target["mask"]).sum() <= 2
    assert set(target["mask"].cpu().unique().tolist()) == {*PALETTES[dtype], fill}


def test_a_mask_with_too_many_values_stays_on_the_cpu_and_aligned(programs):
    recipe = v2.Compose([v2.RandomResizedCrop(20), *ENDING])

    class Cells(Scenes):
        def __getitem__(self, index):
            return recipe(self.pictures[index][0], tv_tensors.Mask(torch.arange(33 * 33).view(33, 33)))

    assert (
        "RandomResizedCrop"
        in assert_matches_unwrapped(lambda: DataLoader(Cells(None, sizes=[(33, 33)] * 3), 3), "cuda").offloaded
    )
    assert made_on_device(programs[0]) == 1


def test_augment_takes_masks_and_boxes(programs):
    steps = [v2.CenterCrop(28), v2.Resize((30, 35)), v2.RandomHorizontalFlip(1), v2.SanitizeBoundingBoxes(), *ENDING]
    plain = DataLoader(Scenes(None, DETECTION), 3, collate_fn=as_lists)
    with CudaPrefetcher(plain, "cuda", augment=steps) as prefetcher:
        got = epochs_of(prefetcher)
    assert_same(got, epochs_of(DataLoader(Scenes(v2.Compose(steps), DETECTION), 3, collate_fn=as_lists)))
    assert made_on_device(programs[0]) == 6


def test_augment_finds_a_plain_image_behind_its_labels(device):
    mask = mask_of((1, 20, 20), torch.uint8, 0)
    sample = {"labels": torch.arange(4), "image": mask.repeat(3, 1, 1), "mask": mask}
    batch = next(iter(CudaPrefetcher(DataLoader([sample], None), device, augment=v2.RandomHorizontalFlip(1))))
    assert_same(batch, {**sample, "image": sample["image"].flip(-1), "mask": tv_tensors.Mask(mask.flip(-1))})


@pytest.mark.filterwarnings("ignore:.*iterated as it is")
def test_augment_keeps_the_masks_of_a_collated_batch_aligned(device):
    masks = mask_of((8, 20, 20), torch.uint8, 0)
    batches = [(masks[:, None].repeat(1, 3, 1, 1), masks)]
    images, got = next(iter(CudaPrefetcher(batches, device, augment=v2.RandomCrop(9))))
    assert type(got) is tv_tensors.Mask
    assert got.shape == (8, 9, 9)
    assert torch.equal(images[:, 0], got)


@pytest.mark.parametrize(
    "beside", [torch.zeros(1, 20, 20, dtype=torch.uint8), torch.zeros(20, 20), torch.zeros(20, 20, 2).numpy()]
)
@pytest.mark.parametrize("image", [picture(20, 20), torch.zeros(3, 20, 20, dtype=torch.uint8)], ids=["PIL", "tensor"])
def test_augment_refuses_a_mask_that_it_would_leave_behind(image, beside):
    for sample in ((image, beside), (beside, image), (image, tv_tensors.Mask(torch.zeros(20, 20)), beside)):
        with pytest.raises(TypeError, match=r"tv_tensors\.Mask"):
            next(iter(CudaPrefetcher(DataLoader([sample]), "cpu", augment=v2.RandomHorizontalFlip())))


def test_augment_refuses_version_1_for_masks():
    with pytest.raises(TypeError, match=r"transforms\.v2"):
        next(iter(CudaPrefetcher(DataLoader(Scenes(None)), "cpu", augment=v1.RandomHorizontalFlip())))


@pytest.mark.parametrize(
    ("other", "image"),
    [
        (torch.ones(1, 4, 4, dtype=torch.uint8), torch.rand(3, 4, 4)),
        (torch.ones(1, 4, 4, dtype=torch.uint8), torch.rand(1, 4, 4)),
        (torch.ones(3, 4, 4, dtype=torch.uint8), torch.rand(3, 4, 4)),
        (torch.rand(1, 4, 4), torch.ones(3, 4, 4, dtype=torch.uint8)),
        (tv_tensors.Mask(torch.rand(3, 4, 4)), torch.rand(3, 4, 4)),
    ],
)
@pytest.mark.parametrize("workers", [0, 1])
def test_dtype_goes_to_the_image_and_not_to_a_mask_before_it(other, image, workers):
    sample = {"other": other[None].as_subclass(type(other)), "image": image[None]}
    batch = next(iter(CudaPrefetcher(DataLoader([sample], None, num_workers=workers), "cuda", dtype=torch.bfloat16)))
    assert (batch["other"].dtype, batch["image"].dtype) == (other.dtype, torch.bfloat16)
