"""The shapes of real training scripts, and what must stay on the CPU."""

import copy
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from helpers import (
    MEAN,
    STD,
    Pictures,
    assert_matches_unwrapped,
    assert_same,
    epochs_of,
    generator_states,
    picture,
    seed_all,
)
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate
from torchvision import models, tv_tensors
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images.sources import jpeg as decode

pytestmark = pytest.mark.filterwarnings("error:cuda-prefetch.*(must run|transformed) on the CPU")

STANDARD = ["RandomResizedCrop", "RandomHorizontalFlip", "ToTensor", "Normalize"]


def standard(t=v1):
    return t.Compose([t.RandomResizedCrop(24), t.RandomHorizontalFlip(), t.ToTensor(), t.Normalize(MEAN, STD)])


def offloaded(dataset, device="cpu", workers=0, levels=0.0, epochs=1, **settings):
    settings = {"batch_size": 6, "shuffle": True, "num_workers": workers, **settings}
    return assert_matches_unwrapped(lambda: DataLoader(dataset, **settings), device, epochs, levels, offload=True)


def held_back(dataset, message, device="cpu", **settings):
    with pytest.warns(UserWarning, match=message) as caught:
        plan = offloaded(dataset, device, epochs=2, **settings)
    assert sum("must run on the CPU" in str(warning.message) for warning in caught) == 1
    return plan


def refused(dataset, message, **settings):
    with pytest.raises(ValueError, match=f"nothing can move.*{message}"):
        list(CudaPrefetcher(DataLoader(dataset, 2, **settings), "cpu", offload=True))


@pytest.mark.parametrize("version", [v1, v2], ids=["v1", "v2"])
@pytest.mark.parametrize("workers", [0, 2])
def test_the_standard_recipe_is_exact(folder, version, workers, device):
    plan = offloaded(ImageFolder(folder, standard(version)), device, workers, epochs=2)
    assert plan.offloaded == STANDARD
    assert plan.decoder == ("libjpeg-turbo" if decode.has_window_decoder() else "pillow")


def test_plan_before_the_first_batch_draws_nothing(folder):
    loader = CudaPrefetcher(DataLoader(ImageFolder(folder, standard()), 4, shuffle=True), "cpu", offload=True)
    seed_all()
    want = generator_states()
    seed_all()
    assert loader.plan().offloaded == STANDARD
    assert generator_states() == want
    assert CudaPrefetcher(loader.loader, "cpu", offload=False).plan().on_cpu["Normalize"] == "offload=False"


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("transform", [None, lambda batch: [batch[0].roll(0, 0), batch[1]]])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dtype_and_memory_format(dtype, transform, offload, device):
    loader = DataLoader(Pictures(standard()), 8)
    options = {"offload": offload, "dtype": dtype, "memory_format": torch.channels_last, "batch_transform": transform}
    ((images, labels),) = epochs_of(CudaPrefetcher(loader, device, **options))[0]
    assert images.is_contiguous(memory_format=torch.channels_last)
    assert_same([images, labels], [epochs_of(loader)[0][0][0].to(dtype), torch.arange(8)])


def test_dtype_leaves_a_mask_that_has_its_own_compose_alone():
    recipe, of_mask = standard(), v1.Compose([v1.CenterCrop(9), v1.PILToTensor()])
    loader = DataLoader(Pictures(lambda image: (recipe(image), of_mask(image.convert("L")))), 8)
    (((images, masks), _),) = CudaPrefetcher(loader, "cpu", offload=True, dtype=torch.bfloat16)
    assert (images.dtype, masks.dtype) == (torch.bfloat16, torch.uint8)


