"""The JPEG kernels against Pillow. With no GPU they run on the simulated one, with every address checked."""

import itertools

import numpy as np
import pytest
from helpers import DECODES_ON_GPU, picture
from jpegs import SAMPLINGS, encoded, never_resynchronising, random_window, saved, small_files, whole
from PIL import Image

if not DECODES_ON_GPU:
    pytest.skip("needs Triton 3.4", allow_module_level=True)
pytest.importorskip("prefetch._jpeg")
pytest.importorskip("prefetch._scan")

import scan_compile
from scan_batches import Batch, decode_mutants

from prefetch.images.model.view import Window
from prefetch.images.sources.gpu_jpeg.huffman import DAMAGED, OUT_OF_RANGE, UNSETTLED


def flags_of(files, windows):
    """The kernels' flags. Each image without one must have Pillow's pixels."""
    batch = Batch(files, windows)
    assert all(batch.placed)
    flags = batch.run_kernels()
    assert [number for number in batch.wrong() if not flags[number]] == []
    return flags


@pytest.mark.cuda
def test_every_kind_and_awkward_size_has_pillows_pixels():
    files = small_files()
    for seed, (sampling, height, width) in enumerate(
        itertools.product(SAMPLINGS.values(), (1, 2, 3, 8, 16, 17), (1, 2, 3, 4, 5, 6, 9, 16, 17))
    ):
        files.append(encoded(height, width, sampling, seed))
    for sampling in SAMPLINGS.values():
        files += [encoded(33, 31, sampling, restart=restart) for restart in (1, 2, 500)]
        files += [encoded(18, 20, sampling, tables=tables) for tables in ((0, 0, 1), (1, 0, 1), (2, 2, 2))]
        files += [encoded(18, 20, sampling, grey=True), encoded(9, 17, sampling, long_codes=True)]
    files += [
        encoded(90, 100, restart=1),
        encoded(16, 16, steps=700, block=lambda number, _: [number % 2] + [0] * 62 + [1]),
        encoded(16, 16, steps=1, block=lambda number, _: [0, (-1) ** number * 1023] + [0] * 62),
        saved(picture(8, 16), quality=100, subsampling=0),
        saved(picture(40, 40), quality=1),
        saved(Image.new("RGB", (40, 40), "white")),
        saved(picture(24, 24), comment=b"\xff\xd9", icc_profile=bytes(70_000))[:-2] + b"\xff\xff\xd9 and more",
    ]
    draws = np.random.default_rng(0)
    windows = [whole(file) for file in files]
    windows += [random_window(window.bottom, window.right, draws) for window in 2 * windows]
    # Each pixel around the corner where four MCUs meet, on its own.
    corner = [Window(y, x, y + 1, x + 1) for y in range(14, 18) for x in range(14, 18)]
    files = 3 * files + [encoded(32, 32, sampling, restart=1) for sampling in SAMPLINGS.values() for _ in corner]
    assert not any(flags_of(files, windows + 4 * corner))


@pytest.mark.parametrize("backwards", [False, True])
def test_an_image_may_span_programs_that_run_in_any_order(gpu, backwards):
    gpu.runs_backwards = backwards
    files = [never_resynchronising(90), saved(picture(375, 500), quality=95), encoded(8, 8)]
    assert flags_of(files, [whole(file) for file in files]) == [0, 0, 0]


@pytest.mark.cuda
def test_what_libjpeg_only_warns_about_is_flagged_if_it_can_reach_the_window():
    def with_block(at, values, **options):
        return encoded(32, 16, block=lambda number, usual: values if number == at else usual, **options)

    too_long = [0] * 60 + [1] + [0] * 5 + [1]
    plain = encoded(32, 16)
    scan = plain.index(b"\xff\xda") + 14
    top, bottom = Window(0, 0, 8, 16), Window(24, 0, 32, 16)
    cases = [
        (with_block(1, too_long), bottom, DAMAGED),
        (with_block(20, too_long), top, 0),
        (with_block(1, too_long, restart=2), bottom, 0),
        (plain[: scan + 20] + b"\xff\0" * 6 + plain[scan + 20 :], bottom, DAMAGED),  # No code is all ones.
        (plain[:-4] + b"\xff\xd9", bottom, DAMAGED),
        (plain[:-4] + b"\xff\xd9", top, 0),
        (plain[:scan] + b"\xff\xd9", top, DAMAGED),
        (plain[:-2] + bytes(range(200)) + b"\xff\xd9", bottom, 0),
        (with_block(1, [0, 0, 9000] + [0] * 61), top, OUT_OF_RANGE),
        (with_block(1, [0, 0, 9000] + [0] * 61), bottom, 0),
        (with_block(1, [0] + [900] * 63, steps=1), top, OUT_OF_RANGE),
        (with_block(0, [5000] + [0] * 63, steps=1), bottom, OUT_OF_RANGE),
        # Four of these wrap round to 0 in the 16 bits that libjpeg keeps.
        (encoded(64, 8, grey=True, block=lambda n, usual: [16384 * (n < 4), *usual[1:]]), Window(32, 0, 64, 8), 0),
    ]
    files, windows, wanted = zip(*cases)
    assert [flag & want if want else flag for flag, want in zip(flags_of(files, windows), wanted)] == list(wanted)


@pytest.mark.cuda
def test_lanes_that_never_resynchronise_are_flagged_and_shared_tables_do_not_stop_them():
    shared = encoded(64, 96, (2, 2), tables=(0, 0, 0))
    files = [never_resynchronising(600), shared, never_resynchronising(600)]
    flags = flags_of(files, [*map(whole, files[:2]), Window(0, 0, 16, 8)])
    assert [flags[0] & UNSETTLED, *flags[1:]] == [UNSETTLED, 0, 0]


@pytest.mark.cuda
def test_mutated_files_have_pillows_pixels():
    _, flags = decode_mutants(600, seed=0)
    assert 60 < flags.count(0) < 540


def test_the_kernels_compile_without_spills(gpu):
    """`python benchmarks gpu_decoding` compiles them for the other GPUs."""
    kernels = list(scan_compile.compiled("90"))
    assert [kernel["kernel"] for kernel in kernels] == ["cut", "settle", "write", "idct", "colour"]
    assert [kernel["spilled_bytes"] for kernel in kernels] == [0] * 5
