"""What `run` is asked for, beside the setup."""

import math
from dataclasses import dataclass, field
from pathlib import Path

from pinfer_tune.deploy.prepare import BUILTIN
from pinfer_tune.search.objective import Objective
from pinfer_tune.system.errors import InputError

_DEFAULT_TIME_S, _BUILTIN_TIME_S = 300, 60


@dataclass(frozen=True)
class Request:
    model: str
    out: Path
    objective: Objective = field(default_factory=Objective)
    asked_time_s: float | None = None
    trials: int | None = None
    seed: int = 0
    storage: str | None = field(default=None, repr=False)  # a URL, which may hold a password

    def __post_init__(self) -> None:
        if self.asked_time_s is not None and not 0 < self.asked_time_s < math.inf:
            raise InputError(f"the time must be more than 0 s, not {self.asked_time_s:g} s")
        if self.trials is not None and self.trials < 1:
            raise InputError(f"there must be at least 1 trial, not {self.trials}")
        if not 0 <= self.seed < 1 << 32:
            raise InputError(f"the seed must be from 0 to {(1 << 32) - 1}, not {self.seed}")

    @property
    def time_s(self) -> float:
        return self.asked_time_s or (_BUILTIN_TIME_S if self.model == BUILTIN else _DEFAULT_TIME_S)
