"""The description of an attention layer: its tensors, its state and its cost."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from pinfer_tune.model.indexer import Indexer
from pinfer_tune.model.weight_types import WEIGHT_TYPES
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import round_up

KvType = Literal["f16", "q8_0"]

CACHED_VALUE_BYTES = 2  # f16
# The KV cache is made of blocks of so many positions, and a head is padded to a multiple of as many
# dimensions. It takes memory a span at a time. See csrc/mixers/kv_cache.h.
KV_BLOCK, KV_SPAN = 32, 256
_MOST_POSITIONS = 1 << 62
_SPARE_SLOTS = 16  # in a window's cache, at least: so many tokens of a prompt attend together


@dataclass(frozen=True)
class Attention:
    """Causal attention with rotary positions, whose heads share keys and values in groups."""

    heads: int
    kv_heads: int
    head_dim: int
    # Radians per position, for each pair of dimensions that turns. Those come first in a head.
    frequencies: tuple[float, ...]
    attention_scale: float
    window: int | None = None  # the positions that a token sees, with its own; None is all
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm: Literal["head", "whole"] | None = None  # an RMS norm on queries and keys
    kind: Literal["attention"] = "attention"
    rotary_scale: float = 1.0  # of the dimensions that turn, in queries and in keys
    original_context: int = 0  # the length of the first training, for the next two
    long_frequencies: tuple[float, ...] = ()  # used instead, where the context is longer than that
    query_growth: float = 0.0  # queries grow by this times log(1 + position // original_context)
    output_gate: bool = False  # a sigmoid of the input scales each value that a head gathers
    sinks: bool = False  # each head's softmax has one more logit, which gathers nothing
    value_norm: bool = False  # an RMS norm without weights, on each head's values
    keys_as_values: bool = False  # both come from one matrix
    indexer: Indexer | None = None
    kv_type: Annotated[KvType, Field(exclude=True)] = "f16"  # a knob sets it, so no store has it

    # Too small and sensitive to be worth quantising.
    f16_matrices: ClassVar[tuple[str, ...]] = ("index_query", "index_key")

    def __post_init__(self) -> None:
        if (
            min(self.heads, self.kv_heads, self.head_dim) < 1
            or self.heads % self.kv_heads
            or self.head_dim % 2
            or self.head_dim < 2 * len(self.frequencies)
            or len(self.long_frequencies) not in (0, len(self.frequencies))
        ):
            raise InputError(
                f"{self.heads} heads of size {self.head_dim} "
                f"cannot share {self.kv_heads} rotary KV heads"
            )
        if self.window is not None and not 0 < self.window <= _MOST_POSITIONS:
            raise InputError(f"a sliding window cannot be {self.window} tokens long")
        if not bool(self.query_growth) <= self.original_context <= _MOST_POSITIONS:
            raise InputError(f"the original context cannot be {self.original_context} tokens long")
        if self.indexer and (self.window or self.sinks):
            raise InputError("an indexer is not supported with a sliding window, or with sinks")
        if self.indexer and self.indexer.head_dim < 2 * len(self.frequencies):
            raise InputError("the dimensions that RoPE turns do not fit the indexer's heads")

    def frequencies_for(self, context: int) -> tuple[float, ...]:
        is_long = self.long_frequencies and context > self.original_context
        return self.long_frequencies if is_long else self.frequencies

    @property
    def qkv_rows(self) -> dict[str, int]:
        keys = self.kv_heads * self.head_dim
        rows = {"query": self.heads * self.head_dim, "key": keys}
        return rows if self.keys_as_values else rows | {"value": keys}

    @property
    def fused(self) -> dict[str, tuple[str, ...]]:
        """Matrices that take the same input, and are stored as one where their types agree."""
        return {"qkv": tuple(self.qkv_rows)}

    @property
    def kernel_calls(self) -> int:
        """For one step, in the cost model."""
        return 4 + self.output_gate + 2 * bool(self.indexer)

    def _inward_rows(self) -> dict[str, int]:
        rows = self.qkv_rows
        return rows | {"output_gate": rows["query"]} if self.output_gate else rows

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        """The rows and columns of each."""
        inward = {part: (rows, hidden) for part, rows in self._inward_rows().items()}
        inward |= self.indexer.matrices(hidden) if self.indexer else {}
        return inward | {"out": (hidden, self.heads * self.head_dim)}

    def vectors(self, hidden: int) -> dict[str, int]:
        """The length of each bias and norm."""
        rows, vectors = self._inward_rows(), dict[str, int]()
        if self.qkv_bias:
            vectors |= {f"{part}_bias": count for part, count in rows.items()}
        if self.out_bias:
            vectors["out_bias"] = hidden
        for part in ("query", "key") if self.qk_norm else ():
            vectors[f"{part}_norm"] = self.head_dim if self.qk_norm == "head" else rows[part]
        if self.sinks:
            vectors["sinks"] = self.heads
        return vectors | (self.indexer.vectors() if self.indexer else {})

    def slots(self, context: int) -> int:
        """The positions that the KV cache holds. Under a window, new ones replace the oldest."""
        return round_up(min(context, (self.window or context) + _SPARE_SLOTS), KV_BLOCK)

    def can_rewind(self, context: int, reached: int, position: int) -> bool:
        """Whether a state that has reached one position can go on from an earlier one."""
        slots = self.slots(context)
        return reached <= slots or reached - position <= slots - (self.window or 0)

    def kv_bytes(self, context: int) -> int:
        blocks = self.kv_heads * self.slots(context) * round_up(self.head_dim, KV_BLOCK) // KV_BLOCK
        return 2 * blocks * WEIGHT_TYPES[self.kv_type].block_bytes

    def grown_bytes(self, context: int, positions: int) -> int:
        """The start of its state that so many positions fill, of the part that grows with a text.

        A ring soon fills, and is copied whole for a checkpoint, so it does not count as growing.
        """
        if self.slots(context) < context:
            return 0
        return self.kv_bytes(min(round_up(positions, KV_SPAN), context))

    def state_bytes(self, context: int) -> int:
        """What one sequence holds: the KV cache, and any indexer's keys."""
        index_values = self.indexer.state_values(self.slots(context)) if self.indexer else 0
        return self.kv_bytes(context) + index_values * CACHED_VALUE_BYTES

    def state_bytes_read(self, position: int) -> int:
        """How much of its state a token at this position goes through."""
        end, indexer = position + 1, self.indexer
        if indexer and end > indexer.most_seen:
            return self.kv_bytes(indexer.most_seen) + indexer.block_values(end) * CACHED_VALUE_BYTES
        return self.kv_bytes(min(end, self.window or end))

    def operations(self, position: int) -> int:
        """The multiply-adds of a token at this position with its state."""
        most = self.indexer.most_seen if self.indexer else self.window or position + 1
        return 2 * self.heads * self.head_dim * min(position + 1, most)
