"""The description of a Gated DeltaNet layer: its tensors, its state and its cost."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pinfer_tune.model.blocks import PANEL
from pinfer_tune.system.errors import InputError

_STRIP = 16  # PT_DELTA_COLS
_STATE_VALUE_BYTES = 4


@dataclass(frozen=True)
class DeltaNet:
    """Linear attention: each head remembers a text in one matrix that maps keys to values.

    Queries, keys and values first pass through a short causal convolution. A token then decays the
    matrix, moves its key's value towards its own by some strength, and reads it with its query.
    """

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # of the convolution
    tiled_heads: bool = False  # value heads take the key heads in turn, instead of in groups
    sigmoid_gate: bool = False  # on the output, instead of a SiLU
    kind: Literal["delta_net"] = "delta_net"

    fused: ClassVar[dict[str, tuple[str, ...]]] = {}
    f16_matrices: ClassVar[tuple[str, ...]] = ("linear_strength", "linear_decay")
    kernel_calls: ClassVar[int] = 9

    def __post_init__(self) -> None:
        if min(self.key_heads, self.value_heads) < 1 or self.value_heads % self.key_heads:
            raise InputError(
                f"{self.value_heads} linear value heads cannot share {self.key_heads} key heads"
            )
        sizes = (self.key_dim, self.value_dim, self.taps)
        if min(sizes) < 1 or self.key_dim % PANEL or self.value_dim % _STRIP:
            raise InputError(
                f"linear attention needs keys in multiples of {PANEL} and values in multiples of "
                f"{_STRIP}, not {self.key_dim} and {self.value_dim}"
            )

    @property
    def qkv_rows(self) -> dict[str, int]:
        """The convolution's channels, in their order."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return {"linear_query": keys, "linear_key": keys, "linear_value": values}

    @property
    def channels(self) -> int:
        return sum(self.qkv_rows.values())

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        values = self.value_heads * self.value_dim
        rows = self.qkv_rows | {"linear_gate": values}
        rows |= dict.fromkeys(self.f16_matrices, self.value_heads)
        return {part: (n, hidden) for part, n in rows.items()} | {"linear_out": (hidden, values)}

    def vectors(self, hidden: int) -> dict[str, int]:
        """A head's decay is exp(rate * softplus(linear_decay . input + linear_decay_bias))."""
        return {
            "linear_convolution": self.taps * self.channels,  # [taps, channels], the oldest first
            "linear_rates": self.value_heads,
            "linear_decay_bias": self.value_heads,
            "linear_norm": self.value_dim,
        }

    def can_rewind(self, context: int, reached: int, position: int) -> bool:
        return reached == position

    def state_bytes(self, context: int) -> int:
        memories = self.value_heads * self.key_dim * self.value_dim
        return _STATE_VALUE_BYTES * (memories + (self.taps - 1) * self.channels)

    def grown_bytes(self, context: int, positions: int) -> int:
        return 0

    def state_bytes_read(self, position: int) -> int:
        return self.state_bytes(position)

    def operations(self, position: int) -> int:
        """Each memory decays, is recalled, is corrected, and is recalled again."""
        return 4 * self.value_heads * self.key_dim * self.value_dim
