"""Tuned configs as operands, and the pytest fixture."""

import json
import shutil
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import cli, cli_json, run_pytest

from pinfer_tune import InputError, compare
from pinfer_tune.gate import engine_configs, live
from pinfer_tune.gate.engine_pair import EnginePair
from pinfer_tune.hooks import registry
from pinfer_tune.measure.speed import RuntimeMeasured
from pinfer_tune.measure.workload import Workload
from pinfer_tune.targets.external.knobs import Knob
from pinfer_tune.targets.external.program import Quality

STORED = Path(__file__).parents[1] / "formats" / "1"
WORKLOAD = Workload("file", 48, shared_tokens=32, answer_tokens=64, longest_tokens=112)


@pytest.fixture(scope="module")
def tuned(streaming, tmp_path_factory):
    out = tmp_path_factory.mktemp("tuned")
    knobs = ["--set", "hot_neuron_threshold=0.1", "--set", "prefetch_depth=0"]
    cli("run", *streaming, *knobs, "--trials", 1, "--time", "1s", "--out", out)
    return out


def edited(tuned, folder, max_kl=0, workload=None, **params):
    shutil.copytree(tuned, folder)
    config = json.loads((folder / "tuned.json").read_text())
    config["params"] |= params
    config["budget"]["max_kl"] = max_kl
    config["search"]["workload"] = workload and asdict(workload)
    (folder / "tuned.json").write_text(json.dumps(config))
    return folder


def verdicts(found):
    return {check.metric: check.verdict for check in found.checks}


def test_a_config_repeats_its_counters_and_keeps_its_budgets(tuned):
    found = compare(tuned, tuned / "tuned.json", threshold=1e6, time_s=600)
    metrics = ["tokens_per_s", "read_bytes_per_token", "hit_rate", "peak_rss_bytes", "kl"]
    assert verdicts(found) == dict.fromkeys(["source_kl", *metrics], "pass")
    assert found.checks[2].candidate == cli_json("bench", tuned)["read_bytes_per_token"] > 0


def counters(found):
    return [(check.baseline, check.candidate) for check in found.checks if check.kind == "counter"]


def test_turns_count_exactly_what_fresh_processes_do(tuned, tmp_path, monkeypatch):
    other = edited(tuned, tmp_path / "other", prefetch_depth=1)
    in_turns = compare(tuned, other, time_s=0.1)
    monkeypatch.setattr(engine_configs, "available_memory", lambda: 100 << 20)
    in_runs = compare(tuned, other, time_s=0.1)
    assert counters(in_turns) == counters(in_runs)
    assert len(set(counters(in_turns)[1])) == 2
    assert in_turns.checks[1].pairs > in_runs.checks[1].pairs
    assert not any("fresh process" in note for note in in_turns.notes)
    assert "fresh process" in in_runs.notes[-1]
    assert "100 MiB is available" in in_runs.notes[-1]


def test_both_sides_run_at_the_depth_of_the_baselines_workload(tuned, tmp_path):
    deep = edited(tuned, tmp_path / "deep", workload=WORKLOAD)
    found = compare(deep, tuned, threshold=1e6, time_s=600)
    timings = [check.benchmark for check in found.checks if check.kind == "timing"]
    assert (found.verdict, timings) == ("pass", ["decode", "prompt"])
    assert counters(found) == counters(compare(deep, tuned, counters_only=True))
    assert counters(found) != counters(compare(tuned, deep, counters_only=True))


def test_configs_that_run_other_numbers_of_clients_are_timed_with_all_of_them(tuned, tmp_path):
    several = replace(WORKLOAD, concurrency=2)
    two, one = (edited(tuned, tmp_path / str(n), workload=several, parallel=n) for n in (2, 1))
    for candidate, is_timed in ((one, True), (two, False)):
        found = compare(two, candidate, time_s=0.1)
        assert ("total_tokens_per_s" in verdicts(found)) == is_timed
        assert not any("2 clients" in note for note in found.notes)


