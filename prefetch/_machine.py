"""What this process may use of its machine, and its place among the ranks."""

from __future__ import annotations

import os
from pathlib import Path

import torch.distributed


def rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in these files, or none if a file is missing or sets no limit."""
    try:
        numbers = [int(word) for name in names for word in Path("/sys/fs/cgroup", name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number >= 0 for number in numbers) else []


def cores() -> float:
    """The cores for this rank, by affinity and by the container's quota."""
    count: float = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return (min(count, quota[0] / quota[1]) if quota else count) / local_ranks()


def free_memory() -> int:
    """Bytes for this rank, by the machine and by the container's limit."""
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    free = int(fields["MemAvailable"].split()[0]) * 1024
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    return min([free, *limit]) // local_ranks()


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


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB"):
        if size < 1000:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} GB"
