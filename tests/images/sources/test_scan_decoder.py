"""What the main process does around the JPEG kernels. Faults planted in their results give each outcome at will."""

import warnings

import numpy as np
import pytest
import torch
from helpers import DECODES_ON_GPU
from jpegs import random_window, small_files, whole

if not DECODES_ON_GPU:
    pytest.skip("needs Triton 3.4", allow_module_level=True)
pytest.importorskip("prefetch._jpeg")
pytest.importorskip("prefetch._scan")

from scan_batches import Batch, faulty, finish

from prefetch.images.sources.gpu_jpeg import launches
from prefetch.images.sources.gpu_jpeg.decoder import Decoder

pytestmark = pytest.mark.cuda


def a_batch():
    draws, files = np.random.default_rng(0), small_files()
    return Batch(files, [random_window(*whole(file)[2:], draws) for file in files])


def test_flagged_images_are_made_again_after_the_slot_has_gone(monkeypatch):
    decoder, batch = Decoder(), a_batch()
    monkeypatch.setattr(launches, "decode", faulty(spoiled=[1, 7], flagged=[1, 7]))
    steps = batch.start(decoder)
    assert batch.wrong() == [1, 7]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert finish(steps) == 2
        assert batch.wrong() == []
        monkeypatch.setattr(launches, "decode", faulty())
        assert finish(batch.start(decoder)) == 1


@pytest.mark.fails_a_check
def test_a_failed_first_check_mends_its_batch_those_queued_and_those_to_come(monkeypatch):
    monkeypatch.setattr(launches, "decode", faulty(spoiled=[3]))
    decoder, (first, queued, later) = Decoder(), (a_batch() for _ in range(3))
    steps = [first.start(decoder), queued.start(decoder)]
    with pytest.warns(UserWarning, match="differ from Pillow") as caught:
        assert [*map(finish, steps)] == [2, 2]
        assert later.start(decoder) is None
    assert len(caught) == 1
    assert first.wrong() == queued.wrong() == later.wrong() == []


@pytest.mark.fails_a_check
def test_kernels_that_cannot_compile_give_one_warning_and_the_same_pixels(monkeypatch):
    def fail(*_):
        raise RuntimeError("ptxas failed")

    monkeypatch.setattr(launches, "decode", fail)
    decoder, batch = Decoder(), a_batch()
    with pytest.warns(UserWarning, match='ptxas failed.*decode="cpu"') as caught:
        for _ in range(2):
            assert batch.start(decoder) is None
            assert batch.wrong() == []
    assert len(caught) == 1


def test_running_out_of_memory_is_the_callers_to_see(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(launches, "decode", fail)
    with pytest.raises(torch.OutOfMemoryError):
        a_batch().start(Decoder())


def test_many_flagged_images_give_one_warning(monkeypatch):
    monkeypatch.setattr(launches, "decode", faulty(flagged=range(10)))
    decoder, batch = Decoder(), a_batch()
    with pytest.warns(UserWarning, match="could not decode 40 of 52") as caught:
        for _ in range(5):
            finish(batch.start(decoder))
    assert len(caught) == 1
