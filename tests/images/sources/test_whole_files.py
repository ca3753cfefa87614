"""Files that are decoded whole, for cv2.imread and np.array, and phone photos with a second picture inside."""

import builtins
import contextlib
from unittest import mock

import counting
import numpy as np
import pytest
import torch
from helpers import Pictures, assert_matches_unwrapped, picture
from jpegs import saved
from meddling import wrapping
from PIL import Image, ImageDraw
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader
from torchvision.transforms import functional as F

from prefetch import CudaPrefetcher
from prefetch.images.record.pillow.lazy_images import image_recording
from prefetch.images.sources import files
from prefetch.images.sources.jpeg import has_window_decoder

pytestmark = [
    pytest.mark.skipif(not has_window_decoder(), reason="built without libjpeg-turbo"),
    pytest.mark.filterwarnings("ignore:cuda-prefetch.*(on the CPU|no workers)"),
]


def loader_of(read, *paths):
    dataset = Pictures(read, ())
    dataset.images = paths
    return DataLoader(dataset, 2, collate_fn=list)


def _oriented(value):
    exif = Image.Exif()
    exif[0x0112] = value
    return saved(picture(37, 53), exif=exif)


_PLAIN = saved(picture(137, 153))
# Each with whether our decoder takes it.
FILES = {
    **{f"subsampling {kind}": (saved(picture(37, 53), subsampling=kind), True) for kind in range(3)},
    "grey": (saved(picture(37, 53, mode="L")), True),
    "one pixel": (saved(picture(1, 1)), True),
    "upright": (_oriented(1), True),
    "turned": (_oriented(6), False),
    "progressive": (saved(picture(37, 53), progressive=True), False),
    "CMYK": (saved(picture(37, 53, mode="CMYK")), False),
    "cut short": (_PLAIN[:-900], False),
    "with a hole": (_PLAIN[:-900].rstrip(b"\xff") + b"\xff\xd9", False),
    "empty": (b"", False),
    "missing": (None, False),
}


@pytest.mark.parametrize("flags", [(), (1,), (256,), (0,), (-1,), (17,)], ids=str)
@pytest.mark.parametrize("name", FILES)
def test_imread_gives_opencvs_own_array(tmp_path, name, flags):
    cv2 = pytest.importorskip("cv2")
    (data, is_ours), path = FILES[name], tmp_path / "photo.JPG"
    if data is not None:
        path.write_bytes(data)

    def read(path):
        array = cv2.imread(path, *flags)
        return array, array is not None and (array.strides, array.flags.writeable)

    plan = assert_matches_unwrapped(lambda: loader_of(read, str(path)))
    is_colour = flags in ((), (1,)) or (flags == (256,) and hasattr(cv2, "IMREAD_COLOR_RGB"))
    assert (plan.decoder == "libjpeg-turbo") == (is_ours and is_colour)


def test_imread_does_not_go_through_a_replaced_open(tmp_path):
    cv2 = pytest.importorskip("cv2")
    for name, seed in (("a.jpg", 0), ("b.jpg", 1)):
        picture(20, 30, seed).save(tmp_path / name)
    stock = open
    with mock.patch.object(
        builtins, "open", lambda path, *args, **named: stock(str(path).replace("a.jpg", "b.jpg"), *args, **named)
    ):
        assert (
            assert_matches_unwrapped(lambda: loader_of(lambda path: cv2.imread(path), str(tmp_path / "a.jpg"))).decoder
            == "libjpeg-turbo"
        )


@pytest.mark.fails_a_check
def test_an_opencv_with_other_pixels_decodes_for_itself(tmp_path, monkeypatch):
    cv2 = pytest.importorskip("cv2")
    from prefetch.images.model.shortcut import Shortcut

    monkeypatch.setattr("prefetch.images.record.albumentations.hooks._OUR_DECODER", Shortcut("OpenCV decodes"))
    ours = files.Files.as_array
    monkeypatch.setattr(files.Files, "as_array", lambda *args, **named: ours(*args, **named) | 1)
    (tmp_path / "a.jpg").write_bytes(_PLAIN)
    with pytest.warns(UserWarning, match="other pixels.*so OpenCV decodes"):
        assert_matches_unwrapped(lambda: loader_of(lambda path: cv2.imread(path), str(tmp_path / "a.jpg")))


