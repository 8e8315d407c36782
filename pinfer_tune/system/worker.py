"""Calls a function in a fresh process, whose memory and crashes are its own.

`multiprocessing` would import the caller's main module there, and with it whatever that imports,
all counted against the budget that a trial is measuring.
"""

import math
import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import IO, Generic, TypeVar, cast

from pinfer_tune.system import pauses
from pinfer_tune.system.errors import HangError, InputError, OutOfMemoryError, RunError
from pinfer_tune.system.process import is_stopped, resident_bytes_of
from pinfer_tune.system.units import format_size

S = TypeVar("S")
T = TypeVar("T")

_CLEAN_UP_S = 5
_POLL_EVERY_S = 0.1

is_worker = False  # whether this process was started by `call`


def call(
    job: Callable[[], T],
    timeout_s: float = math.inf,
    max_rss_bytes: float = math.inf,
    *,
    clean_up_s: float = _CLEAN_UP_S,
) -> T:
    """Runs a picklable job. Its InputError is raised here; any other failure is a RunError.

    A job that is interrupted gets `clean_up_s` to end. One with a time-out gets no time, so it
    must write no files. A pause of either process does not count towards the time-out, and shows
    in `pauses.count`. A job that reads a store goes through `repair.call_worker` instead.
    """
    process = _spawn()
    assert process.stdout
    try:
        _send(process.stdin, (job, clean_up_s))
        with pauses.watching():
            _wait_for_answer(process, timeout_s, max_rss_bytes)
        answer = process.stdout.read()
    except BaseException:
        _end(process, clean_up_s if timeout_s == math.inf else 0)
        raise
    _end(process, _CLEAN_UP_S)
    if not answer or process.returncode:
        raise _death(process)
    return cast(T, _outcome(*pickle.loads(answer)))


class Resident(Generic[S]):
    """A worker that keeps one object between calls. It must write no files.

    The first call's limits also cover making the object. After a failure, it can only be closed.
    """

    def __init__(self, make: Callable[[], S]) -> None:
        theirs, ours = os.pipe()
        self._requests = os.fdopen(ours, "wb")
        try:
            self._process = _spawn(theirs)
        finally:
            os.close(theirs)
        _send(self._process.stdin, (partial(_serve, make, theirs), 0))

    def call(
        self, job: Callable[[S], T], timeout_s: float = math.inf, max_rss_bytes: float = math.inf
    ) -> T:
        """As `call`, for a job that is given the object."""
        assert self._process.stdout
        _send(self._requests, job)
        with pauses.watching():
            _wait_for_answer(self._process, timeout_s, max_rss_bytes)
        try:
            answer = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            _end(self._process, _CLEAN_UP_S)
            raise _death(self._process) from None
        return cast(T, _outcome(*answer))

    def close(self) -> None:
        """Returns once its memory is free."""
        if self._process.returncode is None:
            _end(self._process, 0)
        with suppress(BrokenPipeError):
            self._requests.close()


def _spawn(*kept_files: int) -> subprocess.Popen[bytes]:
    # sys.path goes in as arguments, since the programs that a job runs would inherit PYTHONPATH.
    start = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as w; w.main()"
    command = [sys.executable, "-P", "-c", start, *filter(None, sys.path)]
    # In a session of its own, the worker sees no Ctrl-C: it is this process that ends it.
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        pass_fds=kept_files,
    )


def _send(pipe: IO[bytes] | None, message: object) -> None:
    assert pipe
    with suppress(BrokenPipeError):
        pickle.dump(message, pipe)
        pipe.flush()


def _death(process: subprocess.Popen[bytes]) -> RunError:
    code = process.returncode
    if code == -signal.SIGKILL:
        return OutOfMemoryError("the worker was killed, most likely for lack of memory")
    cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
    return RunError(f"the worker died ({cause})")


def _outcome(outcome: object, paused: bool) -> object:
    if paused:
        pauses.add()
    if isinstance(outcome, InputError | RunError):
        raise outcome
    return outcome


def _wait_for_answer(
    process: subprocess.Popen[bytes], timeout_s: float, max_rss_bytes: float
) -> None:
    started = last_poll = pauses.awake_s()
    assert process.stdout
    while not select.select([process.stdout], [], [], _POLL_EVERY_S)[0]:
        if is_stopped(process.pid):
            pauses.add(pauses.awake_s() - last_poll)
        last_poll = pauses.awake_s()
        if last_poll - started > timeout_s:
            raise HangError(f"the worker gave no answer in {timeout_s:.0f} s")
        if max_rss_bytes < math.inf and (used := resident_bytes_of(process.pid)) > max_rss_bytes:
            raise OutOfMemoryError(f"the worker took {format_size(used)}, and was stopped")


def _end(process: subprocess.Popen[bytes], wait_s: float) -> None:
    try:
        for pipe in (process.stdin, process.stdout):
            with suppress(BrokenPipeError):
                assert pipe
                pipe.close()
        with suppress(subprocess.TimeoutExpired):
            process.wait(wait_s)
    finally:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # with anything that a plugin started
        process.wait()


def _stop_with_caller(clean_up_s: float) -> None:
    os.read(0, 1)  # returns when the caller closes the pipe, or dies
    signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGTERM)
    time.sleep(clean_up_s)  # the main thread may be stuck in C
    os.killpg(0, signal.SIGKILL)


def _receive_job() -> tuple[Callable[[], object], float]:
    try:
        job, clean_up_s = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):  # the caller was interrupted while it sent the job
        sys.exit(1)
    return job, clean_up_s


class _Caller:
    """The worker's way back to the process that started it."""

    def __init__(self) -> None:
        self._answers = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # so that a stray print cannot pass for the answer
        self._continued: list[int] = []  # this shows even a stop that `pauses` would not notice
        signal.signal(signal.SIGCONT, lambda number, _: self._continued.append(number))
        signal.siginterrupt(signal.SIGCONT, False)  # a read in C goes on, as without a handler

    def answer(self, outcome: object) -> None:
        paused = bool(self._continued or pauses.count())
        self._continued.clear()
        with suppress(BrokenPipeError):
            self._answers.write(pickle.dumps((outcome, paused)))
            self._answers.flush()


_caller: _Caller  # only in a worker


def _serve(make: Callable[[], S], requests_fd: int) -> None:
    """The worker's side of `Resident`. An error ends it, and `main` answers with that."""
    kept = make()
    with os.fdopen(requests_fd, "rb") as requests:
        while requests.peek(1):
            _caller.answer(pickle.load(requests)(kept))


def main() -> None:
    """The worker's side of `call`."""
    global is_worker, _caller
    is_worker, _caller = True, _Caller()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, removing partial files
    outcome: object
    try:
        job, clean_up_s = _receive_job()
        threading.Thread(target=_stop_with_caller, args=(clean_up_s,), daemon=True).start()
        outcome = job()
    except (InputError, RunError) as error:
        outcome = error
    except MemoryError:
        outcome = OutOfMemoryError("out of memory")
    except Exception as error:
        traceback.print_exc()
        outcome = RunError(f"{type(error).__name__}: {error}")
    _caller.answer(outcome)
    sys.stdout.flush()
    os._exit(0)  # the kernel frees an engine faster than Python does
