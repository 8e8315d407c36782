"""Runs a pinfer-tune command, and reads the memory of its processes from outside."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil

COMMAND = [sys.executable, "-P", "-m", "pinfer_tune"]


@dataclass(frozen=True)
class Watched:
    output: Any
    elapsed_s: float
    # Of all its processes together, sampled ten times a second: before it has packed, and after.
    together_bytes: tuple[int, int]
    largest_bytes: int  # the kernel's own high-water mark, of the process in which it was highest


def _high_water_bytes(process: psutil.Process) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0


def watch(*args: object, packed: Callable[[], bool] = lambda: True) -> Watched:
    together, largest, started = [0, 0], 0, time.perf_counter()
    with TemporaryFile() as output:
        process = psutil.Popen([*COMMAND, *map(str, args), "--json"], stdout=output)
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                family, stage = (process, *process.children(recursive=True)), packed()
                together[stage] = max(together[stage], sum(p.memory_info().rss for p in family))
                largest = max(largest, *map(_high_water_bytes, family))
            time.sleep(0.1)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        output.seek(0)
        elapsed_s = time.perf_counter() - started
        return Watched(json.load(output), elapsed_s, (together[0], together[1]), largest)
