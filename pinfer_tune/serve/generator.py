"""Runs one job on the engine, starting from what the last one left in the KV cache."""

from collections.abc import Callable
from dataclasses import dataclass
from threading import Event
from typing import Literal

from pinfer_tune.engine.decoder import AbandonedError, Engine
from pinfer_tune.engine.generation import continuation
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.requests import Job
from pinfer_tune.serve.stops import StopScanner


@dataclass(frozen=True)
class Outcome:
    finish_reason: Literal["stop", "length"]
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


class Generator:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, metrics: Metrics) -> None:
        self._engine, self._tokenizer, self._metrics = engine, tokenizer, metrics

    def run(self, job: Job, emit: Callable[[str], object], abandoned: Event) -> Outcome | None:
        """Gives None soon after `abandoned` is set: within a token, or a layer of the prompt.

        The first token is always emitted, even if it has no text yet.
        """
        engine, prompt = self._engine, job.prompt
        read_bytes = engine.counters().read_bytes
        cached = engine.sequence.keep_prefix_of(list(prompt[:-1]))
        self._metrics.prompt_tokens.inc(len(prompt))
        self._metrics.cached_tokens.inc(cached)
        try:
            return self._answer(job, cached, emit, abandoned)
        except AbandonedError:
            return None
        finally:
            self._metrics.read_bytes.inc(engine.counters().read_bytes - read_bytes)

    def _answer(
        self, job: Job, cached: int, emit: Callable[[str], object], abandoned: Event
    ) -> Outcome | None:
        engine, ends = self._engine, self._tokenizer.config.stop_tokens
        text_of = self._tokenizer.streamer([] if job.chat else job.prompt)
        scanner, ended, new = StopScanner(job.stops), False, 0
        for token in continuation(
            engine, job.prompt, job.sampler, job.max_tokens, ends, reuse=True, abandoned=abandoned
        ):
            new += 1
            self._metrics.generated_tokens.inc()
            if abandoned.is_set():
                return None
            text = "" if token in ends else scanner.feed(text_of(token))
            if text or new == 1:
                emit(text)
            if ended := token in ends or scanner.stopped:
                break
        if scanner.held:
            emit(scanner.held)
        return Outcome("stop" if ended else "length", len(job.prompt), cached, new)
