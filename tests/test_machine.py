"""A rank's share of the memory and the cores, under the usual launchers and cgroups."""

import os
import pathlib

import pytest
import torch

from prefetch import _machine

GB = 10**9
JOB_2, JOB_1 = "system.slice/slurmstepd.scope/job_7", "slurm/uid_1/job_7"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Lays out a node with 512 GB free and 64 cores."""

    def lay_out(own="0::/", files=(), environment=(), affinity=64, gpus=0):
        tree = {f"sys/fs/cgroup/{name}": text for name, text in dict(files).items()}
        tree |= {"proc/self/cgroup": own, "proc/meminfo": f"MemFree: 1 kB\nMemAvailable: {512 * GB // 1024} kB"}
        for name, text in tree.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

        def path(first, *rest):
            return pathlib.Path(f"{tmp_path}{first}" if first.startswith("/") else first, *rest)

        monkeypatch.setattr(_machine, "Path", path)
        monkeypatch.setattr(os, "environ", {name: str(value) for name, value in dict(environment).items()})
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(affinity), raising=False)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        return _machine.free_memory() / GB, _machine.cores()

    return lay_out


def _statistics(prefix=""):
    return f"shmem {4 * GB}\n{prefix}active_file {5 * GB}\n{prefix}inactive_file {15 * GB}"


CGROUPS = {
    "no limit": ("0::/user.slice", {"user.slice/memory.max": "max", "user.slice/cpu.max": "max 100000"}, (512, 64)),
    "a container": ("0::/", {"memory.max": 32 * GB, "memory.current": 24 * GB, "cpu.max": "250000 100000"}, (8, 2.5)),
    "a container that sees the host's path": (
        "5:memory:/docker/1\n3:cpu,cpuacct:/docker/1\n1:name=systemd:/docker/1",
        {"memory/memory.limit_in_bytes": 9 * GB, "cpu/cpu.cfs_quota_us": 300, "cpu/cpu.cfs_period_us": 100},
        (9, 3),
    ),
    "a job of version 2": (
        f"0::/{JOB_2}/step_0/task_0",
        {
            f"{JOB_2}/memory.max": 32 * GB,
            f"{JOB_2}/memory.current": 30 * GB,
            f"{JOB_2}/memory.stat": _statistics(),
            f"{JOB_2}/cpu.max": "800000 100000",
            f"{JOB_2}/step_0/cpu.max": "max 100000",
            f"{JOB_2}/step_0/task_0/memory.max": "max",
        },
        (22, 8),
    ),
    "a job of version 1": (
        f"4:memory:/{JOB_1}/step_0\n2:cpu,cpuacct:/{JOB_1}\n0::/",
        {
            "memory/memory.limit_in_bytes": 9223372036854771712,
            f"memory/{JOB_1}/memory.limit_in_bytes": 32 * GB,
            f"memory/{JOB_1}/memory.usage_in_bytes": 30 * GB,
            f"memory/{JOB_1}/memory.stat": _statistics("total_"),
            f"cpu/{JOB_1}/cpu.cfs_quota_us": -1,
            f"cpu/{JOB_1}/cpu.cfs_period_us": 100000,
        },
        (22, 64),
    ),
    "a soft limit that is passed": ("0::/a", {"a/memory.high": GB, "a/memory.current": 2 * GB}, (0, 64)),
}


@pytest.mark.parametrize("name", CGROUPS)
def test_the_tightest_cgroup_counts(machine, name):
    own, files, want = CGROUPS[name]
    assert machine(own, files) == want


_STEP = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_CPUS_ON_NODE": 32}
# The environment, the cores that the rank is bound to, the GPUs that it sees, and its share of both.
LAUNCHERS = {
    "torchrun": ({"LOCAL_WORLD_SIZE": 8, "WORLD_SIZE": 32}, 16, 8, (64, 2)),
    "DeepSpeed": ({"LOCAL_SIZE": 4}, 64, 4, (128, 16)),
    "Lightning": ({"LOCAL_RANK": 1, "NODE_RANK": 0, "WORLD_SIZE": 16}, 64, 8, (64, 8)),
    "Lightning with no GPU": ({"LOCAL_RANK": 1, "WORLD_SIZE": 4}, 64, 0, (128, 16)),
    "a pod for each rank": ({"RANK": 3, "WORLD_SIZE": 4}, 64, 1, (512, 64)),
    "mpirun": ({"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 8, 8, (64, 8)),
    "srun": ({**_STEP, "SLURM_NTASKS": 8, "SLURM_TASKS_PER_NODE": 8}, 32, 8, (64, 4)),
    "srun that binds": ({**_STEP, "SLURM_NTASKS": 8, "SLURM_TASKS_PER_NODE": 8, "WORLD_SIZE": 8}, 4, 1, (64, 4)),
    "srun on unequal nodes": ({**_STEP, "SLURM_STEP_TASKS_PER_NODE": "8(x2),4", "SLURM_NODEID": 2}, 8, 1, (128, 8)),
    "srun of one spawner": ({**_STEP, "SLURM_NTASKS": 1, "SLURM_TASKS_PER_NODE": 1, "WORLD_SIZE": 4}, 32, 4, (128, 8)),
    "a spawner that hides GPUs": ({"LOCAL_RANK": 0, "WORLD_SIZE": 8, "CUDA_VISIBLE_DEVICES": 0}, 64, 1, (64, 8)),
    "salloc's shell": ({**_STEP, "SLURM_STEP_ID": 4294967290, "SLURM_TASKS_PER_NODE": 8}, 32, 8, (512, 32)),
    "a batch script": ({"SLURM_JOB_ID": 7, "SLURM_TASKS_PER_NODE": 16}, 16, 1, (512, 16)),
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_the_ranks_of_a_node_share_it(machine, name):
    environment, affinity, gpus, want = LAUNCHERS[name]
    assert machine(environment=environment, affinity=affinity, gpus=gpus) == want
