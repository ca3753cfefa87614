"""DDP, Lightning and Accelerate, each with the real package in two processes."""

import json
import os
import subprocess
import sys

import pytest
from helpers import SUPPORT

pytestmark = pytest.mark.xdist_group("ranks")  # So that the script runs once.


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    script = SUPPORT / "scripts" / "ranks.py"
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        script,
        folder,
    ]
    result = subprocess.run(
        command, env={**os.environ, "CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return [json.loads((folder / f"{rank}.json").read_text(encoding="utf-8")) for rank in range(2)]


def column(batches, place):
    return [value for batch in batches for value in batch[place]]


@pytest.mark.parametrize(("name", "samples"), [("map", 20), ("stream", 36)])
def test_ddp_ranks_stay_in_step_with_their_own_samples_and_draws(ranks, name, samples):
    both = ranks[0][name] + ranks[1][name]
    assert len(ranks[0][name]) == len(ranks[1][name])
    assert len(set(column(both, 0))) == len(set(column(both, 1))) == len(column(both, 0)) == samples


def test_diagnose_names_ranks_that_get_the_same_batches(ranks):
    assert [rank["diagnosis"] for rank in ranks] == ["duplicated-stream"] * 2


@pytest.mark.parametrize("pick", [lambda r: r["lightning"], lambda r: r["hook"], lambda r: r["unseeded"][0]])
def test_lightning_puts_in_its_distributed_sampler(ranks, pick):
    epochs = [column(pick(ranks[0])[first : first + 5] + pick(ranks[1])[first : first + 5], 0) for first in (0, 5, 10)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(20))] * 3
    assert epochs[0] != epochs[1] != epochs[2]


@pytest.mark.parametrize("step", [2, 5, 7])
def test_lightnings_checkpoints_resume_at_the_next_batch(ranks, step):
    for rank in ranks:
        assert rank["resumed"][str(step)] == rank["lightning"][step:]


def test_without_seed_lightnings_checkpoints_still_load(ranks):
    assert len(ranks[0]["unseeded"][1]) == 10


def test_accelerate_gives_its_own_batches_and_syncs_on_the_right_ones(ranks):
    for stock, wrapped, seeded in (rank["accelerate"] for rank in ranks):
        assert wrapped == stock
        assert [batch[2] for batch in seeded] == [False, False, True, False, True] * 2
    assert sorted(column(ranks[0]["accelerate"][2][5:] + ranks[1]["accelerate"][2][5:], 0)) == list(range(20))