def test_the_reference_scripts_preset_with_mixup_in_collate(folder, device):
    class Preset:
        def __init__(self):
            steps = [
                v2.RandomResizedCrop(24),
                v2.TrivialAugmentWide(),
                v2.PILToTensor(),
                v2.ToDtype(torch.float, scale=True),
            ]
            self.steps = v2.Compose([*steps, v2.Normalize(MEAN, STD), v2.RandomErasing(0.3), v2.ToPureTensor()])

        def __call__(self, image):
            return self.steps(image)

    mix = v2.RandomChoice([v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)])
    plan = offloaded(
        ImageFolder(folder, Preset()), device, 1, 1e-3, 3, collate_fn=lambda batch: mix(*default_collate(batch))
    )
    assert {"TrivialAugmentWide", "RandomErasing", "MixUp", "CutMix"} <= set(plan.offloaded)
    assert not plan.on_cpu


def test_the_transforms_of_pretrained_weights(folder, device):
    transform = models.ResNet18_Weights.DEFAULT.transforms(crop_size=28, resize_size=32)
    assert offloaded(ImageFolder(folder, transform), device).offloaded == ["ImageClassification"]


def test_a_closure_with_dict_samples_and_stack_in_collate(device):
    recipe = standard()

    def prepare(columns):
        return {"pixel_values": [recipe(image.convert("RGB")) for image in columns["image"]], "label": columns["label"]}

    class Rows(Pictures):
        def __getitems__(self, indices):
            columns = prepare({"image": [self.images[index] for index in indices], "label": indices})
            return [dict(zip(columns, values)) for values in zip(*columns.values())]

    def collate(rows):
        return {
            "pixel_values": torch.stack([row["pixel_values"] for row in rows]),
            "labels": torch.tensor([row["label"] for row in rows]),
        }

    assert offloaded(Rows(), device, 1, collate_fn=collate).offloaded == STANDARD


def test_a_dataset_of_ones_own_with_tabular_fields(folder, device):
    class Patients(Dataset):
        paths, recipe = sorted(folder.rglob("*.jpg")), standard()

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            with Image.open(self.paths[index]) as file:
                image = self.recipe(file.convert("RGB"))
            return {
                "image": image,
                "age": index / 2,
                "fields": np.arange(3, dtype="f4"),
                "name": self.paths[index].name,
            }

    assert offloaded(Patients(), device, 1).offloaded == STANDARD


@pytest.mark.parametrize(
    "settings",
    [
        {"is_training": False},
        {"interpolation": "random", "re_prob": 0.7, "re_mode": "pixel", "re_count": 3},
        {"auto_augment": "rand-m9-n4-mstd0.5-inc1", "interpolation": "random", "re_prob": 0.7, "re_mode": "rand"},
        {"auto_augment": "rand-m7-n4", "interpolation": "bicubic", "re_prob": 0.7},
        {"auto_augment": "v0", "grayscale_prob": 0.3},
    ],
)
def test_timms_create_loader(folder, settings, device):
    data = pytest.importorskip("timm.data")

    def loader():
        dataset = data.ImageDataset(str(folder))
        return data.create_loader(
            dataset, 24, 8, **{"is_training": True, **settings}, use_prefetcher=False, num_workers=1
        )

    plan = assert_matches_unwrapped(loader, device, 3, offload=True)
    assert "Normalize" in plan.offloaded
    assert not plan.on_cpu


def test_a_subclass_with_its_own_get_params_keeps_its_draws(folder, device):
    class Corner(v1.RandomResizedCrop):
        @staticmethod
        def get_params(img, scale, ratio):
            width, height = img.size
            return random.randrange(9), int(torch.randint(9, ())), height // 2, width // 2

    assert offloaded(ImageFolder(folder, v1.Compose([Corner(24), v1.ToTensor()])), device).offloaded == [
        "Corner",
        "ToTensor",
    ]


def test_a_get_params_that_looks_at_the_pixels_is_right(folder):
    class Brightest(v1.RandomResizedCrop):
        @staticmethod
        def get_params(img, scale, ratio):
            return int(np.asarray(img).sum((1, 2)).argmax()) // 2, 0, 15, 15

    recipe = v1.Compose([v1.Resize(40), Brightest(24), v1.ToTensor()])
    plan = held_back(ImageFolder(folder, recipe), r"Resize must .*np.array at .*test_offload.py:\d+ reads the pixels")
    assert plan.offloaded == ["Brightest", "ToTensor"]


