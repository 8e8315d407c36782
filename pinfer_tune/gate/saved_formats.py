"""Reads the JSON that `bench --json`, pytest-benchmark and llama-bench save."""

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.gate import measurements
from pinfer_tune.gate.measurements import Amount, BudgetUse, Facts, Measurement, Run, Timing
from pinfer_tune.gate.precision_checks import SOURCE_LOSS_FLOORS, weight_precision
from pinfer_tune.measure.device import Device
from pinfer_tune.measure.speed import BENCH_SCHEMA_VERSION
from pinfer_tune.store.store import Conversion
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version, validate

_BLAS = re.compile(r"(?:(\w*BLAS|MKL|BLIS|NVPL|Accelerate), )?(.*)", re.DOTALL)  # then the CPU
_LLAMA_TEST = ("model_type", "n_prompt", "n_gen", "n_depth")
_LLAMA_RESULT = re.compile(r"test_time|(avg|stddev|samples)_.*")
_FULL_CACHE_BITS = 16  # a wider KV cache counts as no better

_Positive = Annotated[Amount, Field(gt=0)]


@dataclass(frozen=True)
class SavedRun:
    """One file, which is one run."""

    path: Path
    tool: str
    date: str  # in UTC and ISO 8601, so that it sorts; empty where the file has none
    run: Run
    machine: Mapping[str, object]  # timings are compared only if these agree
    settings: Mapping[str, object]  # a difference in these only gets a note

    @property
    def fingerprint(self) -> str:
        """The same for every copy of a run, however its JSON is formatted."""
        return repr((self.date, sorted((name, one.timing) for name, one in self.run.items())))


class _BenchResult(BaseModel):
    label: str | None
    device: Device
    work: str
    limits: dict[Literal["peak_rss_bytes", "kl", "error"], Amount]
    tokens_per_s: _Positive | None
    hit_rate: Amount
    read_bytes_per_token: Amount
    peak_rss_bytes: int
    kl: float | None
    error: float | None
    quant: str
    conversion: Conversion | None = None
    source_kl: Amount | None = None
    source_error: Amount | None = None
    datetime: str = ""


def _read_bench(content: Mapping[str, Any], path: Path) -> SavedRun:
    check_version(content.get("schema_version"), BENCH_SCHEMA_VERSION, path)
    found = validate(_BenchResult, content, path)
    budgets = {
        str(name): BudgetUse(value=value, budget=limit)
        for name, limit in found.limits.items()
        if (value := getattr(found, name)) is not None
    }
    counted = {"read_bytes_per_token", "hit_rate", *SOURCE_LOSS_FLOORS}
    facts = Facts(
        counters=found.model_dump(include=counted, exclude_none=True),
        budgets=budgets,
        work=found.work,
        label=found.label,
        packed=weight_precision(found.quant, found.conversion),
    )
    timing = Timing("tokens_per_s", found.tokens_per_s or math.nan, higher_is_better=True)
    run = {"decode": Measurement(timing, facts)}
    return SavedRun(path, "pinfer-tune bench", found.datetime, run, asdict(found.device), {})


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


class _PytestStats(BaseModel):
    median: _Positive
    min: Amount = 0
    data: list[Amount] = []


class _PytestBenchmark(BaseModel):
    fullname: str
    stats: _PytestStats
    extra_info: dict[str, Any] = {}


class _PytestResults(BaseModel):
    benchmarks: list[_PytestBenchmark]


def read_pytest_run(content: Mapping[str, Any], path: Path) -> Run:
    run, newest = Run(), measurements.SCHEMA_VERSION
    for benchmark in validate(_PytestResults, content, path).benchmarks:
        name, stats = benchmark.fullname, benchmark.stats
        if name in run:
            raise InputError(f"{path} has {name} twice")
        facts = benchmark.extra_info.get(measurements.EXTRA_INFO_KEY, {})
        if isinstance(facts, dict):
            check_version(facts.get("schema_version", newest), newest, path)
        # A round of 0 s was too short for the timer, so it is left out.
        best_s = min(filter(None, [*(stats.data or [stats.min]), stats.median]))
        timing = Timing("time_s", stats.median, best=best_s)
        run[name] = Measurement(timing, validate(Facts, facts, f"{path}: {name}"))
    return run


