"""What this machine's processor and memory offer to this process, within any container's limits."""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def cpu_features() -> set[str]:
    """Its instruction sets by LLVM's names, such as "avx512bf16"."""
    from llvmlite.binding import get_host_cpu_features

    return {name for name, present in get_host_cpu_features().items() if present}


def usable_cores() -> int:
    """The cores that it may run on, or its CPU quota rounded up if that is less. More threads only get throttled."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [*_limits("cpu", "cpu.max"), *_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def thread_limit() -> int | None:
    """`usable_cores`, where that is not all of them. Otherwise libraries choose better, by the kinds of core."""
    cores = usable_cores()
    return cores if cores < (os.cpu_count() or 1) else None


def usable_memory() -> int:
    """The machine's memory in bytes, or its container's limit if that is less. Some of it may be in use."""
    limits = [*_limits("memory", "memory.max"), *_limits("memory", "memory.limit_in_bytes")]
    return min([_physical_memory(), *(limit for (limit,) in limits)])


def _limits(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each Linux control group that holds this process and sets a limit."""
    memberships = _MEMBERSHIPS.read_text("utf-8", "surrogateescape").splitlines() if _MEMBERSHIPS.exists() else []
    for _, controllers, name in (line.split(":", 2) for line in memberships):
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(name.lstrip("/"))
        for folder in (_GROUPS / controllers / level for level in (group, *group.parents)):
            with suppress(OSError, ValueError):  # No limit is no file, "max" or -1.
                numbers = [int(word) for file in files for word in (folder / file).read_bytes().split()]
                if min(numbers) > 0:
                    yield numbers


def _physical_memory() -> int:
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # A MEMORYSTATUSEX: its own size, and then the total.
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return status[1]
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
