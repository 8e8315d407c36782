"""The gate's verdicts. `gate --json` prints a Comparison."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

# A comparison gets whichever of its checks' verdicts comes last here.
Verdict = Literal["pass", "improved", "inconclusive", "incomparable", "regression"]
Kind = Literal["timing", "counter", "budget"]
NOT_RECORDED = "the candidate does not record it"


class Check(BaseModel):
    """One metric of one benchmark. A change is a fraction, and a positive one is worse."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    benchmark: str
    metric: str
    kind: Kind
    verdict: Verdict
    baseline: float | None = None
    candidate: float | None = None
    change: float | None = None
    low: float | None = None
    high: float | None = None
    threshold: float | None = None
    budget: float | None = None
    pairs: int | None = None  # of a live timing
    reason: str | None = None


class Comparison(BaseModel):
    """What `compare` found."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    schema_version: Literal[1] = 1
    verdict: Verdict
    baseline: str
    candidate: str
    checks: list[Check]
    notes: list[str]
    elapsed_s: float  # of the timed runs


@dataclass
class Findings:
    """The part of a Comparison that depends on the kind of operand."""

    checks: list[Check]
    notes: list[str]
    elapsed_s: float = 0


def verdict_of(
    old: float, new: float, tolerance: float, floor: float = 0
) -> tuple[Verdict, float | None]:
    """The verdict and the relative change of an exact figure, for which less is better."""
    change = new / old - 1 if old > floor else None if new > floor else 0
    if new > old * (1 + tolerance) + floor:
        return "regression", change
    return "improved" if old > new * (1 + tolerance) + floor else "pass", change


def worst_verdict(checks: Iterable[Check]) -> Verdict:
    """A comparison without any check does not pass."""
    verdicts = (check.verdict for check in checks)
    return max(verdicts, key=get_args(Verdict).index, default="incomparable")
