"""The frequencies of rotary position embeddings, under each kind of scaling."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt

from pinfer_tune.system.errors import InputError


class Rope(BaseModel):
    """The settings, by their names in config.json."""

    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Annotated[float, Field(gt=1)] = 1e4
    partial_rotary_factor: float = 1
    factor: PositiveFloat = 1
    original_max_position_embeddings: PositiveInt = 8192
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float = 0
    mscale_all_dim: float = 0

    def _unscaled_share(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64] | float:
        """Slow dimensions are stretched by the factor, fast ones kept, and the rest blended."""
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        pairs = len(frequencies)
        if self.rope_type in ("default", "linear"):
            return float(self.rope_type == "default")
        if self.rope_type == "llama3":
            return np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        if self.rope_type != "yarn":
            raise InputError(f"RoPE scaling of type {self.rope_type!r} is not supported")
        first, last = (
            pairs * math.log(turns[0] / beta, self.rope_theta)
            for beta in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        return np.interp(np.arange(pairs), [first, max(last, first + 1e-3)], [1, 0])

    def frequencies(self, head_dim: int) -> tuple[float, ...]:
        if self.partial_rotary_factor != 1:
            raise InputError("RoPE on a part of each head (partial_rotary_factor) is not supported")
        plain = self.rope_theta ** -(np.arange(0, head_dim, 2) / head_dim)
        kept = self._unscaled_share(plain)
        return tuple((plain * (kept + (1 - kept) / self.factor)).astype(np.float32).tolist())

    @property
    def attention_scale(self) -> float:
        """YaRN lengthens both queries and keys."""
        if self.rope_type != "yarn":
            return 1
        growth = 0.1 * math.log(max(self.factor, 1))
        length = 1 + growth
        if self.mscale and self.mscale_all_dim:
            length = (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return (self.attention_factor or length) ** 2
