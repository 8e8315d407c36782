"""What this device is, and how much of it this process may use."""

import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune import native


@dataclass(frozen=True)
class Device:
    cpu: str
    machine: str
    system: str
    isa: str
    cores: int  # that this process may use
    memory_bytes: int


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _cgroups(root: Path) -> Iterator[Path]:
    """This process's control groups and their ancestors, each of which may limit it."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, within this process's affinity and CPU quota."""
    allowed = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    cpus = root / "sys/devices/system/cpu"
    cores = len({_read(cpus / f"cpu{n}/topology/thread_siblings_list") or n for n in allowed})
    for group in _cgroups(root):
        limit = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(
            group / "cpu.cfs_period_us"
        )
        if match := re.fullmatch(r"(\d+)\s(\d+)\s*", limit):
            # Rounded down: a thread that is throttled holds all the others up.
            cores = min(cores, max(1, math.floor(int(match[1]) / int(match[2]))))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can take without swapping or passing a container's limit."""
    import psutil

    available = psutil.virtual_memory().available
    for group in _cgroups(root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        used = re.search(r"^(?:anon|total_rss) (\d+)", _read(group / "memory.stat"), re.MULTILINE)
        with suppress(ValueError):
            available = min(available, int(limit) - (int(used[1]) if used else 0))
    return int(available)


def _cpu_name() -> str:
    info = _read(Path("/proc/cpuinfo"))
    for key in ("model name", "Model", "Hardware"):
        if match := re.search(rf"^{key}\s*: (.+)", info, re.MULTILINE):
            return match[1].strip()
    return platform.processor() or platform.machine()


def this_device() -> Device:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Device(
        _cpu_name(), platform.machine(), platform.system(), native.isa(), usable_cores(), memory
    )