def _read_pytest_benchmark(content: Mapping[str, Any], path: Path) -> SavedRun:
    info = validate(_MachineInfo, content.get("machine_info", {}), f"{path}: machine_info")
    machine = {"cpu": info.cpu.brand_raw, "cores": info.cpu.count}
    machine |= info.model_dump(include={"machine", "system"})
    settings = info.model_dump(include={"node", "python_implementation", "python_version"})
    date, run = str(content.get("datetime") or ""), read_pytest_run(content, path)
    return SavedRun(path, "pytest-benchmark", date, run, machine, settings)


class _LlamaTest(BaseModel):
    model_config = ConfigDict(protected_namespaces=())

    cpu_info: str
    gpu_info: str = ""
    model_type: str
    n_prompt: int
    n_gen: int
    n_depth: int = 0
    type_k: str = "f16"
    type_v: str = "f16"
    test_time: str = ""
    samples_ts: list[_Positive] = Field(min_length=1)

    @property
    def name(self) -> str:
        """As in llama-bench's own table."""
        counts = {"pp": self.n_prompt, "tg": self.n_gen}
        test = "+".join(f"{kind}{count}" for kind, count in counts.items() if count)
        return f"{self.model_type}::{test}" + (f" @ d{self.n_depth}" if self.n_depth else "")

    @property
    def timing(self) -> Timing:
        return Timing("tokens_per_s", statistics.fmean(self.samples_ts), True, max(self.samples_ts))

    @property
    def kv_cache_bits(self) -> float:
        """The first number in the name of a type, such as f16 or q4_0, is its bits."""
        numbers = (re.search(r"\d+", name) for name in (self.type_k, self.type_v))
        return statistics.fmean(
            min(int(number[0]), _FULL_CACHE_BITS) if number else _FULL_CACHE_BITS
            for number in numbers
        )


def _read_llama_bench(rows: Sequence[dict[str, Any]], path: Path) -> SavedRun:
    """If a file has several rows for one test, the options that differ are added to its name."""
    tests, run = validate(list[_LlamaTest], rows, path), Run()
    options = [key for key in rows[0] if key not in _LLAMA_TEST and not _LLAMA_RESULT.match(key)]

    def varying(among: Sequence[dict[str, Any]]) -> list[str]:
        return [key for key in options if len({json.dumps(row.get(key)) for row in among}) > 1]

    rows_by_test: dict[str, list[dict[str, Any]]] = {}
    for test, row in zip(tests, rows, strict=True):
        rows_by_test.setdefault(test.name, []).append(row)
    varying_by_test = {name: varying(among) for name, among in rows_by_test.items()}
    for test, row in zip(tests, rows, strict=True):
        suffix = ",".join(f"{key}={row.get(key)}" for key in varying_by_test[test.name])
        if (name := f"{test.name}[{suffix}]" if suffix else test.name) in run:
            raise InputError(f"{path} has {name} twice")
        run[name] = Measurement(test.timing, kv_cache_bits=test.kv_cache_bits)
    unshared = {"cpu_info", "gpu_info", *varying(rows)}
    settings = {key: rows[0][key] for key in options if key not in unshared}
    ((blas, cpu), *_) = _BLAS.findall(tests[0].cpu_info)
    machine = {"cpu": cpu, "gpu": tests[0].gpu_info}
    settings["BLAS"] = blas or "none"
    return SavedRun(path, "llama-bench", tests[0].test_time, run, machine, settings)


def parse_saved_run(content: Any, path: Path) -> SavedRun:
    if isinstance(content, list) and content:
        return _read_llama_bench(content, path)
    if isinstance(content, dict) and {"benchmarks", "machine_info"} & content.keys():
        return _read_pytest_benchmark(content, path)
    if isinstance(content, dict) and {"work", "read_bytes_per_token"} & content.keys():
        return _read_bench(content, path)
    raise InputError(
        f"{path} is no tuned config, and holds no results of `pinfer-tune bench --json`, "
        "pytest-benchmark or `llama-bench -o json`"
    )
