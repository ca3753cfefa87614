"""The references of OpenCV's ops against OpenCV, and their kernels against the references."""

import numpy as np
import pytest
import torch

from prefetch.images.model.recorded import TENSOR, RecordedImage, RecordedTensor
from prefetch.images.ops.opencv import blur, holes, hsv, resize, warp
from prefetch.images.run.execute import by_kernel, run_now
from prefetch.images.sources.memory import InMemory

cv2 = pytest.importorskip("cv2")


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def recorded(pixels):
    return RecordedImage.of(InMemory(pixels), TENSOR)


def made(image):
    (tensor,) = run_now([RecordedTensor((3, image.height, image.width), torch.uint8, [image])])
    return tensor.permute(1, 2, 0).numpy()


def apart(image, want):
    return np.abs(made(image).astype(int) - want)


@pytest.mark.parametrize(("interpolation", "levels"), [(0, 0), (1, 0), (2, 1)])
def test_resizes_of_noise(interpolation, levels):
    sizes = [*np.random.default_rng(0).integers(1, 90, (40, 4)).tolist(), [60, 80, 30, 40], [1, 1, 5, 4], [9, 7, 9, 1]]
    for rows, columns, height, width in sizes:
        pixels = noise(rows, columns)
        want = cv2.resize(pixels, (width, height), interpolation=interpolation)
        assert apart(resize.resize(recorded(pixels), height, width, interpolation), want).max() <= levels


@pytest.mark.parametrize("border", range(5))
@pytest.mark.parametrize("interpolation", [0, 1])
def test_warps_of_noise(interpolation, border):
    draws, differences = np.random.default_rng(1), []
    for rows, columns in [*draws.integers(2, 90, (12, 2)).tolist(), [1, 9]]:
        pixels = noise(rows, columns)
        matrix = cv2.getRotationMatrix2D((columns / 2, rows / 2), draws.uniform(-180, 180), draws.uniform(0.3, 2))
        want = cv2.warpAffine(
            pixels, matrix, (50, 41), flags=interpolation, borderMode=border, borderValue=(9, 99, 199)
        )
        image = warp.warp(recorded(pixels), matrix, (41, 50), interpolation, border, (9, 99, 199))
        differences.append(apart(image, want))
    assert np.count_nonzero(differences) < 1e-3 * np.size(differences)
    assert interpolation == 0 or np.max(differences) <= 1


@pytest.mark.parametrize("width", [7, 64, 331])
def test_hsv_and_back(width):
    pixels, ramp = noise(100_000 // width, width), np.arange(256)
    tables = np.array([(ramp + 77) % 180, ramp // 2 + 100, 255 - ramp], np.uint8)
    want = cv2.cvtColor(cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), tables.T[None].copy()), cv2.COLOR_HSV2RGB)
    assert not apart(hsv.map_hsv(recorded(pixels), tables), want).any()


@pytest.mark.parametrize(("size", "count"), [((40, 51), 5), ((40, 51), 21), ((6, 5), 9), ((2, 30), 3)])
def test_blurs_of_noise(size, count):
    pixels, weights = noise(*size), cv2.getGaussianKernel(count, count / 6.1).ravel()
    difference = apart(blur.blur(recorded(pixels), weights), cv2.sepFilter2D(pixels, -1, weights, weights))
    assert difference.max() <= 1
    assert np.count_nonzero(difference) <= 3


def steps_of_every_kind():
    image = recorded(noise(230, 331))
    for method in range(3):
        yield resize.resize(image, 224, 224, method)
        yield resize.resize(image, 51, 700, method)
        for way, border in zip([0, 1, 2, 0, 1], range(5)):
            matrix = (0.8, -1.9, 5.5, 0.75, 1.25, -20.5)
            yield image.push("opencv_warp", method, border, (way + method) % 3, 1, 2, 3, *matrix, size=(224, 231))
    yield hsv.map_hsv(image, (np.arange(768).reshape(3, 256) * 7 % 180).astype(np.uint8))
    yield blur.blur(image, np.array([0.2, 0.5, 0.3]))
    yield holes.fill_holes(image, np.array([[1, 2, 30, 5], [20, 0, 99, 999]]), (7, 8, 9))


@pytest.mark.cuda
def test_the_kernels_give_the_references_pixels():
    images = list(steps_of_every_kind())
    tensors = [RecordedTensor((3, image.height, image.width), torch.uint8, [image]) for image in images]
    for image, got, want in zip(images, run_now(tensors, by_kernel, "cuda"), run_now(tensors)):
        assert torch.equal(got.cpu(), want), image.steps[-1]
