"""Reads pytest-benchmark's JSON."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from pinfer_tune.gate.observed import (
    EXTRA_INFO_KEY,
    SCHEMA_VERSION,
    Amount,
    Facts,
    Observed,
    Run,
    Timing,
)
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version, validate


class _Stats(BaseModel):
    median: Annotated[Amount, Field(gt=0)]
    min: Amount = 0
    data: list[Amount] = []


class _Benchmark(BaseModel):
    fullname: str
    stats: _Stats
    extra_info: dict[str, Any] = {}


class _Results(BaseModel):
    benchmarks: list[_Benchmark]


def _timing(stats: _Stats) -> Timing:
    """A round of 0 s was too short for the timer, and says nothing."""
    rounds = filter(None, [*(stats.data or [stats.min]), stats.median])
    return Timing("time_s", stats.median, best=min(rounds))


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
