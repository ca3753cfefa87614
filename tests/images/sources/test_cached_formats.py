"""Every format and mode that Pillow writes and opens is kept, and its image is then just as Pillow would leave it."""

import functools
import io
import subprocess
import sys
import time
import warnings
from unittest import mock

import numpy as np
import pytest
import torchvision
from helpers import assert_matches_unwrapped, assert_same, epochs_of, picture
from PIL import Image, ImageOps, PngImagePlugin, TiffImagePlugin, WebPImagePlugin
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision import transforms as v1
from torchvision.io import ImageReadMode, read_file, read_image

from prefetch import Cache, CudaPrefetcher
from prefetch.images.record import hooks
from prefetch.images.sources.cache import encoded, formats
from prefetch.images.sources.cache.keeper import Keeper
from prefetch.images.sources.cache.reader import CacheReader

pytestmark = pytest.mark.filterwarnings("ignore:.*(must run on the CPU|transformed on the CPU|has no workers)")
MODES = ("RGB", "L", "P", "RGBA", "LA", "1", "CMYK", "I;16", "F")
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "PPM", "TGA", "PCX", "SGI", "JPEG2000", "AVIF", "QOI", "DDS")


def exif(turn):
    tags = Image.Exif()
    tags[0x0112], tags[0x010F] = turn, "maker"
    return tags


def variants(name):
    yield from ((mode, {}) for mode in MODES)
    if name in ("PNG", "GIF"):
        yield "P", {"transparency": 3}
    if name == "PNG":
        text = PngImagePlugin.PngInfo()
        text.add_itxt("title", "Zürich", "de")
        yield "RGB", {"pnginfo": text, "transparency": (1, 2, 3)}
    if name in ("JPEG", "WEBP", "TIFF", "AVIF"):
        yield from (("RGB", {"exif": exif(turn)}) for turn in (1, 3 if name == "TIFF" else 6))
    if name == "TIFF":
        for compression in ("tiff_lzw", "jpeg"):
            yield "RGB", {"compression": compression, "exif": exif(3)}
        yield "L", {"exif": exif(6), "compression": "tiff_lzw"}
        yield "P", {"compression": "tiff_adobe_deflate"}
    if name == "JPEG":
        yield "RGB", {"progressive": True}
        yield "RGB", {"format": "MPO", "save_all": True, "append_images": [picture(9, 9)]}
    if name == "WEBP":
        yield "RGBA", {"lossless": True}


def write(root, name, size=(37, 52)):
    """Those that this Pillow can also read."""
    paths = []
    for number, (mode, settings) in enumerate(variants(name)):
        path = root / f"{number}.{name.lower()}"
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                image = picture(*size, number).convert("L" if mode in ("I;16", "F") else "RGB").convert(mode)
                if mode.endswith("A"):
                    image.putalpha(picture(*size, 99, "L"))
                image.save(path, **{"format": name, **settings})
                Image.open(io.BytesIO(path.read_bytes())).load()
        except (OSError, ValueError, KeyError):
            continue
        paths.append(path)
    time.sleep(0.05)
    return paths or pytest.skip(f"this Pillow does not write {name}")


def state_of(image):
    plain = (type(None), bool, int, float, str, bytes, tuple, list, dict)
    fields = {name: value for name, value in vars(image).items() if isinstance(value, plain)}
    for name in ("map", "fp", "_readonly", "readonly", "_im", "tile"):
        fields.pop(name, None)
    return type(image).__name__, repr(sorted(fields.items())), image.palette and repr(vars(image.palette))


class Inspects(Dataset):
    def __init__(self, paths, opener):
        self.paths, self.opener = paths, opener

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with self.opener(self.paths[index]) as image:
            before = image.format, image.mode, image.size, repr(image.info), image.filename
            pixels = np.array(image)
            after = state_of(image), dict(image.getexif()), image.getpalette(), repr(getattr(image, "text", None))
            return before, pixels, after, np.array(ImageOps.exif_transpose(image).convert("RGBA"))


def loader_of(read):
    class One(Inspects):
        def __getitem__(self, index):
            return read()

    return DataLoader(One([0], None), None)


