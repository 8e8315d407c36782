"""Saved results: `bench --json`'s, pytest-benchmark's and llama-bench's."""

import json
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.errors import InputError
from pinfer_tune.files import check_version, validate
from pinfer_tune.gate import intervals
from pinfer_tune.gate.judging import Judged, gathered, incomparable, judged, timed, timing_check
from pinfer_tune.gate.observed import Amount, Budgeted, Facts, Observed, Run, Timing
from pinfer_tune.gate.pytest_results import benchmarks_of
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.measure.device import Device, same_memory
from pinfer_tune.measure.speed import BENCH_SCHEMA_VERSION, STRETCHES

DEFAULT_DRIFT = 0.04
_FREQUENCY = re.compile(r"\s*(?:@|at)?\s*[\d.]+\s*[GM]Hz", re.IGNORECASE)
_BLAS = re.compile(r"(?:(\w*BLAS|MKL|BLIS|NVPL|Accelerate), )?(.*)", re.DOTALL)  # then the CPU
_LLAMA_TEST = ("model_type", "n_prompt", "n_gen", "n_depth")
_LLAMA_RESULT = re.compile(r"test_time|(avg|stddev|samples)_.*")
_UNCLEAR = "saved runs cannot settle it; compare the two live"

Speed = Annotated[Amount, Field(gt=0)]


@dataclass(frozen=True)
class Saved:
    writer: str
    run: Run
    machine: Mapping[str, object]  # timings compare only where these agree
    setting: Mapping[str, object]  # and where these do not, that is said


class _Bench(BaseModel):
    label: str | None
    device: Device
    work: str
    limits: dict[Literal["peak_rss_bytes", "kl", "error"], Amount]
    tokens: int = Field(ge=1)
    tokens_per_s: Speed
    speed_error: Amount
    hit_rate: Amount
    read_bytes_per_token: Amount
    peak_rss_bytes: int
    kl: float | None
    error: float | None


def _bench(content: Mapping[str, Any], path: Path) -> Saved:
    check_version(content.get("schema_version"), BENCH_SCHEMA_VERSION, path)
    found = validate(_Bench, content, path)
    budgets = {
        str(name): Budgeted(value=value, budget=limit)
        for name, limit in found.limits.items()
        if (value := getattr(found, name)) is not None
    }
    counters = found.model_dump(include={"read_bytes_per_token", "hit_rate"})
    facts = Facts(counters=counters, budgets=budgets, work=found.work, label=found.label)
    samples = min(found.tokens, STRETCHES)
    timing = Timing("tokens_per_s", found.tokens_per_s, True, found.speed_error, samples)
    return Saved("pinfer-tune bench", {"decode": Observed(timing, facts)}, asdict(found.device), {})


class _Cpu(BaseModel):
    brand_raw: str | None = None
    count: int | None = None


class _MachineInfo(BaseModel):
    machine: str | None = None
    system: str | None = None
    cpu: _Cpu = _Cpu()
    node: str | None = None
    python_implementation: str | None = None
    python_version: str | None = None


def _pytest_benchmark(content: Mapping[str, Any], path: Path) -> Saved:
    info = validate(_MachineInfo, content.get("machine_info", {}), f"{path}: machine_info")
    machine = {"cpu": info.cpu.brand_raw, "cores": info.cpu.count}
    machine |= info.model_dump(include={"machine", "system"})
    setting = info.model_dump(include={"node", "python_implementation", "python_version"})
    return Saved("pytest-benchmark", benchmarks_of(content, path), machine, setting)


