"""The gate's statistics, on simulated sides, and its commands."""

import json
import math
import os
import random
import sys
from collections import Counter
from contextlib import nullcontext

import numpy as np
import pytest
from support import COMMAND, cli, is_running, refusal, started, wait_until

from pinfer_tune import InputError, compare
from pinfer_tune.gate import intervals, live
from pinfer_tune.gate.measurements import BudgetUse, Facts, Measurement, Timing
from pinfer_tune.gate.result import worst_verdict
from pinfer_tune.gate.thresholds import Thresholds, parse_thresholds
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.quoting import shell_line


class Machine:
    """Every run takes a second of its clock."""

    def __init__(self, seed=0):
        self.now, self.order, self.chance = 0.0, [], np.random.default_rng(seed)

    def awake_s(self):
        return self.now

    def watching(self):
        return nullcontext()

    def unpaused(self, measure):
        return measure()

    def side(self, role, costs, noise=lambda machine: 1, facts=lambda: Facts()):
        def run(wanted, timeout_s):
            self.now += 1
            self.order.append((role, wanted))
            return {
                name: Measurement(Timing("time_s", cost * noise(self)), facts())
                for name, cost in costs.items()
                if wanted is None or name in wanted
            }

        return run


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(live, "pauses", machine)
    monkeypatch.setattr(live, "random", random.Random(0))
    return machine


def race(baseline, candidate, *thresholds, time_s=60, timings=True):
    limits = Thresholds(*parse_thresholds(thresholds), timings=timings)
    return live.compare_live(
        live.one_after_the_other(baseline, candidate), live.Terms(limits, time_s, Reporter())
    )


def verdicts(machine, before, after, noise, runs):
    sides = machine.side("a", before, noise), machine.side("b", after, noise)
    return Counter(worst_verdict(race(*sides).checks) for _ in range(runs))


def normal(machine):
    return math.exp(machine.chance.normal(0, 0.02))


def bursty(machine):
    return normal(machine) * (2 if machine.chance.random() < 0.08 else 1)


def drifting(machine):
    return normal(machine) * (1.5 + math.sin(machine.now / 40))


@pytest.mark.parametrize("noise", [normal, bursty, drifting])
def test_the_same_passes_and_a_slowdown_is_caught(machine, noise):
    same = verdicts(machine, {"x": 1}, {"x": 1}, noise, 100)
    assert same["regression"] == 0
    assert same["pass"] >= 80
    assert verdicts(machine, {"x": 1}, {"x": 1.15}, noise, 100)["regression"] >= 90


@pytest.mark.parametrize("benchmarks", [1, 20])
def test_at_the_threshold_repeated_looks_and_many_benchmarks_keep_the_risk(machine, benchmarks):
    """The hardest case: every benchmark is as slow as is allowed. One side has half the risk."""
    runs, names = 1000 // (1 + benchmarks // 2), list(map(str, range(benchmarks)))
    sides = dict.fromkeys(names, 1), dict.fromkeys(names, 1.05)
    most = intervals.RISK / 2 * runs
    assert verdicts(machine, *sides, normal, runs)["regression"] <= most + 2 * most**0.5


def test_an_interval_is_students_until_pairs_are_trimmed():
    found = intervals.paired([0.1, 0.2, 0.3, 0.4, 0.5], benchmarks=1, last=True)
    assert (found.centre, found.margin) == pytest.approx((0.3, 3.495 * 0.0707), rel=1e-3)
    spoilt = intervals.paired([-3, *[0.1, 0.11] * 4, 5], benchmarks=1, last=True)
    assert spoilt.centre == pytest.approx(0.105)
    assert spoilt.margin < 0.01


def test_pairs_take_either_order_and_a_settled_benchmark_runs_no_more(machine):
    costs = {"steady": 1, "close": 1}
    sides = machine.side("a", costs, normal), machine.side("b", costs | {"close": 1.05}, normal)
    steady, close = race(*sides, "steady=50%").checks
    assert (steady.verdict, steady.pairs, close.verdict) == ("pass", 4, "inconclusive")
    assert (close.pairs, machine.now) == (29, 60)
    assert "raise --time" in close.reason
    assert Counter(role for role, _ in machine.order[::2]) == {"a": 15, "b": 15}
    assert machine.order[-1][1] == {"close"}


