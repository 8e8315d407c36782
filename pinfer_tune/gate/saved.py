"""Reads saved results: `bench --json`'s, pytest-benchmark's and llama-bench's."""

import json
import math
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.gate.observed import Amount, Budgeted, Facts, Observed, Run, Timing
from pinfer_tune.gate.precision import SOURCE_FLOORS, packed_as
from pinfer_tune.gate.pytest_results import benchmarks_of
from pinfer_tune.measure.device import Device
from pinfer_tune.measure.speed import BENCH_SCHEMA_VERSION
from pinfer_tune.store.store import Conversion
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version, validate

_BLAS = re.compile(r"(?:(\w*BLAS|MKL|BLIS|NVPL|Accelerate), )?(.*)", re.DOTALL)  # then the CPU
_LLAMA_TEST = ("model_type", "n_prompt", "n_gen", "n_depth")
_LLAMA_RESULT = re.compile(r"test_time|(avg|stddev|samples)_.*")
_FULL_CACHE_BITS = 16  # more gains nothing

Speed = Annotated[Amount, Field(gt=0)]


@dataclass(frozen=True)
class Saved:
    """One file, which is one run."""

    path: Path
    writer: str
    date: str  # in UTC and ISO 8601, so that it sorts; empty where the file has none
    run: Run
    machine: Mapping[str, object]  # timings compare only where these agree
    setting: Mapping[str, object]  # and where these do not, that is said

    @property
    def fingerprint(self) -> str:
        """A copy has the same, however it was saved."""
        return repr((self.date, sorted((name, one.timing) for name, one in self.run.items())))


class _Bench(BaseModel):
    label: str | None
    device: Device
    work: str
    limits: dict[Literal["peak_rss_bytes", "kl", "error"], Amount]
    tokens_per_s: Speed | None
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


def _bench(content: Mapping[str, Any], path: Path) -> Saved:
    check_version(content.get("schema_version"), BENCH_SCHEMA_VERSION, path)
    found = validate(_Bench, content, path)
    budgets = {
        str(name): Budgeted(value=value, budget=limit)
        for name, limit in found.limits.items()
        if (value := getattr(found, name)) is not None
    }
    counted = {"read_bytes_per_token", "hit_rate", *SOURCE_FLOORS}
    facts = Facts(
        counters=found.model_dump(include=counted, exclude_none=True),
        budgets=budgets,
        work=found.work,
        label=found.label,
        packed=packed_as(found.quant, found.conversion),
    )
    timing = Timing("tokens_per_s", found.tokens_per_s or math.nan, higher_is_better=True)
    run = {"decode": Observed(timing, facts)}
    return Saved(path, "pinfer-tune bench", found.datetime, run, asdict(found.device), {})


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
    date = str(content.get("datetime") or "")
    return Saved(path, "pytest-benchmark", date, benchmarks_of(content, path), machine, setting)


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
        return Timing("tokens_per_s", statistics.fmean(self.samples_ts), True, max(self.samples_ts))

    @property
    def cache_bits(self) -> float:
        """The first number in the name of a type, such as f16 or q4_0, is its bits."""
        numbers = (re.search(r"\d+", name) for name in (self.type_k, self.type_v))
        return statistics.fmean(
            min(int(number[0]), _FULL_CACHE_BITS) if number else _FULL_CACHE_BITS
            for number in numbers
        )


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
        run[name] = Observed(test.timing, cache_bits=test.cache_bits)
    unshared = {"cpu_info", "gpu_info", *varying(rows)}
    setting = {key: rows[0][key] for key in options if key not in unshared}
    ((blas, cpu), *_) = _BLAS.findall(tests[0].cpu_info)
    machine = {"cpu": cpu, "gpu": tests[0].gpu_info}
    setting["BLAS"] = blas or "none"
    return Saved(path, "llama-bench", tests[0].test_time, run, machine, setting)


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
