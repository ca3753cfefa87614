"""The hooks and lazy images themselves: what they cost, when they give way, and that nothing shows them."""

import inspect
import io
import os
import pathlib
import shutil
import threading

import numpy as np
import pytest
import torch
from helpers import ROOT, Pictures, assert_matches_unwrapped, assert_same, difference, epochs_of, picture
from PIL import Image, ImageFilter, JpegImagePlugin
from real_pipelines import Own, paths_in
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms import functional as F1
from torchvision.transforms.v2 import functional as F2

from prefetch import CudaPrefetcher
from prefetch._patching import Hook
from prefetch.images import _private
from prefetch.images.record import hooks
from prefetch.images.record.pillow import methods
from prefetch.images.record.tensor.lazy_tensors import recorded_of
from prefetch.images.record.torchvision.hooks import FUNCTIONALS
from prefetch.images.sources import jpeg

needs_libjpeg = pytest.mark.skipif(not jpeg.has_window_decoder(), reason="built without libjpeg-turbo")
FINISH = v1.Compose([v1.RandomResizedCrop(8), v1.ToTensor()])


def plan_of(items, make, device="cpu", epochs=1, batch_size=4, **options):
    return assert_matches_unwrapped(
        lambda: DataLoader(Own(items, make), batch_size), device, epochs, **{"offload": True, **options}
    )


@pytest.fixture
def decodings(monkeypatch):
    """One entry for each time that a lazily opened JPEG is decoded, whole or in part."""
    seen = []
    for name in ("decode", "_by_pillow"):
        method = getattr(jpeg.Jpeg, name)
        monkeypatch.setattr(
            jpeg.Jpeg, name, lambda *args, method=method, **named: seen.append(1) or method(*args, **named)
        )
    return seen


@needs_libjpeg
def test_a_lazy_image_is_of_pillows_own_class_and_outlives_its_file(folder, tmp_path):
    def make(path):
        copy = shutil.copy(path, tmp_path)
        image = Image.open(copy)
        image.load()
        pathlib.Path(copy).write_bytes(b"gone")
        os.remove(copy)
        assert (type(image), type(image.copy())) == (JpegImagePlugin.JpegImageFile, Image.Image)
        assert (image.format, image.fp, image.info["jfif"]) == ("JPEG", None, 257)
        return FINISH(image)

    assert plan_of(paths_in(folder), make).decoder == "libjpeg-turbo"


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_damaged_file_raises_inside_the_datasets_own_try(kind):
    whole = io.BytesIO()
    picture(300, 300).save(whole, kind)
    whole = whole.getvalue()
    half = len(whole) // 2

    def make(data):
        try:
            return FINISH(Image.open(io.BytesIO(data))), "fine"
        except (OSError, SyntaxError) as error:
            return torch.zeros(3, 8, 8), repr(error)

    files = [whole, whole[:half], whole[:half] + bytes(half), whole]
    assert [note == "fine" for _, note in map(make, files)] == [True, False, False, True]
    assert plan_of(files, make).offloaded


@needs_libjpeg
def test_an_image_that_the_dataset_keeps_is_not_decoded_every_epoch(folder, decodings):
    class Keeping(Own):
        def __getitem__(self, index):
            if isinstance(self.items[index], pathlib.Path):
                self.items[index] = Image.open(self.items[index]).resize((30, 30))
            return FINISH(self.items[index])

    plan = assert_matches_unwrapped(lambda: DataLoader(Keeping(paths_in(folder), None), 8), epochs=4, offload=True)
    assert (len(decodings), plan.on_cpu) == (2 * 24, {})


@needs_libjpeg
def test_several_computed_views_share_one_decoding(folder, decodings):
    def make(path):
        image = Image.open(path)
        return [np.array(image.crop((at, at, 20, 20))) for at in range(5)[::-1]], F1.to_tensor(image.crop((0, 0, 9, 9)))

    plan_of(paths_in(folder), make, offload=True)
    assert len(decodings) == 24 + 1  # It takes the first file to find out.


