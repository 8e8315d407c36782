"""What this device is, and how much of it this process may use."""

import os
import platform
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.system import native
from pinfer_tune.system.cores import cgroups, read_system_file, usable_cores

_SAME_MEMORY = 0.1  # the kernels of identical devices keep a little more or less for themselves
# Above memory.high nothing is killed, but the group is slowed to a crawl until it has shrunk.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")


@dataclass(frozen=True)
class Device:
    cpu: str
    machine: str
    system: str
    isa: str
    cores: int  # that this process may use
    memory_bytes: int


def same_memory(one_bytes: int, other_bytes: int) -> bool:
    return abs(one_bytes - other_bytes) <= _SAME_MEMORY * other_bytes


def _limits(root: Path) -> Iterator[tuple[Path, int]]:
    for group in cgroups(root):
        for name in _LIMIT_FILES:
            if (limit := read_system_file(group / name).strip()).isdigit():
                yield group, int(limit)


def memory_limit(root: Path = Path("/")) -> int | None:
    """The lowest memory limit that a cgroup sets on this process and its children."""
    return min((limit for _, limit in _limits(root)), default=None)


def available_memory(root: Path = Path("/")) -> int:
    """Bytes that this process can take without swapping or passing a container's limit."""
    import psutil

    available = psutil.virtual_memory().available
    for group, limit in _limits(root):
        used = re.search(
            r"^(?:anon|total_rss) (\d+)", read_system_file(group / "memory.stat"), re.MULTILINE
        )
        available = min(available, limit - (int(used[1]) if used else 0))
    return max(int(available), 0)  # a group can be above its memory.high


def _cpu_name() -> str:
    info = read_system_file(Path("/proc/cpuinfo"))
    for key in ("model name", "Model", "Hardware"):
        if match := re.search(rf"^{key}\s*: (.+)", info, re.MULTILINE):
            return match[1].strip()
    return platform.processor() or platform.machine()


def this_device() -> Device:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Device(
        _cpu_name(), platform.machine(), platform.system(), native.isa(), usable_cores(), memory
    )


def nearest_existing_folder(folder: Path) -> Path:
    """The folder, or else the nearest one above it."""
    return next(path for path in (folder, *folder.absolute().parents) if path.is_dir())


def disk_of(folder: Path) -> str:
    """The kind of disk that a folder is on, in words that are the same on an identical device."""
    number = nearest_existing_folder(folder).stat().st_dev
    name = f"{os.major(number)}:{os.minor(number)}"
    mounts = read_system_file(Path("/proc/self/mountinfo"))
    mount = re.search(rf"^\d+ \d+ {name} .* - (\S+)", mounts, re.MULTILINE)
    block = Path("/sys/dev/block", name)
    models = (  # a partition's disk is the folder above it
        read_system_file(disk / "device" / file).strip()
        for disk in (block, block / "..")
        for file in ("model", "name")
    )
    return ", ".join(filter(None, [next(filter(None, models), ""), mount[1] if mount else "disk"]))
