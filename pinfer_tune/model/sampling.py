"""The settings by which a token is drawn from the logits, and those that a model's files advise."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Self

from pinfer_tune.system.errors import InputError


@dataclass(frozen=True)
class Sampling:
    """The penalty applies first and the rest in this order, as in transformers.

    Each default leaves the distribution alone.
    """

    temperature: float = 1  # 0 always takes the likeliest token
    top_k: int = 0  # keeps this many of the likeliest tokens; 0 keeps all
    top_p: float = 1  # keeps the likeliest tokens that add up to this
    min_p: float = 0  # keeps the tokens with at least this share of the best one's probability
    repetition_penalty: float = 1  # shrinks the logits of the tokens that the text has

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise InputError(f"the temperature must be 0 or more, not {self.temperature}")
        if not (0 <= self.top_k < math.inf and self.top_k == int(self.top_k)):
            raise InputError(f"top_k must be a whole number, 0 or more, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise InputError(f"top_p must be above 0 and at most 1, not {self.top_p}")
        if not 0 <= self.min_p <= 1:
            raise InputError(f"min_p must be from 0 to 1, not {self.min_p}")
        if not 0 < self.repetition_penalty < math.inf:
            raise InputError(f"repetition_penalty must be above 0, not {self.repetition_penalty}")

    def changed(self, **settings: Any) -> Self:
        """A setting that is None stays as it is."""
        return replace(self, **{name: one for name, one in settings.items() if one is not None})


GREEDY = Sampling(temperature=0)
SETTINGS = tuple(one.name for one in fields(Sampling))


def recommended_sampling(stated: Mapping[str, object]) -> Sampling:
    """A value that cannot be used is passed over, since it is only advice.

    Files turn a setting off with such values, as with a top_k of -1.
    """
    sampling = Sampling()
    for name in SETTINGS:
        with suppress(InputError, ValueError):
            value = float(str(stated.get(name)))  # a number in quotes counts, and true does not
            # Six digits make a GGUF's 32-bit 0.949999988 the 0.95 that was meant.
            sampling = sampling.changed(**{name: float(f"{value:.6g}")})
    return replace(sampling, top_k=int(sampling.top_k))