def test_many_crops_of_one_augmented_image_do_not_each_repeat_its_steps():
    lengths = []

    def make(image):
        blurred = image.filter(ImageFilter.GaussianBlur(1))
        tiles = [blurred.crop((at, 0, at + 4, 4)) for at in range(30)]
        lengths.extend(len(recorded.steps) for recorded in map(recorded_of, tiles) if recorded)
        return torch.stack([F1.to_tensor(tile) for tile in tiles])

    with pytest.warns(UserWarning, match="crop first, and then augment"):
        plan_of([picture(8, 40)], make)
    assert (len(lengths), sum(length > 1 for length in lengths)) == (29, 16)


def test_recording_rests_while_nothing_moves_and_is_tried_again():
    is_recorded = []

    def make(image):
        tensor = F1.to_tensor(image)
        is_recorded.append(type(tensor) is not torch.Tensor)
        return tensor - tensor.mean()

    plan_of([picture(100, 100)] * 2 * 290, make, batch_size=2, offload="auto")
    batches = is_recorded[2 * 290 :: 2]
    *first, again = [number for number, recorded in enumerate(batches) if recorded]
    assert first == [*range(len(first))]
    assert 2 < len(first) <= 32
    assert again - first[-1] == 256


def test_with_no_gpu_only_what_saves_time_is_recorded():
    assert "own code is quicker" in plan_of([picture(32, 32)], FINISH, offload="auto").on_cpu["RandomResizedCrop"]
    assert not plan_of([picture(200, 200)], v1.Compose([v1.Resize(9), v1.ToTensor()]), offload="auto").on_cpu
    recipe = v2.Compose([v2.Resize(110), v2.ToDtype(torch.float32, scale=True)])
    plan = plan_of([F1.pil_to_tensor(picture(120, 120))], recipe, offload="auto")
    assert (list(plan.on_cpu), plan.offloaded) == (["Resize", "ToDtype"], [])


def test_a_large_grey_image_keeps_the_steps_before_its_resize():
    recipe = v1.Compose([v1.Grayscale(3), v1.Resize(20), v1.Lambda(lambda image: image.copy()), v1.ToTensor()])
    assert "ToTensor" in plan_of([picture(1100, 1100, mode="L")], recipe).offloaded


def test_a_parameter_made_of_a_lazy_tensor_is_a_parameter():
    def make(image):
        parameter = torch.nn.Parameter(FINISH(image))
        parameter.square().sum().backward()
        assert type(parameter) is torch.nn.Parameter
        return parameter.grad, FINISH(image)

    with pytest.warns(UserWarning, match=r"nn.Parameter at .*test_lazy_images.py:\d+ reads the pixels"):
        plan_of(Pictures().images, make)


