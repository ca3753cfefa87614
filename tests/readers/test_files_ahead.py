"""Reading files ahead, on storage that a preloaded library makes slow. The script compares every batch too.

It counts who waited, and does not time anything. A busy machine makes the threads late, so the bounds are wide.
"""

import json
import subprocess
import sys

import file_datasets
import pytest
import slow_storage
from helpers import SUPPORT

COUNT = 400
pytestmark = pytest.mark.xdist_group("slow storage")  # So that the script runs once.


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root, scratch = file_datasets.write(tmp_path_factory.mktemp("mount"), COUNT), tmp_path_factory.mktemp("scratch")
    environment = slow_storage.environment(root, scratch)
    environment["PYTHONPATH"] = f"{SUPPORT}:{environment.get('PYTHONPATH', '')}".rstrip(":")
    command = [sys.executable, SUPPORT / "scripts" / "on_slow_storage.py", root, scratch]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_the_first_epoch_is_read_ahead(found):
    for kind, files in {"ImageFolder": 1, "DataFrame": 1, "mask": 2, "cv2.imread": 1, "no workers": 1}.items():
        (counts,) = found[kind]
        assert counts["guesses"] >= counts["right_guesses"] > 0.95 * files * COUNT, kind
        assert counts["cold"] < 0.5 * files * COUNT, kind
    assert found["in bulk"][0]["right_guesses"] == COUNT - 80
    assert found["launched"][0]["cold"] < 0.5 * COUNT
    assert "files were read ahead" in found["launched"][0]["text"]


def test_the_second_epoch_is_read_ahead_by_other_workers_than_saw_the_first(found):
    first, second = found["hashed"]
    assert (first["cold"], first["guesses"]) == (COUNT, 0)
    assert second["right_guesses"] > 0.9 * COUNT
    assert second["cold"] < 0.5 * COUNT


def test_it_stops_where_it_cannot_help(found):
    assert found["drawn"][-1]["stats ahead"] <= found["drawn"][-1]["guesses"] < 0.5 * COUNT
    for kind in ("forgets", "quick"):
        assert 0 < found[kind][0]["guesses"] <= 0.9 * COUNT, kind


def test_more_threads_start_only_when_the_dataset_catches_up_and_only_so_many(found):
    assert found["threads"] == [2, 6, 8, 8]


def test_it_can_be_turned_off(found):
    (counts,) = found["off"]
    assert (counts["cold"], counts["stats ahead"], counts["guesses"]) == (COUNT, 0, 0)


def test_the_report_has_the_wait_and_the_guesses(found):
    (off,), (on,) = found["off"], found["ImageFolder"]
    assert off["file_wait"] > 0.001 * COUNT / 2
    assert "none read ahead" in off["text"]
    assert f"{on['guesses']} read ahead, {on['right_guesses']} of them rightly guessed" in on["text"]


def test_the_wait_for_a_cached_files_status_counts_as_reading(found):
    for kind in ("ImageFolder", "mask"):
        stages = found[f"stats of {kind}"][0]["stages"]
        assert stages["read"] > 0.002 * COUNT / 2, kind
        assert min(stages.values()) >= 0, kind  # What is counted twice is taken from another stage.


def test_a_batch_that_is_only_partly_in_the_cache_counts_each_file_once(found):
    (counts,) = found["mostly cached"]
    assert COUNT >= counts["guesses"] >= counts["right_guesses"] > 0.9 * COUNT


def test_a_hit_in_the_cache_opens_no_file_and_its_status_is_fetched_ahead(found):
    for kind, files in {"ImageFolder": 1, "mask": 2, "cv2.imread": 1}.items():
        assert found[f"filling {kind}"][0]["cold"] < 0.75 * 2 * files * COUNT, kind
        (counts,) = found[f"cached {kind}"]
        assert (counts["opens"], counts["opens ahead"]) == (0, 0), kind
        # A batch that is made at once also records its first sample, and the first use compares sixteen more.
        again = COUNT // 40 + 16 if kind == "ImageFolder" else 0
        assert counts["stats"] - (files * COUNT + again) in (0, 1), kind
        assert counts["guesses"] >= counts["right_guesses"] > 0.9 * files * COUNT, kind
        assert counts["cold"] < 0.5 * files * COUNT, kind
