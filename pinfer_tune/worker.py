"""Calls a function in a fresh process, whose memory and crashes are its own.

`multiprocessing` would import the caller's main module there, and with it whatever that imports,
all counted against the budget that a trial is measuring.
"""

import os
import pickle
import select
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast

from pinfer_tune.errors import InputError, RunError

T = TypeVar("T")

_CLEAN_UP_S = 5


def call(job: Callable[[], T], timeout_s: float | None = None) -> T:
    """Runs a picklable job. Its InputError is raised here; any other end is a RunError."""
    command = [sys.executable, "-P", "-c", f"import {__name__} as w; w.serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # In a session of its own, the worker sees no Ctrl-C: it is this process that ends it.
    process = subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
        start_new_session=True,
    )
    assert process.stdin
    assert process.stdout
    try:
        with suppress(BrokenPipeError):
            pickle.dump(job, process.stdin)
            process.stdin.flush()
        if not select.select([process.stdout], [], [], timeout_s)[0]:
            raise RunError(f"the worker gave no answer in {timeout_s:.0f} s")
        answer = process.stdout.read()
    finally:
        _end(process)
    if not answer or process.returncode:
        code = process.returncode
        cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
        raise RunError(f"the worker died ({cause})")
    outcome = pickle.loads(answer)
    if isinstance(outcome, InputError | RunError):
        raise outcome
    return cast(T, outcome)


def _end(process: subprocess.Popen[bytes]) -> None:
    for pipe in (process.stdin, process.stdout):
        with suppress(BrokenPipeError):
            assert pipe
            pipe.close()
    try:
        process.wait(_CLEAN_UP_S)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _stop_with_caller() -> None:
    os.read(0, 1)  # returns when the caller closes the pipe, or dies
    signal.pthread_kill(cast(int, threading.main_thread().ident), signal.SIGTERM)


def serve() -> None:
    """The worker's side of `call`."""
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a stray print cannot pass for the answer
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # unwinds, removing partial files
    outcome: object
    try:
        job = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_stop_with_caller, daemon=True).start()
        outcome = job()
    except (InputError, RunError) as error:
        outcome = error
    except MemoryError:
        outcome = RunError("out of memory")
    except Exception as error:
        traceback.print_exc()
        outcome = RunError(f"{type(error).__name__}: {error}")
    with suppress(BrokenPipeError):
        answers.write(pickle.dumps(outcome))
        answers.flush()
    sys.stdout.flush()
    os._exit(0)  # the kernel frees an engine faster than Python does
