"""Runs one job on the engine, starting from what the last one left in the KV cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from threading import Event
from typing import Literal

from pinfer_tune.engine.decoder import Engine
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
        self._tokens: list[int] = []  # the KV cache holds the first `engine.position` of them

    def run(self, job: Job, emit: Callable[[str], object], abandoned: Event) -> Outcome | None:
        """Gives None soon after `abandoned` is set: within a token, or a chunk of the prompt.

        The first token is always emitted, even if it has no text yet.
        """
        engine, prompt = self._engine, job.prompt
        read_bytes = engine.counters().read_bytes
        cached = engine.position = self._reusable(prompt)
        self._tokens = list(prompt)
        self._metrics.prompt_tokens.inc(len(prompt))
        self._metrics.cached_tokens.inc(cached)
        try:
            while not abandoned.is_set():
                if len(prompt) - engine.position <= engine.chunk_size:
                    return self._answer(job, cached, emit, abandoned)
                engine.feed(prompt[engine.position : engine.position + engine.chunk_size])
            return None
        finally:
            self._metrics.read_bytes.inc(engine.counters().read_bytes - read_bytes)

    def _reusable(self, prompt: Sequence[int]) -> int:
        """The last token is always computed, since its logits are not kept."""
        most = min(self._engine.position, len(prompt) - 1)
        return next((i for i in range(most) if self._tokens[i] != prompt[i]), most)

    def _answer(
        self, job: Job, cached: int, emit: Callable[[str], object], abandoned: Event
    ) -> Outcome | None:
        engine, ends = self._engine, self._tokenizer.config.stop_tokens
        text_of = self._tokenizer.streamer([] if job.chat else job.prompt)
        scanner, ended = StopScanner(job.stops), False
        for token in continuation(
            engine, job.prompt, job.sampler, job.max_tokens, ends, engine.position
        ):
            self._tokens.append(token)
            self._metrics.generated_tokens.inc()
            if abandoned.is_set():
                return None
            text = "" if token in ends else scanner.feed(text_of(token))
            if text or len(self._tokens) == len(job.prompt) + 1:
                emit(text)
            if ended := token in ends or scanner.stopped:
                break
        if scanner.held:
            emit(scanner.held)
        new = len(self._tokens) - len(job.prompt)
        return Outcome("stop" if ended else "length", len(job.prompt), cached, new)
