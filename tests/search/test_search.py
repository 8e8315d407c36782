"""The search's statistics and its handling of faults, on simulated targets of known speed."""

import math
from collections import Counter

import pytest
from simulation import Simulated, explored, new_study
from support import make_params

from pinfer_tune import InputError, RunError
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.coordinates import Point
from pinfer_tune.system.errors import HangError, OutOfMemoryError, WrongAnswerError


class Needle(Simulated):
    """One config, which differs from seed to seed, is 10% faster."""

    def __init__(self, seed):
        super().__init__(seed)
        self.best = self.default
        while self.best == self.default:
            size, depth, policy = self.rng.integers([3, 4, 2]).tolist()
            point = {"size": size, "depth": depth, "policy": ["lru", "decay"][policy]}
            self.best = self.suggest(Point(point))

    def speed(self, params):
        return 11 if params == self.best else 10


class Hill(Simulated):
    """Twice the default's speed at a threshold of 0.3. Above `edge`, it raises `fault`."""

    default = make_params(hot_neuron_threshold=0.0)
    fault, edge = None, 0.5

    def suggest(self, chooser):
        return make_params(hot_neuron_threshold=chooser.suggest_float("threshold", 0, 1))

    def speed(self, params):
        if self.fault and params.hot_neuron_threshold > self.edge:
            raise self.fault("it went wrong")
        return 10 * 2 ** (1 - abs(params.hot_neuron_threshold - 0.3) / 0.3)


def test_where_the_knobs_do_nothing_a_gain_is_claimed_in_at_most_5_of_100(record_property):
    verdicts = [explored(Simulated(seed), seed=seed).conclude() for seed in range(100)]
    kept = [verdict for verdict in verdicts if verdict.params == Simulated.default]
    record_property("claimed", 100 - len(kept))
    assert len(kept) >= 95
    assert all(verdict.speedup.ratio == 1 and verdict.unproven.low <= 1 for verdict in kept)


def test_one_config_that_is_10_percent_faster_is_found_in_80_of_100(record_property):
    targets = [Needle(seed) for seed in range(100)]
    verdicts = [explored(target, seed=seed).conclude() for seed, target in enumerate(targets)]
    found = [v.speedup for v, t in zip(verdicts, targets, strict=True) if v.params == t.best]
    record_property("found", len(found))
    assert len(found) >= 80
    assert sum(speedup.low <= 1.1 <= speedup.high for speedup in found) >= 0.9 * len(found)


def test_a_real_gain_is_stated_from_the_confirming_runs_alone():
    class Flattering(Hill):
        def speed(self, params):
            choosing = self.runs[-1][0] == "trial" and params != self.default
            return super().speed(params) * (1.5 if choosing else 1)

    target = Flattering()
    verdict = explored(target).conclude()
    assert verdict.params.hot_neuron_threshold == pytest.approx(0.3, abs=0.04)
    assert 1.7 < verdict.speedup.low < verdict.speedup.ratio < verdict.speedup.high < 2.2
    assert verdict.speedup.ratio == pytest.approx(
        verdict.measured.tokens_per_s / verdict.default.tokens_per_s
    )
    assert sum(stage == "confirm" for stage, _ in target.runs) == 2 * verdict.speedup.pairs


@pytest.mark.parametrize("time_s", [30, 60, 180, 300])
def test_the_time_is_kept_within_a_tenth(time_s):
    target = Hill()
    explored(target, time_s).conclude()
    assert 0.85 * time_s <= target.clock.elapsed_s <= time_s


def test_too_little_time_keeps_the_default_and_says_so():
    verdict = explored(Hill(), time_s=9).conclude()
    assert (verdict.params, verdict.speedup.pairs, verdict.confirmed) == (Hill.default, 0, False)
    assert "raise --time" in verdict.notes[0]


@pytest.mark.parametrize(
    ("fault", "outcome"),
    [
        (RunError, "crash"),
        (HangError, "hang"),
        (OutOfMemoryError, "out_of_memory"),
        (WrongAnswerError, "wrong_answer"),
    ],
)
def test_a_fault_is_one_trials_outcome_and_the_search_leaves_its_region(fault, outcome):
    target = Hill()
    target.fault = fault
    stages = explored(target, time_s=900, trials=40)
    trials = stages.study.trials()
    assert {trial.outcome for trial in trials} == {"ok", outcome}
    assert sum(trial.failed for trial in trials[20:]) <= 6
    assert stages.conclude().speedup.low > 1.5


