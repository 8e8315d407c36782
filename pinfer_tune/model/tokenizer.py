"""Text and conversations to tokens, and tokens back to text."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

import tokenizers
from tokenizers.decoders import DecodeStream

from pinfer_tune.model.chat.conversation import Conversation, with_one_system_message
from pinfer_tune.model.chat.encoding import ChatEncoder
from pinfer_tune.model.chat.markers import Markers
from pinfer_tune.model.chat.thinking import thinking_of
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.prompts import Prompt, PromptLimits, TooLongError, check_text
from pinfer_tune.model.token_bytes import TokenBytes
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.native import lib
from pinfer_tune.system.units import MIB

if TYPE_CHECKING:
    from pinfer_tune.model.chat.formats.base import Expected, Format
    from pinfer_tune.model.chat.template import ChatTemplate

_PARTIAL_TOKENS = 8  # more than the bytes of a character
_MARKER_TOKENS = 16  # more than a thinking marker and its white space take


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(path.read_bytes())
    except Exception as error:  # the library raises nothing narrower
        raise InputError(f"cannot read the tokenizer {path}: {error}") from error


class Tokenizer:
    def __init__(self, path: Path, config: TextConfig, vocab: int) -> None:
        self._tokenizer = read_tokenizer_json(path)
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.vocab, self.config = vocab, config
        added = self._tokenizer.get_added_tokens_decoder()
        markers = Markers.of(added, config)
        self.control_tokens, self._unseen = markers.control, markers.unseen
        self._thinking = thinking_of(
            config.chat_template or "", {t.content for t in added.values()}
        )
        self._chat_encoder = ChatEncoder(self._tokenizer, markers, config.chat_template or "")
        self._template: ChatTemplate | None = None
        lib.pt_os_trim()  # parsing leaves more memory free than the tokenizer keeps

    def disable_word_cache(self) -> None:
        """The library caches each word that it has split, which grows to tens of MiB in time."""
        if resize := getattr(self._tokenizer.model, "_resize_cache", None):  # BPE and Unigram
            resize(0)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, the ids begin as the model expects a document to."""
        return self._check_in_vocabulary(
            self._tokenizer.encode(text, add_special_tokens=special).ids
        )

    def encode_prompt(
        self, prompt: Prompt | Conversation, context: int, memory_bytes: int = 32 * MIB
    ) -> list[int]:
        """Encodes a prompt as `generate` does."""
        limits = PromptLimits.generous(context, memory_bytes)
        if self.config.chat_template is None and (isinstance(prompt, Conversation) or prompt.chat):
            raise InputError(
                "this model has no chat template; give `generate` a prompt, and leave out --chat"
            )
        try:
            if isinstance(prompt, Conversation):
                return self.encode_chat(prompt, limits)
            if not prompt.chat:
                return self.encode_text(prompt.text, limits)
            limits.check_size(prompt.text, self._count)
            return self.encode_chat(
                Conversation([{"role": "user", "content": prompt.text}]), limits
            )
        except TooLongError as error:
            raise TooLongError(f"{error}; shorten it, or raise --context") from None

    def encode_text(self, text: str, limits: PromptLimits) -> list[int]:
        """A control token that is spelt out in `text` becomes that token."""
        limits.check_size(text, self._count)
        limits.check_count(ids := self.encode(text))
        return ids

    def encode_chat(self, conversation: Conversation, limits: PromptLimits) -> list[int]:
        """A control token that is spelt out in a message stays text."""
        template = self.template(limits.memory_bytes)
        has_later = any(message["role"] == "system" for message in conversation.messages[1:])
        if has_later and not template.takes_later_system_messages(limits):
            conversation = replace(
                conversation, messages=with_one_system_message(conversation.messages)
            )

        def render(given: Conversation) -> str:
            text = template.render(given := self.chat_format.adapt(given), limits)
            is_open = self._thinking and text.rstrip().endswith(self._thinking.opener)
            if self._thinking and is_open and given.variables.get("enable_thinking") is False:
                text += f"{self._thinking.closer}\n\n"  # its template has no such switch
            check_text(text := text + given.opening)
            return text

        check_size = partial(limits.check_size, count_tokens=self._count)
        limits.check_count(ids := self._chat_encoder.encode(conversation, render, check_size))
        return self._check_in_vocabulary(ids)

    @cached_property
    def chat_format(self) -> "Format":
        from pinfer_tune.model.chat.formats import format_of  # most processes need none

        return format_of(self.config.chat_template or "")

    @cached_property
    def token_bytes(self) -> TokenBytes:
        return TokenBytes(self._tokenizer)

    def expected_after(self, prompt: Sequence[int]) -> "Expected":
        """Whether the answer may begin with thinking, or already has."""
        from pinfer_tune.model.chat.formats.base import Expected

        ending = self.decode(list(prompt[-_MARKER_TOKENS:])).rstrip()
        if not self._thinking or ending.endswith(self._thinking.closer):
            return Expected()
        return Expected(self._thinking, is_thinking=ending.endswith(self._thinking.opener))

    def template(self, memory_bytes: int) -> "ChatTemplate":
        """The first call compiles the chat template, in at most `memory_bytes`."""
        from pinfer_tune.model.chat.template import ChatTemplate  # most processes need no Jinja

        self._template = self._template or ChatTemplate(self.config, memory_bytes)
        return self._template

    def _count(self, text: str) -> int:
        return len(self._tokenizer.encode(text, add_special_tokens=False))

    def _check_in_vocabulary(self, ids: list[int]) -> list[int]:
        if ids and max(ids) >= self.vocab:
            raise InputError(
                f"the tokenizer gives token {max(ids)}, but the model has only {self.vocab}"
            )
        return ids

    def streamer(self, before: Sequence[int], shown: str = "") -> Callable[[int], str]:
        """The text that each token adds after `before`; none while a character is partial.

        A control token adds none either, unless it marks the model's thinking or `shown` has it.
        """
        unseen = self._unseen
        if shown:
            unseen -= {token for text, token in self.control_tokens.items() if text in shown}
        stream = self._stream_after([token for token in before if token not in unseen])
        pending: list[int] = []

        def text_of(token: int) -> str:
            nonlocal stream
            if token in unseen:
                return ""
            pending.append(token)
            try:
                text: str = stream.step(self._tokenizer, token) or ""
            except Exception:  # the library raises nothing narrower
                # Byte fallback spoils a whole run of bytes for one bad one, even those given out.
                text, stream = self.decode(pending), self._stream_after([token])
            if text:
                pending.clear()
            return text

        return text_of

    def _stream_after(self, ids: Sequence[int]) -> DecodeStream:
        return DecodeStream(ids=self._whole_characters(ids), skip_special_tokens=False)

    def decode(self, ids: list[int]) -> str:
        """With every control token."""
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _whole_characters(self, ids: Sequence[int]) -> list[int]:
        """A stream that starts after what looks like a partial character repeats all before it."""
        for end in range(len(ids), max(len(ids) - _PARTIAL_TOKENS, 0), -1):
            if not self.decode(kept := list(ids[:end])).endswith("\ufffd"):
                return kept
        return []
