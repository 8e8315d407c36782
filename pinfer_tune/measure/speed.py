"""Times an engine as it decodes a fixed text, in a process of its own."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune import worker
from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.errors import RunError
from pinfer_tune.measure import quality
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.process import peak_rss_bytes, storage_read_bytes
from pinfer_tune.model.store import RECORDS, TOKENIZER, Store

DEFAULT_TOKENS = 192
_QUALITY_TOKENS = 128


class Measured(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    tokens_per_s: float
    peak_rss_bytes: int = Field(description="Of the whole process, with its KV cache resident")
    kl: float | None = Field(default=None, description="From the model with nothing skipped")
    error: float | None = Field(
        default=None, description="A replay's relative error, in place of KL"
    )
    hit_rate: float = Field(description="Share of the needed clusters that cost no read")
    read_bytes_per_token: float
    kernel_read_bytes_per_token: float | None = Field(description="The same, as the kernel counts")
    direct_io: bool = Field(description="If false, pages were dropped after each read instead")
    tokens: int = Field(ge=1, description="Timed, after a third as many to warm the cache")


@dataclass(frozen=True)
class Passage:
    """Tokens to decode: the first quarter warms the cache, and the rest are timed."""

    tokens: tuple[int, ...]
    warm_up: int

    @classmethod
    def of(cls, text: Sequence[int], timed: int, start: int = 0) -> "Passage":
        warm_up = math.ceil(timed / 3)
        return cls(tuple(islice(cycle(text), start, start + warm_up + timed)), warm_up)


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


def _measure(
    spec: EngineSpec, passage: Passage, limit_s: float, reference: Path | None
) -> Measured:
    store = Store.open(spec.store)
    is_text = store.architecture.transformer is not None
    held = load_as_deployed(store.folder / TOKENIZER if is_text else None)
    engine = open_engine(spec)

    _decode(engine, passage.tokens[: passage.warm_up], limit_s / 3)
    before, kernel_before = engine.counters(), storage_read_bytes()
    times = _decode(engine, passage.tokens[passage.warm_up :], limit_s)
    counters, kernel_after = engine.counters() - before, storage_read_bytes()
    peak = peak_rss_bytes()
    del held

    kernel_bytes = None
    if kernel_before is not None and kernel_after is not None:
        kernel_bytes = (kernel_after - kernel_before) / len(times)
    distance = (
        quality.distance(engine, passage.tokens[:_QUALITY_TOKENS], reference) if reference else None
    )
    return Measured(
        tokens_per_s=len(times) / sum(times),
        peak_rss_bytes=peak,
        kl=distance if is_text else None,
        error=None if is_text else distance,
        hit_rate=counters.hit_rate,
        read_bytes_per_token=counters.read_bytes / len(times),
        kernel_read_bytes_per_token=kernel_bytes,
        direct_io=store.file(RECORDS).direct,
        tokens=len(times),
    )


def measure(
    spec: EngineSpec, passage: Passage, *, limit_s: float = math.inf, timeout_s: float | None = None
) -> Measured:
    """Decoding stops early after `limit_s`, and the worker is ended at `timeout_s`."""
    return worker.call(partial(_measure, spec, passage, limit_s, None), timeout_s)


def measure_with_quality(spec: EngineSpec, passage: Passage, reference: EngineSpec) -> Measured:
    """As `measure`, and then, untimed, the distance from a config that skips nothing."""
    with TemporaryDirectory(prefix="pinfer-tune-") as folder:
        path = Path(folder, "outputs")
        worker.call(
            partial(quality.write_reference, reference, passage.tokens[:_QUALITY_TOKENS], path)
        )
        return worker.call(partial(_measure, spec, passage, math.inf, path))
