"""Runs a program while its time and memory are watched from outside.

This happens in a worker, which adopts the program's orphans, and ends them all if the tuner dies.
"""

import ctypes
import math
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import psutil

from pinfer_tune.measure.device import available_memory
from pinfer_tune.measure.printed_numbers import with_plain_numbers
from pinfer_tune.results.launch import Launch
from pinfer_tune.system import pauses, worker
from pinfer_tune.system.errors import HangError, OutOfMemoryError, RunError
from pinfer_tune.system.passwords import masked_command, masked_output, secrets_of
from pinfer_tune.system.process import peak_bytes_of, peak_rss_bytes
from pinfer_tune.system.units import KIB, MIB, format_size

_SAMPLE_S, _SAMPLES_PER_SCAN = 0.05, 5  # finding its processes costs more than reading them
_KEPT_BYTES, _MOST_OUTPUT_BYTES = 4 * MIB, 256 * MIB
_RUNAWAY = 1.25  # it is stopped at this many budgets; up to there, its true peak is learnt
_SET_CHILD_SUBREAPER = 36
_QUOTED_CHARS = 300


@dataclass(frozen=True)
class Bounds:
    timeout_s: float
    memory_bytes: int | None = None
    hidden: tuple[str, ...] = ()  # the starts of the NAME=value that it must not inherit
    descriptors: tuple[int, ...] = ()  # that it does inherit
    secrets: tuple[str, ...] = field(default=(), repr=False)  # beyond those of key-like names


class QuotingError(RunError):
    """A failure that quotes the program, which may have repeated the text that it was given."""

    def __init__(self, summary: str, quote: str) -> None:
        super().__init__(summary, quote)
        self.summary, self.quote = summary, quote

    def __str__(self) -> str:
        return f"{self.summary}: {self.quote}"


@dataclass(frozen=True)
class Ended:
    stdout: str
    stderr: str
    peak_rss_bytes: int
    secrets: tuple[str, ...] = field(repr=False)  # to hide in any quote of the two


def _tail(file: IO[bytes]) -> str:
    start = max(os.fstat(file.fileno()).st_size - _KEPT_BYTES, 0)
    return os.pread(file.fileno(), _KEPT_BYTES, start).decode(errors="replace")


def last_words(*outputs: str, secrets: Iterable[str] = ()) -> str:
    """The last line about an error, or else the last line, without any secret in it."""
    lines = [line.strip() for text in outputs for line in text.splitlines()[-40:] if line.strip()]
    errors = [line for line in lines if "error" in line.lower() and "exiting" not in line]
    line = (errors or lines or ["it printed nothing"])[-1]
    # A secret that the cut would split must still be whole enough to be found.
    return masked_command(masked_output(line[: 2 * _QUOTED_CHARS], secrets))[:_QUOTED_CHARS]


def _cannot_start(program: str, error: Exception) -> RunError:
    return RunError(f"cannot start {program}: {getattr(error, 'strerror', None) or error}")


def _end_descendants() -> None:
    while found := psutil.Process().children(recursive=True):
        for process in found:
            with suppress(psutil.Error):
                process.kill()
        if len(psutil.wait_procs(found, timeout=2)[1]) == len(found):
            return