@pytest.mark.parametrize(("version", "method"), [(v1, "forward"), (v1, "__call__"), (v2, "transform")])
def test_a_subclass_may_do_its_own_pixel_work(version, method):
    own = type("Own", (version.Resize,), {method: lambda self, image, *_: image.resize((9, 9), Image.Resampling.BOX)})
    plan = offloaded(Pictures(version.Compose([own((9, 9)), version.ToTensor()])))
    assert plan.offloaded == ["Own", "ToTensor"]


def test_numpy_in_mid_compose_keeps_only_the_front_on_the_cpu(folder, device):
    class Noise:
        def __call__(self, image):
            return Image.fromarray(np.asarray(image) ^ random.randrange(4))

    front = v1.Compose([v1.RandomResizedCrop(24), v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.2, 0.1)])])
    recipe = v1.Compose([front, Noise(), v1.Compose([v1.ToTensor(), v1.Normalize(MEAN, STD)])])
    plan = held_back(
        ImageFolder(folder, recipe),
        r"RandomResizedCrop.*np.array at .*test_offload.py:\d+ reads.*before the other",
        device,
    )
    assert plan.offloaded == ["ToTensor", "Normalize"]


def test_an_unknown_transform_at_the_front_costs_no_warning(folder):
    recipe = v1.Compose(
        [
            v1.Lambda(lambda image: image.convert("RGB")),
            v1.Lambda(lambda image: image.filter(ImageFilter.EMBOSS)),
            standard(),
        ]
    )
    assert offloaded(ImageFolder(folder, recipe)).offloaded == STANDARD


@pytest.mark.cuda
@pytest.mark.parametrize("own_files", [False, True])
def test_views_of_one_image_are_decoded_once_and_sent_once(folder, own_files, monkeypatch):
    view = v1.Compose([v1.RandomResizedCrop(24, (0.9, 1)), v1.RandomGrayscale(0.5), v1.ToTensor()])
    dataset = ImageFolder(
        folder, lambda image: [view(image) for _ in range(4)], loader=Image.open if own_files else default_loader
    )
    windows, place = [], decode.Jpeg.place
    monkeypatch.setattr(decode.Jpeg, "place", lambda self, *args: windows.append(args[0]) or place(self, *args))
    assert not offloaded(dataset, "cuda").on_cpu
    assert len(windows) == len(dataset) * decode.has_window_decoder()


def test_an_image_that_changes_after_its_transform_is_not_confused():
    class Painting(Pictures):
        def __getitem__(self, index):
            image = self.images[index].copy()
            before = self.transform(image)
            image.paste((255, 0, 0), (0, 0, 30, 30))
            after = self.transform(image)
            image.close()
            return before, after

    assert not offloaded(Painting(standard())).on_cpu


def test_a_dataset_that_keeps_its_transformed_samples(folder):
    class Keeping(ImageFolder):
        def __getitem__(self, index):
            return vars(self).setdefault("kept", {}).setdefault(index, super().__getitem__(index))

    assert_matches_unwrapped(lambda: DataLoader(Keeping(folder, standard()), 4, shuffle=True), epochs=3, offload=True)


def in_place(image):
    image[0] = 1
    image.unsqueeze_(0)
    return image.view(image.shape[1:])


TOUCHES = {
    "mean": lambda image: image - image.mean(),
    "numpy": lambda image: image.numpy() + np.asarray(image),
    "dlpack": lambda image: np.from_dlpack(image).copy(),
    "list": lambda image: torch.tensor(image.tolist()),
    "copies": lambda image: copy.deepcopy(image) + pickle.loads(pickle.dumps(image)),
    "in place": in_place,
    "cat": lambda image: torch.cat([image, image]),
    "stack elsewhere": lambda image: torch.stack([image, image], 1),
    "type": lambda image: type(image)(image).sin(),
    "kernel": lambda image: v2.functional.resize_image(image, [5, 5]),
    "transform": lambda image: v2.GaussianNoise()(image),
}


