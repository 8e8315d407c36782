"""Waiting for the machine, and not waiting for it."""

import fcntl
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from datetime import datetime

import psutil
import pytest
from support import cli_json, need, started, wait_until

# It takes the lock as any release does, and has the arguments of a run.
HOLDER = """
import fcntl, os, sys
lock = open(os.environ["PINFER_TUNE_LOCK_DIR"] + "/pinfer-tune-turn.lock", "w")
fcntl.flock(lock, fcntl.LOCK_EX)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def holder(tmp_path, monkeypatch):
    need(sys.platform == "linux", "reads Linux's table of locks")
    monkeypatch.setenv("PINFER_TUNE_LOCK_DIR", str(tmp_path))
    command = [sys.executable, "-c", HOLDER, "/bin/pinfer-tune", "run", "--api-key", "hunter2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        yield process
        process.kill()


@contextmanager
def packing_in(stores):
    """Holds the lock that a run has on the folder of stores while it packs."""
    stores.mkdir()
    folder = os.open(stores, os.O_RDONLY)
    fcntl.flock(folder, fcntl.LOCK_EX)
    yield
    os.close(folder)


@pytest.mark.parametrize("stopped", [False, True])
def test_a_wait_names_its_holder_and_none_of_its_arguments(holder, llama, stopped):
    found = psutil.Process(holder.pid)
    if stopped:
        holder.send_signal(signal.SIGSTOP)
        wait_until(lambda: found.status() == psutil.STATUS_STOPPED)
    waiting = started("bench", llama)
    message = waiting.stderr.readline()
    waiting.kill()
    waiting.communicate()
    assert f"Waiting for pinfer-tune run (pid {holder.pid}, user {found.username()}, " in message
    assert f"since {datetime.fromtimestamp(found.create_time()):%Y-%m-%d}" in message
    assert ("now stopped" in message, "hunter2" in message) == (stopped, False)


def test_a_dry_run_does_not_wait_and_remembers_no_rates_of_a_busy_machine(holder, llama, tmp_path):
    env = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    with packing_in(stores := tmp_path / "stores"):
        found = cli_json("run", llama, "--dry-run", "--store-dir", stores, env=env, timeout=120)
    assert found["tokens_per_s"] > 0
    assert f"pinfer-tune run (pid {holder.pid}, " in found["notes"][-1]
    assert not list(tmp_path.glob("cache/**/memo/*"))
