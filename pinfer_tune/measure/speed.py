"""Times an engine as it decodes a fixed text, in a process of its own."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune import worker
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.residency import Counters
from pinfer_tune.errors import RunError
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.process import peak_rss_bytes, storage_read_bytes
from pinfer_tune.measure.timeline import Timeline, TimeSplit
from pinfer_tune.model.store import RECORDS, Store

DEFAULT_TOKENS = 192
PROMPT_TOKENS = 256
_TRACE_TOKENS = 32


class Measured(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    tokens_per_s: float
    peak_rss_bytes: int = Field(description="Of the whole process, with its KV cache resident")
    kl: float | None = Field(default=None, description="From the model with nothing skipped")
    top1_agreement: float | None = Field(
        default=None, description="Share of the positions whose likeliest token is the same"
    )
    perplexity_change: float | None = Field(default=None, description="0.01 is 1% higher")
    error: float | None = Field(
        default=None, description="A replay's relative error, in place of KL"
    )
    hit_rate: float = Field(description="Share of the needed clusters that cost no read")
    read_bytes_per_token: float
    kernel_read_bytes_per_token: float | None = Field(description="The same, as the kernel counts")
    direct_io: bool = Field(description="If false, pages were dropped after each read instead")
    tokens: int = Field(ge=1, description="Timed, after a third as many to warm the cache")


@dataclass(frozen=True)
class Details:
    """What `bench` reports beside Measured. The prompt is read last, with a warm cache."""

    prompt_tokens: int
    time_to_first_token_s: float
    prefill_tokens_per_s: float
    latency_p50_s: float
    latency_p99_s: float
    prefetch_precision: float | None
    missed_clusters_per_token: float  # needed and not resident, whether prefetched or not
    time_split: TimeSplit


@dataclass(frozen=True)
class Passage:
    """Tokens to decode: the first quarter warms the cache, and the rest are timed."""

    tokens: tuple[int, ...]
    warm_up: int

    @classmethod
    def of(cls, text: Sequence[int], timed: int) -> "Passage":
        warm_up = math.ceil(timed / 3)
        return cls(tuple(islice(cycle(text), warm_up + timed)), warm_up)


def _decode(engine: Engine, tokens: Sequence[int], limit_s: float) -> list[float]:
    """The seconds that each token took, for as many as fit in the limit."""
    times = [time.perf_counter()]
    for token in tokens:
        if engine.position == engine.context:
            engine.position = 0
        engine.feed([token])
        output = engine.output()
        if not np.isfinite(output.flat[output.argmax()]):  # what greedy sampling does, too
            raise RunError("the model's output is not finite")
        times.append(time.perf_counter())
        if times[-1] - times[0] > limit_s:
            break
    return [float(seconds) for seconds in np.diff(times)]


def _prefill(engine: Engine, passage: Passage) -> tuple[int, float, float]:
    """A prompt's length, the seconds to read it, and those until the first new token."""
    prompt = list(islice(cycle(passage.tokens), min(PROMPT_TOKENS, engine.context)))
    engine.position, started = 0, time.perf_counter()
    engine.feed(prompt)
    read = time.perf_counter()
    engine.output().argmax()
    return len(prompt), read - started, time.perf_counter() - started


def _details(
    engine: Engine, passage: Passage, times: list[float], counters: Counters, timeline: Timeline
) -> Details:
    prompt_tokens, prefill_s, first_token_s = _prefill(engine, passage)
    needed = counters.misses + counters.prefetch_hits
    return Details(
        prompt_tokens=prompt_tokens,
        time_to_first_token_s=first_token_s,
        prefill_tokens_per_s=prompt_tokens / prefill_s,
        latency_p50_s=float(np.quantile(times, 0.5)),
        latency_p99_s=float(np.quantile(times, 0.99)),
        prefetch_precision=counters.prefetch_precision,
        missed_clusters_per_token=needed / len(times),
        time_split=timeline.split(sum(times)),
    )


def _measure(
    spec: EngineSpec,
    passage: Passage,
    limit_s: float = math.inf,
    detailed: bool = False,
) -> tuple[Measured, Details | None]:
    store = Store.open(spec.store)
    held = load_as_deployed(store.tokenizer)
    engine = open_engine(spec)

    _decode(engine, passage.tokens[: passage.warm_up], limit_s / 3)
    before, kernel_before = engine.counters(), storage_read_bytes()
    with Timeline(engine, spec.backend) as timeline:
        times = _decode(engine, passage.tokens[passage.warm_up :], limit_s)
    counters, kernel_after = engine.counters() - before, storage_read_bytes()
    details = _details(engine, passage, times, counters, timeline) if detailed else None
    peak = peak_rss_bytes()
    del held

    kernel_bytes = None
    if kernel_before is not None and kernel_after is not None:
        kernel_bytes = (kernel_after - kernel_before) / len(times)
    measured = Measured(
        tokens_per_s=len(times) / sum(times),
        peak_rss_bytes=peak,
        hit_rate=counters.hit_rate,
        read_bytes_per_token=counters.read_bytes / len(times),
        kernel_read_bytes_per_token=kernel_bytes,
        direct_io=store.file(RECORDS).direct,
        tokens=len(times),
    )
    return measured, details


def measure(
    spec: EngineSpec, passage: Passage, *, limit_s: float = math.inf, timeout_s: float | None = None
) -> Measured:
    """Decoding stops early after `limit_s`, and the worker is ended at `timeout_s`."""
    return worker.call(partial(_measure, spec, passage, limit_s), timeout_s)[0]


def measure_fully(spec: EngineSpec, passage: Passage) -> tuple[Measured, Details]:
    """Also times a prompt."""
    measured, details = worker.call(partial(_measure, spec, passage, detailed=True))
    assert details
    return measured, details


def _trace(spec: EngineSpec, passage: Passage, path: Path) -> None:
    engine = open_engine(spec)
    _decode(engine, passage.tokens[: passage.warm_up], math.inf)
    with Timeline(engine, spec.backend, keep_spans=True) as timeline:
        for token in passage.tokens[passage.warm_up :][:_TRACE_TOKENS]:
            with timeline.token():
                _decode(engine, [token], math.inf)
    timeline.write(path)


def trace(spec: EngineSpec, passage: Passage, path: Path) -> None:
    """Writes a timeline, from a run of its own, since the spans take memory outside the budget."""
    worker.call(partial(_trace, spec, passage, path))
