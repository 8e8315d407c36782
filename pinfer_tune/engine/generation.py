"""Choosing tokens from logits, one after another."""

import random
from collections.abc import Container, Generator, Sequence

import numpy as np

from pinfer_tune.engine.decoder import Engine
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import InputError, RunError


class Sampler:
    """Greedy at temperature 0. Otherwise draws from the likeliest tokens that add up to `top_p`."""

    def __init__(self, temperature: float = 0, top_p: float = 1, seed: int | None = None) -> None:
        if not 0 <= temperature < float("inf"):
            raise InputError(f"the temperature must be 0 or more, not {temperature}")
        if not 0 < top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p}")
        self._temperature, self._top_p = temperature, top_p
        self._random = random.Random(seed)

    def __call__(self, logits: Floats) -> int:
        best = int(logits.argmax())  # a NaN counts as the largest
        if not np.isfinite(logits[best]):
            raise RunError("the model's output is not finite")
        if self._temperature < 1e-6:
            return best
        weights = np.exp((logits - logits[best]) / np.float32(self._temperature))
        if self._top_p == 1:
            totals = np.cumsum(weights, dtype=np.float64)
            return int(np.searchsorted(totals, self._random.random() * totals[-1], side="right"))
        # The tokens below this weight cannot add up to 1 - top_p, so they need no sorting.
        likely = np.flatnonzero(weights >= min(1, (1 - self._top_p) * weights.sum() / len(weights)))
        likely = likely[np.argsort(-weights[likely])]
        totals = np.cumsum(weights[likely], dtype=np.float64)
        last = min(np.searchsorted(totals, self._top_p * weights.sum()), len(likely) - 1)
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
) -> Generator[int, None, None]:
    """New tokens after a prompt, up to and including a stop token, or until the context is full.

    With `reuse`, the start of the prompt that the engine's sequence holds is not read again.
    """
    if max_tokens < 1:
        return
    # The prompt's last token is always computed, since its logits are not kept.
    kept = engine.sequence.keep_prefix_of(list(prompt[:-1]) if reuse else [])
    engine.prefill(prompt[kept:])
    for count in range(1, max_tokens + 1):
        token = sample(engine.output())
        yield token
        if token in stop or count == max_tokens or engine.sequence.position == engine.context:
            return
        engine.decode(token)
