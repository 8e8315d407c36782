"""A prompt, and the limits within which it is turned into tokens."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import KIB, MIB, format_size

TOKENISING_BYTES_PER_BYTE = 256  # up to 200 was measured, on long runs of white space
LEAST_MEMORY_BYTES = 2 * MIB  # an ordinary template needs this, however short the context is

_ADDED_TOKENS = 4  # such as the one that begins a document
_PIECE_CHARACTERS = 1024
_TOKENS_PER_CUT = 16  # generous: cutting a word in two adds only a few


class TooLongError(InputError):
    """The prompt does not fit the context."""


class NoRoomError(InputError):
    """With more memory, the prompt might be read."""


def check_text(text: str) -> None:
    """It makes no copy, since the text may be huge."""
    if not text:
        raise InputError("the prompt is empty")
    if surrogate := re.search("[\ud800-\udfff]", text):
        raise InputError(f"the prompt is not valid UTF-8 (see character {surrogate.start()})")


@dataclass(frozen=True)
class Prompt:
    text: str
    chat: bool = False  # a user's turn, for the model's chat template

    def __post_init__(self) -> None:
        check_text(self.text)

    def surely_fits(self, context: int) -> bool:
        """Known without a tokenizer, since no token is shorter than a byte."""
        return not self.chat and len(self.text[:context].encode()) + _ADDED_TOKENS <= context


@dataclass(frozen=True)
class PromptLimits:
    context: int
    max_bytes: int  # of UTF-8
    memory_bytes: int  # for compiling the template, for rendering it, and for tokenising, in turn

    @classmethod
    def generous(cls, context: int, memory_bytes: int) -> "PromptLimits":
        """English has about 4 bytes to a token, and a run of spaces or dashes up to about 64."""
        return cls(context, KIB + 128 * context, max(memory_bytes, LEAST_MEMORY_BYTES))

    def check_size(self, text: str, count_tokens: Callable[[str], int]) -> None:
        """Tokenising takes hundreds of bytes a token, so a long text is first counted in pieces."""
        size = len(text[: self.max_bytes + 1].encode())
        if size > self.max_bytes:
            raise self._too_long(f"over {self.max_bytes} bytes, too many for")
        count = 0
        for start in range(0, len(text) if size > self.context else 0, _PIECE_CHARACTERS):
            count += count_tokens(text[start : start + _PIECE_CHARACTERS]) - _TOKENS_PER_CUT
            if count > self.context and len(text) > _PIECE_CHARACTERS:
                raise self._too_long(f"at least {count} tokens, more than")
        if (needed := size * TOKENISING_BYTES_PER_BYTE) > self.memory_bytes:
            raise NoRoomError(
                f"tokenising a prompt of {size} bytes can take {format_size(needed)}, "
                f"and the memory budget leaves {format_size(self.memory_bytes)}"
            )

    def check_count(self, ids: Sequence[int]) -> None:
        if not ids:
            raise InputError("the prompt has no tokens")
        if len(ids) > self.context:
            raise self._too_long(f"{len(ids)} tokens, more than")

    def _too_long(self, comparison: str) -> TooLongError:
        return TooLongError(f"the prompt has {comparison} the context of {self.context} tokens")
