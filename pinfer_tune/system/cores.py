"""The processor cores that this process may use, and which of them are the fastest."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

_CPUS = "sys/devices/system/cpu"
_BIG_SHARE = 0.85  # of the fastest core's rating; equal cores can differ by a turbo step


def read_system_file(path: Path) -> str:
    """Reads a file of /proc or /sys. Returns an empty string if it is missing."""
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def cgroups(root: Path) -> Iterator[Path]:
    """This process's control groups and their ancestors, each of which may limit it."""
    for line in read_system_file(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        group = Path(name.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _allowed_processors() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def _count_physical_cores(processors: Iterable[int], root: Path) -> int:
    siblings = (
        read_system_file(root / _CPUS / f"cpu{n}/topology/thread_siblings_list") or n
        for n in processors
    )
    return len(set(siblings))


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores, within this process's affinity and CPU quota."""
    cores = _count_physical_cores(_allowed_processors(), root)
    for group in cgroups(root):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        limit = "".join(read_system_file(group / name) for name in names)
        if match := re.fullmatch(r"(\d+)\s(\d+)\s*", limit):
            # Rounded down: a thread that is throttled holds all the others up.
            cores = min(cores, max(1, int(match[1]) // int(match[2])))
    return cores


def _speed_rating(processor: int, root: Path) -> int:
    folder = root / _CPUS / f"cpu{processor}"
    texts = (
        read_system_file(folder / name).strip()
        for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq")
    )
    return next((int(text) for text in texts if text.isdigit()), 0)


def preferred_processors(threads: int, root: Path = Path("/")) -> list[int] | None:
    """The fastest processors that give each thread a core, or None if all of them are needed."""
    ratings = {processor: _speed_rating(processor, root) for processor in _allowed_processors()}
    for rating in sorted(set(ratings.values()), reverse=True):
        chosen = [processor for processor in ratings if ratings[processor] >= _BIG_SHARE * rating]
        if _count_physical_cores(chosen, root) >= threads:
            return chosen if len(chosen) < len(ratings) else None
    return None
