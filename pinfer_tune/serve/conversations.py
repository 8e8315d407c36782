"""The sequences that the server holds, running or idle, and the memory that they share.

They have the plan's full context between them, and whatever the budget has spare. Running ones may
also borrow half of the cache of clusters. Idle ones that do not fit are parked on disk.
"""

from collections import abc
from functools import cache

import numpy as np

from pinfer_tune.engine.clusters import Ints
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.sequence import History, Sequence, common_length
from pinfer_tune.serve.limits import MAX_IDLE_CONVERSATIONS
from pinfer_tune.serve.parking import Parked, Parking

# Where a model streams, an idle conversation keeps clusters out of the cache. So together they get
# one such part of the memory that the cache could have.
_IDLE_PART = 8
_LEAST_PARKED_TOKENS = 32  # fewer are read again about as quickly
_WORTHWHILE_PART = 32  # a file is read only if it spares one such part of its tokens


def _on_host(size_bytes: int) -> Ints:
    return np.array([size_bytes, 0])


class Conversations:
    """Only the engine's thread may use it. A size has the bytes on the host and on a device."""

    def __init__(self, engine: Engine, parking: Parking, spare_bytes: int) -> None:
        self._engine, self._parking, self._spare_bytes = engine, parking, spare_bytes
        lending = engine.lending
        self._model = lending.memory.model_for(engine.ffn.params)
        self._state_sizes, spare = cache(lending.state_sizes), _on_host(spare_bytes)
        self._own_bytes = self._size(engine.context) + spare
        self._most_bytes = lending.most_state_sizes(spare_bytes)
        lent = self._size(engine.context) + lending.cache_sizes
        has_cache = lending.cache_sizes > 0
        self._idle_bytes = np.where(has_cache, spare + lent // _IDLE_PART, self._own_bytes)
        self._own_bytes[1] = max(self._own_bytes[1], self._idle_bytes[1])
        self._owners: dict[Sequence, bytes] = {}  # the least recently used first
        self._running: dict[Sequence, int] = {}  # with the length that each has room for
        self._aside_bytes = 0
        engine.drop(engine.sequence)
        engine.set_aside(-spare_bytes)

    def _size(self, tokens: int) -> Ints:
        return self._state_sizes(self._engine.lending.positions(tokens))

    @property
    def room_bytes(self) -> int:
        """The most that can be set aside, so that one sequence can still fill the context."""
        return int((self._most_bytes - self._size(self._engine.context))[0])

    @property
    def most_running(self) -> int:
        """Of short texts."""
        return self._engine.lending.most_sequences(1, self._spare_bytes)

    @property
    def _busy_bytes(self) -> Ints:
        return sum(map(self._size, self._running.values()), _on_host(self._aside_bytes))

    def _fits(self, more_bytes: Ints | int) -> bool:
        return bool(np.all(self._busy_bytes + more_bytes <= self._most_bytes))

    def set_aside(self, size_bytes: int) -> bool:
        """For other use, in all. It fails if the running sequences need that memory."""
        if not self._fits(_on_host(size_bytes - self._aside_bytes)):
            return False
        before, self._aside_bytes = self._aside_bytes, size_bytes
        if size_bytes > before:
            self._evict()
        self._engine.set_aside(size_bytes - self._spare_bytes)
        return True

    def grow(self, lengths: abc.Mapping[Sequence, int]) -> bool:
        """Finds room for running sequences at these lengths, if there is any."""
        more = sum(self._size(n) - self._size(self._running[one]) for one, n in lengths.items())
        if not self._fits(more):
            return False
        self._running.update(lengths)
        if np.any(more):
            self._evict()
        return True

    def open(
        self, owner: bytes, prefix: abc.Sequence[int], length: int, *, reuse: bool
    ) -> Sequence | None:
        """A running sequence with room for `length` tokens, which holds what it can of `prefix`.

        None if the running ones leave no room.
        """
        if not self._fits(self._size(length)):
            return None
        sequence = self._reused(owner, prefix, length) if reuse else self._new(0, length)
        sequence.keep_prefix_of(prefix)
        self._engine.make_room(sequence.position, sequence)
        self._owners[sequence], self._running[sequence] = owner, length
        self._evict()
        return sequence

    def _reused(self, owner: bytes, prefix: abc.Sequence[int], length: int) -> Sequence:
        own = [one for one, other in self._owners.items() if other == owner and one.position]
        source = max(own, key=lambda one: self._worth(one.history, prefix), default=None)
        at_hand = self._worth(source.history, prefix)[0] if source else 0
        if parked := self._from_disk(owner, prefix, length, at_hand):
            return parked
        source = source if source in self._owners else None  # it may have made way for a bad file
        return self._from_memory(source, prefix, length)

    def _worth(self, history: History, prefix: abc.Sequence[int]) -> tuple[int, bool, int]:
        """The tokens that it spares come first."""
        reusable = history.reusable(prefix, self._model, self._engine.context)
        return reusable, history.is_continued_by(prefix), common_length(history.tokens, prefix)

    def _new(self, tokens: int, length: int, source: Sequence | None = None) -> Sequence:
        self._evict(self._size(max(tokens, length)), keep=source)
        sequence = self._engine.new_sequence()
        self._engine.make_room(tokens, sequence)
        return sequence

    def _from_memory(
        self, source: Sequence | None, prefix: abc.Sequence[int], length: int
    ) -> Sequence:
        """Another conversation that only begins alike is copied, and not cut short."""
        if not (source and (shared := common_length(source.history.tokens, prefix))):
            return self._new(0, length)
        if source not in self._running:
            if source.history.is_continued_by(prefix):
                return source
            if not self._fits(self._size(length) + self._size(source.position)):
                self._park(source)
                return source
        sequence = self._new(shared + 1, length, source)
        sequence.copy_prefix(source, prefix)
        return sequence

    def _from_disk(
        self, owner: bytes, prefix: abc.Sequence[int], length: int, at_hand: int
    ) -> Sequence | None:
        best: tuple[tuple[int, bool, int], Parked, int] | None = None
        for parked, history in self._parking.histories(owner) if prefix else ():
            worth, tokens = self._worth(history, prefix), len(history.tokens)
            is_useful = worth[0] - at_hand > tokens // _WORTHWHILE_PART
            if is_useful and self._fits(self._size(tokens)) and (not best or worth >= best[0]):
                best = worth, parked, tokens
        if not best:
            return None
        (_, is_continued, _), parked, tokens = best
        with self._parking.sparing(parked):  # while idle ones are parked to make room
            sequence = self._new(tokens, length)
        if not self._parking.restore(parked, sequence):
            self._engine.drop(sequence)
            return None
        if is_continued:
            self._parking.remove(parked)
        return sequence

    def close(self, sequence: Sequence, *, keep: bool) -> None:
        """It stays in memory until another needs the room."""
        del self._running[sequence]
        owner = self._owners.pop(sequence)
        if keep and sequence.position:
            self._owners[sequence] = owner
            self._engine.make_room(sequence.position, sequence)  # an abandoned step took more
        else:
            self._engine.drop(sequence)

    def _park(self, sequence: Sequence) -> bool:
        """Returns whether it can now leave the memory without much loss."""
        is_short = sequence.position < _LEAST_PARKED_TOKENS
        return is_short or self._parking.park(self._owners[sequence], sequence)

    def _evict(self, more_bytes: Ints | int = 0, keep: Sequence | None = None) -> None:
        """One that the disk cannot take stays, for as long as its memory is not needed."""
        idle = [one for one in self._owners if one not in self._running]
        count, size = len(idle), sum(self._size(one.position) for one in idle)
        room = self._own_bytes - self._busy_bytes - more_bytes
        for sequence in (one for one in idle if one is not keep):
            must_go = np.any(size > room) or count > MAX_IDLE_CONVERSATIONS
            if (must_go or np.any(size > self._idle_bytes)) and (self._park(sequence) or must_go):
                count, size = count - 1, size - self._size(sequence.position)
                del self._owners[sequence]
                self._engine.drop(sequence)

    def save(self) -> None:
        """For the next start, if files are kept."""
        for sequence in self._owners if self._parking.keeps else ():
            self._park(sequence)
