"""The description of an attention layer: its tensors, its state and its cost."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pinfer_tune.model.blocks import PANEL
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import round_up

_CACHED_VALUE_BYTES = 2  # f16


@dataclass(frozen=True)
class Attention:
    """Causal attention with rotary positions, whose heads share keys and values in groups."""

    heads: int
    kv_heads: int
    head_dim: int
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's dimensions
    attention_scale: float
    window: int | None = None  # the positions that a token sees, with its own; None is all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None  # an RMS norm on queries and keys
    kind: Literal["attention"] = "attention"

    # The KV cache has an entry for each position, so dropping the last tokens is free.
    can_rewind: ClassVar[bool] = True
    # Matrices that take the same input, and are stored as one where their types agree.
    fused: ClassVar[dict[str, tuple[str, ...]]] = {"qkv": ("query", "key", "value")}
    kernel_calls: ClassVar[int] = 4  # for one step, in the cost model

    def __post_init__(self) -> None:
        if (
            min(self.heads, self.kv_heads, self.head_dim) < 1
            or self.heads % self.kv_heads
            or self.head_dim != 2 * len(self.frequencies)
        ):
            raise InputError(
                f"{self.heads} heads of size {self.head_dim} "
                f"cannot share {self.kv_heads} rotary KV heads"
            )
        if self.window is not None and self.window < 1:
            raise InputError(f"a sliding window cannot be {self.window} tokens long")

    @property
    def qkv_rows(self) -> dict[str, int]:
        keys = self.kv_heads * self.head_dim
        return {"query": self.heads * self.head_dim, "key": keys, "value": keys}

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        """The rows and columns of each."""
        inward = {part: (rows, hidden) for part, rows in self.qkv_rows.items()}
        return inward | {"out": (hidden, self.heads * self.head_dim)}

    def vectors(self, hidden: int) -> dict[str, int]:
        """The length of each bias and norm."""
        rows, vectors = self.qkv_rows, dict[str, int]()
        if self.qkv_bias:
            vectors |= {f"{part}_bias": count for part, count in rows.items()}
        if self.out_bias:
            vectors["out_bias"] = hidden
        for part in ("query", "key") if self.qk_norm else ():
            vectors[f"{part}_norm"] = self.head_dim if self.qk_norm == "head" else rows[part]
        return vectors

    def state_bytes(self, context: int) -> int:
        """What one sequence holds: the KV cache."""
        values = self.kv_heads * round_up(context, PANEL) * round_up(self.head_dim, PANEL)
        return 2 * values * _CACHED_VALUE_BYTES

    def state_bytes_read(self, position: int) -> int:
        """How much of its state a token at this position goes through."""
        return self.state_bytes(min(position + 1, self.window or position + 1))