class Child:
    def __init__(self, launch: Launch, bounds: Bounds, outputs: list[IO[bytes]], name: str) -> None:
        self.name, self._bounds, self._outputs = name, bounds, outputs
        self._available_bytes, self._done = available_memory(), threading.Event()
        self.peak_rss_bytes = 0
        self.breach: RunError | None = None
        inherited = {k: v for k, v in os.environ.items() if not f"{k}=".startswith(bounds.hidden)}
        self._environment = environment = with_plain_numbers(inherited | launch.environment)
        self.secrets = (*bounds.secrets, *secrets_of(launch.command, environment))
        self.started = time.perf_counter()
        try:
            self.process = subprocess.Popen(
                launch.command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=outputs[0],
                stderr=outputs[1],
                pass_fds=bounds.descriptors,
            )
        except (OSError, ValueError) as error:
            raise _cannot_start(launch.command[0], error) from error
        self._family = [psutil.Process(self.process.pid)]
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def _sample(self, elapsed_s: float) -> RunError | None:
        resident = private = 0
        for process in self._family:
            with suppress(psutil.Error):
                used = process.memory_info()
                resident += used.rss
                private += used.rss - getattr(used, "shared", 0)  # a mapped file can be dropped
                self.peak_rss_bytes = max(self.peak_rss_bytes, resident, peak_bytes_of(process.pid))
        runaway = _RUNAWAY * (self._bounds.memory_bytes or math.inf)
        if resident > runaway or private > self._available_bytes:
            return OutOfMemoryError(f"{self.name} took {format_size(resident)}, and was stopped")
        if sum(os.fstat(file.fileno()).st_size for file in self._outputs) > _MOST_OUTPUT_BYTES:
            return RunError(f"{self.name} printed over {format_size(_MOST_OUTPUT_BYTES)}")
        if elapsed_s > self._bounds.timeout_s:
            return HangError(f"{self.name} gave no answer in {self._bounds.timeout_s:.0f} s")
        return None

    @pauses.watching()
    def _watch(self) -> None:
        started, samples = pauses.awake_s(), 0
        while not self._done.wait(_SAMPLE_S):
            if not samples % _SAMPLES_PER_SCAN:
                self._family = psutil.Process().children(recursive=True)
            samples += 1
            if breach := self._sample(pauses.awake_s() - started):
                self.breach = breach
                for process in psutil.Process().children(recursive=True):
                    with suppress(psutil.Error):
                        process.kill()
                return

    def set_up(self, command: Sequence[str]) -> None:
        """Runs a command to its end beside the program, in the same environment and bounds."""
        with TemporaryFile() as output:
            try:
                code = subprocess.call(
                    command,
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            except (OSError, ValueError) as error:
                raise _cannot_start(command[0], error) from error
            if code:
                quote = last_words(_tail(output), secrets=self.secrets)
                raise QuotingError(f"the set-up of {self.name} failed (exit status {code})", quote)

    def end(self) -> None:
        self._done.set()
        self._watcher.join()
        self._sample(0)
        _end_descendants()
        # This catches a peak between samples. A child's starts from that of its parent.
        largest = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
        largest *= 1 if sys.platform == "darwin" else KIB
        if largest > peak_rss_bytes() + MIB:
            self.peak_rss_bytes = max(self.peak_rss_bytes, largest)

    def outputs(self) -> list[str]:
        return [_tail(file) for file in self._outputs]

    def masked(self, text: str) -> str:
        """Some of its output, without the secrets that it was given."""
        return masked_output(text, self.secrets)

    def failure(self) -> RunError:
        """Why it ended, or stopped answering."""
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(1)
        if (code := self.process.returncode) == -signal.SIGKILL:
            return OutOfMemoryError(f"{self.name} was killed, most likely for lack of memory")
        cause = signal.strsignal(-code) if code and code < 0 else f"exit status {code}"
        how = "stopped answering" if code is None else f"failed ({cause})"
        quote = last_words(*self.outputs(), secrets=self.secrets)
        return QuotingError(f"{self.name} {how}", quote)


@contextmanager
def watched(launch: Launch, bounds: Bounds, name: str = "") -> Iterator[Child]:
    """Only for a worker, since it ends all of this process's descendants."""
    if sys.platform in ("linux", "android"):
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with TemporaryFile() as stdout, TemporaryFile() as stderr:
        child = Child(launch, bounds, [stdout, stderr], name or Path(launch.command[0]).name)
        try:
            yield child
        except RunError:
            if not child.breach:
                raise
        finally:
            child.end()
    if child.breach:
        raise child.breach


def _run(launch: Launch, bounds: Bounds) -> Ended:
    with watched(launch, bounds) as child:
        if child.process.wait():
            raise child.failure()
        stdout, stderr = child.outputs()
    return Ended(stdout, stderr, child.peak_rss_bytes, child.secrets)


def run_to_end(launch: Launch, bounds: Bounds) -> Ended:
    return worker.call(partial(_run, launch, bounds))
