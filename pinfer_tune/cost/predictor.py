"""Predicts the time of a token and of a prompt, from a trace."""

import math
from dataclasses import dataclass, replace

import numpy as np

from pinfer_tune.cost.model import CostModel
from pinfer_tune.cost.rates import Doubles
from pinfer_tune.cost.replay import Work, replay
from pinfer_tune.cost.split import Sharing, Tiers
from pinfer_tune.engine.clusters import Clustering, Ranking
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.profile import REPLAYED_TOKENS
from pinfer_tune.engine.trace import Trace
from pinfer_tune.measure.speed import PROMPT_TOKENS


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
        self,
        params: Params,
        ranking: Ranking,
        sharing: Sharing | Tiers | None = None,
        position: int = REPLAYED_TOKENS // 2,
    ) -> Doubles:
        """For each token after the cache has warmed, at about this position in the context."""
        by_neuron = self.trace.width == 1  # which takes far longer to replay
        trace = self.trace.first(REPLAYED_TOKENS) if by_neuron else self.trace
        work = self._work(trace, ranking, params)
        seconds = self.model.seconds(params, trace, work, "decode", 1, position, sharing)
        return seconds[len(seconds) // 2 :]

    def prompt_seconds(
        self,
        params: Params,
        ranking: Ranking,
        sharing: Sharing | Tiers | None = None,
        tokens: int = PROMPT_TOKENS,
        after: int = 0,
    ) -> float:
        """For so many tokens, `after` others that are in the context. The cache is warm."""
        steps = math.ceil(tokens / params.chunk_size)
        traced = min(math.ceil(tokens / steps), len(self.trace.spans) // 2)
        two_steps = self.trace.first(2 * traced).chunked(traced)
        # A longer step needs hardly more experts than the trace's, and uses each more often.
        trace = replace(two_steps, sharing=two_steps.sharing * tokens / steps / traced)
        params = params.model_copy(update={"prefetch_depth": 0})
        work, position = self._work(trace, ranking, params), after + tokens // 2
        seconds = self.model.seconds(
            params, trace, work, "prefill", tokens / steps, position, sharing
        )
        return float(seconds[-1]) * steps
