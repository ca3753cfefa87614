"""Every file gives what the dataset's own loader gives, pixels or error."""

import io
import pickle
import random
import warnings

import numpy as np
import pytest
from helpers import assert_matches_unwrapped, assert_same, epochs_of, picture
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher, ImageDecodeError
from prefetch.images.sources import jpeg as decode

needs_libjpeg = pytest.mark.skipif(not decode.has_window_decoder(), reason="built without libjpeg-turbo")
RECIPE = transforms.Compose([transforms.RandomResizedCrop(16), transforms.ToTensor()])


def encoded(image, kind="JPEG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def folder_of(root, *contents):
    (root / "a").mkdir()
    for number, data in enumerate(contents):
        (root / "a" / f"{number:04}.JPEG").write_bytes(data)
    return ImageFolder(root, RECIPE)


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(picture(30, 50), exif=exif)


@needs_libjpeg
@pytest.mark.parametrize(
    "options", [{"subsampling": n} for n in range(3)] + [{"restart_marker_rows": 1}, {"quality": 100}]
)
@pytest.mark.parametrize("mode", ["RGB", "L"])
def test_any_window_has_pillows_pixels(options, mode):
    draws = random.Random(0)
    for height, width in ((1, 1), (3, 5), (17, 33), (67, 100)):
        noise = Image.frombytes("RGB", (width, height), draws.randbytes(3 * height * width))
        data = encoded(noise.convert(mode), **options)
        want = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
        assert decode._jpeg.probe(data) == (height, width)
        for _ in range(60):
            top, left = draws.randrange(height), draws.randrange(width)
            out = np.empty((draws.randint(1, height - top), draws.randint(1, width - left), 3), np.uint8)
            assert decode._jpeg.decode(data, top, left, out)
            assert np.array_equal(out, want[top : top + len(out), left : left + out.shape[1]])


@pytest.mark.parametrize("with_libjpeg", [pytest.param(True, marks=needs_libjpeg), False])
def test_unusual_files(tmp_path, with_libjpeg, monkeypatch, device):
    if not with_libjpeg:
        monkeypatch.setattr(decode, "_jpeg", None)
    image = picture(40, 50)
    dataset = folder_of(
        tmp_path,
        *(encoded(image.convert(mode)) for mode in ("RGB", "CMYK", "L")),
        *(encoded(image.convert(mode), "PNG") for mode in ("RGBA", "LA", "1", "I;16")),
        encoded(image.convert("P"), "PNG", transparency=3),
        encoded(image, progressive=True),
        encoded(image, keep_rgb=True),
        encoded(image) + b"a trailer",
        encoded(image, "WEBP"),
        encoded(picture(1500, 1600)),
        turned(),
    )
    plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 7), device, 3, offload=True)
    assert plan.decoder == ("libjpeg-turbo" if with_libjpeg else "pillow")
    assert ("libjpeg-dev" in str(plan)) != with_libjpeg


def test_a_transform_can_read_the_files_metadata(tmp_path):
    dataset = folder_of(tmp_path, turned())
    dataset.transform = transforms.Compose([ImageOps.exif_transpose, transforms.ToTensor()])
    assert dataset[0][0].shape == (3, 50, 30)
    assert_matches_unwrapped(lambda: DataLoader(dataset), offload=True)


GOOD = encoded(picture(60, 60))
SIZE_AT = GOOD.index(b"\xff\xc0") + 5
BAD = {
    "empty": (b"", UnidentifiedImageError),
    "text": (b"<html>not found</html>", UnidentifiedImageError),
    "truncated": (GOOD[:-200], OSError),
    "huge": (GOOD[:SIZE_AT] + b"\xf0\x00\xf0\x00" + GOOD[SIZE_AT + 4 :], Image.DecompressionBombError),
}


@pytest.mark.parametrize("options", [{"offload": True}, {"offload": False}, {"offload": True, "cache": "host"}])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", BAD)
def test_a_bad_file_is_named_and_keeps_pillows_type(tmp_path, name, workers, options):
    data, kind = BAD[name]
    batches = iter(
        CudaPrefetcher(DataLoader(folder_of(tmp_path, GOOD, data, GOOD), num_workers=workers), "cpu", **options)
    )
    next(batches)
    with pytest.raises(ImageDecodeError, match=r"0001\.JPEG \(sample 1\).*on_error") as caught:
        next(batches)
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)
    assert len(list(batches)) == 1


def test_pillows_settings_are_honoured(tmp_path, monkeypatch):
    dataset = folder_of(tmp_path, GOOD, BAD["truncated"][0])
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert_matches_unwrapped(lambda: DataLoader(dataset, 2), offload=True)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with pytest.raises(Image.DecompressionBombError, match="0000"):
        list(CudaPrefetcher(DataLoader(dataset, 2), "cpu", offload=True))


def test_the_datasets_own_except_still_catches(tmp_path):
    class Skipping(ImageFolder):
        def __getitem__(self, index):
            try:
                return super().__getitem__(index)
            except OSError:
                return super().__getitem__(0)

    folder_of(tmp_path, GOOD, BAD["truncated"][0], b"")
    assert_matches_unwrapped(lambda: DataLoader(Skipping(tmp_path, RECIPE), 3), offload=True)


@needs_libjpeg
def test_no_mutant_that_pillow_refuses_is_accepted():
    draws, accepted = random.Random(0), 0
    originals = [GOOD, turned(), encoded(picture(33, 47), restart_marker_blocks=1, icc_profile=b"x" * 20)]
    for _ in range(6000):
        data = bytearray(draws.choice(originals))
        for _ in range(draws.randint(1, 2)):
            data[draws.randrange(len(data))] = draws.choice([0, 1, 2, 255, draws.randrange(256)])
        size = decode._jpeg.probe(bytes(data))
        if size is not None and size[0] * size[1] < 100_000:
            accepted += 1
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                assert Image.open(io.BytesIO(data)).convert("RGB").size == size[::-1]
    assert accepted > 2000


def test_damage_inside_the_scan_looks_as_it_does_to_pillow(tmp_path):
    scan = GOOD.index(b"\xff\xda") + 20
    loader = DataLoader(folder_of(tmp_path, GOOD[: scan + 60] + GOOD[-2:], GOOD[:scan] + GOOD[scan + 90 :]), 2)
    assert_same(epochs_of(CudaPrefetcher(loader, "cpu", offload=True), 4), epochs_of(loader, 4))
