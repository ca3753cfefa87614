"""A worker's share of decoding on the GPU. FUZZ_COUNT=1000000 gives the long fuzzing run."""

import os

import numpy as np
import pytest
from helpers import picture
from jpegs import encoded, mutated, random_window, saved, small_files, stock, whole
from sanitizers import ADDRESS, build_and_run

pytest.importorskip("prefetch._jpeg")
pytest.importorskip("prefetch._scan")

from scan_batches import Batch

from prefetch import _jpeg, _scan
from prefetch.images.model.view import Window
from prefetch.images.sources.gpu_jpeg import scans
from prefetch.images.sources.gpu_jpeg.layout import file_of


@pytest.mark.timeout(3600)
def test_the_parser_survives_mutated_files(tmp_path):
    paths = []
    for number, file in enumerate(small_files()):
        paths.append(tmp_path / f"{number}.jpg")
        paths[-1].write_bytes(file)
    count = int(os.environ.get("FUZZ_COUNT", 20_000))
    _, accepted = build_and_run(tmp_path, "scan_fuzz", ADDRESS, count, 0, *paths)
    assert count / 5 < accepted < count


def test_a_file_made_from_its_scan_has_the_same_window_even_if_damaged():
    draws, compared = np.random.default_rng(0), 0
    for file in small_files() + [mutated(file, draws) for file in 100 * small_files()]:
        size = _jpeg.probe(file)
        if size is None or size[0] * size[1] > 1 << 18:
            continue
        window = random_window(*size[:2], draws)
        if scan := _scan.read(file, *window):
            words = np.empty(scan.size // 4, np.uint32)
            scan.write(words.view(np.uint8))
            assert np.array_equal(stock(file_of(words), window), stock(file, window))
            compared += 1
    assert compared > 600


def test_other_kinds_of_file_are_left_to_the_cpu():
    plain = saved(picture(20, 20))
    tables = plain.index(b"\xff\xc4")
    files = [
        saved(picture(20, 20), progressive=True),
        saved(picture(20, 20, mode="CMYK")),
        saved(picture(20, 20), keep_rgb=True),
        encoded(20, 20, (4, 1)),
        plain[:tables] + plain[plain.index(b"\xff\xda") :],  # As in Motion JPEG, the tables are left out.
        plain[:-2],
        encoded(20, 20, restart=1).replace(b"\xff\xd1", b"\xff\xd2"),
        b"\x89PNG",
        b"",
    ]
    window = Window(0, 0, 20, 20)
    batch = Batch([*files, plain, plain], [window] * len(files) + [window._replace(right=21), window])
    assert [placed is not None for placed in batch.placed] == [False] * (len(files) + 1) + [True]


def test_only_the_restart_intervals_that_meet_the_window_are_sent():
    file = saved(picture(320, 320), restart_marker_rows=1, subsampling=0)
    assert _scan.read(file, 160, 0, 176, 320).lanes * 15 < _scan.read(file, *whole(file)).lanes


def test_the_cpu_takes_large_scans_and_whatever_is_over_a_batchs_memory(monkeypatch):
    small, large = saved(picture(16, 16)), saved(picture(200, 200))
    files = [small, large, small, large, small]
    windows = [whole(file) for file in files]
    monkeypatch.setattr(scans, "MOST_DEVICE_BYTES", Batch(files[:3], windows[:3]).jobs[0].totals.device_bytes)
    assert [placed is not None for placed in Batch(files, windows).placed] == [True, True, True, False, False]
    monkeypatch.setattr(scans, "MOST_SCAN_BYTES", len(large))
    assert [placed is not None for placed in Batch(files, windows).placed] == [True, False, True, False, True]


def test_a_scan_is_not_written_to_memory_of_another_size():
    scan = _scan.read(encoded(8, 8), 0, 0, 8, 8)
    with pytest.raises(ValueError, match="size"):
        scan.write(np.empty(scan.size - 4, np.uint8))