def test_a_candidate_without_room_for_the_workload_is_refused(tuned, tmp_path):
    short = edited(tuned, tmp_path / "short")
    config = json.loads((short / "tuned.json").read_text())
    config["budget"]["context"] = 64
    (short / "tuned.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="the candidate: its context of 64 is too short"):
        compare(edited(tuned, tmp_path / "deep", workload=WORKLOAD), short)


@pytest.mark.parametrize(
    ("failure", "error", "words"),
    [
        ("death", InputError, "the candidate: the worker was killed"),
        ("hang", InputError, "the candidate: the worker gave no answer"),
        ("interrupt", KeyboardInterrupt, None),
    ],
)
def test_a_failure_in_a_turn_leaves_no_engine_running(tuned, monkeypatch, failure, error, words):
    real_round = EnginePair.round

    def failing_round(pair, turn):
        candidate = pair.workers[1]
        if failure == "interrupt":
            raise KeyboardInterrupt
        if failure == "death":
            candidate._process.kill()
        else:
            candidate._requests.write(b"\x80\x04\x95" + (1 << 20).to_bytes(8, "little"))
        return real_round(pair, turn)  # after a hang, the worker waits for the rest of a request

    monkeypatch.setattr(live, "timeout_after", lambda _: 5)
    monkeypatch.setattr(EnginePair, "round", failing_round)
    before = psutil.Process().children()
    with pytest.raises(error, match=words):
        compare(tuned, tuned, thresholds={"kl": None})
    assert psutil.Process().children() == before


def test_a_smaller_cache_regresses_the_counters(tuned, tmp_path):
    found = compare(tuned, edited(tuned, tmp_path / "small", cache_size=0), counters_only=True)
    regressed = [check.metric for check in found.checks if check.verdict != "pass"]
    assert (found.verdict, regressed) == ("regression", ["read_bytes_per_token", "hit_rate"])


def test_the_same_model_at_a_lower_precision_is_a_regression(streaming, tuned, tmp_path):
    options = [*streaming, "--quant", "q4_0", "--set", "prefetch_depth=0"]
    cli("run", *options, "--trials", 1, "--time", "1s", "--out", tmp_path)
    first = compare(tuned, tmp_path, counters_only=True).checks[0]
    assert (first.metric, first.baseline, first.verdict) == ("source_kl", 0, "regression")
    assert first.candidate > 0.001


def test_quality_is_measured_again_and_held_to_the_baselines_budget(tuned, tmp_path):
    lossy = edited(tuned, tmp_path / "lossy", max_kl=100, routing_slack=[0.9])
    assert verdicts(compare(tuned, lossy, counters_only=True))["kl"] == "regression"


@pytest.mark.parametrize(
    ("other", "words"), [("tile", "other weights"), ("runtime", "timed alike")]
)
def test_configs_that_do_other_work_are_refused(tuned, other, words):
    with pytest.raises(InputError, match=words):
        compare(tuned, STORED / other)


def program_with(params, kl=None, **figures):
    return SimpleNamespace(
        knobs=[Knob(name, value, (value,)) for name, value in params.items()],
        client_knobs=(),
        timed_workload=None,
        first_run_s=1,
        check=lambda *_: Quality(kl=kl),
        run=lambda *_, confirming: RuntimeMeasured(tokens_per_s=1, peak_rss_bytes=1, **figures),
    )


def test_a_runtimes_lossy_config_is_held_to_the_baselines_budget(tmp_path, monkeypatch):
    stored = json.loads((STORED / "runtime" / "tuned.json").read_text())
    stored["runtime"]["weights"] = None
    for name, max_kl in (("lossless", 0), ("lossy", 0.1)):
        budget = stored["budget"] | {"max_kl": max_kl}
        (tmp_path / f"{name}.json").write_text(json.dumps(stored | {"budget": budget}))

    def spending_half_its_budget(job):
        return program_with(stored["params"], kl=job.max_kl / 2 if job.max_kl else None)

    runtime = SimpleNamespace(open=spending_half_its_budget)
    monkeypatch.setattr(registry, "runtime", lambda _: runtime)
    sides = tmp_path / "lossless.json", tmp_path / "lossy.json"
    assert verdicts(compare(*sides, counters_only=True))["kl"] == "regression"
    assert verdicts(compare(*sides[::-1], counters_only=True))["kl"] == "pass"


@pytest.mark.parametrize(
    ("objective", "metric", "change"),
    [("latency", "request_latency_s", 1), ("throughput", "total_tokens_per_s", 3)],
)
def test_a_runtime_is_timed_on_the_workload_by_its_objective(
    tmp_path, monkeypatch, objective, metric, change
):
    stored = json.loads((STORED / "runtime" / "tuned.json").read_text())
    stored["runtime"]["weights"] = None
    stored["search"] |= {"objective": objective, "workload": asdict(WORKLOAD)}
    (path := tmp_path / "tuned.json").write_text(json.dumps(stored))
    workloads = []

    def slower_each_time(job):
        workloads.append(job.workload)
        figures = {"request_latency_s": len(workloads), "total_tokens_per_s": len(workloads) ** -2}
        return program_with(stored["params"], **figures)

    monkeypatch.setattr(registry, "runtime", lambda _: SimpleNamespace(open=slower_each_time))
    timing = compare(path, path).checks[0]
    assert (timing.metric, timing.verdict) == (metric, "regression")
    assert (timing.change, workloads) == (pytest.approx(change), [WORKLOAD] * 2)


def test_the_fixture_records_what_bench_measures(tuned, tmp_path):
    source = f"""
def test_config(pinfer_benchmark):
    assert pinfer_benchmark.config({str(tuned)!r}, tokens=24, rounds=2)["hit_rate"] < 1

def test_backend(pinfer_benchmark):
    pinfer_benchmark.backend("native", hidden=64, neurons=320, density=0.5, memory_bytes=1)
"""
    run_pytest(tmp_path, source, "--benchmark-json=saved.json", "--benchmark-max-time=0.01")
    saved = tmp_path / "saved.json"
    config, backend = (
        one["extra_info"]["pinfer_tune"] for one in json.loads(saved.read_text())["benchmarks"]
    )
    bench = cli_json("bench", tuned, "--tokens", 24)
    counted = "source_kl", "read_bytes_per_token", "hit_rate"
    assert config["counters"] == {key: bench[key] for key in counted}
    assert config["packed"] == {"quant": "f16", "error": 0}
    assert {name: held["budget"] for name, held in config["budgets"].items()} == bench["limits"]
    assert backend["counters"] == {"weight_bytes": 3 * 64 * 160 * 18 // 32}
    assert backend["label"] == "synthetic, FFN-only"
    found = compare(saved, saved, counters_only=True)
    assert [check.verdict for check in found.checks] == ["pass"] * 6


def test_pytest_benchmarks_own_file_is_read(tmp_path):
    source = "def test_a(benchmark):\n    benchmark(sum, range(999))\n"
    run_pytest(tmp_path, source, "--benchmark-json=saved.json", "--benchmark-max-time=0.01")
    saved = tmp_path / "saved.json"
    (check,) = compare(saved, shutil.copy(saved, tmp_path / "copy.json")).checks
    assert (check.benchmark, check.change) == ("test_a.py::test_a", 0)
    assert check.baseline == json.loads(saved.read_text())["benchmarks"][0]["stats"]["median"]


def test_an_unrelated_test_run_imports_nothing_but_the_plugin(tmp_path):
    source = """
import sys

def test_modules():
    ours = {name for name in sys.modules if name.startswith(("pinfer_tune", "numpy", "pydantic"))}
    assert ours == {"pinfer_tune", "pinfer_tune.gate", "pinfer_tune.gate.pytest_plugin"}
"""
    run_pytest(tmp_path, source, "-p", "no:benchmark")
