"""A case on each side of every size at which the code changes its way, through whole recipes.

Each must give the stock batches. Where the two ways can be told apart, each case also checks which was taken.
"""

import contextlib
import functools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import MEAN, STD, Bound, Pictures, assert_matches_unwrapped, both_ways, photo, picture
from jpegs import saved
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import InterpolationMode as Mode
from torchvision.transforms import v2

from prefetch import CudaPrefetcher
from prefetch.images.record.pillow import methods
from prefetch.images.run import canvas, originals, sharing
from prefetch.images.sources import files, memory
from prefetch.images.sources.jpeg import has_window_decoder

pytestmark = pytest.mark.filterwarnings("ignore:cuda-prefetch.*on the CPU", "ignore::DeprecationWarning")
sides = pytest.mark.parametrize("beyond", [0, 1])
FINISH = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD)]


@contextlib.contextmanager
def watched(holder, name):
    with mock.patch.object(holder, name, autospec=True, side_effect=getattr(holder, name)) as calls:
        yield calls


def folder_of(root, *files, suffix="jpg"):
    (root / "all").mkdir()
    for number, file in enumerate(files):
        path = root / "all" / f"{number}.{suffix}"
        path.write_bytes(file) if isinstance(file, bytes) else file.save(path, compress_level=1)
    return root


def check(dataset, device, epochs=1, **options):
    return assert_matches_unwrapped(
        functools.partial(DataLoader, dataset, 2, collate_fn=list), device, epochs, **options
    )


def in_memory(recipe, *images):
    dataset = Pictures(recipe, ())
    dataset.images = images
    return dataset


@pytest.fixture
def originals_may_stay(monkeypatch):
    """As for a file that is very small for its pixels."""
    monkeypatch.setattr("prefetch.images.record.living.IN_A_BATCH", originals.Allowance(1000, 0, True))


AFTER_SHRINKING = {
    "validation": [v2.Resize(256), v2.CenterCrop(224)],
    "flipped": [v2.RandomHorizontalFlip(1), v2.Resize(256, Mode.BICUBIC), v2.RandomVerticalFlip(1), v2.RandomCrop(99)],
    "padded": [v2.Resize(200), v2.CenterCrop((224, 128))],
    "mirrored": [v2.Resize(256), v2.CenterCrop(99), v2.RandomCrop(110, 20, padding_mode="reflect")],
    "all padding": [
        v2.Resize(99, Mode.NEAREST),
        v2.Pad(50, padding_mode="edge"),
        lambda x: v2.functional.crop(x, 1, 2, 9, 9),
    ],
}


@pytest.mark.cuda
@sides
@pytest.mark.parametrize("recipe", AFTER_SHRINKING)
@pytest.mark.parametrize("source", ["jpg", "png", "decode_image", "cached"])
def test_a_megapixel(tmp_path, source, recipe, beyond, originals_may_stay):
    root = folder_of(tmp_path, photo(1024, 1024 + beyond), suffix="png" if source == "png" else "jpg")
    loader = {"loader": decode_image} if source == "decode_image" else {}
    dataset = ImageFolder(root, v2.Compose([*AFTER_SHRINKING[recipe], *FINISH]), **loader)
    with watched(sharing, "_resized") as shrinks:
        plan = check(dataset, "cuda", 2, cache="host" if source == "cached" else None)
    assert not plan.on_cpu
    assert source == "png" or bool(shrinks.call_count) == beyond  # A PNG is shrunk as soon as it is resized.


@pytest.mark.cuda
@sides
def test_a_quarter_of_the_pixels(tmp_path, beyond):
    recipe = v2.Compose([v2.Resize((550, 550 - beyond)), v2.RandomCrop(224), *FINISH])
    with watched(sharing, "_resized") as shrinks:
        check(ImageFolder(folder_of(tmp_path, photo(1100, 1100)), recipe), "cuda")
    assert bool(shrinks.call_count) == beyond


@sides
def test_a_megapixel_that_is_shrunk_after_other_steps_or_as_floats(tmp_path, beyond, device):
    root = folder_of(tmp_path, photo(1024, 1024 + beyond))
    plan = check(ImageFolder(root, v2.Compose([v2.RandomInvert(1), v2.Resize(64), *FINISH])), device, offload=True)
    assert bool(plan.on_cpu) == beyond
    recipe = v2.Compose([v2.ToTensor(), v2.Resize((64, 64))])
    loader = DataLoader(ImageFolder(root, recipe))
    with CudaPrefetcher(loader, device) as prefetcher:
        ((got, _),), ((want, _),) = prefetcher, loader
        assert device == "cpu" or bool(prefetcher.plan().on_cpu) == beyond
    assert not Bound(in_floats=True).problem(got, want)


