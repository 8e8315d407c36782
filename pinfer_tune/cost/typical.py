"""Made-up traces, for a model whose weights have not been seen."""

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.profile import REPLAYED_TOKENS, TRACE_TOKENS
from pinfer_tune.engine.trace import TRACE_DEPTH, Trace
from pinfer_tune.model.ffn import Ffn
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.neuron_order import Counts

# A unit is needed when its own leaning plus noise is among the highest. With these spreads, the
# busiest fifth take 40% of the routes, as in granite, or 80% of a ReLU's activations, as in t5.
_EXPERT_SPREAD, _NEURON_SPREAD, _FIRING = 0.55, 1.1, 0.05
_TOKEN_CORRELATION, _GUESS_NOISE = 0.5, 0.3
_COUNTED_TOKENS = 7 * REPLAYED_TOKENS  # after those that are traced


def dense_trace(packing: Packing) -> Trace:
    spans = np.zeros((REPLAYED_TOKENS, len(packing.layouts), 1 + TRACE_DEPTH, 2), np.int64)
    spans[..., 1] = 1
    return Trace(packing.layout.expert_neurons, spans, np.zeros(1, np.int32))


def _traced_tokens(ffn: Ffn) -> int:
    """A large cache of experts takes long to fill. Single neurons take long to replay."""
    return TRACE_TOKENS if ffn.top_k else REPLAYED_TOKENS


def _typical_layer(
    ffn: Ffn, *, in_order: bool
) -> tuple[NDArray[np.uint32], list[NDArray[np.intp]]]:
    """How often each unit was needed, and the trace's lists for the layer."""
    generator = np.random.default_rng(0)
    units, spread = (ffn.experts, _EXPERT_SPREAD) if ffn.top_k else (ffn.neurons, _NEURON_SPREAD)
    count = ffn.top_k or max(round(_FIRING * units), 1)
    leanings = spread * generator.standard_normal(units)
    if in_order:
        leanings = -np.sort(-leanings)

    def highest(scores: NDArray[np.float64]) -> NDArray[np.intp]:
        return np.argsort(-scores)[:count]

    noise, kept = generator.standard_normal(units), _TOKEN_CORRELATION
    fired, traced = np.zeros(units, np.uint32), _traced_tokens(ffn)
    lists = list[NDArray[np.intp]]()
    for token in range(traced + _COUNTED_TOKENS):
        noise = kept * noise + (1 - kept**2) ** 0.5 * generator.standard_normal(units)
        if token >= traced:
            fired[highest(leanings + noise)] += 1
            continue
        guessed = highest(leanings + noise + _GUESS_NOISE * generator.standard_normal(units))
        lists += [np.sort(highest(leanings + noise)), *[guessed] * TRACE_DEPTH]
    return np.broadcast_to(fired.reshape(ffn.experts, -1), (ffn.experts, ffn.neurons)), lists


def typical(packing: Packing) -> tuple[Counts | None, Trace]:
    """For the model's default selector. Layers of one shape are alike."""
    model, routed = packing.model, packing.model.main_ffn.top_k > 0
    if not (routed or model.rectified):
        return None, dense_trace(packing)
    in_order = not routed and (packing.order == "frequency" or model.synthetic)
    counts, spans, ids = {}, {}, np.zeros(0, np.int32)
    for ffn in dict.fromkeys(model.ffns):
        if routed and not ffn.top_k:  # a dense layer among routed ones is always needed whole
            counts[ffn] = np.full((1, ffn.neurons), _COUNTED_TOKENS, np.uint32)
            lists = [np.zeros(1, np.intp)] * TRACE_TOKENS * (1 + TRACE_DEPTH)
        else:
            counts[ffn], lists = _typical_layer(ffn, in_order=in_order)
        one = Trace.of(1, 1, lists)
        spans[ffn], ids = one.spans + np.array([len(ids), 0]), np.concatenate([ids, one.ids])
    # What a layer guesses are the units of a later one.
    whole = np.concatenate([spans[ffn] for ffn in model.ffns], axis=1)
    for ahead in range(1, 1 + TRACE_DEPTH):
        whole[:, :-ahead, ahead] = whole[:, ahead:, ahead]
    width = packing.layout.expert_neurons if routed else 1
    return [counts[ffn] for ffn in model.ffns], Trace(width, whole, ids)
