"""Text to tokens and back, and the model's chat template."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import tokenizers
from tokenizers.decoders import DecodeStream

from pinfer_tune.errors import InputError
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.store import TOKENIZER, Store
from pinfer_tune.native import lib

if TYPE_CHECKING:
    from jinja2 import Template

_ADDED_TOKENS = 4  # such as the one that begins a document
_PARTIAL_TOKENS = 8  # more than the bytes of a character


@dataclass(frozen=True)
class Prompt:
    text: str
    chat: bool = False  # a user's turn, for the model's chat template

    def __post_init__(self) -> None:
        if not self.text:
            raise InputError("the prompt is empty")
        try:
            self.text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"the prompt is not valid UTF-8 (see character {error.start})"
            ) from error

    def surely_fits(self, context: int) -> bool:
        """Known without a tokenizer, since no token is shorter than a byte."""
        return not self.chat and len(self.text.encode()) + _ADDED_TOKENS <= context


class Tokenizer:
    def __init__(self, path: Path, config: TextConfig, vocab: int) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_buffer(path.read_bytes())
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"cannot read the tokenizer {path}: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._vocab = vocab
        self.config = config
        lib.pt_os_trim()  # parsing leaves more memory free than the tokenizer keeps

    @classmethod
    def of(cls, store: Store) -> Self:
        if not store.architecture.transformer:
            raise InputError("a replay has FFN layers only, so it cannot read or write text")
        return cls(
            store.folder / TOKENIZER, store.manifest.text, store.architecture.transformer.vocab
        )

    def keep_no_words(self) -> None:
        """The library caches each word that it has split, which grows to tens of MiB in time."""
        if resize := getattr(self._tokenizer.model, "_resize_cache", None):  # BPE and Unigram
            resize(0)

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, the ids begin as the model expects a document to."""
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=special).ids
        if ids and max(ids) >= self._vocab:
            raise InputError(
                f"the tokenizer gives token {max(ids)}, but the model has only {self._vocab}"
            )
        return ids

    def encode_prompt(self, prompt: Prompt, context: int) -> list[int]:
        if not prompt.chat:
            ids = self.encode(prompt.text)
        elif self.config.chat_template is None:
            raise InputError("this model has no chat template; leave out --chat")
        else:
            ids = self.encode(render_chat(self.config, prompt.text), special=False)
        if not ids:
            raise InputError("the model's tokenizer finds no tokens in the prompt")
        if len(ids) > context:
            raise InputError(
                f"the prompt has {len(ids)} tokens, more than the context of {context}; "
                "shorten it, or raise --context"
            )
        return ids

    def streamer(self, before: Sequence[int]) -> Callable[[int], str]:
        """The text that each token adds after `before`; none while a character is partial."""
        stream = self._stream_after(before)
        unsaid: list[int] = []

        def text_of(token: int) -> str:
            nonlocal stream
            unsaid.append(token)
            try:
                text: str = stream.step(self._tokenizer, token) or ""
            except Exception:  # the library raises nothing narrower
                # Byte fallback spoils a whole run of bytes for one bad one, even those given out.
                text, stream = self._tokenizer.decode(unsaid), self._stream_after([token])
            if text:
                unsaid.clear()
            return text

        return text_of

    def _stream_after(self, ids: Sequence[int]) -> DecodeStream:
        return DecodeStream(ids=self._whole_characters(ids), skip_special_tokens=True)

    def _whole_characters(self, ids: Sequence[int]) -> list[int]:
        """A stream that starts after what looks like a partial character repeats all before it."""
        for end in range(len(ids), max(len(ids) - _PARTIAL_TOKENS, 0), -1):
            if not self._tokenizer.decode(kept := list(ids[:end])).endswith("\ufffd"):
                return kept
        return []


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, **options: Any) -> str:
    return json.dumps(value, **{"ensure_ascii": False, **options})


@lru_cache(maxsize=1)
def _compiled(template: str) -> "Template":
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # The template comes with the checkpoint, so it runs in a sandbox.
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes for HTML
    return environment.from_string(template)


def render_chat(config: TextConfig, message: str) -> str:
    return render_messages(config, [{"role": "user", "content": message}])


def render_messages(config: TextConfig, messages: Sequence[Mapping[str, str]]) -> str:
    """The conversation, up to where the model's next turn begins."""
    try:
        return _compiled(config.chat_template or "").render(
            config.special_tokens,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_refuse,
            strftime_now=datetime.now().strftime,
        )
    except Exception as error:  # a template can raise anything
        raise InputError(f"the model's chat template failed: {error}") from error