class _LlamaTest(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    cpu_info: str
    gpu_info: str = ""
    model_type: str
    n_prompt: int
    n_gen: int
    n_depth: int = 0
    samples_ts: list[Speed] = Field(min_length=1)

    @property
    def name(self) -> str:
        """As in llama-bench's own table."""
        parts = [f"pp{self.n_prompt}"] * bool(self.n_prompt) + [f"tg{self.n_gen}"] * bool(
            self.n_gen
        )
        return f"{self.model_type}::{'+'.join(parts)}" + f" @ d{self.n_depth}" * bool(self.n_depth)

    @property
    def timing(self) -> Timing:
        mean, count = statistics.fmean(self.samples_ts), len(self.samples_ts)
        error = statistics.stdev(self.samples_ts) / mean / count**0.5 if count > 1 else 0
        return Timing("tokens_per_s", mean, True, error, count)


def _llama_bench(rows: Sequence[dict[str, Any]], path: Path) -> Saved:
    """Where a file has a test twice, the options that tell its rows apart join the name."""
    tests, run = validate(list[_LlamaTest], rows, path), Run()
    options = [key for key in rows[0] if key not in _LLAMA_TEST and not _LLAMA_RESULT.match(key)]

    def varying(among: Sequence[dict[str, Any]]) -> list[str]:
        return [key for key in options if len({json.dumps(row.get(key)) for row in among}) > 1]

    alike: dict[str, list[dict[str, Any]]] = {}
    for test, row in zip(tests, rows, strict=True):
        alike.setdefault(test.name, []).append(row)
    apart = {name: varying(among) for name, among in alike.items()}
    for test, row in zip(tests, rows, strict=True):
        told = ",".join(f"{key}={row.get(key)}" for key in apart[test.name])
        if (name := test.name + f"[{told}]" * bool(told)) in run:
            raise InputError(f"{path} has {name} twice")
        run[name] = Observed(test.timing)
    unshared = {"cpu_info", "gpu_info", *varying(rows)}
    setting = {key: rows[0][key] for key in options if key not in unshared}
    ((blas, cpu), *_) = _BLAS.findall(tests[0].cpu_info)
    machine = {"cpu": cpu, "gpu": tests[0].gpu_info}
    return Saved("llama-bench", run, machine, setting | {"BLAS": blas or "none"})


def parse_saved(content: Any, path: Path) -> Saved:
    if isinstance(content, list) and content:
        return _llama_bench(content, path)
    if isinstance(content, dict) and {"benchmarks", "machine_info"} & content.keys():
        return _pytest_benchmark(content, path)
    if isinstance(content, dict) and {"work", "read_bytes_per_token"} & content.keys():
        return _bench(content, path)
    raise InputError(
        f"{path} is no tuned config, and holds no results of `pinfer-tune bench --json`, "
        "pytest-benchmark or `llama-bench -o json`"
    )


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    for name, one in before.items():
        other = after.get(name, one)
        if name == "cpu":
            one, other = (_FREQUENCY.sub("", str(cpu)).strip() for cpu in (one, other))
        if not (same_memory(one, other) if name == "memory_bytes" else one == other):
            yield f"{name}: {one} against {other}"


def compare_saved(
    baseline: Saved, candidate: Saved, thresholds: Thresholds, drift: float
) -> Judged:
    if baseline.writer != candidate.writer:
        raise InputError(
            f"the baseline is from {baseline.writer} and the candidate from {candidate.writer}"
        )
    foreign = None
    if not (baseline.machine["cpu"] and candidate.machine["cpu"]):
        foreign = "a result does not name its processor, so it may be from another machine"
    elif differences := "; ".join(_differences(baseline.machine, candidate.machine)):
        foreign = f"the timings are from different machines ({differences})"

    benchmarks, timings = gathered([baseline.run], [candidate.run]), {}
    limits = timed(benchmarks, thresholds)
    for seen in benchmarks:
        if seen.name in limits and foreign:
            timings[seen.name] = incomparable(seen, foreign)
        elif seen.name in limits:
            pair = seen.baseline[0].timing, seen.candidate[0].timing
            interval = intervals.unpaired(*pair, len(limits), drift)
            timings[seen.name] = timing_check(seen, interval, limits[seen.name], _UNCLEAR)
    found, notes = judged(benchmarks, timings, thresholds), []
    if limits and not foreign:
        notes.append(f"The runs were not paired. Each interval allows {drift * 100:g}% for drift.")
        if differences := "; ".join(_differences(baseline.setting, candidate.setting)):
            notes.append(f"The two differ in {differences}.")
    return replace(found, notes=[*notes, *found.notes])
