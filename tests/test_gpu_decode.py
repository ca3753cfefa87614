import importlib.util

import pytest
import torch
from helpers import difference, epochs_of, picture
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import CudaPrefetcher, ImageDecodeError
from prefetch.transport.gpu_decode import GpuDecoder

HAS_CODEC = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.nvimgcodec")
RECIPE = transforms.Compose(
    [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
)


def needs_codec(test):
    return pytest.mark.cuda(pytest.mark.skipif(not HAS_CODEC, reason="needs nvImageCodec")(test))


@pytest.fixture
def mixed(tmp_path):
    """Twelve files for the GPU, then four that are not."""
    folder = tmp_path / "a"
    folder.mkdir()
    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(12):
        image = picture(150 + 31 * number, 333 - 7 * number, number, "L" if number == 5 else "RGB")
        image.save(folder / f"{number:02}.jpg", subsampling=number % 3, exif=exif, quality=90)
    picture(90, 90, mode="CMYK").save(folder / "cmyk.jpg")
    picture(90, 90).save(folder / "png.jpg", "PNG")
    picture(90, 90).save(folder / "progressive.jpg", progressive=True)
    picture(9, 9).save(folder / "tiny.jpg")
    return tmp_path


def test_it_is_refused_without_a_gpu_with_the_install_command():
    with pytest.raises(ValueError, match=r"pip install .cuda-prefetch\[gpu-decode\]"):
        CudaPrefetcher(DataLoader(range(3)), "cpu", decode="gpu")


def test_it_is_refused_without_the_extra(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"pip install .cuda-prefetch\[gpu-decode\]"):
        CudaPrefetcher(DataLoader(range(3)), decode="gpu")


@needs_codec
@pytest.mark.parametrize("workers", [0, 6])
def test_pixels_are_close_and_other_files_go_the_cpu_way_in_the_same_batch(mixed, workers):
    loader = DataLoader(ImageFolder(mixed, RECIPE), 16, num_workers=workers)
    with CudaPrefetcher(loader, decode="gpu") as prefetcher:
        means = difference(epochs_of(prefetcher)[0][0][0], epochs_of(loader)[0][0][0]).mean((1, 2, 3))
        assert prefetcher.plan().decoder == "nvimgcodec"
    assert means[:12:3].max() < 0.1  # Without chroma subsampling.
    assert 0 < means[:12].mean() < 1
    assert not means[12:].any()


@needs_codec
def test_the_engines_never_write_what_queued_kernels_still_read(mixed, monkeypatch):
    def run():
        with CudaPrefetcher(DataLoader(ImageFolder(mixed, RECIPE), 3, True), decode="gpu", seed=0, depth=4) as loader:
            return torch.cat([images for _ in range(4) for images, _ in loader])

    want, decode = run(), GpuDecoder.decode

    def then_stall(*args):
        buffer = decode(*args)
        torch.cuda._sleep(100_000_000)
        return buffer

    monkeypatch.setattr(GpuDecoder, "decode", then_stall)
    assert torch.equal(run(), want)


@needs_codec
def test_a_file_that_the_codec_refuses_is_decoded_by_pillow(mixed):
    class Refusing:
        def decode(self, sources, **_):
            return [None] * len(sources)

    loader = DataLoader(ImageFolder(mixed, RECIPE), 16)
    with CudaPrefetcher(loader, decode="gpu") as prefetcher:
        iter(prefetcher)
        prefetcher._engine.parts.stager._decoder._decoder = Refusing()
        assert torch.equal(epochs_of(prefetcher)[0][0][0].cpu(), epochs_of(loader)[0][0][0])


@needs_codec
def test_a_damaged_file_is_an_error_or_replaced_as_on_the_cpu(mixed):
    damaged = mixed / "a" / "03.jpg"
    damaged.write_bytes(damaged.read_bytes()[:2000])
    loader = DataLoader(ImageFolder(mixed, RECIPE), 16)
    with pytest.raises(ImageDecodeError, match=r"03\.jpg"):
        list(CudaPrefetcher(loader, decode="gpu"))
    with pytest.warns(UserWarning, match="replaced"):
        runs = [next(iter(CudaPrefetcher(loader, decode=how, on_error="replace", seed=0)))[0] for how in ("cpu", "gpu")]
    assert difference(*runs).mean((1, 2, 3)).max() < 3