def test_one_hang_fails_no_trial():
    class Hiccuping(Simulated):
        def speed(self, params):
            if params != self.default and self.runs.count(("trial", params)) == 1:
                raise HangError("no answer")
            return 10

    trials = explored(Hiccuping(), time_s=900, trials=3).study.trials()
    assert [trial.outcome for trial in trials] == ["ok"] * 3


@pytest.mark.parametrize(("later_fault", "outcome"), [(None, "ok"), (HangError, "hang")])
def test_a_config_that_hung_gets_one_more_trial_in_a_later_run(later_fault, outcome):
    study, seeds = new_study(), [{"threshold": 0.9}]
    for run, fault in enumerate([HangError, later_fault, later_fault], 1):
        target = Hill()
        target.fault = fault
        explored(target, trials=2 * run, study=study, seeds=seeds)
    outcomes = [trial.outcome for trial in study.trials() if trial.coordinates == seeds[0]]
    assert outcomes == ["hang", outcome]


@pytest.mark.parametrize("stage", ["trial", "verify", "confirm"])
def test_a_leader_that_fails_later_gives_way_to_the_next(stage):
    class Fickle(Needle):
        noise = drift = 0

        def speed(self, params):
            again = sum(run[1] == params for run in self.runs) > 1
            if params == self.best and self.runs[-1][0] == stage and again:
                raise RunError("the worker died")
            return 30 if params == self.best else 10 if params == self.default else 15

        def verify(self, params, timeout_s):
            if params == self.best and stage == "verify":
                raise WrongAnswerError("it has a KL of 3")
            return params

    assert explored(Fickle(0)).conclude().speedup.ratio == pytest.approx(1.5)


def test_trials_wait_for_a_cold_machine_to_warm():
    class Cold(Simulated):
        noise = 0

        def machine(self):
            return [0.6, 1.9, 2.4, 2.6, 2.4, 2.5][min(len(self.runs) - 1, 5)]

    values = [trial.value for trial in explored(Cold(), trials=5).study.trials()]
    assert values == pytest.approx([1] * 5, abs=0.05)


def test_controls_follow_a_machine_that_overheats():
    class Hot(Simulated):
        noise = 0.02

        def machine(self):
            return 0.74 if len(self.runs) < 12 else 0.28

    trials = explored(Hot()).study.trials()
    assert trials[-1].measured.tokens_per_s < 0.5 * trials[0].measured.tokens_per_s
    assert [trial.value for trial in trials[10:]] == pytest.approx([1] * 13, abs=0.1)


def test_a_small_space_is_measured_once_and_the_search_ends():
    trials = explored(Simulated(), time_s=3600).study.trials()
    assert len(trials) == len({trial.params for trial in trials} - {Simulated.default}) == 23


def test_seeds_come_first_and_a_resumed_search_repeats_nothing():
    study, seeds = new_study(), [{"threshold": 0.9}, {"threshold": 0.1}]
    explored(Hill(), trials=4, study=study, seeds=seeds)
    before, again = study.trials(), Hill()
    explored(again, trials=8, study=study, seeds=seeds)
    assert [trial.coordinates for trial in before[:2]] == seeds
    assert study.trials()[:4] == before
    measured = [params for _, params in again.runs if params != Hill.default]
    assert len(set(measured) - {trial.params for trial in before}) == len(measured) == 4


def test_p99_can_choose_another_config_than_speed():
    class Spiky(Simulated):
        def suggest(self, chooser):
            return make_params(io_depth=2 ** chooser.suggest_int("depth", 1, 5))

        def speed(self, params):
            return 10 * params.io_depth**0.4

    chosen = [explored(Spiky(), objective=Objective(name)).conclude() for name in ("speed", "p99")]
    assert [verdict.params.io_depth for verdict in chosen] == [32, 2]


class Hungry(Simulated):
    """It makes 10 tokens/s with a cache of 250, and 20 with all 1000."""

    default, drift = make_params(cache_size=1000, io_depth=3), 0

    def suggest(self, chooser):
        return make_params(
            cache_size=round(100 * 10 ** chooser.suggest_float("memory_share", 0, 1))
        )

    def speed(self, params):
        return 20 * math.sqrt(params.cache_size / 1000)


