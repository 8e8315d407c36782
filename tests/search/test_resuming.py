"""Runs that are killed, interrupted, repeated, or started side by side."""

import contextlib
import json
import os
import random
import shutil
import signal
import sqlite3
import time
from itertools import pairwise

import psutil
import pytest
from support import (
    cli,
    cli_json,
    finished,
    install_plugin,
    is_running,
    refusal,
    started,
    stored_trials,
    wait_until,
)

from pinfer_tune.engine.profile import Profile
from pinfer_tune.results.tuned import find_tuned
from pinfer_tune.store.store import Store

KILL_SEED = 13  # of the waits before each kill

LOGGING = """
import os
from pinfer_tune.backends.native import NativeBackend
from pinfer_tune.plugin import hookimpl

class Logged(NativeBackend):
    name = "logged"
    def open(self, *args):
        compute = super().open(*args)
        drain, log = compute.drain_natively, os.open(os.environ["LOG"], os.O_APPEND | os.O_WRONLY)
        def logged(*args):
            os.write(log, b"%d %d\\n" % (os.getppid(), os.getpid()))
            drain(*args)
        compute.drain_natively = logged
        return compute

@hookimpl
def pinfer_tune_backends():
    return [Logged()]
"""


def studies(out):
    return stored_trials(f"sqlite:///{out}/study.db") if (out / "study.db").exists() else []


def done(out):
    return finished(trial for study in studies(out) for trial in study)


def assert_whole(stores, out):
    for folder in stores.glob("[0-9a-f]*"):
        store = Store.open(folder)
        assert all(Profile(path).trace(store) for path in folder.glob("profile-*"))
    if (out / "study.db").exists():
        with contextlib.closing(sqlite3.connect(out / "study.db")) as database:
            assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
    if found := find_tuned(str(out)):
        assert Profile(out / found[0].profile).evaluation()


def kill(process, whole_tree):
    """Returns the processes that it had started."""
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in children if whole_tree else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    process.communicate()
    return children