@pytest.mark.parametrize("last", [v2.ToPureTensor(), v2.Identity()], ids=["tensor", "tv-image"])
@pytest.mark.parametrize("touch", TOUCHES)
def test_code_that_touches_a_deferred_image_gets_the_stock_pixels(touch, last):
    recipe = v2.Compose([v2.RandomResizedCrop(8), v2.ToImage(), v2.ToDtype(torch.float32, scale=True), last])
    dataset = Pictures(lambda image: (TOUCHES[touch](recipe(image)), recipe(image)))
    held_back(dataset, r"at .*test_offload.py:\d+ reads the pixels; do it on whole batches in batch_transform=")


def test_shape_and_dtype_cost_nothing():
    recipe = standard()

    def looking(image):
        result = recipe(image)
        assert (result.shape, result.size(1), len(result), result.ndim, result.dtype) == (
            (3, 24, 24),
            24,
            3,
            3,
            torch.float32,
        )
        return result.float().contiguous()

    assert not offloaded(Pictures(looking)).on_cpu


@pytest.mark.parametrize("odd", [0, 3])
def test_a_batch_may_mix_deferred_and_computed_images(odd, device):
    dataset = Pictures(v1.Compose([v1.Resize((9, 9)), v1.ToTensor()]), mode="L")
    dataset.images[odd] = dataset.images[odd].convert("P")
    assert held_back(dataset, "mode P; call .convert", device, shuffle=False).offloaded == ["Resize", "ToTensor"]


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (v1.Compose([v1.Pad(-2), v1.CenterCrop(9)]), "negative"),
        (v1.Compose([v1.CenterCrop(9), v1.Pad(12, padding_mode="reflect")]), "mirrors more"),
        (v1.Compose([v1.CenterCrop(9), v1.AugMix()]), "AugMix has no GPU version for this input; put it first"),
    ],
)
def test_what_no_kernel_does_stays_on_the_cpu_with_its_reason(step, reason):
    assert "ToTensor" in held_back(Pictures(v1.Compose([step, v1.ToTensor()])), reason).offloaded


def test_offload_true_says_why_nothing_can_move():
    refused(
        Pictures(v1.Compose([v1.CenterCrop(9), v1.ToTensor(), v1.Normalize(MEAN, STD), v1.ColorJitter(0.4)])),
        "ColorJitter works on pixels that are neither",
    )
    refused(Pictures(v1.Compose([v1.ToTensor(), v1.Resize((9, 9), antialias=False)])), "antialias off")
    refused(Pictures(v1.Compose([v1.CenterCrop(9), v1.ToTensor()]), mode="RGBA"), "mode RGBA")
    refused(TensorDataset(torch.ones(4)), "no image goes through")


def test_a_wrong_argument_raises_torchvisions_own_error():
    with pytest.raises(ValueError, match="larger than input"):
        list(CudaPrefetcher(DataLoader(Pictures(v1.Compose([v1.RandomCrop(99), v1.ToTensor()]))), "cpu", offload=True))


class WithMask(Pictures):
    def __getitem__(self, index):
        image = self.images[index]
        mask = tv_tensors.Mask(torch.from_numpy(np.array(image)[..., 0]))
        return self.transform(image, mask) if self.transform else (image, mask)


def test_masks_stay_aligned():
    recipe = v2.Compose([v2.RandomCrop(20), v2.RandomHorizontalFlip(), v2.ToImage()])
    assert "RandomCrop" in offloaded(WithMask(recipe)).offloaded
    for images, masks in CudaPrefetcher(DataLoader(WithMask(), 4), "cpu", augment=recipe):
        assert torch.equal(images[:, 0], masks)
    with pytest.raises(TypeError, match=r"only torchvision.transforms.v2"):
        list(CudaPrefetcher(DataLoader(WithMask(), 4), "cpu", augment=v1.RandomCrop(20)))


def test_a_label_may_travel_with_the_image_through_v2():
    class Together(Pictures):
        def __getitem__(self, index):
            return self.transform({"image": self.images[index], "label": index})

    assert offloaded(Together(standard(v2))).offloaded == STANDARD


