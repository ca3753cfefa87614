"""Files are refused, warned about and read as Pillow would."""

import io
import warnings

import pytest
import torch
from helpers import assert_matches_unwrapped, photo
from image_programs import Remote
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms
from torchvision.datasets.folder import default_loader

from prefetch import Cache, CudaPrefetcher

pytest.importorskip("prefetch._jpeg")

TRANSFORM = transforms.Compose([transforms.CenterCrop(128), transforms.ToTensor()])


def encoded(form="JPEG", size=(900, 1200), **options):
    file = io.BytesIO()
    photo(*size).save(file, form, **options)
    return file.getvalue()


def with_segment(data, marker, body):
    return data[:2] + bytes([0xFF, marker]) + (len(body) + 2).to_bytes(2, "big") + body + data[2:]


class Opening(Dataset):
    def __init__(self, opener):
        self.opener = opener

    def __len__(self):
        return 2

    def __getitem__(self, index):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                return TRANSFORM(self.opener()), str({str(warning.message) for warning in caught})
            except (OSError, ValueError) as error:
                return torch.zeros(3, 128, 128), type(error).__name__


def _false_end(data):
    """A comment between two scans holds the bytes that end a picture, and much of the picture comes after."""
    second = data.index(b"\xff\xda", data.index(b"\xff\xda") + 2)
    return data[:second] + b"\xff\xfe\0\4\xff\xd9" + data[second:]


FILES = {
    "baseline": lambda: encoded(quality=95),
    "progressive": lambda: encoded(progressive=True),
    "motion photo": lambda: encoded() + bytes(3 << 20),
    "with a thumbnail": lambda: with_segment(encoded(quality=95), 0xE9, encoded(size=(40, 40))),
    "with a false end": lambda: _false_end(encoded(progressive=True, quality=95)),
    "cut short": lambda: encoded(quality=95)[:-9000],
    "png": lambda: encoded("PNG", (300, 400)),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("cache", [None, "host", Cache("host", 1)], ids=["plain", "cached", "cache is full"])
def test_a_file_object_is_read_no_more_than_by_pillow(name, cache):
    data, files = FILES[name](), []

    def opener():
        files.append(Remote(data))
        return Image.open(files[-1]).convert("RGB")

    plan = assert_matches_unwrapped(lambda: DataLoader(Opening(opener), 2), cache=cache)
    assert max(file.served for file in files[2:]) <= files[0].served + 100
    if cache != "host" and name in ("baseline", "motion photo", "with a thumbnail"):
        assert "libjpeg-turbo" in plan.decoder


def _short_exif():
    exif = Image.Exif()
    exif[0x0112] = 1
    return exif.tobytes()[:-8]


HEADERS = {
    "a Photoshop block that is cut short": (0xED, b"Photoshop 3.0\0" + b"8BIM\x04\x04"),
    "EXIF that is cut short": (0xE1, _short_exif()),
    "JFIF that is cut short": (0xE0, b"JFIF\0"),
    "Adobe's that is cut short": (0xEE, b"Adobe"),
    "a damaged MPO index": (0xE2, b"MPF\0" + b"MM\0*\0\0\0\x08\xff"),
    "a profile that is cut short": (0xE2, b"ICC_PROFILE\0"),
}


@pytest.mark.parametrize("name", HEADERS)
@pytest.mark.parametrize("decode", ["cpu", pytest.param("gpu", marks=pytest.mark.cuda)])
def test_the_default_loader_refuses_and_warns_as_pillow_does(tmp_path, name, decode):
    (tmp_path / "a.jpg").write_bytes(with_segment(encoded(size=(150, 200)), *HEADERS[name]))
    loader = DataLoader(Opening(lambda: default_loader(tmp_path / "a.jpg")), 2)
    assert next(iter(loader))[1][0] != "set()"
    assert_matches_unwrapped(lambda: loader, "cuda" if decode == "gpu" else "cpu", decode=decode)


def test_a_header_that_pillow_accepts_still_has_only_its_window_decoded(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a.jpg").write_bytes(encoded(exif=exif))
    with CudaPrefetcher(DataLoader(Opening(lambda: default_loader(tmp_path / "a.jpg")), 2), "cpu") as loader:
        list(loader)
        assert loader.plan().decoder.startswith("libjpeg-turbo")


@pytest.mark.parametrize("form", ["BMP", "JPEG"])
@pytest.mark.parametrize("kind", ["path", "remote"])
def test_a_file_that_is_too_large_to_read_at_once_is_not_cut_short(tmp_path, monkeypatch, form, kind):
    monkeypatch.setattr("prefetch.images.sources.opened.READ_AT_ONCE", 70_000)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    (path := tmp_path / "large").write_bytes(data := encoded(form, quality=98))
    dataset = Opening(lambda: Image.open(path if kind == "path" else Remote(data)).rotate(180).crop((0, 0, 128, 128)))
    assert_matches_unwrapped(lambda: DataLoader(dataset, 2), epochs=2, cache="host")


@pytest.mark.parametrize("opener", [default_loader, lambda path: Image.open(path).convert("RGB")])
def test_the_cache_follows_pillows_settings_when_they_are_tightened(tmp_path, monkeypatch, opener):
    (tmp_path / "a.jpg").write_bytes(encoded(size=(200, 200))[:-900])
    loader = DataLoader(Opening(lambda: opener(tmp_path / "a.jpg")), 2)
    with CudaPrefetcher(loader, "cpu", cache="host") as wrapped:
        for lenient, most, outcome in [(True, None, "set()"), (False, None, "OSError"), (True, 30_000, "bomb")]:
            monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", lenient)
            monkeypatch.setattr("PIL.Image.MAX_IMAGE_PIXELS", most)
            assert outcome in next(iter(loader))[1][0]
            assert outcome in next(iter(wrapped))[1][0]
