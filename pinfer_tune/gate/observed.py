"""What one run of an operand showed, whatever its kind."""

from dataclasses import dataclass, field
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

SCHEMA_VERSION = 2
EXTRA_INFO_KEY = "pinfer_tune"

Amount = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Budgeted(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    value: float
    budget: Amount


class Packed(BaseModel):
    """How a model's weights were stored."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    quant: str
    error: Amount | None = None  # their RMS change over their RMS, where that is known


class Facts(BaseModel):
    """What needs no statistics. A pytest benchmark keeps this in its `extra_info`."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    schema_version: int = SCHEMA_VERSION
    counters: dict[str, Amount] = {}
    budgets: dict[str, Budgeted] = {}
    work: str | None = None  # differs where two runs had other inputs
    label: str | None = None  # what qualifies its speed
    packed: Packed | None = None


@dataclass(frozen=True)
class Timing:
    metric: str
    value: float  # more than 0; NaN where a saved run was too short to give one
    higher_is_better: bool = False
    best: float | None = None  # where a saved run has rounds: the value of its fastest
    turns: tuple[float, ...] = ()  # where it took turns with the other side: its value in each


@dataclass(frozen=True)
class Observed:
    timing: Timing
    facts: Facts = field(default_factory=Facts)
    breach: str | None = None  # a limit of its own that it failed
    cache_bits: float | None = None  # of each value in a runtime's KV cache


Run = dict[str, Observed]  # by benchmark