def test_torchvision_is_hooked_only_in_the_fetching_thread_and_only_meanwhile():
    recipe, seen = standard(), []

    def with_a_thread(image):
        thread = threading.Thread(target=lambda: seen.append(type(v1.Compose([v1.ToTensor()])(image))))
        thread.start()
        thread.join()
        return recipe(image)

    def hooked():
        functions = v1.Compose.__call__, Image.Image.resize, v1.functional.to_tensor
        return [function.__code__ for function in functions], dict(vars(recipe)), "data" in vars(torch.Tensor)

    before = hooked()
    for _ in CudaPrefetcher(DataLoader(Pictures(with_a_thread), 4), "cpu", offload=True):
        assert hooked() == before
    assert [kind is torch.Tensor for kind in seen] == [True] * 8


@pytest.mark.parametrize("source", ["files", "pil", "tensors", "front", "collated", "lists"])
def test_augment_takes_any_images_and_draws_for_each(folder, source, device):
    images = [picture(30, 40)] * 8
    tensors = torch.stack([v1.functional.pil_to_tensor(image) for image in images])
    loader = {
        "files": DataLoader(torch.utils.data.Subset(ImageFolder(folder), [0] * 8), 8, num_workers=1),
        "pil": DataLoader(Pictures(sizes=[(30, 40), (50, 20)], repeat=4), 8),
        "tensors": DataLoader(TensorDataset(tensors), 8),
        "front": DataLoader(Pictures(v1.Compose([v1.Resize(30)])), 8),
        "collated": [(tensors, "label")],
        "lists": [(images, "label")],
    }[source]
    seed_all()
    iter(loader)
    want = generator_states()
    seed_all()
    with CudaPrefetcher(loader, device, augment=[v2.RandomResizedCrop(16), v2.RandomHorizontalFlip()]) as prefetcher:
        (batch,) = prefetcher
        assert generator_states() == want
        assert prefetcher.plan().offloaded[-2:] == ["RandomResizedCrop", "RandomHorizontalFlip"]
    assert (batch[0].shape, batch[0].dtype, batch[0].device.type) == ((8, 3, 16, 16), torch.uint8, device)
    assert len(batch[0].flatten(1).unique(dim=0)) == 8


def test_augment_gives_the_pixels_of_its_transforms(device):
    steps = [v1.Resize(20), v1.CenterCrop(16), v1.ToTensor(), v1.Normalize(MEAN, STD)]
    got = list(CudaPrefetcher(DataLoader(Pictures(repeat=10), 36), device, augment=steps))
    assert_same(got, list(DataLoader(Pictures(v1.Compose(steps), repeat=10), 36)), device)


def test_augment_refuses_float_images():
    with pytest.raises(TypeError, match="Take ToTensor and Normalize out"):
        list(CudaPrefetcher(DataLoader(Pictures(standard())), "cpu", augment=v2.RandomHorizontalFlip()))


@pytest.mark.parametrize("mix", [v2.MixUp, v2.CutMix])
def test_mixing_as_batch_transform(mix, device):
    loader = DataLoader(Pictures(v1.Compose([v1.CenterCrop(30), v1.ToTensor()])), 8)
    ((plain, _),) = loader
    ((images, labels),) = CudaPrefetcher(loader, device, offload=True, seed=1, batch_transform=mix(num_classes=8))
    kept = labels[0, 0].item()
    assert 0 < kept < 1
    if mix is v2.MixUp:
        torch.testing.assert_close(images.cpu(), kept * plain + (1 - kept) * plain.roll(1, 0))
    else:
        assert (images.cpu() == plain).all(1).all(0).float().mean().item() == pytest.approx(kept)


def test_a_kornia_module_as_batch_transform(device):
    augmentation = pytest.importorskip("kornia.augmentation")
    loader = DataLoader(Pictures(v1.Compose([v1.CenterCrop(30), v1.ToTensor()])), 8)
    module = augmentation.AugmentationSequential(augmentation.RandomVerticalFlip(p=1))
    assert_same(
        list(CudaPrefetcher(loader, device, offload=True, batch_transform=module)), [[i.flip(2), n] for i, n in loader]
    )
