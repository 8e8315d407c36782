"""Predicts the time of a token and of a prompt, from a trace."""

from dataclasses import dataclass, replace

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


@dataclass(frozen=True)
class Predictor:
    model: CostModel
    trace: Trace

    def _work(self, trace: Trace, ranking: Ranking, params: Params) -> Work:
        clustering = Clustering(self.model.packing.layouts, params.cluster_size)
        work = replay(trace, clustering, ranking, params)
        factor = self.model.packing.read_factor(params.cluster_size)
        read, ahead = (
            (size * factor).astype(np.int64) for size in (work.read_bytes, work.prefetch_bytes)
        )
        return replace(work, read_bytes=read, prefetch_bytes=ahead)

    def token_seconds(
        self, params: Params, ranking: Ranking, sharing: Sharing | None = None
    ) -> Doubles:
        """For each token after the cache has warmed."""
        trace = self.trace.first(REPLAYED_TOKENS)
        work = self._work(trace, ranking, params)
        seconds = self.model.seconds(params, trace, work, "decode", 1, sharing)
        return seconds[min(_WARM_UP_TOKENS, len(seconds) // 3) :]

    def prompt_seconds(
        self, params: Params, ranking: Ranking, sharing: Sharing | None = None
    ) -> float:
        trace, tokens = self.trace.chunked(params.chunk_size), len(self.trace.spans)
        params = params.model_copy(update={"prefetch_depth": 0})
        work = self._work(trace, ranking, params)
        per_step = tokens / len(trace.spans)
        seconds = self.model.seconds(params, trace, work, "prefill", per_step, sharing)
        return float(np.sum(seconds)) * PROMPT_TOKENS / tokens
