"""Whole searches on made-up targets, with a clock that only their runs move."""

import math
from contextlib import nullcontext

import numpy as np
import optuna
from support import make_params

from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.speed import Measured
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.driver import Stages
from pinfer_tune.search.outcomes import Run
from pinfer_tune.search.runner import Runner
from pinfer_tune.search.study import Study
from pinfer_tune.search.target import Target
from pinfer_tune.system.errors import HangError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.engine.target import EngineTarget


class VirtualClock(Clock):
    now_s = 0

    def _now(self):
        return self.now_s

    def turn(self):
        return nullcontext()


class Simulated(Target):
    """24 configs whose knobs do nothing, on a machine that starts cold, drifts, and is noisy.

    Two runs' log ratio has a standard deviation of 0.10, as on a quiet virtual machine.
    """

    default = make_params(cluster_size=64, prefetch_depth=2)
    run_s, noise, drift = 2, 0.07, 0.02
    traits = staticmethod(EngineTarget.traits)

    def __init__(self, seed=0):
        self.rng, self.clock, self.runs, self.level = np.random.default_rng(seed), None, [], 0

    def suggest(self, chooser):
        return make_params(
            cluster_size=32 << chooser.suggest_int("size", 0, 2),
            prefetch_depth=chooser.suggest_int("depth", 0, 3),
            cache_policy=chooser.suggest_categorical("policy", ["lru", "decay"]),
        )

    def speed(self, params):
        return 10

    def machine(self):
        self.level += self.rng.normal(0, self.drift)
        return math.exp(self.level) * (1 - 0.75 * 0.3 ** (len(self.runs) - 1))

    def run(self, stage, params, timeout_s):
        self.runs.append((stage, params))
        try:
            self.clock.now_s += min(self.run_s, timeout_s)
            if timeout_s < self.run_s:
                raise HangError("no answer")
            speed = self.speed(params) * self.machine() * math.exp(self.rng.normal(0, self.noise))
        except HangError:
            self.clock.now_s += max(timeout_s - self.run_s, 0)
            raise
        return Run(self.figures(params, speed))

    def figures(self, params, speed):
        return Measured(
            tokens_per_s=speed, peak_rss_bytes=1 + params.cache_size, hit_rate=0, tokens=1,
            read_bytes_per_token=0, kernel_read_bytes_per_token=0, direct_io=True,
            latency_p99_s=params.io_depth / speed,
        )  # fmt: skip

    def trial(self, params, timeout_s, least_tokens_per_s):
        return self.run("trial", params, timeout_s)

    def confirm(self, params, timeout_s, pair):
        return self.run("confirm", params, timeout_s)

    def verify(self, params, timeout_s):
        return params

    def verifying_runs(self, params):
        return 0


def new_study():
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    return Study.open(optuna.storages.InMemoryStorage(), "simulated", {}, Params)


def explored(target, time_s=300, trials=None, seed=0, study=None, objective=None, seeds=()):
    target.clock = clock = VirtualClock(time_s, None)
    runner = Runner(target, objective or Objective(), clock, target.run_s, Reporter())
    first = target.trial(target.default, math.inf, 0).measured
    stages = Stages(runner, study or new_study(), first)
    stages.warm_up()
    stages.run_trials(seeds, seed, trials, lambda: None)
    return stages