OPENERS = {"path": lambda path: Image.open(path), "bytes": lambda path: Image.open(io.BytesIO(path.read_bytes()))}


@pytest.mark.parametrize("opener", OPENERS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_later_run_decodes_nothing_and_sees_what_pillow_gives(tmp_path, name, opener):
    dataset, cache = Inspects(write(tmp_path, name), OPENERS[opener]), Cache("disk", directory=tmp_path)
    for _ in range(2):
        plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 4, collate_fn=list), cache=cache)
    assert plan.decoder == "cache"


@pytest.mark.parametrize("name", ["JPEG", "PNG", "WEBP", "TIFF", "BMP"])
def test_so_it_does_at_a_photos_size(tmp_path, name):
    """Pillow then reads in blocks, and writes several strips or chunks."""
    dataset, cache = Inspects(write(tmp_path, name, (375, 501)), OPENERS["path"]), Cache("disk", directory=tmp_path)
    for _ in range(2):
        plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 4, collate_fn=list), cache=cache)
    assert plan.decoder == "cache"


@pytest.mark.parametrize("where", ["host", "disk"])
def test_a_file_that_cannot_be_kept_is_not_tried_again(tmp_path, monkeypatch, where):
    """Its EXIF follows the pixels, so only loading finds it."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    picture(37, 52).save(path := tmp_path / "a.png")
    tags, data = io.BytesIO(), path.read_bytes()
    PngImagePlugin.putchunk(tags, b"eXIf", exif(6).tobytes()[6:])
    path.write_bytes(data[:-12] + tags.getvalue() + data[-12:])
    tries, decoded = [], formats.decoded
    monkeypatch.setattr(formats, "decoded", lambda *args: tries.append(args) or decoded(*args))
    dataset = Inspects([path], OPENERS["path"])
    plan = assert_matches_unwrapped(lambda: DataLoader(dataset, collate_fn=list), epochs=3, cache=where)
    assert (len(tries), plan.decoder) == (1, "pillow")
    assert_matches_unwrapped(lambda: DataLoader(dataset, collate_fn=list), cache=where)
    assert len(tries) == (1 if where == "disk" else 2)


def test_nor_is_it_read_again_to_find_that_out(tmp_path, monkeypatch):
    cv2 = pytest.importorskip("cv2")
    cv2.imwrite(path := str(tmp_path / "depth.png"), np.arange(600, dtype=np.uint16).reshape(20, 30))
    time.sleep(0.05)
    with CudaPrefetcher(
        loader := loader_of(lambda: cv2.imread(path, cv2.IMREAD_UNCHANGED)), "cpu", cache="host"
    ) as cached:
        list(cached)
        monkeypatch.setattr(Keeper, "_by_bytes", None)
        assert_same(epochs_of(cached), epochs_of(loader))


@pytest.mark.filterwarnings("ignore:.*(max_side shrinks|deprecated)")
@pytest.mark.parametrize("profile", [b"", b"odd"])
@pytest.mark.parametrize("read", ["Image.open", "cv2.imread"])
def test_max_side_adds_no_value_to_a_mask_in_a_lossless_webp(tmp_path, read, profile):
    library, function = (Image, "open") if read == "Image.open" else (pytest.importorskip("cv2"), "imread")
    mask = Image.fromarray(np.random.default_rng(0).choice(np.uint8([0, 80, 255]), (37, 52)))
    for name, settings in (("mask", {"lossless": True}), ("photo", {})):
        mask.save(tmp_path / f"{name}.webp", icc_profile=profile, **settings)

    class Reads(Inspects):
        def __getitem__(self, index):
            return [np.array(getattr(library, function)(str(tmp_path / f"{name}.webp"))) for name in ("mask", "photo")]

    with CudaPrefetcher(DataLoader(Reads([0], None)), "cpu", cache=Cache("host", max_side=26)) as cached:
        for (small, photo), *_ in epochs_of(cached, 2):
            assert small.unique().tolist() == [0, 80, 255]
            filtered = Image.open(tmp_path / "photo.webp").resize((26, 18), Image.Resampling.BICUBIC)
            assert np.array_equal(photo[0, ..., 1], np.array(filtered)[..., 1])


def by_torchvision(name):
    if not hasattr(torchvision.io, name):
        pytest.skip(f"this torchvision has no {name}")
    return lambda path: getattr(torchvision.io, name)(read_file(path)).permute(1, 2, 0)


def by_opencv():
    cv2 = pytest.importorskip("cv2")
    return lambda path: cv2.imread(filename=path, flags=np.int64(cv2.IMREAD_UNCHANGED))[..., [2, 1, 0, 3]]


@pytest.mark.filterwarnings("ignore:.*(max_side shrinks|deprecated)")
@pytest.mark.parametrize("name", ["decode_image", "decode_png", "decode_webp", "imread"])
def test_max_side_filters_each_channel_of_a_photo_with_alpha(tmp_path, name):
    read = by_opencv() if name == "imread" else by_torchvision(name)
    (photo := picture(375, 500)).putalpha(picture(375, 500, 1, "L"))
    photo.save(path := str(tmp_path / f"a.{'webp' if 'webp' in name else 'png'}"), lossless=True, exact=True)
    want = np.dstack([band.resize((320, 240), Image.Resampling.BICUBIC) for band in photo.split()])
    with CudaPrefetcher(loader_of(lambda: read(path)), "cpu", cache=Cache("host", max_side=320)) as cached:
        assert all(np.array_equal(found, want) for (found,) in epochs_of(cached, 2))
        assert cached._engine.meter.last.decoders == {"cache"}


@pytest.mark.filterwarnings("ignore:.*(max_side shrinks|opens no image)")
@pytest.mark.parametrize("is_lossless", [True, False])
def test_max_side_tells_a_mask_by_an_animated_webps_first_frame(tmp_path, is_lossless):
    frames = [Image.fromarray(np.random.default_rng(at).choice(np.uint8([0, 80, 255]), (37, 52))) for at in range(2)]
    frames[0].save(path := tmp_path / "a.webp", save_all=True, append_images=frames[1:], lossless=is_lossless)
    want = Image.open(path).resize((26, 18), Image.Resampling.NEAREST if is_lossless else Image.Resampling.BICUBIC)
    loader = loader_of(lambda: np.array(Image.open(path)))
    with CudaPrefetcher(loader, "cpu", cache=Cache("host", max_side=26)) as cached:
        assert [np.array_equal(found, want) for found in cached] == [True]


@pytest.mark.filterwarnings("ignore:.*(max_side shrinks|opens no image)")
@pytest.mark.parametrize("name", FORMATS)
def test_max_side_gives_the_same_whether_or_not_a_format_is_kept(tmp_path, name, monkeypatch):
    class Shrunk(Inspects):
        def __getitem__(self, index):
            with Image.open(self.paths[index]) as image:
                return np.array(image), np.array(image.convert("RGBA"))

    def run():
        loader = DataLoader(Shrunk(paths, None), collate_fn=list)
        with CudaPrefetcher(loader, "cpu", cache=Cache("disk", max_side=26, directory=tmp_path)) as cached:
            return list(cached), cached.plan().decoder

    paths = write(tmp_path, name)
    (first, _), (second, decoder) = run(), run()
    monkeypatch.setattr(CacheReader, "of_file", lambda *_: None)
    assert_same([first, second], [run()[0]] * 2)
    assert decoder == "cache"


def test_files_that_are_left_to_pillow_load_as_ever(tmp_path, monkeypatch):
    """It maps such a TIFF, and goes on with a DDS from where it stopped reading."""
    picture(20, 30, mode="L").save(tmp_path / "a.tiff", exif=exif(6))
    picture(20, 30, mode="L").save(tmp_path / "a.dds")
    monkeypatch.setattr(formats, "end_loading", None)

    class Reads(Inspects):
        def __getitem__(self, index):
            return np.array(Image.open(tmp_path / "a.dds"))

    assert_matches_unwrapped(lambda: DataLoader(Reads([0], None)), epochs=2, cache="host")
    monkeypatch.undo()
    dataset = Inspects([tmp_path / "a.tiff"], OPENERS["path"])
    assert_matches_unwrapped(lambda: DataLoader(dataset, collate_fn=list), epochs=2, cache="host")


@pytest.mark.parametrize("first", ["patched", "stock"])
def test_runs_with_and_without_a_patched_plugin_keep_apart(tmp_path, first):
    (folder := tmp_path / "data" / "a").mkdir(parents=True)
    write(folder, "PNG")
    dataset, load_end = datasets.ImageFolder(folder.parent, v1.PILToTensor()), PngImagePlugin.PngImageFile.load_end

    def flipping(image):
        load_end(image)
        image.im = image.im.transpose(Image.Transpose.FLIP_TOP_BOTTOM)

    for turn in range(4):
        is_patched = (turn % 2 == 0) == (first == "patched")
        with mock.patch.object(PngImagePlugin.PngImageFile, "load_end", flipping if is_patched else load_end):
            plan = assert_matches_unwrapped(lambda: DataLoader(dataset, 4), cache=Cache("disk", directory=tmp_path))
        assert (plan.decoder == "cache") == (turn > 1 and not is_patched)


class Photos(Inspects):
    def __getitem__(self, index):
        return v1.Compose([v1.RandomResizedCrop(20), v1.PILToTensor()])(self.opener(self.paths[index]))


@pytest.mark.parametrize("where", ["host", "device", "disk"])
@pytest.mark.parametrize("name", ["WEBP", "TIFF"])
def test_their_transforms_are_offloaded(tmp_path, monkeypatch, name, where, device):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    paths = [path for path in write(tmp_path, name) if Image.open(io.BytesIO(path.read_bytes())).mode == "RGB"]
    loader = DataLoader(Photos(paths, OPENERS["path"]), 2)
    with CudaPrefetcher(loader, device, offload=True, cache=where) as cached:
        assert_same(epochs_of(cached, 2), epochs_of(loader, 2), device)
        assert cached._engine.meter.last.decoders == {"cache"}
        assert "RandomResizedCrop" in cached.plan().offloaded


@pytest.mark.parametrize("name", ["GIF", "WEBP", "PNG", "TIFF", "MPO"])
def test_later_frames_follow_as_ever(tmp_path, name):
    frames = [picture(20, 30, seed) for seed in range(2 if name == "MPO" else 3)]  # Pillow 11 cannot read a third.
    frames[0].save(tmp_path / "film", name, save_all=True, append_images=frames[1:])
    time.sleep(0.05)

    class Frames(Inspects):
        def __getitem__(self, index):
            with Image.open(tmp_path / "film") as film:
                return [film.seek(frame) or np.array(film.convert("RGB")) for frame in (*range(len(frames)), 0)]

    assert_matches_unwrapped(lambda: DataLoader(Frames([0], None)), epochs=3, cache=Cache("disk", directory=tmp_path))


@pytest.mark.parametrize("through", ["buffer", "file"])
def test_a_webp_keeps_the_picture_that_it_was_opened_with(tmp_path, through):
    """Pillow reads all of it at once, so the buffer may be used again or the file closed."""

    class Reuses(Inspects):
        def __getitem__(self, index):
            images = []
            with io.BytesIO() if through == "buffer" else open(tmp_path / "one.webp", "w+b") as file:
                for seed in range(2):
                    file.seek(0)
                    picture(20, 30, seed).save(file, "WEBP")
                    file.flush()
                    images.append(Image.open(file if through == "buffer" else file.name))
            return [np.array(image) for image in images]

    assert_matches_unwrapped(lambda: DataLoader(Reuses([0], None)), epochs=2, cache="host")


def test_what_a_script_changes_before_loading_is_honoured(tmp_path):
    picture(64, 80).save(tmp_path / "a.tiff", exif=exif(3))
    picture(64, 80).save(tmp_path / "a.jpg")
    time.sleep(0.05)

    class Changes(Inspects):
        def __getitem__(self, index):
            with Image.open(tmp_path / "a.tiff") as tiff, Image.open(tmp_path / "a.jpg") as jpeg:
                if index:
                    tiff.getexif()[0x0112] = 1
                    jpeg.draft("L", (20, 16))
                return np.array(tiff), np.array(jpeg)

    assert_matches_unwrapped(lambda: DataLoader(Changes([0, 1], None)), epochs=2, cache="host")


@pytest.mark.parametrize(
    ("name", "owner", "method"),
    [("WEBP", WebPImagePlugin.WebPImageFile, "_get_next"), ("TIFF", TiffImagePlugin.TiffImageFile, "load_end")],
)
def test_a_patched_plugin_is_not_skipped(tmp_path, monkeypatch, name, owner, method):
    loader = DataLoader(Inspects(write(tmp_path, name), OPENERS["path"]), collate_fn=list)
    calls, theirs = [], getattr(owner, method)
    with CudaPrefetcher(loader, "cpu", cache="host") as cached:
        list(cached)
        monkeypatch.setattr(owner, method, lambda self: calls.append(self.size) or theirs(self))
        list(cached)
        assert cached._engine.meter.last.decoders == {"pillow"}
    assert len(calls) == len(loader)


def test_the_decoder_and_max_side_are_part_of_an_entrys_identity(tmp_path, monkeypatch):
    dataset = Inspects(write(tmp_path, "PNG")[:3], OPENERS["path"])

    def run(max_side=None):
        cache = Cache("disk", max_side=max_side, directory=tmp_path)
        with CudaPrefetcher(DataLoader(dataset, collate_fn=list), "cpu", cache=cache) as cached:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                sizes = {batch[0][1].shape[:2] for batch in cached}
            return sizes, cached.plan().decoder

    assert [run(), run(26), run(), run(26)] == [
        *(({(37, 52)}, "pillow"), ({(18, 26)}, "pillow")),
        *(({(37, 52)}, "cache"), ({(18, 26)}, "cache")),
    ]
    monkeypatch.setattr(encoded, "_pillows_version", lambda: b"another Pillow")
    assert run()[1] == "pillow"


@pytest.mark.parametrize("name", ["PNG", "WEBP", "TIFF"])
def test_opencv_has_entries_of_its_own_for_each_flag(tmp_path, name):
    cv2 = pytest.importorskip("cv2")
    paths = write(tmp_path, name)[:4]

    class Reads(Inspects):
        def __getitem__(self, index):
            flags = cv2.IMREAD_COLOR, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_UNCHANGED
            return np.array(Image.open(paths[index])), *(cv2.imread(str(paths[index]), flag) for flag in flags)

    for _ in range(2):
        plan = assert_matches_unwrapped(lambda: DataLoader(Reads(paths, None)), cache=Cache("disk", directory=tmp_path))
    assert plan.decoder == "cache"


@pytest.mark.filterwarnings("ignore:.*opens no image")
@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("kind", ["function", "partial", "object"])
def test_whatever_takes_imreads_place_is_called_and_leaves_nothing_in_the_cache(tmp_path, name, kind):
    cv2 = pytest.importorskip("cv2")
    picture(37, 52).save(path := str(tmp_path / name))
    grey = functools.partial(cv2.imread, flags=cv2.IMREAD_GRAYSCALE)
    theirs = {"function": lambda path: grey(path), "partial": grey, "object": mock.Mock(wraps=grey)}[kind]
    disk = Cache("disk", directory=tmp_path)
    (hook,) = (hook for hook in hooks.WATCHING.hooks if hook.name == "imread")
    for imread, cache in ((theirs, None), (theirs, disk), (cv2.imread, disk), (theirs, disk), (cv2.imread, disk)):
        hooks.WATCHING._prepared.pop(hook, None)  # As in a new process.
        with mock.patch.object(cv2, "imread", imread):
            plan = assert_matches_unwrapped(lambda: loader_of(lambda: cv2.imread(path)), cache=cache)
    assert plan.decoder == "cache"


@pytest.mark.filterwarnings("ignore:.*max_side shrinks")
def test_imread_with_other_arguments_is_shrunk_or_refused_as_opencv_decides(tmp_path):
    cv2 = pytest.importorskip("cv2")
    picture(37, 52).save(path := str(tmp_path / "a.png"))

    def read():
        grey = cv2.imread(path, 0)
        with pytest.raises(cv2.error):
            cv2.imread(path, flag=0)
        return grey, cv2.imread(path, None, 0), cv2.imread(path, dst=None, flags=0)

    with CudaPrefetcher(loader_of(read), "cpu", cache=Cache("host", max_side=26)) as cached:
        for ((grey, *others),) in epochs_of(cached, 2):
            assert grey.shape == (18, 26)
            assert_same(others, [grey, grey])


IMPORTS_LATE = """
import importlib.util, sys, numpy, torch, prefetch
from PIL import Image

