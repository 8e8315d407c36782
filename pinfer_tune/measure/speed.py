"""Times an engine as it decodes a fixed text, in a process of its own."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.timeline import Timeline, TimeSplit
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.repair import call_worker
from pinfer_tune.store.store import Store
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import WrongAnswerError
from pinfer_tune.system.process import peak_rss_bytes, storage_read_bytes

BENCH_SCHEMA_VERSION = 2
DEFAULT_TOKENS = 192
# A few tokens in a row use the same experts, so their speed is not typical of the model. And a 99th
# percentile needs at least 100.
LEAST_TOKENS, LEAST_TOKENS_FOR_P99 = 32, 100
STRETCHES = 8  # of the timed tokens, to tell how well their speed is known
PROMPT_TOKENS = 256
_TRACE_TOKENS = 32
_ANSWER_TOKENS, _ANSWER_VALUES = 256, 64


class Speed(BaseModel):
    """What can be measured of any runtime."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    tokens_per_s: float
    peak_rss_bytes: int = Field(description="Of the whole process, with its KV cache resident")
    kl: float | None = Field(default=None, description="From the model with nothing skipped")
    latency_p99_s: float | None = Field(default=None, description="Of 100 or more timed tokens")
    time_to_first_token_s: float | None = Field(
        default=None, description="Where a prompt was timed"
    )
    request_latency_s: float | None = Field(
        default=None, description="Of a whole request of the workload, with any wait for its turn"
    )
    total_tokens_per_s: float | None = Field(
        default=None, description="Of all the workload's answers, over a time with their prompts"
    )


class RuntimeMeasured(Speed):
    figures: dict[str, float] = Field(default={}, description="What the runtime's limits read")


@dataclass(frozen=True)
class RequestSplit:
    """Where the time goes for the requests that run together."""

    clients: int  # the others wait for their turn
    prompts: float  # the share that reading their prompts takes
    prompt_storage_wait: float  # of that


class Measured(Speed):
    source_kl: float | None = Field(
        default=None, description="Of the store with nothing skipped, from the model's own file"
    )
    source_top1_agreement: float | None = Field(default=None, description="With the same file")
    source_error: float | None = Field(default=None, description="A replay's, in place of KL")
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
    time_split: TimeSplit | None = None
    request_split: RequestSplit | None = None
    accelerator_share: float | None = Field(
        default=None, description="Of the neurons in the needed clusters, where one is used"
    )

    @property
    def loss(self) -> float:
        """What the quality budget bounds."""
        return self.kl or self.error or 0


@dataclass(frozen=True)
class Details:
    """What `bench` reports beside Measured."""

    prompt_tokens: int
    first_position: int  # the tokens in the context before the first timed one
    prompt_read_bytes: int | None
    prefill_tokens_per_s: float | None
    speed_error: float  # the standard error of tokens_per_s, as a share of it
    latency_p50_s: float
    prefetch_precision: float | None
    missed_clusters_per_token: float  # needed and not resident, whether prefetched or not


@dataclass(frozen=True)
class Timed:
    measured: Measured
    details: Details
    answer: Floats  # [tokens, a few]: a sample of each token's output, and last of a prompt's


@dataclass(frozen=True)
class Passage:
    """Tokens to decode: the first quarter warms the cache, and the rest are timed."""

    tokens: tuple[int, ...]
    warm_up: int
    text: tuple[int, ...]  # the whole text that they start, which also supplies any later prompt
    prompt: tuple[int, ...] = ()  # is read first, and stays in the context

    @classmethod
    def of(cls, text: Sequence[int], timed: int, prompt_tokens: int = 0) -> "Passage":
        """The prompt is the end of the text, which is repeated if it is too short."""
        warm_up = math.ceil(timed / 3)
        prompt = tuple(text[index % len(text)] for index in range(-prompt_tokens, 0))
        return cls(tuple(islice(cycle(text), warm_up + timed)), warm_up, tuple(text), prompt)

    @property
    def timed(self) -> int:
        return len(self.tokens) - self.warm_up


@dataclass(frozen=True)
class DecodeLimit:
    """Decoding stops when it has taken this long, plus so much for each token that is done."""

    seconds: float = math.inf
    per_token_s: float = 0


