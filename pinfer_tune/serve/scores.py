"""The log probabilities of a text's tokens, before any penalty or schema."""

import math
from array import array
from typing import NamedTuple

import numpy as np

from pinfer_tune.model.weight_types import Floats


class Scored(NamedTuple):
    token: int
    logprob: float  # NaN for a text's first token


class Scores:
    """The engine's thread adds to it, while the event loop reads what it has been told of."""

    def __init__(self, alternatives: int) -> None:
        self._alternatives = alternatives
        self._tokens, self._logprobs = array("i"), array("f")
        self.offsets = array("i")  # where each token's text begins

    def __len__(self) -> int:
        return len(self.offsets)

    def add(self, token: int, logits: Floats | None, offset: int) -> None:
        count = self._alternatives
        tokens, logprobs = [token] * (1 + count), [math.nan] * (1 + count)
        if logits is not None:
            best = np.argpartition(logits, -count)[-count:] if count else np.zeros(0, np.intp)
            tokens = [token, *best[np.argsort(-logits[best], kind="stable")].tolist()]
            below = logits - logits.max()
            total = math.log(np.exp(below).sum(dtype=np.float64))
            logprobs = (below[tokens] - total).tolist()
        self._tokens.extend(tokens)
        self._logprobs.extend(logprobs)
        self.offsets.append(offset)

    def at(self, index: int) -> list[Scored]:
        """The token, and then the likeliest ones."""
        own = slice(index * (width := 1 + self._alternatives), (index + 1) * width)
        return list(map(Scored, self._tokens[own], self._logprobs[own]))


def token_name(spelling: bytes) -> str:
    """As in OpenAI's API, a part of a character is named by its bytes."""
    try:
        return spelling.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