def test_twenty_kills_lose_no_finished_trial_and_damage_no_file(streaming, tmp_path):
    stores, out, chance = tmp_path / "stores", tmp_path / "tuned", random.Random(KILL_SEED)
    args = ("run", *streaming, "--store-dir", stores, "--out", out)
    signs = [".pinfer-tune-unfinished-*/store/records.bin"] * 3 + ["[0-9a-f]*/store.json"] * 2
    kept, while_packing = {}, 0
    for attempt in range(20):
        process = started(*args, "--time", "1h", "--trials", 40)
        if attempt < len(signs):
            while not any(stores.glob(signs[attempt])):
                assert process.poll() is None
            time.sleep(chance.uniform(0, 0.02 if attempt < 3 else 1.5))
        else:
            if attempt % 3 == 0:
                wait_until(lambda kept=kept: len(done(out)) > len(kept))
            time.sleep(chance.uniform(0, 3))
        assert process.poll() is None, process.communicate()[1]
        while_packing += not any(stores.glob("[0-9a-f]*"))
        before, children = done(out), kill(process, whole_tree=attempt % 2)
        wait_until(lambda children=children: not any(is_running(c.pid) for c in children), 20)
        assert_whole(stores, out)
        assert done(out).items() >= before.items() >= kept.items()
        kept = done(out)

    config = cli_json(*args, "--time", 15, "--trials", len(kept) + 2)
    (trials,) = studies(out)
    assert while_packing
    assert finished(trials).items() >= kept.items()
    assert config["search"]["trials"] == len(finished(trials)) >= len(kept) >= 5
    assert "RUNNING" not in {trial.state.name for trial in trials}
    assert not [p for p in tmp_path.rglob(".*") if p.is_dir() or p.stat().st_size]
    assert cli_json("generate", out, "Hi", "--max-tokens", 2)["tokens"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_keeps_the_best_so_far_and_leaves_no_process(streaming, tmp_path, stop):
    process = started("run", *streaming, "--out", tmp_path, "--time", "5m", "--trials", 12)
    wait_until(lambda: len(done(tmp_path)) >= 3)
    children = wait_until(lambda: psutil.Process(process.pid).children(recursive=True))
    process.send_signal(stop)
    message = process.communicate(timeout=10)[1]
    assert (process.returncode, "The same command resumes" in message) == (130, True), message
    assert not any(is_running(child.pid) for child in children)

    config, (trials,) = json.loads((tmp_path / "tuned.json").read_text()), studies(tmp_path)
    best = max((t for t in trials if t.state.name == "COMPLETE"), key=lambda trial: trial.value)
    expected = best.user_attrs["knobs"] if best.value > 1 else config["default"]["params"]
    assert (config["params"], config["search"]["interrupted"]) == (expected, True)
    assert config["speedup"] == {"ratio": 1, "low": 1, "high": 1, "pairs": 0}
    assert "no gain is claimed" in (tmp_path / "report.html").read_text()
    assert "unconfirmed" in cli("report", tmp_path).stdout
    assert cli_json("generate", tmp_path, "Hi", "--max-tokens", 2)["tokens"]


@pytest.fixture(scope="module")
def first(streaming, tmp_path_factory):
    out = tmp_path_factory.mktemp("first")
    cli("run", *streaming, "--out", out, "--trials", 2, "--time", "2m")
    return out


@pytest.fixture
def out(first, tmp_path):
    return shutil.copytree(first, tmp_path / "tuned")


def test_ctrl_c_never_replaces_a_confirmed_config(streaming, out):
    confirmed = (out / "tuned.json").read_text()
    process = started("run", *streaming, "--out", out, "--time", "2m")
    wait_until(lambda: len(done(out)) > 2)
    process.send_signal(signal.SIGINT)
    assert "Resuming a study that has 2 finished trials" in process.communicate(timeout=10)[1]
    assert (out / "tuned.json").read_text() == confirmed


def test_a_run_too_short_to_confirm_says_so_and_replaces_no_proof(streaming, out, tmp_path):
    confirmed, listed = (out / "tuned.json").read_text(), cli("report", out).stdout
    assert cli_json("run", *streaming, "--out", out, "--time", 0.1) == json.loads(confirmed)
    assert ((out / "tuned.json").read_text(), cli("report", out).stdout) == (confirmed, listed)

    cli("run", *streaming, "--out", tmp_path / "new", "--time", 0.1)
    assert "fresh runs" not in (tmp_path / "new" / "report.md").read_text()
    assert "unconfirmed" in cli("report", tmp_path / "new").stdout


def test_a_missed_speed_fails_with_a_report_and_replaces_no_proof(streaming, out, tmp_path):
    confirmed = (out / "tuned.json").read_text()
    for folder in (out, tmp_path / "new"):
        goal = ("--objective", "memory", "--min-speed", 1e9, "--time", 3)
        process = started("run", *streaming, *goal, "--out", folder)
        assert "lower --min-speed" in process.communicate()[1]
        assert process.returncode == 1
    assert (out / "tuned.json").read_text() == confirmed
    assert "No config was shown to reach" in (tmp_path / "new" / "report.html").read_text()


def test_a_database_that_fails_midway_costs_no_result(streaming, tmp_path):
    process = started("run", *streaming, "--out", tmp_path, "--time", "2m")
    wait_until(lambda: len(done(tmp_path)) >= 2)
    with contextlib.closing(sqlite3.connect(tmp_path / "study.db")) as database, database:
        database.execute("drop table trial_params")
    assert "Going on with the trials so far" in process.communicate()[1]
    search = json.loads((tmp_path / "tuned.json").read_text())["search"]
    assert (process.returncode, search["confirmed"], search["trials"] >= 1) == (0, True, True)


def test_the_time_is_kept_by_the_whole_command(streaming, out):
    begun = time.monotonic()
    config = cli_json("run", *streaming, "--out", out, "--time", 45)
    assert time.monotonic() - begun <= 49.5
    assert config["search"]["trials"] > 2


def test_trials_are_reused_only_for_the_same_model_device_code_and_space(streaming, out, tmp_path):
    def count(*changes, **options):
        cli("run", *streaming, "--out", out, "--time", 0.1, *changes, **options)
        return len(studies(out))

    assert count("--seed", 5) == 1
    assert count("--quant", "q8_0") == 2
    assert count(env=os.environ | {"PINFER_TUNE_ISA": "portable"}) == 3
    assert count("--set", "cache_policy=lru") == 4
    assert count("--objective", "p99") == 5
    env = install_plugin(tmp_path, "logged", LOGGING) | {"LOG": os.devnull}
    assert count("--backend", "logged", env=env) == count("--backend", "logged", env=env) == 6
    (tmp_path / "logged.py").write_text(LOGGING + "# edited")
    assert count("--backend", "logged", env=env) == 7


def test_a_damaged_or_newer_study_is_named_and_left_alone(streaming, out):
    with contextlib.closing(sqlite3.connect(out / "study.db")) as database, database:
        database.execute("update study_user_attributes set value_json = 9 where key like 'schema%'")
    assert "upgrade pinfer-tune" in refusal("report", out)
    (out / "study.db").write_text("my notes " * 99)
    assert "move it away" in refusal("run", *streaming, "--out", out)
    assert (out / "study.db").read_text() == "my notes " * 99


def test_two_runs_on_one_machine_never_compute_at_once(streaming, tmp_path):
    env = install_plugin(tmp_path, "logged", LOGGING) | {"LOG": str(tmp_path / "log")}
    (tmp_path / "log").touch()
    args = ("run", *streaming, "--backend", "logged", "--time", 15)
    runs = [started(*args, "--out", tmp_path / name, env=env) for name in "ab"]
    assert "take turns" in "".join(run.communicate()[1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    lines = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    stretches = [
        line for line, before in zip(lines, [None, *lines], strict=False) if line != before
    ]
    assert len(stretches) == len({worker for _, worker in stretches})
    tuners = [tuner for tuner, _ in stretches]
    assert sum(a != b for a, b in pairwise(tuners)) > 4
