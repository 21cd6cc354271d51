"""How much of the machine this process may use, container limits included."""

import ctypes
import gc
import math
import os
from contextlib import suppress
from pathlib import Path

import psutil
import torch

CGROUP = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """More threads than this would only wait for each other."""
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = min(cores, len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    return min(cores, max(1, math.floor(quota[0] / quota[1]))) if len(quota) == 2 else cores


def free_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        gc.collect()
        torch.cuda.empty_cache()  # or what torch keeps for reuse would count as taken
        return torch.cuda.mem_get_info(device)[0]
    limits = _numbers("memory.max") + _numbers("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])


def return_freed_memory() -> None:
    """glibc keeps what loading has freed, wherever something that is still in use lies above it."""
    with suppress(AttributeError):  # other C libraries have no such call
        ctypes.CDLL(None).malloc_trim(0)


def _numbers(name: str) -> list[int]:
    """The numbers in a cgroup file. "No limit" is spelt `max` or -1, and gives none."""
    file = CGROUP / name
    return [int(word) for word in file.read_text().split() if word.isdigit()] if file.exists() else []
