"""Predicts the configs of one store, from one trace."""

from dataclasses import dataclass

import numpy as np

from pinfer_tune.cost.model import CostModel
from pinfer_tune.cost.rates import Doubles
from pinfer_tune.cost.replay import Work, replay
from pinfer_tune.cost.split import Sharing
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import REPLAYED_TOKENS
from pinfer_tune.engine.trace import Trace
from pinfer_tune.measure.speed import PROMPT_TOKENS

_WARM_UP_TOKENS = 24
_KEPT_REPLAYS = 64


@dataclass
class Predictor:
    model: CostModel
    trace: Trace

    def __post_init__(self) -> None:
        self._decoded, self._chunked = self.trace.first(REPLAYED_TOKENS), dict[int, Trace]()
        self._replays: dict[object, Work] = {}

    def _work(self, trace: Trace, ranking: Ranking, params: Params) -> Work:
        """Threads and reads in flight change no count, so such configs share a replay."""
        key = id(trace), params.model_copy(update={"threads": 1, "io_depth": 1})
        if key not in self._replays:
            if len(self._replays) == _KEPT_REPLAYS:
                self._replays.clear()
            clustering = Clustering(self.model.packing.layouts, params.cluster_size)
            self._replays[key] = replay(trace, clustering, ranking, params)
        return self._replays[key]

    def token_seconds(
        self, params: Params, ranking: Ranking, sharing: Sharing | None = None
    ) -> Doubles:
        """For each token after the cache has warmed."""
        trace = self._decoded
        work = self._work(trace, ranking, params)
        seconds = self.model.seconds(params, trace, work, "decode", 1, sharing)
        return seconds[min(_WARM_UP_TOKENS, len(seconds) // 3) :]

    def prompt_seconds(
        self, params: Params, ranking: Ranking, sharing: Sharing | None = None
    ) -> float:
        size, tokens = params.chunk_size, len(self.trace.spans)
        if size not in self._chunked:
            self._chunked = {size: self.trace.chunked(size)}
            self._replays.clear()
        trace, params = self._chunked[size], params.model_copy(update={"prefetch_depth": 0})
        work = self._work(trace, ranking, params)
        per_step = tokens / len(trace.spans)
        seconds = self.model.seconds(params, trace, work, "prefill", per_step, sharing)
        return float(np.sum(seconds)) * PROMPT_TOKENS / tokens