def test_a_gain_is_followed_until_it_is_shown(machine):
    assert verdicts(machine, {"x": 1}, {"x": 0.85}, normal, 20) == {"improved": 20}


def test_one_pair_settles_nothing(machine):
    (check,) = race(machine.side("a", {"x": 1}), machine.side("b", {"x": 9}), time_s=3).checks
    assert (check.verdict, check.pairs, check.low) == ("inconclusive", 1, None)


def test_counters_and_budgets_need_no_statistics(machine):
    def facts(read_bytes, hit_rate, peak):
        counters = {"read_bytes": read_bytes, "hit_rate": hit_rate}
        return lambda: Facts(counters=counters, budgets={"peak": BudgetUse(value=peak, budget=10)})

    def judge(*values, thresholds=()):
        sides = (machine.side("", {"x": 1}, facts=facts(*v)) for v in ((10**9, 0.5, 5), values))
        return [check.verdict for check in race(*sides, *thresholds, timings=False).checks]

    assert judge(10**9, 0.5, 10) == ["pass"] * 3
    assert machine.now == 4
    assert judge(10**9 + 1, 0.49999, 11, thresholds=["*=50%"]) == ["regression"] * 3
    assert judge(0, 0.6, math.nan) == ["improved", "improved", "regression"]
    loosened = ["read_bytes=1%", "x:hit_rate=off", "peak=10%", "x=50%"]
    assert judge(10**9 + 1, 0.1, 11, thresholds=loosened) == ["pass", "pass"]


def test_a_counter_that_does_not_repeat_is_no_regression(machine):
    side = machine.side("", {"x": 1}, facts=lambda: Facts(counters={"n": machine.now}))
    (check,) = race(side, side, timings=False, time_s=1).checks
    assert (check.verdict, check.reason) == ("inconclusive", "it differs between runs of one side")


def test_a_commands_wall_time_is_compared():
    found = compare("cmd:true", "cmd:sleep 0.3", time_s=120)
    assert found.verdict == "regression"
    assert found.checks[0].candidate >= 0.3


def test_metrics_are_read_as_keys_or_patterns_in_either_direction():
    line = """cmd:echo '{{"run": {{"speed": {}}}}}'; echo took {} ms >&2"""
    metrics = ["higher:run.speed", r"lower:took (\d+) ms"]
    found = compare(line.format(100, 100), line.format(80, 80), metrics=metrics)
    assert [(check.verdict, round(check.change, 3)) for check in found.checks] == [
        ("regression", 0.25),
        ("improved", -0.2),
    ]


def test_a_command_gets_the_users_environment_and_may_be_pinfer_tune(llama, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "/mine")
    bench = shell_line([*COMMAND, "bench", str(llama), "--tokens", "2", "--json"])
    line = f'cmd:test "$PYTHONPATH" = /mine && {bench}'
    (check,) = compare(line, line, metrics=["higher:tokens"], time_s=0.1).checks
    assert (check.baseline, check.candidate) == (2, 2)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["cmd:true", "cmd:echo oops >&2; exit 3"],
            "candidate: its command failed (exit status 3)",
        ),
        (["cmd:echo 1", "cmd:true", "--metric", "lower:(1)"], "candidate: its output has nothing"),
        (["cmd:echo 0", "cmd:echo 1", "--metric", "lower:(.)"], "a ratio needs more than 0"),
        (["cmd:true", "cmd:true", "--metric", "speed"], "which way is better"),
        (["cmd:true", "git:HEAD"], "a command and the candidate a git revision"),
        (["cmd:true", "cmd: "], "nothing after its colon"),
        (["main", "HEAD"], "write a revision as git:REF"),
        (["cmd:true", "cmd:true", "--threshold", "5"], "write it like 5%"),
        (["cmd:true", "cmd:true", "--threshold", "x=-1%"], "must be 0 or more"),
        (["cmd:true", "cmd:true", "--junit", "."], "not a regular file"),
    ],
)
def test_what_cannot_be_compared_says_why(arguments, words):
    assert words in refusal("gate", *arguments)


