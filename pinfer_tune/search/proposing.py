"""Picks the next config to measure: a seed, and then Optuna's choice. It is never a repeat."""

import random
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence

import optuna
from optuna.samplers import BaseSampler, PartialFixedSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from pinfer_tune.search.coordinates import Coordinates, Point
from pinfer_tune.search.outcomes import C, Trial
from pinfer_tune.search.runner import Runner
from pinfer_tune.search.study import read_trial

_STARTUP_TRIALS = 6
_REPEATS = 10  # after so many repeated configs in a row, random points are tried
_RANDOM_REPEATS = 200  # and after so many more, the space counts as used up
_MOST_LOSSES = 2  # a config that was running each time the tuner died may be the cause


def _tpe(seed: int, settled: Coordinates) -> BaseSampler:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # Grouped, because some knobs exist only beside certain values of others.
        tpe = TPESampler(seed=seed, n_startup_trials=_STARTUP_TRIALS, multivariate=True, group=True)
        return PartialFixedSampler(settled, tpe)


def _taken(trials: Sequence[Trial[C]]) -> set[C]:
    losses = Counter(trial.params for trial in trials if trial.outcome == "lost")
    taken = {trial.params for trial in trials if trial.outcome != "lost"}
    return taken | {params for params, count in losses.items() if count >= _MOST_LOSSES}


def hung_once(trials: Sequence[Trial[C]]) -> list[Trial[C]]:
    """The trials that hung, unless their config has had another trial."""
    counts = Counter(trial.params for trial in trials if trial.outcome != "lost")
    return [trial for trial in trials if trial.outcome == "hang" and counts[trial.params] == 1]


def _for_sampler(trial: FrozenTrial) -> FrozenTrial:
    """TPE passes over a failed trial, and would go back to its region. So each gets a value."""
    ended = trial.state in (TrialState.COMPLETE, TrialState.PRUNED)
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if ended else trial.state,
        value=trial.value if ended else None,
        params=trial.params,
        distributions=trial.distributions,
    )


def propose(
    runner: Runner[C],
    stored: Sequence[FrozenTrial],
    seeds: Sequence[Coordinates],
    settled: Coordinates,
    seed: int,
) -> tuple[FrozenTrial, C] | None:
    """None when the space is used up. Repeats go to a study in memory, and are never stored."""
    default = runner.target.default
    trials = [read_trial(trial, type(default)) for trial in stored]
    taken = _taken(trials) | {default}

    def wanted(params: C | None) -> bool:
        return params is not None and params not in taken and runner.is_worth_trying(params)

    def first_wanted(points: Iterable[Point]) -> Coordinates | None:
        return next((point.chosen for point in points if wanted(runner.suggest(point))), None)

    seed = (seed * 1_000_003 + len(stored)) % (1 << 32)  # or a resumed search would start over
    study = optuna.create_study(direction="maximize", sampler=_tpe(seed, settled))
    known = zip(stored, trials, strict=True)
    study.add_trials(_for_sampler(one) for one, trial in known if runner.covers(trial.params))

    def ask(coordinates: Coordinates | None) -> tuple[FrozenTrial, C] | None:
        """The sampler chooses, unless coordinates are given."""
        if coordinates is not None:
            study.enqueue_trial(coordinates)
        params = runner.suggest(trial := study.ask())
        proposal = study.tell(trial, state=TrialState.FAIL)
        return (proposal, params) if params and wanted(params) else None

    if found := ask(first_wanted(map(Point, seeds))):
        return found
    for _ in range(_REPEATS - 1):
        if found := ask(None):
            return found
    chance = random.Random(seed)
    coordinates = first_wanted(Point(settled, chance) for _ in range(_RANDOM_REPEATS))
    return None if coordinates is None else ask(coordinates)