def sample_of(output: Floats) -> Floats:
    """A few of its values, to tell a wrong answer by."""
    if not np.isfinite(output.flat[output.argmax()]):  # what greedy sampling does, too
        raise WrongAnswerError("the model's output is not finite")
    return output.ravel()[:: output.size // _ANSWER_VALUES | 1].copy()


def decode(
    engine: Engine, tokens: Sequence[int], limit: DecodeLimit, answer: list[Floats]
) -> list[float]:
    """The seconds that each token took."""
    times = [time.perf_counter()]
    for done, token in enumerate(tokens, 1):
        if engine.sequence.position == engine.context:
            engine.sequence.reset()
        engine.decode(token)
        answer.append(sample_of(engine.output()))
        del answer[_ANSWER_TOKENS:]
        times.append(time.perf_counter())
        if times[-1] - times[0] > limit.seconds + done * limit.per_token_s:
            break
    return [float(seconds) for seconds in np.diff(times)]


@dataclass(frozen=True)
class TimedPrompt:
    tokens: int = 0
    tokens_per_s: float | None = None
    first_token_s: float | None = None
    read_bytes: int | None = None


def _prefill(engine: Engine, prompt: Sequence[int], answer: list[Floats]) -> TimedPrompt:
    if not prompt:
        return TimedPrompt()
    engine.sequence.reset()
    before, started = engine.counters(), time.perf_counter()
    engine.prefill(prompt)
    read_s = time.perf_counter() - started
    answer.append(sample_of(engine.output()))
    first_token_s = time.perf_counter() - started
    read_bytes = (engine.counters() - before).read_bytes
    return TimedPrompt(len(prompt), len(prompt) / read_s, first_token_s, read_bytes)


def p99_of(times: Sequence[float]) -> float | None:
    """The 99th percentile, or None if there are too few times for one."""
    return float(np.quantile(times, 0.99)) if len(times) >= LEAST_TOKENS_FOR_P99 else None


def _speed_error(times: Sequence[float]) -> float:
    means = [part.mean() for part in np.array_split(times, min(len(times), STRETCHES))]
    return float(np.std(means, ddof=1) / np.mean(means) / len(means) ** 0.5) if means[1:] else 0


class DecodeMeter:
    """Counts what an engine does in a `with` block, in which it decodes for so many clients."""

    def __init__(self, engine: Engine, backend: str, clients: int = 1) -> None:
        self._engine, self._timeline, self._clients = engine, Timeline(engine, backend), clients

    def __enter__(self) -> Self:
        self._first_position = self._engine.sequence.position % self._engine.context
        self._counters, self._kernel_bytes = self._engine.counters(), storage_read_bytes()
        self._timeline.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._timeline.__exit__()
        self._counters = self._engine.counters() - self._counters
        before, after = self._kernel_bytes, storage_read_bytes()
        self._kernel_bytes = None if before is None or after is None else after - before

    def timed(
        self, times: Sequence[float], prompt: TimedPrompt, answer: list[Floats], **more: Any
    ) -> Timed:
        """`times` are those of the block's steps, and `more` are further fields of Measured."""
        counters, kernel_bytes, tokens = (
            self._counters,
            self._kernel_bytes,
            len(times) * self._clients,
        )
        measured = Measured(
            tokens_per_s=len(times) / sum(times),
            peak_rss_bytes=peak_rss_bytes(),
            hit_rate=counters.hit_rate,
            read_bytes_per_token=counters.read_bytes / tokens,
            kernel_read_bytes_per_token=kernel_bytes and kernel_bytes / tokens,
            direct_io=self._engine.store.clusters().direct,
            tokens=len(times),
            latency_p99_s=p99_of(times),
            time_to_first_token_s=prompt.first_token_s,
            time_split=self._timeline.split(sum(times)),
            accelerator_share=self._timeline.accelerator_share,
            **more,
        )
        details = Details(
            prompt_tokens=prompt.tokens,
            first_position=self._first_position,
            prompt_read_bytes=prompt.read_bytes,
            prefill_tokens_per_s=prompt.tokens_per_s,
            speed_error=_speed_error(times),
            latency_p50_s=float(np.quantile(times, 0.5)),
            prefetch_precision=counters.prefetch_precision,
            missed_clusters_per_token=(counters.misses + counters.prefetch_hits) / tokens,
        )
        return Timed(measured, details, np.array(answer))


def time_here(
    spec: EngineSpec, passage: Passage, limit: DecodeLimit, with_prompt: bool = False
) -> Timed:
    """Call this in a worker, whose peak memory is then that of a deployed process.

    For a passage without a prompt of its own, `with_prompt` times one last, with a warm cache.
    """
    held, answer = load_as_deployed(Store.open(spec.store).tokenizer), list[Floats]()
    engine = open_engine(spec)

    prompt = _prefill(engine, passage.prompt, answer)
    warmed = decode(engine, passage.tokens[: passage.warm_up], limit, answer)
    with DecodeMeter(engine, spec.backend) as meter:
        times = decode(engine, passage.tokens[len(warmed) :][: passage.timed], limit, answer)
    if with_prompt and not passage.prompt:
        length = min(PROMPT_TOKENS, engine.context)
        prompt = _prefill(engine, list(islice(cycle(passage.text), length)), answer)
    engine.make_room(engine.context)  # so the peak is that of a full context
    timed = meter.timed(times, prompt, answer)
    del held
    return timed


def _time_in_worker(spec: EngineSpec, passage: Passage, *, with_prompt: bool) -> Timed:
    job = partial(time_here, spec, passage, DecodeLimit(), with_prompt)
    return pauses.unpaused(partial(call_worker, job))


def measure(spec: EngineSpec, passage: Passage) -> Measured:
    return _time_in_worker(spec, passage, with_prompt=False).measured


def measure_fully(spec: EngineSpec, passage: Passage) -> tuple[Measured, Details]:
    """Also times a prompt."""
    timed = _time_in_worker(spec, passage, with_prompt=True)
    return timed.measured, timed.details


def _trace(spec: EngineSpec, passage: Passage, path: Path) -> None:
    engine = open_engine(spec)
    engine.prefill(passage.prompt)
    decode(engine, passage.tokens[: passage.warm_up], DecodeLimit(), [])
    with Timeline(engine, spec.backend, keep_spans=True) as timeline:
        for token in passage.tokens[passage.warm_up :][:_TRACE_TOKENS]:
            with timeline.token():
                decode(engine, [token], DecodeLimit(), [])
    timeline.write(path)


def trace(spec: EngineSpec, passage: Passage, path: Path) -> None:
    """Writes a timeline, from a run of its own, since the spans take memory outside the budget."""
    call_worker(partial(_trace, spec, passage, path))
