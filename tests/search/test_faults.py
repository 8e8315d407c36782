"""Real trials on a backend that misbehaves, and the other objectives on a sound one."""

# ruff: noqa: F811 (tests name the imported fixture as an argument)

import csv
from functools import partial

import pytest
from in_this_process import refused  # noqa: F401 (a fixture)
from support import cli, cli_json, install_plugin, watched

from pinfer_tune import Setup
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.clock import Clock
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.targets.engine.build import build_target

# The chunk size chooses the fault.
FAULTY = """
import ctypes, time
from pinfer_tune.backends.native import NativeBackend
from pinfer_tune.plugin import hookimpl

class Faulty(NativeBackend):
    name = "faulty"
    def open(self, layout, chunk, threads):
        compute = super().open(layout, chunk, threads)
        if chunk == 60:
            ctypes.string_at(0)
        if chunk == 61:
            ctypes.PyDLL(None).sleep(600)
        if chunk == 62:
            compute.kept = b"x" * (64 << 20)
        if chunk == 63:
            compute.drain_natively = lambda task, residency: None  # and so very fast
        return compute

@hookimpl
def pinfer_tune_backends():
    return [Faulty()]
"""


def test_each_fault_is_the_typed_outcome_of_one_trial(llama, tmp_path):
    env = install_plugin(tmp_path, "faulty", FAULTY)
    args = ("run", llama, "--backend", "faulty", "--max-kl", 0, "--set", "threads=1")
    needed = sum(cli_json(*args, "--dry-run", env=env)["memory"].values())
    knobs = ("--set", "chunk_size=59..64", "--memory", needed + (20 << 20))
    config = cli_json(*args, *knobs, "--out", tmp_path, "--trials", 5, "--time", "5m", env=env)
    with (tmp_path / "trials.csv").open() as file:
        outcomes = {int(row["chunk_size"]): row["outcome"] for row in csv.DictReader(file)}
    assert outcomes.pop(59) in ("ok", "pruned")
    assert outcomes == {60: "crash", 61: "hang", 62: "out_of_memory", 63: "wrong_answer"}
    assert config["search"]["failed_trials"] == 4
    assert config["params"]["chunk_size"] in (59, 64)


def test_where_no_config_runs_the_failure_names_the_fault(llama, tmp_path):
    env = install_plugin(tmp_path, "faulty", FAULTY)
    args = ("run", llama, "--backend", "faulty", "--max-kl", 0, "--set", "chunk_size=60")
    result = cli(*args, "--out", tmp_path / "out", env=env, check=False)
    assert result.returncode == 1
    assert "no config runs; the default's fault was crash" in result.stderr


def after_first_run(model, setup):
    target = build_target(str(model), setup, Objective(), Reporter())
    target.first_run(Clock(300, Turns(print)))
    return target


def test_a_hopeless_trial_is_cut_short(llama):
    target = after_first_run(llama, Setup(max_kl=0))
    whole, hopeless = (target.trial(target.default, 60, least) for least in (0, 1e6))
    assert (whole.cut_short, hopeless.cut_short) == (False, True)
    assert hopeless.measured.tokens < whole.measured.tokens / 4


def test_the_time_to_verify_a_lossy_config_goes_by_its_own_speed(llama):
    """By the default's, a config that is several times faster would seem too slow to verify."""
    setup = Setup(quant="f16", max_kl=0.02, knobs={"selector": "two_step"})
    target = after_first_run(llama, setup)
    target._speeds[target.default] = 0.001
    rival = target.default.model_copy(update={"chunk_size": 32})
    untried = target.verifying_runs(rival)
    target.trial(rival, 60, 0)
    assert target.verifying_runs(rival) < untried / 10


def test_time_to_first_token_searches_the_chunk_size(streaming, tmp_path):
    config = cli_json("run", *streaming, "--objective", "TTFT", "--trials", 2, "--out", tmp_path)
    with (tmp_path / "trials.csv").open() as file:
        trials = list(csv.DictReader(file))
    assert {row["chunk_size"] for row in trials} - {"64"}
    assert all(float(row["time_to_first_token_s"]) > 0 for row in trials)
    seconds = [config[side]["time_to_first_token_s"] for side in ("default", "measured")]
    assert config["speedup"]["ratio"] == pytest.approx(seconds[0] / seconds[1])
    assert "prefetch knobs are left out" in config["notes"][0]


def test_the_least_memory_is_a_budget_that_generate_keeps(streaming, tmp_path):
    goal = ("--memory", "1G", "--objective", "memory", "--min-speed", 1, "--trials", 2)
    printed = cli("run", *streaming, *goal, "--time", "3m", "--out", tmp_path).stdout
    budget = cli_json("bench", tmp_path, "--tokens", 3)["budget"]["memory_bytes"]
    assert f"{budget >> 20} MiB is the least memory that was shown to reach 1 tokens/s" in printed
    assert watched("generate", tmp_path, "Hi").peak_rss_bytes <= budget
    assert budget < int(streaming[-1].split()[0]) << 20


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["--objective", "memory"], "needs --min-speed"),
        (["--min-speed", 5], "needs --objective memory"),
        (["--objective", "memory", "--min-speed", 0], "more than 0"),
        (["--objective", "fast"], "is not one of"),
        (["--storage", "db"], "is not a URL"),
        (["--storage", "mysql://db/x"], "must be postgresql://"),
    ],
)
def test_a_bad_request(refused, llama, tmp_path, args, cause):
    assert cause in refused("run", llama, *args)
    assert list(tmp_path.iterdir()) == []


def test_a_profile_is_carried_to_another_store(streaming, tmp_path):
    run = partial(cli_json, "run", *streaming, "--time", 0.1)
    made = run("--out", tmp_path / "workstation")
    carried = ("--profile", tmp_path / "workstation", "--store-dir", tmp_path / "board")
    assert run(*carried, "--out", tmp_path / "tuned")["profile"] == made["profile"]
    assert not list(tmp_path.glob("board/*/profile-*"))