@pytest.mark.parametrize("name", ["subsampling 2", "grey"])
def test_an_array_of_an_opened_file_comes_from_our_decoder_and_is_the_callers(tmp_path, name, device):
    (tmp_path / "a.jpg").write_bytes(FILES[name][0])

    def read(path):
        image = Image.open(path)
        array, kept = np.array(image), np.asarray(image)
        array //= 2
        crop = F.to_tensor(image.crop((3, 4, 20, 30)))
        ImageDraw.Draw(image).line((0, 0, 30, 30))
        return array, kept, crop, np.array(image), image.tobytes("raw", image.mode, 0, -1)

    loader = loader_of(read, tmp_path / "a.jpg")
    assert assert_matches_unwrapped(lambda: loader, device).decoder == "libjpeg-turbo"
    assert counting.work_of(CudaPrefetcher(loader, "cpu"))["decodes"] == 1


def test_a_phone_photo_from_torchvisions_loader_has_pillows_metadata(tmp_path):
    picture(80, 90).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[picture(8, 9)])
    loader = loader_of(lambda path: repr(default_loader(path).info), tmp_path / "a.jpg")
    assert_matches_unwrapped(lambda: loader)


def _both(image):
    first = F.to_tensor(image.resize((9, 9)))
    image.seek(1)
    second = F.to_tensor(image.resize((9, 9)))
    image.seek(0)
    return first, second, F.to_tensor(image.copy())


def _there_and_back(image):
    image.load()
    image.seek(1)
    image.seek(0)
    return F.to_tensor(image)


PHONE_READS = {
    "the first": lambda image: F.to_tensor(image.convert("RGB").crop((9, 9, 50, 60))),
    "a warp": lambda image: F.to_tensor(image.rotate(9)),
    "the second": lambda image: image.seek(1) or F.to_tensor(image),
    "the second after loading": lambda image: (image.load(), image.seek(1), torch.tensor(np.array(image)))[2],
    "both": _both,
    "there and back": _there_and_back,
}


@pytest.mark.parametrize("decode", ["cpu", "gpu"])
@pytest.mark.parametrize("read", PHONE_READS)
def test_each_picture_of_a_phone_photo(tmp_path, read, decode, device):
    picture(80, 90).save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[picture(80, 90, 1)])
    loader = loader_of(lambda path: PHONE_READS[read](Image.open(path)), tmp_path / "a.jpg")
    plan = assert_matches_unwrapped(lambda: loader, device, decode=decode if device == "cuda" else "cpu")
    assert (plan.decoder == "pillow") == (read == "the second")


@pytest.mark.parametrize("then", ["crop", "draw", "change the array", "patch"])
def test_a_photo_that_opencv_decodes_from_bytes_and_hands_to_pillow(photos, then, device):
    """As Ultralytics' classifier reads its files."""
    import cv2

    recipe = transforms.Compose([transforms.RandomResizedCrop(224), transforms.ToTensor()])
    lazy = []

    def read(path):
        array = cv2.cvtColor(cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_COLOR), cv2.COLOR_BGR2RGB)
        lazy.append(image_recording(image := Image.fromarray(array)) is not None)
        if then == "draw":
            image.paste(0, (9, 9, 200, 200))
        elif then == "change the array":
            array //= 2
        return image

    with wrapping(Image, "frombuffer")(None) if then == "patch" else contextlib.nullcontext():
        plan = assert_matches_unwrapped(lambda: DataLoader(ImageFolder(photos, recipe, loader=read), 6), device)
    assert (plan.decoder, "whole images" in str(plan)) == ("libjpeg-turbo", True)
    assert lazy == [False] * 12 + [then != "patch"] * 12
