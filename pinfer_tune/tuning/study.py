"""The Optuna search."""

import time
import warnings
from dataclasses import dataclass

import optuna

from pinfer_tune.engine.params import Params
from pinfer_tune.errors import RunError
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.target import Target

_STARTUP_TRIALS = 8
_MAX_FRUITLESS = 50  # suggestions in a row that bring nothing new: the space is used up


@dataclass(frozen=True)
class Trial:
    params: Params
    tokens_per_s: float | None  # None if it failed


def _new_study(seed: int) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        # Grouped, because some knobs exist only beside certain values of others.
        sampler = optuna.samplers.TPESampler(
            seed=seed, n_startup_trials=_STARTUP_TRIALS, multivariate=True, group=True
        )
    return optuna.create_study(direction="maximize", sampler=sampler)


def search(
    target: Target, deadline: float, max_trials: int | None, seed: int, reporter: Reporter
) -> list[Trial]:
    """Measures one config at least, and more until the deadline (time.monotonic) or the count."""
    study, started = _new_study(seed), time.monotonic()
    for coordinates in target.seeds():
        study.enqueue_trial(coordinates)
    speeds: dict[Params, float | None] = {}
    fruitless = 0
    with reporter.task("Searching") as update:
        while fruitless < _MAX_FRUITLESS and len(speeds) != max_trials:
            now = time.monotonic()
            if speeds and now + (now - started) / len(speeds) > deadline:
                break
            trial = study.ask()
            params = target.suggest(trial)
            fruitless += 1
            if params and params not in speeds:
                fruitless = 0
                try:
                    speeds[params] = target.trial(params).tokens_per_s
                except RunError as error:
                    speeds[params] = None
                    reporter.note(f"Trial {len(speeds)} failed: {error}")
            speed = speeds[params] if params else None
            # As infeasible, not as failed: TPE ignores a failed trial, and goes back to its region.
            trial.set_constraint("ran", 0 if speed else 1)
            study.tell(trial, speed or 0)

            by_time = (time.monotonic() - started) / max(deadline - started, 1e-3)
            best = max(filter(None, speeds.values()), default=0)
            update(
                max(by_time, len(speeds) / max_trials if max_trials else 0),
                f"trial {len(speeds)}, best single run {best:.1f} tokens/s",
            )
    return [Trial(params, speed) for params, speed in speeds.items()]
