"""A suspended laptop, or a process that is stopped and continued, spoils no measurement."""

import contextlib
import csv
import json
import signal
import subprocess
import time
from functools import partial

import psutil
import pytest
from support import started, wait_until

from pinfer_tune.system import worker

# The first run with a width of 2 lasts until the test has continued it, and then seems slow.
# Any run after the trials waits for Ctrl-C, which spares the test the confirmation.
PROGRAM = """
command = ["sh", "-c", '''
if [ -e measured ]; then
    touch confirming; sleep 60
elif [ $0 = 1 ]; then
    echo 10 tok/s
elif [ -e ready ]; then
    touch measured; echo 20 tok/s
else
    touch ready
    until [ -e continued ]; do sleep 0.3; done
    echo 1 tok/s
fi''', "{width}"]
speed = {pattern = '(\\S+) tok/s'}

[knobs]
width = {default = 1, values = [1, 2]}
"""


def send_to_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@pytest.mark.parametrize(("whole_tree", "pause_s"), [(True, 7), (False, 4)], ids=["all", "ctrl-z"])
def test_a_pause_is_no_hang_no_speed_and_no_part_of_the_time(tmp_path, whole_tree, pause_s):
    (tmp_path / "toy.toml").write_text(PROGRAM)
    began = time.monotonic()
    process = started("run", "--runtime", "toy.toml", "--time", "2m", cwd=tmp_path)
    wait_until((tmp_path / "ready").exists)
    tuner = psutil.Process(process.pid)
    stopped = [tuner, *tuner.children(recursive=True) * whole_tree]
    send_to_all(stopped, signal.SIGSTOP)
    time.sleep(pause_s)
    send_to_all(stopped, signal.SIGCONT)
    (tmp_path / "continued").touch()
    wait_until(lambda: (tmp_path / "confirming").exists() or process.poll() is not None)
    process.send_signal(signal.SIGINT)
    process.communicate()
    awake_s = time.monotonic() - began - pause_s

    with (tmp_path / "tuned/trials.csv").open(encoding="utf-8-sig") as file:
        trials = [(row["outcome"], row["tokens_per_s"]) for row in csv.DictReader(file)]
    assert trials == [("ok", "20.0")]
    assert json.loads((tmp_path / "tuned/tuned.json").read_text())["search"]["elapsed_s"] < awake_s


def job_that_is_stopped(seconds):
    script = f"kill -STOP $PPID; sleep {seconds}; kill -CONT $PPID"
    return partial(subprocess.call, ["sh", "-c", script])


def test_a_worker_that_is_stopped_alone_does_not_time_out():
    assert worker.call(job_that_is_stopped(4.5), timeout_s=4) == 0


def test_even_a_short_stop_of_a_worker_is_a_pause():
    from pinfer_tune.system import pauses

    before = pauses.count()
    worker.call(job_that_is_stopped(0))
    assert pauses.count() > before


def test_a_suspension_that_only_the_wall_clock_shows_repeats_a_measurement(monkeypatch):
    from pinfer_tune.system import pauses

    results, wall_clock = iter(["spoiled", "sound"]), time.time

    def measure():
        monkeypatch.setattr(time, "time", lambda: wall_clock() + 3600)
        return next(results)

    assert pauses.unpaused(measure) == "sound"