def test_the_least_memory_truly_reaches_its_speed():
    objective = Objective("memory", 10)
    verdicts = [explored(Hungry(seed), objective=objective).conclude() for seed in range(10)]
    sizes = sorted(verdict.params.cache_size for verdict in verdicts)
    assert 250 <= sizes[0] <= sizes[5] <= 330
    assert all(verdict.over_min_speed.low >= 1 for verdict in verdicts)


def test_a_speed_that_no_memory_reaches_is_not_confirmed():
    verdict = explored(Hungry(), objective=Objective("memory", 40)).conclude()
    assert (verdict.confirmed, verdict.over_min_speed) == (False, None)
    assert "lower --min-speed" in verdict.notes[0]


def test_the_least_memory_falls_back_on_lossless_knobs():
    class Lossy(Hungry):
        def suggest(self, chooser):
            slack = chooser.suggest_int("slack", 0, 1) / 2
            return super().suggest(chooser).model_copy(update={"routing_slack": (slack,)})

        def speed(self, params):
            return super().speed(params) * (2 if params.lossy else 1)

        def verify(self, params, timeout_s):
            if params.lossy:
                raise WrongAnswerError("it has a KL of 3")
            return params

    verdict = explored(Lossy(), objective=Objective("memory", 10)).conclude()
    assert not verdict.params.lossy
    assert 250 <= verdict.params.cache_size < 1000


def test_a_trace_that_cannot_be_counted_does_not_end_the_search():
    class Damaged(Hill):
        def screen(self, seconds, timeout_s):
            raise InputError("the profile is damaged")

        def starts(self):
            return [{"threshold": 0.2}]

    assert explored(Damaged(), trials=1).choose_seeds() == [{"threshold": 0.2}]


def test_a_thread_count_that_is_clearly_worse_is_tried_once_and_rules_out_lower_ones():
    class Threaded(Hill):
        default = make_params(hot_neuron_threshold=0.0, threads=4)

        def suggest(self, chooser):
            threads = chooser.suggest_int("threads", 1, 4)
            return super().suggest(chooser).model_copy(update={"threads": threads})

        def speed(self, params):
            return super().speed(params) * (1 if params.threads > 2 else 0.5)

    seeds = [{"threads": threads, "threshold": 0.2} for threads in (4, 3, 2, 1)]
    trials = explored(Threaded(), time_s=900, trials=30, seeds=seeds).study.trials()
    counts = Counter(trial.params.threads for trial in trials)
    assert (counts[1], counts[2], counts[3] + counts[4]) == (0, 1, 29)


class Flaky(Hill):
    """Its card is three times as fast, but raises `fault` in the runs that `fails` picks."""

    def __init__(self, fault, fails):
        super().__init__()
        self.card_fault, self.fails, self.card_runs = fault, fails, 0

    def suggest(self, chooser):
        card = chooser.suggest_categorical("accelerator", ["", "card"])
        return super().suggest(chooser).model_copy(update={"accelerator": card})

    def speed(self, params):
        self.card_runs += bool(params.accelerator)
        if params.accelerator and self.fails(self):
            raise self.card_fault("it went wrong")
        return super().speed(params) * (3 if params.accelerator else 1)


@pytest.mark.parametrize("wrong_run", [None, 3, 14])
def test_one_wrong_answer_puts_all_of_an_accelerators_configs_out(wrong_run):
    """The 14th run is in the race."""
    target = Flaky(WrongAnswerError, lambda self: self.card_runs == wrong_run)
    stages = explored(target, time_s=600, trials=13)
    verdict = stages.conclude()
    assert verdict.params.accelerator == ("" if wrong_run else "card")
    assert stages.best_so_far().params.accelerator == verdict.params.accelerator
    assert verdict.speedup.low > 1


def test_an_accelerator_that_only_crashes_gets_three_trials():
    target = Flaky(RunError, lambda self: True)
    seeds = [{"accelerator": "card", "threshold": tenth / 10} for tenth in range(6)]
    assert len(explored(target, time_s=600, trials=12, seeds=seeds).study.trials()) == 12
    assert target.card_runs == 3
