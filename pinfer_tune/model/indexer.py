"""The description of an indexer, which keeps attention's cost from growing with the text."""

from dataclasses import dataclass

from pinfer_tune.model.blocks import PANEL
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import round_up


@dataclass(frozen=True)
class Indexer:
    """A few small queries score each whole block of positions, by the mean of its keys.

    A token attends to the best blocks, and to the unfinished one that it lies in.
    """

    heads: int
    head_dim: int
    block: int  # positions
    budget: int  # the positions in the chosen blocks

    def __post_init__(self) -> None:
        if min(self.heads, self.head_dim) < 1 or self.head_dim % PANEL:
            raise InputError(
                f"an indexer needs heads in multiples of {PANEL}, not of size {self.head_dim}"
            )
        if min(self.block, self.budget) < 1 or self.budget % self.block:
            raise InputError(
                f"an indexer's budget of {self.budget} tokens is not whole blocks of {self.block}"
            )

    @property
    def most_seen(self) -> int:
        """The positions that one token attends to. In a text of this length, it sees them all."""
        return self.budget + self.block - 1

    def matrices(self, hidden: int) -> dict[str, tuple[int, int]]:
        queries = self.heads * self.head_dim
        return {"index_query": (queries, hidden), "index_key": (self.head_dim, hidden)}

    def vectors(self) -> dict[str, int]:
        return dict.fromkeys(("index_query_norm", "index_key_norm"), self.head_dim)

    def block_values(self, positions: int) -> int:
        """In the keys of the whole blocks among so many positions."""
        return round_up(positions // self.block, PANEL) * self.head_dim

    def state_values(self, slots: int) -> int:
        """The blocks' keys, and each position's own."""
        return self.block_values(slots) + slots * self.head_dim
