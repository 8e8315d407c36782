"""Made-up traces, for a model whose weights have not been seen."""

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.clusters import Counts
from pinfer_tune.engine.profile import REPLAYED_TOKENS
from pinfer_tune.engine.trace import TRACE_DEPTH, Trace
from pinfer_tune.store.layout import Packing

# A unit is needed when its own leaning plus noise is among the highest. With these spreads, the
# busiest fifth take 40% of the routes, as in granite, or 80% of a ReLU's activations, as in t5.
_EXPERT_SPREAD, _NEURON_SPREAD, _FIRING = 0.55, 1.1, 0.05
_TOKEN_CORRELATION, _GUESS_NOISE = 0.5, 0.3


def dense_trace(packing: Packing) -> Trace:
    spans = np.zeros((REPLAYED_TOKENS, packing.model.layers, 1 + TRACE_DEPTH, 2), np.int64)
    spans[..., 1] = 1
    return Trace(packing.layout.expert_neurons, spans, np.zeros(1, np.int32))


def typical(packing: Packing) -> tuple[Counts | None, Trace]:
    """For the model's default selector. Every layer is alike."""
    model, generator = packing.model, np.random.default_rng(0)
    if not (model.top_k or model.rectified):
        return None, dense_trace(packing)
    units, spread = (
        (model.experts, _EXPERT_SPREAD) if model.top_k else (model.neurons, _NEURON_SPREAD)
    )
    count = model.top_k or max(round(_FIRING * units), 1)
    leanings = spread * generator.standard_normal(units)
    if not model.top_k and (packing.order == "frequency" or model.synthetic):
        leanings = -np.sort(-leanings)

    def highest(scores: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.argsort(-scores)[:count]

    noise, kept, fired = (
        generator.standard_normal(units),
        _TOKEN_CORRELATION,
        np.zeros(units, np.uint32),
    )
    lists = list[NDArray[np.intp]]()
    for token in range(8 * REPLAYED_TOKENS):  # the first are traced, and the others counted
        noise = kept * noise + (1 - kept**2) ** 0.5 * generator.standard_normal(units)
        if token >= REPLAYED_TOKENS:
            fired[highest(leanings + noise)] += 1
            continue
        guessed = highest(leanings + noise + _GUESS_NOISE * generator.standard_normal(units))
        lists += [np.sort(highest(leanings + noise)), *[guessed] * TRACE_DEPTH]
    one = Trace.of(packing.layout.expert_neurons if model.top_k else 1, 1, lists)
    counts = np.broadcast_to(
        fired.reshape(model.experts, -1), (model.layers, model.experts, model.neurons)
    )
    return counts, Trace(one.width, one.spans.repeat(model.layers, axis=1), one.ids)
