"""The objective: what a search optimises, and what a speed-up is a ratio of."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from pinfer_tune.measure.speed import Speed
from pinfer_tune.system.errors import InputError, unknown

ObjectiveName = Literal["speed", "p99", "ttft", "memory", "latency", "throughput"]
WORKLOAD_OBJECTIVES = ("latency", "throughput")  # those that need one

_SHORTFALL_POWER = 8  # so steep that no saving of memory makes up for too little speed


def usual_objective(workload: object) -> ObjectiveName:
    return "speed" if workload is None else "latency"


@dataclass(frozen=True)
class Objective:
    name: ObjectiveName = "speed"
    min_tokens_per_s: float | None = None  # that the least memory must reach

    def __post_init__(self) -> None:
        if self.name not in get_args(ObjectiveName):
            raise unknown("objective", self.name, get_args(ObjectiveName))
        if self.min_tokens_per_s is None:
            if self.name == "memory":
                raise InputError("the objective memory needs --min-speed, the tokens/s to reach")
        elif self.name != "memory":
            raise InputError("--min-speed needs --objective memory")
        elif not 0 < self.min_tokens_per_s < math.inf:
            raise InputError(f"--min-speed must be more than 0, not {self.min_tokens_per_s:g}")

    def rate(self, measured: Speed) -> float:
        """Higher is faster. A speed-up is a ratio of these."""
        if self.name == "throughput" and measured.total_tokens_per_s:
            return measured.total_tokens_per_s
        seconds = {
            "p99": measured.latency_p99_s,
            "ttft": measured.time_to_first_token_s,
            "latency": measured.request_latency_s,
        }
        return 1 / (seconds.get(self.name) or 1 / measured.tokens_per_s)

    def value(
        self, rate: float, memory_bytes: int, default_rate: float, default_bytes: int
    ) -> float:
        """How many times better than the default a config is."""
        if not self.min_tokens_per_s:
            return rate / default_rate
        reached = min(rate / self.min_tokens_per_s, 1)
        return default_bytes / memory_bytes * reached**_SHORTFALL_POWER
