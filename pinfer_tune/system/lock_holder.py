"""Describes the process that holds a lock, for the user who is waiting for it."""

import os
import re
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from pinfer_tune.system.cores import read_system_file
from pinfer_tune.system.process import is_stopped

_PROGRAMS = ("pinfer-tune", "pinfer_tune")
_COMMANDS = ("run", "bench", "gate", "kernels", "devices")  # those that take turns


def _holder_of(lock: Path) -> int | None:
    """In /proc/locks, a waiting process has an arrow in its line, so it does not match."""
    pattern = rf"^\d+: FLOCK +\w+ +\w+ +([1-9]\d*) \w+:\w+:{lock.stat().st_ino} "
    match = re.search(pattern, read_system_file(Path("/proc/locks")), re.MULTILINE)
    return int(match[1]) if match else None


def _command(arguments: list[str]) -> str | None:
    """Shows only the name of our own command, since its arguments may hold a secret."""
    for program, command in pairwise(arguments):
        if Path(program).name in _PROGRAMS and command in _COMMANDS:
            return f"pinfer-tune {command}"
    return None


def describe_holder(lock: Path) -> str | None:
    """Returns None if the holder is this process, or is hidden, as in another container."""
    import psutil

    try:
        if (pid := _holder_of(lock)) is None or pid == os.getpid():
            return None
        process = psutil.Process(pid)
        name, user = _command(process.cmdline()) or process.name(), process.username()
        started = datetime.fromtimestamp(process.create_time())
    except (OSError, psutil.Error):
        return None
    state = ", now stopped" if is_stopped(pid) else ""
    return f"{name} (pid {pid}, user {user}, running since {started:%Y-%m-%d %H:%M:%S}{state})"
