"""Reads pytest-benchmark's JSON."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from pinfer_tune.errors import InputError
from pinfer_tune.files import check_version, validate
from pinfer_tune.gate.observed import (
    EXTRA_INFO_KEY,
    SCHEMA_VERSION,
    Amount,
    Facts,
    Observed,
    Run,
    Timing,
)

_BATCHES = 10
_MEDIAN_ERROR = math.sqrt(math.pi / 2) / 1.349  # in interquartile ranges, for one normal sample


class _Stats(BaseModel):
    median: Annotated[Amount, Field(gt=0)]
    iqr: Amount
    rounds: int = Field(ge=1)
    data: list[Amount] = []


class _Benchmark(BaseModel):
    fullname: str
    stats: _Stats
    extra_info: dict[str, Any] = {}


class _Results(BaseModel):
    benchmarks: list[_Benchmark]


def _timing(stats: _Stats) -> Timing:
    """Neighbouring rounds are alike, so a run counts as a few batches however many it has."""
    batches = min(len(stats.data) or stats.rounds, _BATCHES)
    if len(stats.data) > 1:
        medians = [np.median(batch) for batch in np.array_split(stats.data, batches)]
        spread = float(np.std(medians, ddof=1))
    else:
        spread = _MEDIAN_ERROR * stats.iqr
    return Timing("time_s", stats.median, False, spread / stats.median / batches**0.5, batches)


def _facts(benchmark: _Benchmark, source: Path) -> Facts:
    content = benchmark.extra_info.get(EXTRA_INFO_KEY, {})
    if isinstance(content, dict):
        check_version(content.get("schema_version", SCHEMA_VERSION), SCHEMA_VERSION, source)
    return validate(Facts, content, f"{source}: {benchmark.fullname}")


def benchmarks_of(content: Mapping[str, Any], source: Path) -> Run:
    found: Run = {}
    for one in validate(_Results, content, source).benchmarks:
        if one.fullname in found:
            raise InputError(f"{source} has {one.fullname} twice")
        found[one.fullname] = Observed(_timing(one.stats), _facts(one, source))
    return found