def test_a_command_prints_plain_numbers_and_keeps_its_encoding(monkeypatch):
    """The script stands for a program that follows POSIX's order of these variables."""
    numeric, encoding = (f"${{LC_ALL:-${{{name}:-$LANG}}}}" for name in ("LC_NUMERIC", "LC_CTYPE"))
    line = f'cmd:echo "{numeric} {encoding}" | grep -x "C $WANTED"'
    monkeypatch.setenv("PYTHONCOERCECLOCALE", "0")  # these locales need not be installed
    for variable in ("LANG", "LC_NUMERIC", "LC_ALL"):
        for name in ("LC_ALL", "LC_NUMERIC", "LC_CTYPE"):
            monkeypatch.setenv(name, "")
        monkeypatch.setenv("LANG", "en_GB.UTF-8")
        monkeypatch.setenv(variable, "de_DE.ISO-8859-1")
        monkeypatch.setenv("WANTED", os.environ["LC_ALL"] or os.environ["LANG"])
        assert compare(line, line, time_s=0.001).checks[0].pairs == 1


def test_a_command_that_prints_commas_regardless_is_read_whole():
    lines = "cmd:echo 20,10 tok/s", "cmd:echo 10,90 tok/s"
    (check,) = compare(*lines, metrics="higher:([0-9.]+) tok/s").checks
    assert (check.verdict, check.baseline, check.candidate) == ("regression", 20.1, 10.9)


def test_a_commands_secrets_are_in_no_output(tmp_path):
    files = tmp_path / "gate.xml", tmp_path / "gate.md"
    line = "cmd:SOME_NAME=hunter-one true --api-key hunter-two"
    outputs = "--junit", files[0], "--markdown", files[1], "--json"
    result = cli("gate", line, line, "--time", "0.001", *outputs)
    assert json.loads(result.stdout)["baseline"] == "cmd:SOME_NAME=*** true --api-key ***"
    assert "hunter" not in result.stdout + result.stderr + "".join(f.read_text() for f in files)


@pytest.mark.parametrize(
    ("line", "metrics"),
    [
        ("cmd:KEY=hunter-one sh -c 'echo $KEY; echo error $KEY; exit 1'", []),
        ("cmd:KEY=hunter-one sh -c 'echo at $KEY'", [r"lower:at (\S+)"]),
        ("KEY=hunter-one program", []),
    ],
)
def test_nor_are_they_in_an_error(line, metrics, capfd):
    with pytest.raises(InputError, match=r"\*\*\*") as error:
        compare(line, line, metrics=metrics, progress=True)
    assert "hunter" not in str(error.value) + "".join(capfd.readouterr())


def test_a_pair_that_was_suspended_runs_again(tmp_path):
    pause = f"mkdir {tmp_path}/once && kill -STOP $PPID && sleep 1.5; kill -CONT $PPID"
    (check,) = compare("cmd:true", f"cmd:{pause}", time_s=0.001).checks
    assert check.candidate < 1.5


def test_the_api_refuses_no_time():
    with pytest.raises(InputError, match="time must be more than 0"):
        compare("cmd:true", "cmd:true", time_s=0)


@pytest.mark.parametrize(("options", "code"), [([], 0), (["--strict"], 3)])
def test_only_strict_fails_what_is_inconclusive(options, code):
    result = cli("gate", "cmd:sleep 0.1", "cmd:true", "--time", "0.1", *options, check=False)
    assert result.returncode == code
    assert "Verdict: inconclusive" in result.stdout
    assert ("Warning" in result.stderr) == (code == 0)


def test_killing_the_gate_ends_its_command(tmp_path):
    script = "import os, time; open('pid', 'w').write(f'{os.getpid()} '); time.sleep(600)"
    line = f"cmd:{shell_line([sys.executable, '-c', script])}"
    with started("gate", line, line, cwd=tmp_path) as gate:
        pid = int(
            wait_until(lambda: (tmp_path / "pid").exists() and (tmp_path / "pid").read_text())
        )
        gate.kill()
    wait_until(lambda: not is_running(pid), 30)
