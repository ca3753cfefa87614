"""The C++ on its own, under the sanitizers. FUZZ_COUNT=1000000 gives the long fuzzing run."""

import random

import pytest
from helpers import picture
from PIL import Image
from sanitizers import ADDRESS, FUZZ_COUNT, build_and_run

from prefetch.images.sources.jpeg import has_window_decoder


@pytest.mark.timeout(55)
@pytest.mark.parametrize("flags", [[], ["-fsanitize=thread"], ADDRESS], ids=["plain", "thread", "address"])
def test_the_ring_under_stress(tmp_path, flags):
    assert build_and_run(tmp_path, "ring_stress", flags)[0] > 30_000


@pytest.mark.parametrize("flags", [["-fsanitize=thread"], ADDRESS], ids=["thread", "address"])
def test_the_threads_that_fetch_files_under_stress(tmp_path, flags):
    assert build_and_run(tmp_path, "fetcher_stress", flags)[0] > 0


@pytest.mark.timeout(3600)
@pytest.mark.skipif(not has_window_decoder(), reason="built without libjpeg-turbo")
def test_the_decoder_survives_mutated_files(tmp_path):
    settings = [{"subsampling": n} for n in range(3)] + [
        {"restart_marker_blocks": 2},
        {"optimize": True, "quality": 100},
        {"progressive": True},
    ]
    files = []
    for number, options in enumerate(settings * 2):
        files.append(tmp_path / f"{number}.jpg")
        picture(9 + 7 * number, 80 - 6 * number, number, "L" if number == 7 else "RGB").save(files[-1], **options)
    # Noise has long codes, blocks with no end mark, and more bytes than the decoder unstuffs at once.
    for number, options in enumerate([{"subsampling": 0}, {"restart_marker_rows": 3}]):
        files.append(tmp_path / f"noise{number}.jpg")
        Image.frombytes("RGB", (90, 70), random.Random(0).randbytes(18900)).save(files[-1], quality=100, **options)
    _, accepted, decoded = build_and_run(tmp_path, "jpeg_fuzz", [*ADDRESS, "-ljpeg"], FUZZ_COUNT, 0, *files)
    assert accepted > decoded > FUZZ_COUNT / 20


@pytest.mark.timeout(3600)
def test_the_canvas_survives_any_step_and_its_vectors_agree_with_plain_code(tmp_path):
    flags = [*ADDRESS, "-ffp-contract=off", "-O0"]  # Optimising it takes longer than running it.
    done, refused = build_and_run(tmp_path, "pixels_fuzz", flags, FUZZ_COUNT // 4, 0)
    assert done > FUZZ_COUNT / 2
    assert refused > 0
