"""The space on granite's shapes, and the search and confirmation on a target of known speed."""

import math
import re
import time

import numpy as np
import optuna
import pytest
from support import make_params

from pinfer_tune import InputError, RunError, registry
from pinfer_tune.engine.memory import MemoryModel
from pinfer_tune.measure.speed import Measured
from pinfer_tune.model.architecture import Architecture, Transformer
from pinfer_tune.model.packing import Packing
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.confirm import choose_rival, confirm
from pinfer_tune.tuning.fitting import Fitter
from pinfer_tune.tuning.setup import Knobs
from pinfer_tune.tuning.space import Space
from pinfer_tune.tuning.study import search
from pinfer_tune.units import MIB

SHAPE = Transformer(49155, 16, 8, 64, (1.0,) * 32, 1e-6, 1, True, 4096)
MODEL = Architecture("granitemoe", 24, 1024, 512, "silu", experts=32, top_k=8, transformer=SHAPE)


def fitter(budget_mib):
    memory = MemoryModel(Packing(MODEL, "q4_0", "tile"), registry.backend("native"), 512, 70 * MIB)
    counts = np.random.default_rng(0).integers(0, 100, (24, 32, 1), np.uint32).repeat(512, axis=2)
    return Fitter(memory, budget_mib * MIB, counts)


def sample(space, count=60):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.suggest(study.ask()) for _ in range(count)]


def test_the_default_pins_a_model_that_fits():
    default = fitter(1024).default({})
    assert (default.hot_neuron_threshold, default.cache_size, default.prefetch_depth) == (1, 0, 0)


def test_otherwise_the_default_splits_the_free_memory():
    fit = fitter(512)
    default = fit.default({})
    plan = fit.plan(default)
    assert (default.cluster_size, default.prefetch_depth, default.cache_policy) == (512, 2, "lru")
    assert abs(plan.cache_bytes - plan.hot_bytes) < 2 * MIB  # whole experts
    assert 511 * MIB < plan.total_bytes <= 512 * MIB


def test_the_stated_minimum_is_the_smallest_budget_that_works():
    with pytest.raises(InputError) as refusal:
        fitter(100).default({})
    minimum = int(re.search(r"minimum is (\d+) MiB", str(refusal.value))[1])
    assert fitter(minimum).fits(fitter(minimum).default({}))
    with pytest.raises(InputError):
        fitter(minimum - 1).default({})


def test_every_point_fits_and_the_four_knobs_all_vary():
    fit = fitter(400)
    points = sample(Space(fit, Knobs()))
    assert all(fit.plan(point).total_bytes <= 400 * MIB for point in points)
    assert {point.cluster_size for point in points} == {32, 64, 128, 256, 512}
    assert {point.prefetch_depth for point in points} == {0, 1, 2, 3}
    for name in ("cache_policy", "cache_window_size", "prefetch_quota", "merge_size", "io_depth"):
        assert len({getattr(point, name) for point in points}) >= 3
    for part in ("hot_bytes", "cache_bytes"):
        shares = [getattr(fit.plan(point), part) / fit.free_bytes(point) for point in points]
        assert min(shares) < 0.1
        assert max(shares) > 0.85


def test_fixed_and_bounded_knobs_hold_for_every_point_and_the_default():
    settings = {"cluster-size": "50..200", "cache_size": "10M..20 MiB", "prefetch_depth": 1,
                "hot_neuron_threshold": "0,1..0.2", "cache_policy": "Window"}  # fmt: skip
    space = Space(fitter(512), Knobs.parse(settings))
    for point in [space.default, *sample(space)]:
        assert point.cluster_size in (64, 128, 192)
        assert 10 * MIB <= point.cache_size <= 20 * MIB
        assert 0.1 <= point.hot_neuron_threshold <= 0.2
        assert (point.prefetch_depth, point.cache_policy) == (1, "window")


class KnownTarget:
    """Its speed peaks at a threshold of 0.3, `gain` times the default's."""

    default = make_params(hot_neuron_threshold=0.8)

    def __init__(self, gain, seed=0, crashes_above=1):
        self.gain, self.crashes_above, self.rng = gain, crashes_above, np.random.default_rng(seed)

    def seeds(self):
        return []

    def suggest(self, trial):
        return make_params(hot_neuron_threshold=trial.suggest_float("threshold", 0, 1))

    def trial(self, params):
        if params.hot_neuron_threshold > self.crashes_above:
            raise RunError("the worker died")
        return self.confirm(params)

    def confirm(self, params):
        speed = self.gain ** (1 - abs(params.hot_neuron_threshold - 0.3) / 0.5)
        return Measured(
            tokens_per_s=speed * math.exp(self.rng.normal(0, 0.05)), peak_rss_bytes=1, hit_rate=0,
            read_bytes_per_token=0, kernel_read_bytes_per_token=0, direct_io=True, tokens=1,
        )  # fmt: skip


def tune(target, trials):
    deadline = time.monotonic() + 600
    found = search(target, deadline, trials, 0, Reporter())
    return found, confirm(
        target, choose_rival(target, found, deadline, Reporter()), deadline, Reporter()
    )


def test_a_real_gain_is_found_and_stated_from_fresh_runs():
    trials, verdict = tune(KnownTarget(gain=2), trials=30)
    assert len(trials) == 30
    assert verdict.params.hot_neuron_threshold == pytest.approx(0.3, abs=0.06)
    assert 1.7 < verdict.speedup.low < verdict.speedup.ratio < verdict.speedup.high < 2.2
    assert verdict.speedup.ratio == pytest.approx(
        verdict.measured.tokens_per_s / verdict.default.tokens_per_s
    )


def test_noise_is_rarely_taken_for_a_gain():
    verdicts = [tune(KnownTarget(gain=1, seed=seed), trials=8)[1] for seed in range(100)]
    kept = [verdict for verdict in verdicts if verdict.params == KnownTarget.default]
    assert len(kept) >= 95
    assert all(verdict.speedup.ratio == 1 and verdict.unproven.low <= 1 for verdict in kept)


def test_the_search_outlives_crashes_and_leaves_their_region():
    trials, verdict = tune(KnownTarget(gain=2, crashes_above=0.5), trials=40)
    crashed = [trial.tokens_per_s is None for trial in trials]
    assert any(crashed)
    assert sum(crashed[20:]) <= 6
    assert verdict.speedup.low > 1.5


def test_a_small_space_is_measured_once_and_the_search_ends():
    target = KnownTarget(gain=1)
    target.suggest = lambda trial: make_params(threads=trial.suggest_int("threads", 1, 3))
    assert len(search(target, time.monotonic() + 600, None, 0, Reporter())) == 3
