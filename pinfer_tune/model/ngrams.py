"""The description of a table of n-gram embeddings, and the rows of it that a token needs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.system.errors import InputError

TABLE = "ngram_table"  # the name of a layer's tensor
_STATE_VALUE_BYTES = 4
_MOST_ROWS = 1 << 40


@dataclass(frozen=True)
class Ngrams:
    """Hashes of the last 2, 3 or more tokens each choose some rows, one for each of their heads.

    Together the rows give a value, and a key for each stream of the residual. A stream gets the
    value as far as it matches its key, and a causal convolution of that too.
    """

    multipliers: tuple[int, ...]  # of the token itself, of the one before it, and so on
    # The rows of each head. The heads of the shortest n-grams come first.
    first_rows: tuple[int, ...]
    row_counts: tuple[int, ...]
    row_length: int
    taps: int  # of the convolution
    boundary_token: int  # an n-gram has this in place of all that came before its last one

    def __post_init__(self) -> None:
        heads, kinds = len(self.row_counts), self.longest - 1
        if min(heads, kinds) < 1 or heads % kinds or len(self.first_rows) != heads:
            raise InputError(f"n-grams of up to {self.longest} tokens cannot share {heads} heads")
        sizes = (*self.row_counts, self.row_length, self.taps)
        if min(sizes) < 1 or min(self.first_rows) < 0 or self.rows > _MOST_ROWS:
            raise InputError("the n-gram table has a head without rows, or outside the table")

    def check(self, vocab: int) -> None:
        if not 0 <= self.boundary_token < vocab:
            raise InputError(f"n-grams end at token {self.boundary_token}, which does not exist")
        if min(self.multipliers) < 0 or max(self.multipliers) * (vocab - 1) >= 1 << 63:
            raise InputError("the multipliers of the n-grams' hashes do not fit 63 bits")

    @property
    def longest(self) -> int:
        """The tokens in the longest n-gram. The convolution's taps are this far apart."""
        return len(self.multipliers)

    @property
    def heads(self) -> int:
        return len(self.row_counts)

    @property
    def rows(self) -> int:
        return max(map(sum, zip(self.first_rows, self.row_counts, strict=True)))

    @property
    def width(self) -> int:
        """Of a token's rows together."""
        return self.heads * self.row_length

    def matrices(self, hidden: int, streams: int) -> dict[str, tuple[int, int]]:
        return {"ngram_key": (streams * hidden, self.width), "ngram_value": (hidden, self.width)}

    def vectors(self, hidden: int, streams: int) -> dict[str, int]:
        norms = ("ngram_key_norm", "ngram_query_norm", "ngram_convolution_norm")
        convolution = {"ngram_convolution": self.taps * streams * hidden}  # the oldest tap first
        return dict.fromkeys(norms, streams * hidden) | convolution

    def state_bytes(self, hidden: int, streams: int) -> int:
        """The inputs that the convolution spans."""
        return _STATE_VALUE_BYTES * ((self.taps - 1) * self.longest + 1) * streams * hidden

    def rows_of(self, earlier: Sequence[int], tokens: Sequence[int]) -> NDArray[np.int64]:
        """[tokens, heads]. `earlier` is the text before them, or at least its last n-gram."""
        before, boundary = self.longest - 1, self.boundary_token
        text = np.array(
            [*([boundary] * before + [*earlier[-before:]])[-before:], *tokens], np.int64
        )
        hashes, has_ended = [text[before:] * self.multipliers[0]], np.zeros(len(tokens), bool)
        for age in range(1, self.longest):
            older = text[before - age : -age]
            has_ended |= older == boundary
            hashes.append(hashes[-1] ^ np.where(has_ended, boundary, older) * self.multipliers[age])
        by_head = np.stack(hashes[1:], axis=1).repeat(self.heads // before, axis=1)
        rows: NDArray[np.int64] = by_head % self.row_counts + self.first_rows
        return rows
