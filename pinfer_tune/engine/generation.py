"""Choosing tokens from logits, one after another."""

import random
from collections.abc import Container, Generator, Sequence
from threading import Event

import numpy as np

from pinfer_tune.engine.decoder import Engine
from pinfer_tune.model.sampling import Sampling
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import RunError


class Sampler:
    """Draws tokens by the settings that `Sampling` describes. By default it is greedy."""

    def __init__(
        self,
        temperature: float = 0,
        top_p: float = 1,
        seed: int | None = None,
        *,
        top_k: int = 0,
        min_p: float = 0,
    ) -> None:
        self._sampling = Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
        self._random = random.Random(seed)

    def __call__(self, logits: Floats) -> int:
        best = int(logits.argmax())  # a NaN counts as the largest
        if not np.isfinite(logits[best]):
            raise RunError("the model's output is not finite")
        if self._sampling.temperature < 1e-6:
            return best
        if 0 < (top_k := int(self._sampling.top_k)) < len(logits):
            # Tokens that tie with the last are kept too, as in transformers.
            kept = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k]).astype(np.int32)
            return int(kept[self._draw(self._weights(logits[kept] - logits[best]))])
        return self._draw(self._weights(logits - logits[best]))

    def _weights(self, below_best: Floats) -> Floats:
        """Probabilities over that of the best token. They take the place of `below_best`."""
        below_best /= np.float32(self._sampling.temperature)
        return np.exp(below_best, out=below_best)

    def _draw(self, weights: Floats) -> int:
        top_p, min_p = self._sampling.top_p, self._sampling.min_p
        if top_p == 1:
            if min_p:
                weights[weights < min_p] = 0
            totals = np.cumsum(weights, dtype=np.float64)
            return int(np.searchsorted(totals, self._random.random() * totals[-1], side="right"))
        # The tokens below this weight cannot add up to 1 - top_p, so they need no sorting.
        least = min(1, (1 - top_p) * weights.sum() / len(weights))
        likely = np.flatnonzero(weights >= max(least, min_p)).astype(np.int32)
        likely = likely[np.argsort(-weights[likely])]
        totals = weights[likely].astype(np.float64)
        np.cumsum(totals, out=totals)
        last = min(np.searchsorted(totals, top_p * weights.sum()), len(likely) - 1)
        return int(
            likely[np.searchsorted(totals, self._random.random() * totals[last], side="right")]
        )


def continuation(
    engine: Engine,
    prompt: Sequence[int],
    sample: Sampler,
    max_tokens: int,
    stop: Container[int] = (),
    *,
    reuse: bool = False,
    abandoned: Event | None = None,
) -> Generator[int, None, None]:
    """New tokens after a prompt, up to and including a stop token, or until the context is full.

    With `reuse`, the start of the prompt that the engine's sequence holds is not read again.
    `abandoned` stops the prompt, as in Engine.prefill.
    """
    if max_tokens < 1:
        return
    # The prompt's last token is always computed, since its logits are not kept.
    kept = engine.sequence.keep_prefix_of(list(prompt[:-1]) if reuse else [])
    engine.prefill(prompt[kept:], abandoned=abandoned)
    for count in range(1, max_tokens + 1):
        token = sample(engine.output())
        yield token
        if token in stop or count == max_tokens or engine.sequence.position == engine.context:
            return
        engine.decode(token)
