"""The description of a latent attention layer: its tensors, its state and its cost."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from pinfer_tune.model.attention import CACHED_VALUE_BYTES
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import round_up

LATENT_NORM_EPS = 1e-6  # whatever the model's other norms have


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's attention, whose heads all take their keys and values from one short vector.

    A head's query has a plain part, for that vector, and then a rotary part, for one shared key.
    RoPE turns neighbouring dimensions together.
    """

    heads: int
    rank: int  # the length of the latent vector
    query_rank: int  # queries are compressed too, unless this is 0
    plain_dim: int
    value_dim: int
    frequencies: tuple[float, ...]
    attention_scale: float
    rotary_scale: float = 1.0
    kind: Literal["latent_attention"] = "latent_attention"

    fused: ClassVar[dict[str, tuple[str, ...]]] = {}
    f16_matrices: ClassVar[tuple[str, ...]] = ()
    kernel_calls: ClassVar[int] = 7

    def __post_init__(self) -> None:
        sizes = (self.rank, self.value_dim, self.rotary_dim, self.query_rank or PANEL)
        if min(self.heads, self.plain_dim, *sizes) < 1 or any(size % PANEL for size in sizes):
            raise InputError(
                f"latent attention needs heads, and its ranks, values and rotary part in multiples "
                f"of {PANEL}"
            )

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        """key_up is transposed in each head, so that it takes a query into the latent space."""
        queries = self.heads * (self.plain_dim + self.rotary_dim)
        shapes = {"query": (queries, hidden)}
        if self.query_rank:
            shapes = {
                "query_down": (self.query_rank, hidden),
                "query_up": (queries, self.query_rank),
            }
        return shapes | {
            "latent": (self.rank + self.rotary_dim, hidden),
            "key_up": (self.heads * self.rank, self.plain_dim),
            "value_up": (self.heads * self.value_dim, self.rank),
            "out": (hidden, self.heads * self.value_dim),
        }

    def vectors(self, hidden: int) -> dict[str, int]:
        of_queries = {"query_down_norm": self.query_rank} if self.query_rank else {}
        return of_queries | {"latent_norm": self.rank}

    def can_rewind(self, context: int, reached: int, position: int) -> bool:
        return True

    def state_bytes(self, context: int) -> int:
        return round_up(context, PANEL) * (self.rank + self.rotary_dim) * CACHED_VALUE_BYTES

    def grown_bytes(self, context: int, positions: int) -> int:
        return self.state_bytes(min(positions, context))

    def state_bytes_read(self, position: int) -> int:
        """Each 8 heads go through it twice: for their scores, and for their values."""
        return 2 * round_up(self.heads, 8) // 8 * self.state_bytes(position + 1)

    def operations(self, position: int) -> int:
        return self.heads * (2 * self.rank + self.rotary_dim) * (position + 1)
