"""Times two configs against each other in one open engine, which changes its knobs between tokens.

The engine goes on through the text, since tokens that it decoded lately would hit the cache too
often. So the two configs get different tokens, and `TimeModel` corrects for what those missed.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import Counters
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.requests import Clients, Requests
from pinfer_tune.measure.speed import sample_of
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Store
from pinfer_tune.system.process import peak_rss_bytes

ROUND_TOKENS = 4  # the control, the candidate twice, and the control: a steady drift cancels
_WARM_UP_TOKENS, _UNTYPICAL_TOKENS = 24, 4  # the very first also wait for memory and threads


@dataclass(frozen=True)
class TimedToken:
    position: int  # in the text
    seconds: float
    counters: Counters
    answer: Floats  # a sample of its output

    @property
    def missed(self) -> int:
        """The clusters that it needed and that were not resident, whether prefetched or not."""
        return self.counters.misses + self.counters.prefetch_hits


@dataclass(frozen=True)
class Comparison:
    control: list[TimedToken]
    candidate: list[TimedToken]
    peak_rss_bytes: int
    warm_up: Sequence[TimedToken] = ()  # only an engine's first comparison has them


class TextDecoder:
    """An engine that reads a text round and round. Keep it in a worker."""

    def __init__(self, spec: EngineSpec, text: Sequence[int], warm_up_with: Params) -> None:
        self._held = load_as_deployed(Store.open(spec.store).tokenizer)
        self._engine, self._text, self._position = open_engine(spec), text, 0
        self._begin()
        self._warm_up = self._decode(warm_up_with, _WARM_UP_TOKENS)[_UNTYPICAL_TOKENS:]

    def _begin(self) -> None:
        self._engine.make_room(self._engine.context)  # so the peak is that of a full context

    def _before_token(self) -> None:
        if self._position % self._engine.context == 0:
            self._engine.sequence.reset()

    def _step(self) -> Floats:
        self._engine.decode(self._text[self._position])
        self._position = (self._position + 1) % len(self._text)
        return sample_of(self._engine.output())

    def _decode(self, params: Params, count: int) -> list[TimedToken]:
        self._engine.retune(params)
        return [self._next_token() for _ in range(count)]

    def _next_token(self) -> TimedToken:
        engine, position = self._engine, self._position
        self._before_token()
        before, started = engine.counters(), time.perf_counter()
        answer = self._step()
        after = engine.counters()  # it waits for wrong guesses, or the other config would pay
        return TimedToken(position, time.perf_counter() - started, after - before, answer)

    def compare(self, control: Params, candidate: Params, rounds: int) -> Comparison:
        controls, candidates = list[TimedToken](), list[TimedToken]()
        for _ in range(rounds):
            controls += self._decode(control, 1)
            candidates += self._decode(candidate, 2)
            controls += self._decode(control, 1)
        warm_up, self._warm_up = self._warm_up, []
        return Comparison(controls, candidates, peak_rss_bytes(), warm_up)


class AnswerDecoder(TextDecoder):
    """The same after a workload's prompts, where each step is a token for every client."""

    def __init__(self, spec: EngineSpec, requests: Requests, warm_up_with: Params) -> None:
        self._requests = requests
        super().__init__(spec, requests.text, warm_up_with)

    def _begin(self) -> None:
        self._clients = Clients(self._engine, self._requests)
        self._clients.read_prompts([])

    def _before_token(self) -> None:
        self._clients.restart_if_answered()

    def _step(self) -> Floats:
        self._position += 1  # and never goes round, since no two steps have the same context
        return self._clients.step()


class TimeModel:
    """How a token's time grows with its misses, learnt from tokens of one config at one time."""

    def __init__(self) -> None:
        self._tokens = self._missed = 0
        self._products = self._squares = 0.0

    def learn(self, comparison: Comparison) -> None:
        """Without the warm-up, the first trial's few tokens would have to correct themselves."""
        for tokens in filter(None, (comparison.warm_up, comparison.control, comparison.candidate)):
            self._learn(tokens)

    def _learn(self, tokens: Sequence[TimedToken]) -> None:
        missed = np.array([token.missed for token in tokens], np.float64)
        self._tokens += len(tokens)
        self._missed += int(missed.sum())
        missed -= missed.mean()
        self._products += float(missed @ np.log([token.seconds for token in tokens]))
        self._squares += float(missed @ missed)

    @property
    def _usual_missed(self) -> float:
        return max(self._missed / self._tokens, 1)

    @property
    def miss_share(self) -> float:
        """The share of a usual token's time that its misses take."""
        slope = self._products / self._squares if self._squares else 0
        return min(max(slope * self._usual_missed, 0), 1)

    def speedup(self, comparison: Comparison) -> float:
        """The candidate's speed over the control's, had their tokens missed equally often."""
        slope = self.miss_share / self._usual_missed

        def corrected(tokens: Sequence[TimedToken]) -> float:
            return float(np.mean([math.log(one.seconds) - slope * one.missed for one in tokens]))

        return math.exp(corrected(comparison.control) - corrected(comparison.candidate))

    def speedup_of_missing(self, share: float) -> float:
        """The speed-up of a config that has so large a share of another's misses."""
        return math.exp(self.miss_share * (1 - share))
