"""The frequencies of rotary position embeddings, under each kind of scaling."""

import math
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveFloat

from pinfer_tune.system.errors import InputError

YARN_DETAILS = (
    "attention_factor",
    "mscale",
    "mscale_all_dim",
    "beta_fast",
    "beta_slow",
    "truncate",
)

Positions = Annotated[int, Field(gt=0, le=1 << 62)]
_Factor = Annotated[float, Field(ge=-1e6, le=1e6)]


class Rope(BaseModel):
    """The settings, by their names in config.json."""

    model_config = ConfigDict(allow_inf_nan=False)

    rope_type: str = Field(default="default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: Annotated[float, Field(gt=1)] = 1e4
    partial_rotary_factor: _Factor = 1
    factor: PositiveFloat = 1
    original_max_position_embeddings: Positions = 8192
    low_freq_factor: PositiveFloat = 1
    high_freq_factor: PositiveFloat = 4
    beta_fast: PositiveFloat = 32
    beta_slow: PositiveFloat = 1
    truncate: bool = True
    attention_factor: Annotated[_Factor, Field(gt=0)] | None = None
    mscale: Annotated[_Factor, Field(ge=0)] = 0
    mscale_all_dim: Annotated[_Factor, Field(ge=0)] = 0
    # LongRoPE's divisors of the frequencies: up to the original context, and past it.
    short_factor: tuple[PositiveFloat, ...] = ()
    long_factor: tuple[PositiveFloat, ...] = ()

    def _unscaled_share(self, frequencies: NDArray[np.float64]) -> NDArray[np.float64] | float:
        """Slow dimensions are stretched by the factor, fast ones kept, and the rest blended."""
        turns = frequencies * self.original_max_position_embeddings / (2 * math.pi)
        pairs = len(frequencies)
        if self.rope_type in ("default", "longrope"):
            return 1
        if self.rope_type in ("linear", "proportional"):
            return 0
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

    def frequencies(self, head_dim: int, *, long: bool = False) -> tuple[float, ...]:
        """For each pair of the dimensions that turn."""
        pairs = int(head_dim * self.partial_rotary_factor + 1e-6) // 2
        if not 0 < self.partial_rotary_factor <= 1 or not pairs:
            raise InputError(
                f"RoPE cannot turn {self.partial_rotary_factor:g} of {head_dim} values"
            )
        # Proportional RoPE pairs all dimensions, and then stops the slowest pairs.
        width = head_dim if self.rope_type == "proportional" else 2 * pairs
        plain = self.rope_theta ** -(np.arange(0, width, 2) / width)
        kept = self._unscaled_share(plain)
        scaled = plain * (kept + (1 - kept) / self.factor)
        scaled[pairs:] = 0
        if self.rope_type == "longrope":
            if len(divisors := self.long_factor if long else self.short_factor) != pairs:
                raise InputError(f"LongRoPE needs {pairs} short factors, and as many long ones")
            scaled /= divisors
        return tuple(scaled.astype(np.float32).tolist())

    @property
    def attention_scale(self) -> float:
        """YaRN and LongRoPE lengthen the part that turns, in both queries and keys."""
        stretch = math.log(max(self.factor, 1))
        if self.rope_type == "longrope":
            usual = 1 + stretch / math.log(max(self.original_max_position_embeddings, 2))
            return self.attention_factor**2 if self.attention_factor else usual
        if self.rope_type != "yarn":
            return 1
        growth = 0.1 * stretch
        length = 1 + growth
        if self.mscale and self.mscale_all_dim:
            length = (1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)
        return (self.attention_factor or length) ** 2

    def attention_fields(self, head_dim: int, scale: float, length: float = 1) -> dict[str, Any]:
        """Those of an Attention whose scale is this without RoPE. `length` is a further factor."""
        frequencies, squared = self.frequencies(head_dim), self.attention_scale * length**2
        fields: dict[str, Any] = {"frequencies": frequencies, "attention_scale": squared * scale}
        if 2 * len(frequencies) < head_dim:
            fields |= {"attention_scale": scale, "rotary_scale": squared**0.5}
        if self.rope_type == "longrope":
            fields["long_frequencies"] = self.frequencies(head_dim, long=True)
            fields["original_context"] = self.original_max_position_embeddings
        return fields