def test_a_kept_stand_in_is_right_outside_the_loader_and_in_other_threads():
    kept, recipe = [], v2.Compose([v2.Resize((6, 6)), v2.ToImage()])
    to_float = v2.ToDtype({tv_tensors.Image: torch.float32, "others": None}, scale=True)
    images = Pictures().images
    list(CudaPrefetcher(DataLoader(Own(images, lambda x: kept.append(recipe(x)) or kept[-1]), 8), "cpu", offload=True))
    assert all(map(recorded_of, kept))
    results, start = [], threading.Barrier(3)

    def use():
        start.wait()
        results.append([to_float(image) for image in kept])

    threads = [threading.Thread(target=use) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(results, [[to_float(recipe(image)) for image in images]] * 3)
    assert all(type(image) is tv_tensors.Image for image in kept)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_hooked_functions_keep_their_signatures_and_can_be_scripted():
    want = inspect.signature(F1.resize)

    def make(image):
        assert inspect.signature(F1.resize) == want
        return torch.jit.script(v1.RandomVerticalFlip(1))(FINISH(image)), FINISH(image)

    with pytest.warns(UserWarning, match="must run on the CPU"):
        plan_of(Pictures().images[:1], make)


def test_an_edit_that_the_warning_names_works():
    def centred(images):
        return images - images.mean((-3, -2, -1), keepdim=True)

    images = Pictures().images
    with pytest.warns(UserWarning, match=r"mean at .*test_lazy_images.py:\d+ reads.*batch_transform="):
        plan_of(images, lambda image: (centred(FINISH(image)), FINISH(image)))
    loader = DataLoader(Own(images, FINISH), 4)
    edited = CudaPrefetcher(loader, "cpu", offload=True, batch_transform=lambda batch: centred(batch[0]))
    want = epochs_of(DataLoader(Own(images, lambda image: centred(FINISH(image))), 4))[0]
    for got, (stock, _) in zip(epochs_of(edited)[0], want):
        torch.testing.assert_close(got, stock)
    assert not edited.plan().on_cpu


def test_a_name_that_a_new_version_lacks_turns_only_its_hook_off(folder, monkeypatch):
    renamed = Hook("PIL.Image", "Image.resize_of_old", methods.resize)
    monkeypatch.setattr(
        hooks.RECORDING, "hooks", [h for h in hooks.RECORDING.hooks if h.name != "Image.resize"] + [renamed]
    )
    _private.warn_of_missing.cache_clear()
    with pytest.warns(UserWarning, match="must run on the CPU"), pytest.warns(match="no PIL.Image.Image.resize_of_old"):
        plan = assert_matches_unwrapped(lambda: DataLoader(ImageFolder(folder, FINISH), 8), offload=True)
    assert "RandomResizedCrop" in plan.on_cpu
    assert "ToTensor" in plan.offloaded


@pytest.mark.parametrize("is_before_the_first_batch", [True, False])
def test_a_function_that_the_user_has_replaced_is_theirs(is_before_the_first_batch, monkeypatch):
    def make(image):
        return F1.vflip(FINISH(image))

    monkeypatch.setattr(hooks.RECORDING, "_prepared", {})
    if not is_before_the_first_batch:
        plan_of(Pictures().images, make)
    monkeypatch.setattr(F1, "vflip", lambda image: image.flip(-1))
    assert "flip" in plan_of(Pictures().images, make).offloaded


@pytest.mark.filterwarnings("ignore:cuda-prefetch.*must run on the CPU")
def test_a_dataset_may_compile_its_transforms():
    def loader():
        torch.compiler.reset()
        flip = torch.compile(lambda image: F2.horizontal_flip(F1.vflip(image)), backend="eager")
        return DataLoader(Own(images, lambda x: (flip(FINISH(x)), flip(FINISH(x).sin()), FINISH(x))), 2)

    images = Pictures().images[:2]
    assert "ToTensor" in assert_matches_unwrapped(loader, offload=True).offloaded


def test_lazy_tensors_in_inference_mode():
    def make(image):
        with torch.inference_mode():
            inside, late = FINISH(image) * 2, FINISH(image)
            return torch.as_tensor(inside.numpy()), inside, late[:, 1:]

    with pytest.warns(UserWarning, match="numpy at"):
        plan_of(Pictures().images, make)


def test_the_docs_name_every_hook():
    page = (ROOT / "docs" / "images.md").read_text().partition("## The hooks")[2]
    tables = hooks.COLLATING, hooks.WATCHING, hooks.CACHING, hooks.RECORDING
    names = {hook.name for table in tables for hook in table.hooks} - {*FUNCTIONALS}
    words = {name: name.removesuffix(".__init__").rpartition(".")[2] for name in names}
    assert [name for name, word in words.items() if f"{word}`" not in page] == []


BILINEAR = InterpolationMode.BILINEAR
SPELLINGS = [
    lambda F, x: F.resize(x, 9),
    lambda F, x: F.resize(size=[4, 4], **{"img" if F is F1 else "inpt": x}),
    lambda F, x: F.resize(x, size=(9, 7), interpolation=2),
    lambda F, x: F.resize(x, [9], max_size=11),
    lambda F, x: F.resized_crop(x, 1, 2, height=9, width=8, size=[5]),
    lambda F, x: F.resized_crop(x, -2, -1, 9, 8, [9, 8]),
    lambda F, x: F.crop(x, top=10, left=10, height=30, width=30),
    lambda F, x: F.center_crop(x, (7,)),
    lambda F, x: F.five_crop(x, 6)[3],
    lambda F, x: F.pad(x, [2]),
    lambda F, x: F.pad(x, (1, 2), 9),
    lambda F, x: F.rotate(x, 30, BILINEAR),
    lambda F, x: F.rotate(x, -20.0, BILINEAR, center=[3, 4], fill=[7]),
    lambda F, x: F.affine(x, 10, (1, 2), 1.1, 5, BILINEAR),
    lambda F, x: F.affine(x, 0, [0, 0], 1, [8], BILINEAR, center=[0, 0]),
    lambda F, x: F.perspective(x, [[0, 0], [9, 0], [9, 9], [0, 9]], [[1, 0], [9, 1], [8, 9], [0, 9]]),
    lambda F, x: F.gaussian_blur(x, 5),
    lambda F, x: F.gaussian_blur(x, [3, 7], 1.5),
    lambda F, x: F.gaussian_blur(x, (5, 3), sigma=(2, 0.5)),
    lambda F, x: F.adjust_brightness(x, 2),
    lambda F, x: F.adjust_contrast(x, contrast_factor=0),
    lambda F, x: F.adjust_hue(x, -0.5),
    lambda F, x: F.adjust_saturation(x, np.float32(1.5)),
    lambda F, x: F.adjust_sharpness(x, 2),
    lambda F, x: F.rgb_to_grayscale(x, num_output_channels=3),
    lambda F, x: F.invert(F.posterize(x, bits=3)),
    lambda F, x: F.equalize(F.solarize(x, 100)),
    lambda F, x: F.autocontrast(F.vflip(F.hflip(x))),
]


@pytest.mark.parametrize("F", [F1, F2], ids=["v1", "v2"])
@pytest.mark.parametrize("form", ["pil", "tensor", "tv-image", "batch"])
def test_functionals_with_the_arguments_that_people_give_them(F, form):
    source = picture(15, 20)

    def make(spelling):
        image = source.resize((19, 14))
        image = image if form == "pil" else F1.pil_to_tensor(image)
        image = {"tv-image": tv_tensors.Image, "batch": lambda x: torch.stack([x, x.flip(-1)])}.get(form, lambda x: x)(
            image
        )
        result = spelling(F, image)
        return F1.pil_to_tensor(result) if form == "pil" else result

    loader = DataLoader(Own(SPELLINGS, make), len(SPELLINGS), collate_fn=lambda samples: [x for x, _ in samples])
    with CudaPrefetcher(loader, "cpu", offload=True) as prefetcher:
        for number, (got, want) in enumerate(zip(*prefetcher, *loader)):
            assert (number, type(got), got.shape) == (number, type(want), want.shape)
            assert difference(got, want).max() <= (1 if form == "pil" else 2), number
        assert len(prefetcher.plan().offloaded) > 8
        assert not prefetcher.plan().on_cpu


@pytest.mark.parametrize("suffix", ["webp", "png", "jpg"])
@pytest.mark.parametrize("loads_first", [False, True])
def test_a_warp_has_the_metadata_that_pillow_gives_it(tmp_path, suffix, loads_first):
    def make(path):
        image = Image.open(path)
        if loads_first:
            image.load()
        turned = image.rotate(20)
        return FINISH(turned), repr(sorted(turned.info))

    picture(40, 50).save(path := tmp_path / f"image.{suffix}")
    assert plan_of([path] * 4, make).offloaded