@sides
@pytest.mark.parametrize("is_first", [False, True])
def test_a_large_mask_that_is_trimmed_and_then_shrunk(is_first, beyond, device):
    def scene(size):
        mask = tv_tensors.Mask(torch.from_numpy(np.array(photo(*size).convert("L")) // 32))
        return v2.Compose([v2.Resize(256), v2.RandomCrop(128), v2.ToImage()])(photo(*size), mask)

    sizes = [(300, 300), (1500, 2000) if beyond else (1000, 1000)][:: -1 if is_first else 1]
    with watched(memory.KnownWindow, "read") as reads:
        assert_matches_unwrapped(lambda: DataLoader(in_memory(scene, *sizes)), device, offload=True)
    assert not beyond or reads.call_count


@sides
def test_an_original_that_is_too_heavy_for_its_crop(beyond, device):
    # 2.5 times 64 x 64 bytes, and 32 KiB more, are 168 x 256.
    recipe = v2.Compose([v2.RandomHorizontalFlip(1), v2.RandomCrop(64), v2.ToImage()])
    with watched(originals, "_on_part") as parts:
        check(in_memory(recipe, picture(168, 256 + beyond, mode="L")), device, offload=True)
    assert bool(parts.call_count) == beyond


@sides
@pytest.mark.parametrize("recipe", AFTER_SHRINKING)
@pytest.mark.parametrize("source", ["jpg", "png", "decode_image"])
def test_an_original_that_is_too_heavy_for_its_resize(tmp_path, source, recipe, beyond, device):
    image = photo(700, 900) if beyond else photo(90, 100)
    file = image if source == "png" else saved(image, quality=100, subsampling=0) + bytes(beyond << 20)
    root = folder_of(tmp_path, file, suffix="png" if source == "png" else "jpg")
    loader = {"loader": decode_image} if source == "decode_image" else {}
    dataset = ImageFolder(root, v2.Compose([*AFTER_SHRINKING[recipe], *FINISH]), **loader)
    with watched(originals.Lightener, "__call__") as lightened:
        check(dataset, device, offload=True)
    assert bool(lightened.call_count) == beyond or not has_window_decoder()


@sides
def test_a_warp_to_a_quarter_of_an_image_in_memory(beyond, device):
    def warped(image):
        return v2.PILToTensor()(
            image.transform((100 + beyond, 99 + beyond), Image.Transform.AFFINE, (1, 0.1, 0, 0, 1, 0))
        )

    with watched(methods, "snapshot") as copies:
        check(in_memory(warped, picture(200, 200)), device, offload=True)
    assert bool(copies.call_count) == beyond


@sides
def test_an_image_that_is_worth_recording_with_no_gpu(beyond):
    plan = check(in_memory(v2.Compose([v2.Resize(32), *FINISH]), picture(100, 99 + beyond)), "cpu")
    assert bool(plan.offloaded) == beyond


@sides
def test_a_batch_from_the_host_cache_that_is_drawn_at_once(tmp_path, beyond):
    recipe = v2.Compose([v2.RandomResizedCrop(224), *FINISH])
    dataset = ImageFolder(folder_of(tmp_path, *[photo(1024, 1024 + beyond)] * 2), recipe)
    with watched(canvas, "draw_all") as drawn:
        assert_matches_unwrapped(lambda: DataLoader(dataset, 2), "cpu", 3, cache="host")
    assert bool(drawn.call_count) != beyond


@sides
@pytest.mark.parametrize("loader", [None, lambda path: Image.open(path).convert("RGB")], ids=["default", "Image.open"])
def test_a_file_of_64_mebibytes(tmp_path, loader, beyond, device):
    file = saved(picture(300, 400)).ljust(files.READ_AT_ONCE + beyond, b"\0")
    recipe = v2.Compose([v2.RandomResizedCrop(224), *FINISH])
    plan = check(ImageFolder(folder_of(tmp_path, file), recipe, **({"loader": loader} if loader else {})), device)
    # An opened file that is too large to read at once is read to the end of its picture.
    assert (plan.decoder == "pillow") == ((beyond and not loader) or not has_window_decoder())


@pytest.mark.cuda
@sides
def test_a_scan_of_eight_mebibytes(tmp_path, beyond, monkeypatch):
    scans = pytest.importorskip("prefetch.images.sources.gpu_jpeg.scans")
    file = saved(photo(900, 1000), quality=98)
    # The simulated GPU would take a minute for eight of them.
    size = scans._scan.read(file, 0, 0, 900, 1000).size
    monkeypatch.setattr(scans, "MOST_SCAN_BYTES", size - beyond)
    recipe = v2.Compose([v2.Resize((224, 224)), *FINISH])
    assert (check(ImageFolder(folder_of(tmp_path, file), recipe), "cuda", decode="gpu").decoder != "gpu") == beyond


@pytest.mark.cuda
@sides
def test_a_flat_stretch_of_twelve_lanes(tmp_path, beyond):
    scans = pytest.importorskip("prefetch.images.sources.gpu_jpeg.scans")
    # An MCU of one colour takes four bytes, so each row of 32 takes a lane.
    image = photo(600, 512)
    image.paste("white", (0, 160, 512, 160 + 16 * (scans.MOST_REPEATING_LANES + beyond)))
    recipe = v2.Compose([v2.Resize((224, 224)), *FINISH])
    assert (check(ImageFolder(folder_of(tmp_path, image), recipe), "cuda", decode="gpu").decoder != "gpu") == beyond


# Of a program's tile, of the block of weights, of the pixels that `tone` takes at once, and of the canvas's strip.
@pytest.mark.parametrize(
    "size", [(1, 511), (16, 32), (3, 171), (255, 2), (256, 16), (257, 17), (63, 65), (17, 241), (33, 31)]
)
@pytest.mark.parametrize("on_tensors", [False, True])
def test_the_edges_of_blocks(tmp_path, size, on_tensors, device):
    steps = [v2.Resize(size), v2.ColorJitter(0.4, 0.4), v2.RandomEqualize(1), v2.RandomAutocontrast(1)]
    recipe = v2.Compose([*[v2.ToImage()] * on_tensors, *steps, *FINISH, v2.RandomErasing(1)])
    dataset = ImageFolder(folder_of(tmp_path, picture(*size), picture(300, 200)), recipe)
    assert not check(dataset, device, offload=True, decode="gpu" if device == "cuda" else "cpu").on_cpu


@sides
def test_a_mean_that_torch_adds_up_exactly(beyond, device):
    recipe = v2.Compose([v2.PILToTensor(), v2.ColorJitter(contrast=0.9), v2.RandomSolarize(99, 1), *FINISH])
    assert bool(check(in_memory(recipe, picture(273, 241 + beyond)), device, offload=True).on_cpu) == beyond


@sides
def test_positions_that_pillow_holds_in_fixed_point(beyond, device):
    def sheared(image):
        matrix = (1, 0.37, 0, 0.0001, 1, 0)
        return v2.PILToTensor()(image.transform(image.size, Image.Transform.AFFINE, matrix))

    got, want, plan = both_ways(in_memory(sheared, photo(6, 32_760 + 10 * beyond)), device)
    assert not plan.on_cpu
    assert not Bound(outliers=bool(beyond)).problem(got, want)


@pytest.mark.parametrize("height", [299, 301, 1000, 1001])
def test_which_pass_of_a_resize_pillow_takes_first(height, device):
    """Pillow 13 goes by how much each side shrinks, and Pillow 12 by a hundred to one."""
    recipe = v2.Compose([v2.Resize((286, 3)), *FINISH])
    assert not check(in_memory(recipe, picture(height, 10)), device, offload=True).on_cpu


@sides
def test_the_widest_box_blur(beyond, device):
    def blurred(image):
        return v2.ToTensor()(image.filter(ImageFilter.BoxBlur(256 + beyond)))

    assert (
        bool(
            check(in_memory(lambda image: blurred(v2.Resize(9)(image)), picture(30, 900)), device, offload=True).on_cpu
        )
        == beyond
    )


@sides
def test_an_image_with_an_inside_to_sharpen(beyond, device):
    recipe = v2.Compose([v2.RandomAdjustSharpness(3, 1), *FINISH])
    assert not check(in_memory(recipe, picture(2 + beyond, 224)), device, offload=True).on_cpu


@pytest.mark.cuda
@sides
def test_a_clip_of_256_frames(beyond):
    clip = torch.randint(256, (256 + beyond, 3, 12, 16), dtype=torch.uint8)
    assert bool(check(in_memory(v2.Compose([v2.Resize(8), v2.RandomInvert(1)]), clip), "cuda").offloaded) != beyond


@sides
def test_pillows_limit_on_pixels(tmp_path, beyond, device, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 300 * 400 - beyond)
    dataset = ImageFolder(folder_of(tmp_path, picture(300, 400)), v2.Compose([v2.RandomResizedCrop(224), *FINISH]))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Image.DecompressionBombWarning)
        assert (check(dataset, device).decoder != "pillow") == has_window_decoder()
    # Once for each image of the stock loader, and as often for ours.
    assert sum(warning.category is Image.DecompressionBombWarning for warning in caught) == 2 * len(dataset) * beyond


@pytest.mark.cuda
@sides
@pytest.mark.parametrize("limit", ["blur", "holes", "warp"])
def test_the_limits_of_opencvs_ops(limit, beyond):
    A = pytest.importorskip("albumentations")
    size, make = {
        "blur": ((70, 80), lambda: A.GaussianBlur((63 + 2 * beyond,) * 2, (9, 9), p=1)),
        "holes": ((70, 80), lambda: A.CoarseDropout((1024 + beyond,) * 2, (1, 2), (1, 2), p=1)),
        "warp": ((4, 31_990 + 20 * beyond), lambda: A.Affine(translate_px=(1, 1), p=1)),
    }[limit]

    def dataset():
        recipe = A.Compose([make(), A.ToTensorV2()], seed=0)
        return in_memory(lambda image: recipe(image=np.array(image))["image"], photo(*size))

    with CudaPrefetcher(DataLoader(dataset()), "cuda") as prefetcher:
        ((got, _),), ((want, _),) = prefetcher, DataLoader(dataset())
        assert bool(prefetcher.plan().on_cpu) == beyond
    assert not Bound(limit != "holes").problem(got, want)
