"""What this process may use of its machine, and its place among the ranks."""

from __future__ import annotations

import os
import re
from pathlib import Path

import torch.distributed

# Where launchers say how many ranks they started on this node. The first two bind no rank to cores of its own.
_UNBOUND_COUNTS = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE")  # torchrun and Accelerate; DeepSpeed.
_MPI_COUNTS = (
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "MV2_COMM_WORLD_LOCAL_SIZE"),
    *("PALS_LOCAL_SIZE", "HOROVOD_LOCAL_SIZE"),
)
_JOB_NAMES = ("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID")
_SLURMS_OWN_STEPS = 0xFFFFFFF0
_USUAL_GPUS = 8
# For cgroups of version 2 and 1: the files with a limit, the one with the use, and the statistics' prefix.
_MEMORY_FILES = (
    (("memory.max", "memory.high"), "memory.current", ""),
    (("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
)


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def _setting(*names: str) -> int:
    """The first of these environment variables that holds a number, or 0."""
    return next((int(text) for name in names if (text := os.environ.get(name, "")).isdecimal()), 0)


def _slurm_tasks() -> int:
    """On this node, or 0. A batch script or salloc's shell is one process, however many tasks its job may start."""
    is_step = "SLURM_STEP_ID" in os.environ and _setting("SLURM_STEP_ID") < _SLURMS_OWN_STEPS
    if "SLURM_JOB_ID" in os.environ and not is_step:
        return 0
    text = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    counts = [int(count) for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", text) for _ in range(int(nodes or 1))]
    return counts[min(_setting("SLURM_NODEID"), len(counts) - 1)] if counts else 0


def _launch() -> tuple[int, int | None]:
    """The ranks on this node. If each may be bound to cores of its own, also the cores that they have together."""
    if ranks := _setting(*_UNBOUND_COUNTS):
        return ranks, None
    world, tasks = max(rank_and_world()[1], _setting("WORLD_SIZE")), _slurm_tasks()
    if ranks := _setting(*_MPI_COUNTS) or (tasks if world <= max(_setting("SLURM_NTASKS"), tasks) else 0):
        return ranks, _setting("SLURM_CPUS_ON_NODE") or os.cpu_count()
    # Lightning and mp.spawn give no count. They start a rank for each GPU.
    gpus = torch.cuda.device_count() if world > 1 else 0
    if gpus == 1 and {"LOCAL_RANK", "CUDA_VISIBLE_DEVICES"} <= os.environ.keys():  # Each is shown only its own.
        gpus = _USUAL_GPUS
    return min(world, max(gpus, _setting("LOCAL_RANK") + 1)) if gpus else world, None


def ranks_here() -> int:
    return _launch()[0]


def job() -> str:
    """What the ranks of one job on this node have in common."""
    named = [os.environ.get(name, "") for name in _JOB_NAMES]
    return " ".join(named) if any(named) else f"children of {os.getppid()}"


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _numbers(*paths: Path) -> list[int]:
    """Those in these files, or none if one sets no limit."""
    words = [word for path in paths for word in _words(path)]
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and of those above it, any of which may set a limit."""
    folders = []
    for _, controllers, own in (
        line.split(":", 2) for line in _words(Path("/proc/self/cgroup")) if line.count(":") > 1
    ):
        if not controllers or controller in controllers.split(","):
            # A container may see its own cgroup at the top, and the rest of its path not at all.
            root, path = Path("/sys/fs/cgroup", controller if controllers else ""), Path(own.lstrip("/"))
            folders += [root / part for part in (path, *path.parents)]
    return folders


def cores() -> float:
    """This rank's share, by affinity and by the job's or the container's quota."""
    own = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    ranks, together = _launch()
    quotas = (
        _numbers(folder / "cpu.max", folder / "cpu.cfs_quota_us", folder / "cpu.cfs_period_us")
        for folder in _cgroups("cpu")
    )
    return min(own, min([together or own, *(quota[0] / quota[1] for quota in quotas if quota)]) / ranks)


def _memory_left(folder: Path) -> list[int]:
    """Below each of this cgroup's limits. The kernel gives cached files back when it has to, so they count as free."""
    words, left = _words(folder / "memory.stat"), []
    statistics = dict(zip(words[::2], words[1::2]))
    for limits, use, prefix in _MEMORY_FILES:
        files = sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
        used = max(sum(_numbers(folder / use)) - files, 0)
        left += [max(limit - used, 0) for name in limits for limit in _numbers(folder / name)]
    return left


def free_memory() -> int:
    """This rank's share of the bytes that are left, on the machine and in the job or the container."""
    words = _words(Path("/proc/meminfo"))
    free = int(words[words.index("MemAvailable:") + 1]) * 1024
    return min([free, *(left for folder in _cgroups("memory") for left in _memory_left(folder))]) // ranks_here()


def free_bytes(device: torch.device) -> int:
    if device.type != "cuda":
        return free_memory()
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def run_queue_seconds() -> float:
    """How long this thread has waited for a core, where the kernel keeps count."""
    try:
        with open("/proc/thread-self/schedstat", "rb", buffering=0) as counts:
            return int(counts.read(100).split()[1]) / 1e9
    except OSError:
        return 0.0


def times_slept() -> int:
    """How often this thread has given up its core to wait for something."""
    import resource  # Windows lacks it, and reads no file ahead.

    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} GB"