class Pairs:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        spec = importlib.util.find_spec("cv2")
        assert spec.loader.get_filename() == spec.origin
        import cv2
        return cv2.imread(sys.argv[1], 0), numpy.array(Image.open(sys.argv[1]))

torch.multiprocessing.set_start_method("fork")
for workers in (1, 0):
    assert "cv2" not in sys.modules
    loader = torch.utils.data.DataLoader(Pairs(), num_workers=workers)
    for image, mask in prefetch.CudaPrefetcher(loader, "cpu", cache=prefetch.Cache("host", max_side=26)):
        print(*image.shape, torch.equal(image, mask))
print(type(sys.modules["cv2"].imread).__name__)
"""


def test_max_side_shrinks_the_first_image_of_a_dataset_that_imports_opencv_late(tmp_path):
    pytest.importorskip("cv2")
    picture(37, 52, 0, "L").save(path := tmp_path / "a.png")
    result = subprocess.run([sys.executable, "-c", IMPORTS_LATE, path], cwd=tmp_path, capture_output=True, text=True)
    assert result.stdout.splitlines() == ["1 18 26 True"] * 4 + ["builtin_function_or_method"], result.stderr


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_a_dataset_that_only_calls_imdecode_is_told_that_nothing_is_kept(tmp_path, name):
    cv2 = pytest.importorskip("cv2")
    picture(37, 52).save(path := str(tmp_path / name))

    def decode():
        return cv2.imdecode(buf=np.fromfile(path, np.uint8), flags=cv2.IMREAD_COLOR)

    with pytest.warns(UserWarning, match="cache= has nothing to keep"):
        assert assert_matches_unwrapped(lambda: loader_of(decode), cache="host").decoder != "none"
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*nothing to keep")
        assert_matches_unwrapped(lambda: loader_of(lambda: (cv2.imread(path), decode())), cache="host")


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_bytes_that_torchvision_refuses_are_refused_with_a_cache(tmp_path):
    picture(37, 52).save(path := str(tmp_path / "a.jpg"))
    loader = loader_of(lambda: torchvision.io.decode_image(read_file(path).repeat_interleave(2)[::2]))
    for each in (loader, CudaPrefetcher(loader, "cpu", cache="host")):
        with pytest.raises(RuntimeError, match="Unsupported image file"):
            list(each)


class ByTorchvision(Inspects):
    def __getitem__(self, index):
        modes = ImageReadMode.UNCHANGED, ImageReadMode.GRAY, ImageReadMode.RGB
        images = [read_image(str(self.paths[index]), mode) for mode in modes]
        found = [(image.clone(), image.stride()) for image in images]
        for image in images:  # Which must not reach the cache.
            image.zero_()
        return found


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_torchvision_has_entries_of_its_own_for_each_mode(tmp_path):
    paths = write(tmp_path, "PNG", (120, 161))[:5]
    picture(120, 161).save(tmp_path / "a.jpg", progressive=True)
    dataset = ByTorchvision([*paths, tmp_path / "a.jpg"], None)
    for _ in range(2):
        plan = assert_matches_unwrapped(lambda: DataLoader(dataset, None), cache=Cache("disk", directory=tmp_path))
    assert plan.decoder == "cache"


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_a_device_cache_says_what_it_cannot_keep(tmp_path):
    dataset = ByTorchvision(write(tmp_path, "PNG")[:2], None)
    with pytest.warns(UserWarning, match='only plain JPEGs. Use cache="host"'):
        assert_matches_unwrapped(lambda: DataLoader(dataset, None), "cuda", 2, cache="device")
