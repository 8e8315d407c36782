"""One text on its way through an engine, and one step of that."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pinfer_tune.hooks.host import MixerStates

Phase = Literal["prefill", "decode"]


@dataclass(frozen=True)
class Snapshot:
    """It can be restored any number of times, into any sequence of the same engine."""

    tokens: tuple[int, ...]
    states: object


class Sequence:
    """The tokens that have been read, and all that the mixers remember of them."""

    def __init__(self, states: MixerStates, *, can_rewind: bool) -> None:
        self.states, self._can_rewind = states, can_rewind
        self._tokens: list[int] = []

    @property
    def position(self) -> int:
        return len(self._tokens)

    def reset(self) -> None:
        self._tokens.clear()
        self.states.reset()

    def snapshot(self) -> Snapshot:
        return Snapshot(tuple(self._tokens), self.states.snapshot(self.position))

    def restore(self, snapshot: Snapshot) -> None:
        self.states.restore(snapshot.states, len(snapshot.tokens))
        self._tokens = list(snapshot.tokens)

    def keep_prefix_of(self, tokens: list[int]) -> int:
        """Keeps as much of the start of these tokens as it can, and returns how many that is.

        A recurrent state cannot be cut back, so it is kept whole or not at all.
        """
        most = min(self.position, len(tokens))
        shared = next((i for i in range(most) if self._tokens[i] != tokens[i]), most)
        if shared < self.position and not self._can_rewind:
            self.reset()
        del self._tokens[shared:]
        return self.position

    def finish_step(self, tokens: list[int]) -> None:
        self._tokens += tokens

    def abandon_step(self) -> None:
        """After a step that failed, some layers have seen its tokens and others have not."""
        if not self._can_rewind:
            self.reset()


class Step(NamedTuple):
    """The tokens that go through the layers together."""

    sequence: Sequence
    tokens: list[int]
    phase: Phase
