"""Trials in one open engine: their arithmetic, their place in a search, and their faults."""

import csv
import math

import numpy as np
import pytest
from simulation import Simulated, explored
from support import cli, install_plugin, make_params

from pinfer_tune.engine.residency import Counters
from pinfer_tune.measure.alternating import Comparison, TimedToken, TimeModel
from pinfer_tune.measure.paired import can_show_a_gain, paired_ratio
from pinfer_tune.results.tuned import find_tuned
from pinfer_tune.search.outcomes import Run
from pinfer_tune.search.pooling import pooled
from pinfer_tune.targets.engine.lengths import Lengths, needed_time_s


def test_a_speed_up_is_corrected_for_what_its_tokens_missed():
    """A token takes 80 ms, and 0.5 ms for each miss. The candidate is 10% faster at both."""
    rng, model, errors = np.random.default_rng(0), TimeModel(), []

    def tokens(speed):
        missed = rng.integers(100, 300, 4).tolist()
        seconds = [(0.08 + 0.0005 * n) / speed * rng.lognormal(0, 0.01) for n in missed]
        counters = [Counters(0, 0, n // 3, n - n // 3, 0, 0, 0) for n in missed]
        return [TimedToken(0, *pair, None) for pair in zip(seconds, counters, strict=True)]

    for _ in range(40):
        found = Comparison(tokens(1), tokens(1.1), 0)
        model.learn(found)
        raw = sum(t.seconds for t in found.control) / sum(t.seconds for t in found.candidate)
        errors.append([raw / 1.1 - 1, model.speedup(found) / 1.1 - 1])
    raw, corrected = np.sqrt(np.mean(np.square(errors), axis=0))
    assert corrected < 0.02 < 0.08 < raw
    assert model.speedup_of_missing(0.7) == pytest.approx(180 / 150, rel=0.03)


def test_the_first_trial_is_corrected_by_what_the_warm_up_showed():
    """Both sides have the same config. Their own four tokens suggest far too dear a miss."""

    def tokens(*missed_and_ms):
        return [
            TimedToken(0, ms / 1000, Counters(0, 0, 0, missed, 0, 0, 0), None)
            for missed, ms in missed_and_ms
        ]

    warm_up = tokens(*((missed, 110 + 0.8 * missed) for missed in range(100, 300, 10)))
    control, candidate = tokens((83, 190), (61, 150)), tokens((263, 330), (249, 300))
    speedups = []
    for found in (Comparison(control, candidate, 0), Comparison(control, candidate, 0, warm_up)):
        (model := TimeModel()).learn(found)
        speedups.append(model.speedup(found))
    assert speedups[0] > 1.5
    assert speedups[1] == pytest.approx(1, abs=0.06)


def test_similar_configs_temper_a_lucky_trial():
    rng, depths = np.random.default_rng(0), (2, 4, 8, 16, 32)
    configs = [make_params(io_depth=n, prefetch_depth=d) for n in depths for d in range(4)]
    truth = np.array([0.03 * math.log2(p.io_depth) - 0.02 * p.prefetch_depth for p in configs])
    alone, together = [], []
    for _ in range(30):
        logs = dict(zip(configs, truth + rng.normal(0, 0.05, len(truth)), strict=True))
        alone.append(np.std([*logs.values()] - truth))
        together.append(np.std([*pooled(logs).values()] - truth))
    assert np.mean(together) < 0.65 * np.mean(alone)


class Slow(Simulated):
    """It stands for a 17 GB model: a fresh run takes 14 s, and a short trial 1.5 s."""

    default = make_params(prefetch_depth=2, io_depth=8, threads=2)
    run_s, noise, fresh_share, wanted_pairs, gain = 14, 0.03, 0, 5, 0.2
    is_open = False

    def suggest(self, chooser):
        return make_params(
            prefetch_depth=chooser.suggest_int("depth", 0, 3),
            io_depth=chooser.suggest_int("io_depth", 2, 32, log=True),
            threads=chooser.suggest_int("threads", 1, 2),
        )

    def speed(self, params):
        better = (params.prefetch_depth == 1) * min(params.io_depth / 16, 1)
        return 5.5 * (1 + self.gain * better) * (0.65 if params.threads == 1 else 1)

    def run(self, stage, params, timeout_s):
        assert not self.is_open, "there is room for only one engine"
        return super().run(stage, params, timeout_s)

    def verifying_runs(self, params):
        return 0.7

    def verify(self, params, timeout_s):
        self.clock.now_s += 10
        return params

    def short_trials(self, around, screening, seconds):
        self.clock.now_s += 55  # for profiling, the default's check, and counting
        return SlowTrials(self)


class SlowTrials:
    def __init__(self, target):
        self.target, self.suggest = target, target.suggest

    def seeds(self):
        usual = {"depth": 2, "io_depth": 8, "threads": 2}
        changes = [{"threads": 1}, {"depth": 0}, {"depth": 1}, {"io_depth": 32}, {"io_depth": 4}]
        return [usual | change for change in changes]

    def covers(self, params):
        return True

    def trial(self, params, timeout_s):
        target = self.target
        target.clock.now_s += 1.5 if target.is_open else 9
        target.is_open, ratio = True, target.speed(params) / target.speed(target.default)
        return Run(target.figures(params, 5), speedup=ratio * target.rng.lognormal(0, 0.05))

    def close(self):
        self.target.is_open = False


@pytest.mark.parametrize("gain", [0, 0.2])
def test_five_minutes_of_a_slow_model_measure_30_configs_and_end_no_slower(gain):
    speeds = []
    for seed in range(5):
        target = Slow(seed)
        target.gain = gain
        stages = explored(target, seed=seed)
        verdict, trials = stages.conclude(), stages.study.trials()
        assert len(trials) >= 30
        assert sum(trial.params.threads == 1 for trial in trials) == 1
        assert (verdict.runs, target.clock.elapsed_s <= 300) == (5, True)
        speeds.append(target.speed(verdict.params) / target.speed(target.default))
    assert speeds == pytest.approx([1 + gain] * 5, abs=0.05)


@pytest.mark.parametrize("gain", [-0.2, 0.3])
def test_at_half_that_speed_a_beaten_rival_leaves_its_time_to_the_default(gain):
    """There is time for three pairs, and not for the five that make 200 tokens."""
    target = Slow()
    target.run_s, target.noise = 23, 0.01
    stages = explored(target)
    assert len(stages.study.trials()) >= 30
    target.speed = lambda params: 3 * (1 + gain * (params != target.default))
    verdict = stages.conclude()
    assert (verdict.confirmed, target.clock.elapsed_s <= 324) == (True, True)
    if gain > 0:
        assert (verdict.runs, verdict.speedup.pairs) == (3, 3)
    else:
        assert (verdict.params, verdict.runs, verdict.unproven.pairs) == (target.default, 5, 2)


@pytest.mark.parametrize("pairs", range(3, 9))
def test_a_rival_is_beaten_only_when_no_later_pairs_could_prove_it(pairs):
    for lost in range(pairs):
        at_best = paired_ratio([1] * lost + [2] * (pairs - lost), [1] * pairs)
        assert can_show_a_gain(pairs, lost) == (at_best.low > 1)


def test_a_long_start_up_leaves_time_for_both_kinds_of_trial():
    class Mixed(Slow):
        run_s, fresh_share = 2, 0.7

        def machine(self):
            self.clock.now_s += 70 * (len(self.runs) == 1)
            return 1

        def short_trials(self, around, screening, seconds):
            return SlowTrials(self)

    target = Mixed()
    trials = explored(target).study.trials()
    fresh = {params for _, params in target.runs} - {target.default}
    assert 15 <= len(fresh) <= len(trials) - 10


def test_runs_that_turn_out_slower_get_a_little_overtime_for_their_200_tokens():
    target = Slow()
    stages = explored(target)
    target.run_s = 16.5
    assert stages.conclude().runs == 5
    assert 300 < target.clock.elapsed_s <= 324


def test_the_lengths_follow_the_models_speed():
    slow, fast = Lengths(5.5, 300, "speed"), Lengths(4000, 120, "speed")
    assert all(one.timed_tokens * one.wanted_pairs >= 200 for one in (slow, fast))
    assert [slow.short_rounds(45), slow.short_rounds(75), fast.short_rounds(45)] == [1, 2, 16]
    assert [needed_time_s(run_s) for run_s in (1, 14, 600)] == [120, 300, 1800]


# Each fault comes when an open engine is given one io_depth. Every opening is logged.
FAULTY = """
import ctypes
from pinfer_tune.engine.decoder import Engine

retune = Engine.retune

def faulty(self, params):
    if not hasattr(self, "is_logged"):
        self.is_logged = print("An engine opens.", flush=True)
    if params.io_depth == 4:
        ctypes.string_at(0)
    if params.io_depth == 5:
        ctypes.PyDLL(None).sleep(600)
    if params.io_depth == 6:
        self.kept = getattr(self, "kept", None) or b"x" * (64 << 20)
    retune(self, params)

Engine.retune = faulty
"""
ONLY_IO_DEPTH = ("cluster_size=512", "prefetch_depth=0", "merge_size=0", "cache_policy=lru")


def test_a_fault_costs_one_trial_and_one_new_engine(streaming, tmp_path):
    knobs = (*ONLY_IO_DEPTH, "hot_neuron_threshold=0", "threads=1", "io_depth=4..8")
    settings = [part for knob in knobs for part in ("--set", knob)]
    env = install_plugin(tmp_path, "faulty", FAULTY)
    printed = cli("run", *streaming, *settings, "--trials", 4, "--out", tmp_path, env=env)
    with (tmp_path / "trials.csv").open() as file:
        outcomes = {int(row["io_depth"]): row["outcome"] for row in csv.DictReader(file)}
    assert outcomes == {4: "crash", 5: "hang", 6: "out_of_memory", 7: "ok"}
    assert 3 <= printed.stderr.count("An engine opens.") <= 5  # a hang may be tried twice
    assert "tokens/s, the search needs 2" in printed.stderr  # minutes, since no --time is given
    tokens = find_tuned(str(tmp_path))[0].search.timed_tokens
    assert tokens >= 200
    assert f"measured 1 config, and the speed rests on {tokens} tokens" in printed.stdout
