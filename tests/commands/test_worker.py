import os
import pickle
import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest
from support import is_running, wait_until

from pinfer_tune import InputError, RunError
from pinfer_tune.system import worker
from pinfer_tune.system.errors import HangError, OutOfMemoryError
from pinfer_tune.system.units import parse_size


def test_a_job_runs_in_another_process_and_may_print():
    assert worker.call(os.getpid) != os.getpid()
    assert worker.call(partial(print, "noise")) is None


def test_bad_input_crosses_back_as_itself():
    with pytest.raises(InputError, match="not a size"):
        worker.call(partial(parse_size, "lots"))


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (partial(signal.raise_signal, signal.SIGKILL), "killed, most likely for lack of memory"),
        (partial(os._exit, 0), "died"),
        (partial(int, "x"), "ValueError"),
        (partial(time.sleep, 60), "no answer in 3 s"),
    ],
)
def test_any_other_end_is_a_run_error_and_leaves_no_process(job, cause):
    with pytest.raises(RunError, match=cause):
        worker.call(job, timeout_s=3)
    assert psutil.Process().children() == []


def test_a_worker_that_keeps_growing_is_stopped():
    job = partial(exec, "import time; kept = b'x' * (300 << 20); time.sleep(60)")
    with pytest.raises(OutOfMemoryError, match="was stopped"):
        worker.call(job, max_rss_bytes=200 << 20)


def test_a_hung_worker_takes_its_children_with_it(tmp_path):
    script = f"echo $$ > {tmp_path}/pid; exec sleep 600"
    with pytest.raises(HangError):
        worker.call(partial(subprocess.run, ["sh", "-c", script]), timeout_s=3)
    wait_until(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_a_worker_that_gets_half_a_job_ends_quietly():
    command = [sys.executable, "-P", "-c", "import pinfer_tune.system.worker as w; w.main()"]
    ended = subprocess.run(command, input=pickle.dumps((os.getpid, 5))[:-9], capture_output=True)
    assert (ended.returncode, ended.stdout, ended.stderr) == (1, b"", b"")


def test_a_worker_ends_when_its_caller_is_killed():
    job = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"
    script = "import functools, pinfer_tune.system.worker as w; "
    script += f"w.call(functools.partial(exec, {job!r}))"
    with subprocess.Popen([sys.executable, "-P", "-c", script], stderr=subprocess.PIPE) as caller:
        assert int(caller.stderr.readline()) != caller.pid
        caller.kill()
        caller.communicate(timeout=30)  # the pipe stays open for as long as the worker lives
