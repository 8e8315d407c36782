"""One text on its way through an engine, and one step of that."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

from pinfer_tune.hooks.host import MixerStates
from pinfer_tune.model.spec import ModelSpec

Phase = Literal["prefill", "decode"]

# A chat template ends a prompt with a few tokens that the next turn's prompt may not have there,
# such as the opening of the model's thinking. A checkpoint comes this long before the end.
_UNSETTLED_TOKENS = 16


@dataclass(frozen=True)
class Snapshot:
    """It can be restored any number of times, into any sequence of the same engine."""

    tokens: tuple[int, ...]
    states: object
    reached: int


class Sequence:
    """The tokens that have been read, and all that the mixers remember of them.

    A recurrent state cannot drop its last tokens, and a window's cache can drop only a few. So a
    sequence keeps a checkpoint: a copy of those layers' states at one earlier position.
    """

    def __init__(self, states: MixerStates, model: ModelSpec, context: int) -> None:
        self.states, self._can_rewind = states, partial(model.can_rewind, context)
        self._needs_checkpoint = bool(model.checkpointed_layers(context))
        self._tokens: list[int] = []
        self._reached = 0  # the furthest position that has left a mark on the states
        self._checkpoint = self._next_checkpoint = 0  # positions, or 0 for none
        self._checkpoint_reached = self._prompt_length = 0

    @property
    def position(self) -> int:
        return len(self._tokens)

    @property
    def tokens_at_stake(self) -> int:
        """The most that it forgets if a step is abandoned."""
        return self.position if self._needs_checkpoint else 0

    def last_tokens(self, count: int) -> list[int]:
        return self._tokens[max(self.position - count, 0) :]

    def reset(self) -> None:
        self._tokens.clear()
        self.states.reset()
        self._reached = self._checkpoint = self._next_checkpoint = 0

    def snapshot(self) -> Snapshot:
        return Snapshot(tuple(self._tokens), self.states.snapshot(self.position), self._reached)

    def restore(self, snapshot: Snapshot) -> None:
        self.states.restore(snapshot.states, len(snapshot.tokens))
        self._tokens, self._reached = list(snapshot.tokens), snapshot.reached
        self._checkpoint = self._next_checkpoint = 0

    def keep_prefix_of(self, prompt: list[int]) -> int:
        """Keeps as much of the start of a prompt as it can, and returns how many tokens that is."""
        most = min(self.position, len(prompt))
        shared = next((i for i in range(most) if self._tokens[i] != prompt[i]), most)
        if shared < self.position or len(prompt) != self._prompt_length:
            # The next prompt will probably share as much as this one did: all of a conversation so
            # far, or else a long opening, such as a document before each question.
            is_edit = len(prompt) <= 2 * shared and shared < self._prompt_length - _UNSETTLED_TOKENS
            self._cut_to(shared)
            if self._needs_checkpoint:
                self._next_checkpoint = (shared if is_edit else len(prompt)) - _UNSETTLED_TOKENS
        self._prompt_length = len(prompt)
        return self.position

    def _cut_to(self, position: int) -> None:
        """Or to the nearest earlier position that the states allow."""
        if position < self._checkpoint:
            self._checkpoint = 0
        if position and self._can_rewind(self._reached, position):
            del self._tokens[position:]
        elif self._checkpoint:
            self.states.restore_checkpoint()
            del self._tokens[self._checkpoint :]
            self._reached = self._checkpoint_reached
        else:
            self.reset()

    def begin_step(self, tokens: int) -> int | None:
        """Returns how many of its tokens come before a new checkpoint, if it is to save one."""
        before, reached = self._next_checkpoint - self.position, self._reached
        self._reached = max(reached, self.position + tokens)
        if not 0 < before <= tokens:
            return None
        self._checkpoint, self._checkpoint_reached = 0, max(reached, self._next_checkpoint)
        return before

    def finish_step(self, tokens: list[int]) -> None:
        if 0 < self._next_checkpoint - self.position <= len(tokens):
            self._checkpoint = self._next_checkpoint
        self._tokens += tokens

    def abandon_step(self) -> None:
        """After a step that failed, some layers have seen its tokens and others have not."""
        self._cut_to(self.position)


class Step(NamedTuple):
    """The tokens that go through the layers together."""

    sequence: Sequence
    tokens: list[int]
    phase: Phase
