"""One text on its way through an engine, and one step of that."""

from array import array
from collections import abc
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np

from pinfer_tune.hooks.host import MixerStates
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Bytes

Phase = Literal["prefill", "decode"]

# A chat template ends a prompt with a few tokens that the next turn's prompt may not have there,
# such as the opening of the model's thinking. A checkpoint comes this long before the end.
_UNSETTLED_TOKENS = 16


def common_length(first: abc.Sequence[int], second: abc.Sequence[int]) -> int:
    most = min(len(first), len(second))
    differs = np.asarray(first[:most]) != np.asarray(second[:most])
    return int(differs.argmax()) if differs.any() else most


@dataclass(frozen=True)
class History:
    """All that a sequence is, apart from the contents of its states."""

    tokens: abc.Sequence[int]
    reached: int  # the furthest position that has left a mark on the states
    checkpoint: int  # its position, or 0 for none
    checkpoint_reached: int
    prompt_length: int  # of the last prompt

    def reusable(self, prompt: abc.Sequence[int], model: ModelSpec, context: int) -> int:
        """How many of a prompt's tokens `keep_prefix_of` would keep."""
        shared = common_length(self.tokens, prompt)
        if model.can_rewind(context, self.reached, shared):
            return shared
        return self.checkpoint if self.checkpoint <= shared else 0

    def is_continued_by(self, prompt: abc.Sequence[int]) -> bool:
        """Whether a prompt is the same conversation, so that no more than an answer differs."""
        unsettled = min(_UNSETTLED_TOKENS, self.prompt_length // 4)
        settled = min(self.prompt_length - unsettled, len(self.tokens))  # if it was cut short
        return common_length(self.tokens, prompt) >= settled


class Sequence:
    """The tokens that have been read, and all that the mixers remember of them.

    A recurrent state cannot drop its last tokens, and a window's cache can drop only a few. So a
    sequence keeps a checkpoint: a copy of those layers' states at one earlier position.
    """

    def __init__(self, states: MixerStates, model: ModelSpec, context: int) -> None:
        self.states, self._can_rewind = states, partial(model.can_rewind, context)
        self._needs_checkpoint = bool(model.checkpointed_layers(context))
        self._tokens = array("i")
        self._reached = self._checkpoint = self._next_checkpoint = 0  # as in History
        self._checkpoint_reached = self._prompt_length = 0

    @property
    def position(self) -> int:
        return len(self._tokens)

    @property
    def tokens_at_stake(self) -> int:
        """The most that it forgets if a step is abandoned."""
        return self.position if self._needs_checkpoint else 0

    def last_tokens(self, count: int) -> list[int]:
        return self._tokens[max(self.position - count, 0) :].tolist()

    def reset(self) -> None:
        del self._tokens[:]
        self.states.reset()
        self._reached = self._checkpoint = self._next_checkpoint = 0

    @property
    def history(self) -> History:
        """Its tokens are this sequence's own, so it holds only until the sequence changes."""
        marks = self._reached, self._checkpoint, self._checkpoint_reached, self._prompt_length
        return History(self._tokens, *marks)

    def contents(self, *, to_fill: bool = False) -> abc.Iterable[Bytes]:
        """Its states, part by part. With the history, they are a snapshot."""
        return self.states.contents(self.position, checkpoint=self._checkpoint > 0, to_fill=to_fill)

    @property
    def content_bytes(self) -> int:
        return self.states.content_bytes(self.position, checkpoint=self._checkpoint > 0)

    def restore(self, history: History) -> None:
        """The caller makes room first, and afterwards fills its contents."""
        self._tokens, self._reached = array("i", history.tokens), history.reached
        self._checkpoint, self._checkpoint_reached = history.checkpoint, history.checkpoint_reached
        self._prompt_length, self._next_checkpoint = history.prompt_length, 0

    def copy_prefix(self, other: "Sequence", prompt: abc.Sequence[int]) -> None:
        """Becomes what `other` would after `keep_prefix_of`. It needs room for one token more."""
        history = other.history
        shared = common_length(history.tokens, prompt)
        checkpoint = history.checkpoint if history.checkpoint <= shared else 0
        self.restore(replace(history, tokens=history.tokens[: shared + 1], checkpoint=checkpoint))
        sources = other.states.contents(self.position, checkpoint=checkpoint > 0, to_fill=False)
        for view, source in zip(self.contents(to_fill=True), sources, strict=True):
            view[:] = source
        self.keep_prefix_of(prompt)

    def keep_prefix_of(self, prompt: abc.Sequence[int]) -> int:
        """Keeps as much of the start of a prompt as it can, and returns how many tokens that is."""
        shared = common_length(self._tokens, prompt)
        if shared < self.position or len(prompt) != self._prompt_length:
            # The next prompt will probably share as much as this one did: all of a conversation so
            # far, or else a long opening, such as a document before each question.
            is_edit = len(prompt) <= 2 * shared and shared < self._prompt_length - _UNSETTLED_TOKENS
            self._cut_to(shared)
            if self._needs_checkpoint:
                self._next_checkpoint = (shared if is_edit else len(prompt)) - _UNSETTLED_TOKENS
        elif self._needs_checkpoint and not self._next_checkpoint:  # it was restored half read
            self._next_checkpoint = len(prompt) - _UNSETTLED_TOKENS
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

    def tokens_before_checkpoint(self, tokens: int) -> int:
        """Of a step of so many; or 0 if that step is not to save a checkpoint."""
        before = self._next_checkpoint - self.position
        return before if 0 < before <= tokens else 0

    def begin_step(self, tokens: int) -> None:
        if self.tokens_before_checkpoint(tokens):
            self._checkpoint = 0
            self._checkpoint_reached = max(self._reached, self._next_checkpoint)
        self._reached = max(self._reached, self.position + tokens)

    def finish_step(self, tokens: list[int]) -> None:
        if self.tokens_before_checkpoint(len(tokens)):
            self._checkpoint = self._next_checkpoint
        self._tokens.extend(tokens)

    def abandon_step(self) -> None:
        """After a step that failed, some layers have seen its tokens and others have not."""
        self._cut_to(self.position)


@dataclass(frozen=True)
class Step:
    """The tokens that go through the layers together, by the sequence that they continue."""

    parts: abc.Mapping[Sequence, list[int]]
    phase: Phase

    @cached_property
    def tokens(self) -> list[int]:
        return [token for part in self.parts.values() for token in part]

    @cached_property
    def earliest_position(self) -> int:
        return min(sequence.position for sequence in self.parts)
