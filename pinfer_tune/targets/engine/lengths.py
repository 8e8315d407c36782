"""How long a search and each kind of run are, for a model of a given speed."""

import math
from dataclasses import dataclass

from pinfer_tune.measure.alternating import ROUND_TOKENS
from pinfer_tune.measure.speed import DEFAULT_TOKENS, LEAST_TOKENS_FOR_P99
from pinfer_tune.results.objective import ObjectiveName

_STATED_TOKENS, _LEAST_RUN_TOKENS = 200, 40  # timed in all confirming runs of a config, and in one
_RUNS_IN_THE_TIME = 250  # a run's timed part takes about this share of --time
_TAIL_LENGTH = 3  # p99 needs so many times the tokens
_SHORT_TRIALS_IN_THE_TIME, _MOST_ROUNDS = 250, 16
_LEAST_SHORT_TRIALS = 42  # counting the opening and the overhead as some
_CHECKING_S, _LEAST_CHECKED_TOKENS = 2, 8  # of a lossless config's quality
_NEEDED_RUNS, _NEEDED_MINUTES = 20, (2, 30)
_TYPICAL_OPENING_S = 2


def needed_time_s(run_s: float, *, has_workload: bool = False) -> float:
    """The default for --time, in whole minutes, given the length of the shortest fresh run."""
    least, most = _NEEDED_MINUTES
    runs = _NEEDED_RUNS * (1 + has_workload)  # which has more knobs that need a fresh run
    return 60 * min(max(math.ceil(runs * run_s / 60), least), most)


def typical_run_s(tokens_per_s: float, opening_s: float = _TYPICAL_OPENING_S) -> float:
    return opening_s + 4 / 3 * _LEAST_RUN_TOKENS / tokens_per_s


@dataclass(frozen=True)
class Lengths:
    tokens_per_s: float
    time_s: float
    objective: ObjectiveName

    @property
    def timed_tokens(self) -> int:
        """In one fresh run."""
        length = {"ttft": 0, "p99": _TAIL_LENGTH}.get(self.objective, 1)
        affordable = round(length * self.tokens_per_s * self.time_s / _RUNS_IN_THE_TIME)
        least = LEAST_TOKENS_FOR_P99 if self.objective == "p99" else _LEAST_RUN_TOKENS
        return min(max(affordable, least), DEFAULT_TOKENS)

    @property
    def wanted_pairs(self) -> int:
        return 0 if self.objective == "ttft" else math.ceil(_STATED_TOKENS / self.timed_tokens)

    def short_rounds(self, seconds: float) -> int:
        """In one short trial, where all of them have so many seconds."""
        usual = max(self.time_s / _SHORT_TRIALS_IN_THE_TIME, 2 * ROUND_TOKENS / self.tokens_per_s)
        trial_s = min(usual, seconds / _LEAST_SHORT_TRIALS)
        return min(max(int(trial_s * self.tokens_per_s / ROUND_TOKENS + 0.01), 1), _MOST_ROUNDS)

    @property
    def checked_tokens(self) -> int:
        """A lossless config is right or plainly wrong, so a slow model's check can be short."""
        return max(round(_CHECKING_S * self.tokens_per_s), _LEAST_CHECKED_TOKENS)
