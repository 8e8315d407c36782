"""How far the cache's hit rate is from the best possible, on a mixture's real routes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.deploy.load import Deployment
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.sequence import Step

Uses = NDArray[np.bool_]  # [tokens, layers, experts]
Scores = NDArray[np.float64]  # the same shape: each expert's, once its layer has seen that token

SHARES = (0.2, 0.45, 0.65)  # of the experts, that the cache holds
_WARM_UP_TOKENS = 100


def routes(deployed: Deployment, tokens: list[int]) -> Uses:
    engine = open_engine(deployed.spec)
    found: list[list[Uses]] = [[] for _ in engine.ffn.layers]

    def record(layer: int, step: Step) -> None:
        found[layer].append(engine.ffn.layers[layer].task.scales[: len(step.tokens)] != 0)

    engine.ffn.after_layer = record
    engine.prefill(tokens)
    return np.stack([np.vstack(layer) for layer in found], axis=1)


def decayed(uses: Uses, half_life: float) -> Scores:
    """Each expert's share of the tokens, the latest counting most."""
    scores, kept = np.zeros(uses.shape), 2 ** (-1 / half_life)
    for token, used in enumerate(uses):
        scores[token] = kept * scores[token - 1] + (1 - kept) * used
    return scores


def belady(uses: Uses) -> Scores:
    """The optimum evicts the expert whose next use is furthest away, so it must know the future."""
    tokens, layers, _ = uses.shape
    next_use = np.full(uses.shape, 2.0 * tokens)
    for token in reversed(range(tokens - 1)):
        next_use[token] = np.where(uses[token + 1], token + 1, next_use[token + 1])
    return -(next_use * layers + np.arange(layers)[:, None])


def hit_rate(uses: Uses, scores: Scores, slots: int) -> float:
    """Of one cache for all these layers, which never evicts what the running layer needs."""
    cached, now, hits = np.zeros(uses.shape[1:], bool), np.zeros(uses.shape[1:]), 0
    for token, layer in np.ndindex(uses.shape[:2]):
        used, now[layer] = uses[token, layer], scores[token, layer]
        hits += int((cached[layer] & used).sum()) * (token >= _WARM_UP_TOKENS)
        cached[layer] |= used
        if (over := int(cached.sum()) - slots) > 0:
            evictable = np.where(cached, now, np.inf)
            evictable[layer, used] = np.inf
            cached.flat[np.argpartition(evictable.ravel(), over)[:over]] = False
    return hits / int(uses[_WARM_UP_TOKENS:].sum())


def cache_room(deployed: Deployment, tokens: list[int]) -> dict[str, Any]:
    uses = routes(deployed, tokens)
    _, layers, experts = uses.shape
    rules = {
        "Decayed use (the default)": decayed(uses, 32),
        "A blend of three half-lives": sum(
            weight * decayed(uses, half_life) for weight, half_life in ((1, 1), (3, 8), (6, 128))
        ),
        "Belady's optimum": belady(uses),
    }
    slots = [round(share * experts) for share in SHARES]  # for each layer
    rates = {
        name: [hit_rate(uses, scores, layers * count) for count in slots]
        for name, scores in rules.items()
    }
    return {"hit_rates": rates, "shares": [count / experts for count in slots]}
