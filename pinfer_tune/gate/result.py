"""What a gate found. `gate --json` prints a Comparison."""

from collections.abc import Iterable
from typing import Literal, get_args

from pydantic import BaseModel, ConfigDict

# From the best to the worst. A comparison has the worst of its checks', or `improved` over `pass`.
Verdict = Literal["pass", "improved", "inconclusive", "incomparable", "regression"]
Kind = Literal["timing", "counter", "budget"]


class Check(BaseModel):
    """One figure of one benchmark. Changes are shares, and a positive one is for the worse."""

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


def overall(checks: Iterable[Check]) -> Verdict:
    """With nothing to check, nothing has passed."""
    verdicts = (check.verdict for check in checks)
    return max(verdicts, key=get_args(Verdict).index, default="incomparable")
