"""Choosing a token from logits."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pinfer_tune.model.sampling import Sampling
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system.errors import RunError

_LARGEST_LOGIT = np.float32(1e30)  # a penalty near 0 must not make one infinite


@dataclass(frozen=True)
class Penalties:
    """OpenAI's changes to the logits, which count only the generated tokens."""

    presence: float = 0
    frequency: float = 0
    biases: Mapping[int, float] = field(default_factory=dict)
    repetition_window: int | None = None  # the last tokens that Sampling's penalty looks at


def check_finite(logits: Floats) -> None:
    if not np.isfinite(logits.max()):
        raise RunError("the model's output is not finite")


class Sampler:
    """Draws the tokens of one text."""

    def __init__(
        self, sampling: Sampling, seed: int | None = None, penalties: Penalties | None = None
    ) -> None:
        self._sampling, self._penalties = sampling, penalties or Penalties()
        self._random, self._drawn = random.Random(seed), 0

    def __call__(self, logits: Floats, text: Sequence[int] = ()) -> int:
        """`text` is the prompt, and all that was drawn. It changes `logits`."""
        check_finite(logits)
        self._penalise(logits, text)
        self._drawn += 1
        best = int(logits.argmax())
        if self._sampling.temperature < 1e-6:
            return best
        if 0 < (top_k := int(self._sampling.top_k)) < len(logits):
            # Tokens that tie with the last are kept too, as in transformers.
            kept = np.flatnonzero(logits >= np.partition(logits, -top_k)[-top_k]).astype(np.int32)
            return int(kept[self._draw(self._weights(logits[kept] - logits[best]))])
        return self._draw(self._weights(logits - logits[best]))

    def _penalise(self, logits: Floats, text: Sequence[int]) -> None:
        penalties, factor = self._penalties, self._sampling.repetition_penalty
        if penalties.biases:
            logits[list(penalties.biases)] += np.array([*penalties.biases.values()], np.float32)
        if factor != 1:
            window = len(text) if (size := penalties.repetition_window) is None else size
            seen = np.asarray(text[max(len(text) - window, 0) :], np.intp)
            old = logits[seen].astype(np.float64)
            with np.errstate(over="ignore"):
                new = np.where(old < 0, old * factor, old / factor)
            logits[seen] = np.where(np.isinf(old), old, new.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT))
        if self._drawn and (penalties.presence or penalties.frequency):
            counts = np.bincount(text[-self._drawn :])
            seen = np.flatnonzero(counts)
            logits[seen] -= penalties.presence + penalties.frequency * counts[seen]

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
