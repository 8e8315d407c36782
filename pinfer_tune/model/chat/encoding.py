"""Tokenises a conversation so that only the template can write a control token.

A template may trim, split and join what it is given, so it is not enough to look for control
tokens in the messages. Instead, the characters that could begin or end one are swapped for
stand-ins while the template runs. Whatever control tokens come out are then the template's own.
"""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial

import tokenizers

from pinfer_tune.model.chat.channels import as_the_template_takes_it
from pinfer_tune.model.chat.conversation import Conversation
from pinfer_tune.model.chat.markers import Markers
from pinfer_tune.system.errors import InputError

# Rare ideographs: printable, no white space, and without case, so a template leaves them alone.
_FIRST_STAND_IN = 0x20000
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[[^\[\]\s]{1,40}\]")
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern for any of the texts. Like a tokenizer, it prefers the longest match."""
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _unused_characters(texts: Iterable[str]) -> Iterator[str]:
    used = {found[0] for text in texts for found in re.finditer("[\U00020000-\U0010ffff]", text)}
    yield from (c for c in map(chr, range(_FIRST_STAND_IN, sys.maxunicode)) if c not in used)
    raise InputError("the messages use every rare character of Unicode")


class _StandIns:
    def __init__(self, unused: Iterator[str]) -> None:
        self._unused = unused
        self._chosen: dict[str, str] = {}

    def of(self, character: str) -> str:
        if character not in self._chosen:
            self._chosen[character] = next(self._unused)
        return self._chosen[character]

    def restore(self, text: str) -> str:
        for character, stand_in in self._chosen.items():
            text = text.replace(stand_in, character)
            text = text.replace(json.dumps(stand_in)[1:-1], json.dumps(character)[1:-1])
        return text


class ChatEncoder:
    def __init__(self, tokenizer: tokenizers.Tokenizer, markers: Markers, template: str) -> None:
        self._tokenizer, self._markers, self._template = tokenizer, markers, template
        self._control_ids = frozenset(markers.control.values())
        self._all_controls = "\n".join(markers.control)
        self._first_characters = {text[0] for text in markers.control}
        visible = [text.strip() for text in markers.control if not text.isspace()]
        self._edge_characters = {text[0] for text in visible} | {text[-1] for text in visible}

    @cached_property
    def _plain_tags(self) -> set[str]:
        """Tags that are not tokens, such as </think>. The template may search messages for them."""
        return {
            tag
            for tag in set(_TAG.findall(self._template))
            if tag not in self._all_controls and not self._controls_in(tag)
        }

    def encode(
        self,
        conversation: Conversation,
        render: Callable[[Conversation], str],
        check_size: Callable[[str], None],
    ) -> list[int]:
        """`check_size` sees each text before it is tokenised."""
        messages = [as_the_template_takes_it(one, self._template) for one in conversation.messages]
        conversation = replace(conversation, messages=messages)
        texts = conversation.texts()
        unused = _unused_characters([self._template, *(text for text, _ in texts)])
        stand_ins = _StandIns(unused)
        masked = conversation.with_texts(partial(self._masked, stand_ins))
        rendered = render(masked)
        if not any(self._holds_a_control_token(*text) for text in texts):
            # The template may treat a stand-in differently from its character. So prefer the
            # unmasked messages, provided that they lead to the same control tokens.
            check_size(text := rendered if masked.texts() == texts else render(conversation))
            ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
            expected = [self._markers.control[token] for token in self._controls_in(rendered)]
            if [token for token in ids if token in self._control_ids] == expected:
                return ids
        check_size(stand_ins.restore(rendered))
        return self._encode_masked(rendered, stand_ins, next(unused))

    def _controls_in(self, text: str) -> list[str]:
        return _any_of(token for token in self._markers.control if token in text).findall(text)

    def _allowed_markers(self, is_answer: bool) -> frozenset[str]:
        """An answer that is sent back holds the thinking markers that the model wrote."""
        return self._markers.thinking if is_answer else frozenset()

    def _may_hold_a_control_token(self, text: str) -> bool:
        """A quick test, since a list of tools has thousands of short texts."""
        return any(character in text for character in self._first_characters)

    def _holds_a_control_token(self, text: str, is_answer: bool) -> bool:
        if not self._may_hold_a_control_token(text):
            return False
        return not self._allowed_markers(is_answer).issuperset(self._controls_in(text))

    def _masked(self, stand_ins: _StandIns, text: str, is_answer: bool) -> str:
        allowed = self._allowed_markers(is_answer)
        if (word := text.strip()) and word in self._all_controls and word not in allowed:
            text = text.replace(word[0], stand_ins.of(word[0]))  # as in <|{{ name }}|>
        if not any(character in text for character in self._edge_characters):
            return text
        kept = {tag for tag in allowed | self._plain_tags if tag in text}
        return _any_of(kept | self._edge_characters).sub(
            lambda found: found[0] if found[0] in kept else stand_ins.of(found[0]), text
        )

    def _encode_masked(self, masked: str, stand_ins: _StandIns, unused: str) -> list[int]:
        """Tokenises with a copy of the tokenizer that knows control tokens only by aliases.

        The text stays in one piece, so spaces around the tokens are treated as they always are.
        """
        control = self._markers.control
        aliases = {
            token: f"{unused}{control[token]}{unused}" for token in self._controls_in(masked)
        }
        text = stand_ins.restore(_any_of(aliases).sub(lambda found: aliases[found[0]], masked))
        aliased = tokenizers.Tokenizer(self._tokenizer.model)  # shares the vocabulary's memory
        aliased.normalizer = self._tokenizer.normalizer
        aliased.pre_tokenizer = self._tokenizer.pre_tokenizer
        real_ids = {}
        for index, token in self._tokenizer.get_added_tokens_decoder().items():
            name = aliases.get(token.content) if index in self._control_ids else token.content
            if name and name in text:
                flags = {flag: getattr(token, flag) for flag in _MATCHING_FLAGS}
                aliased.add_tokens([tokenizers.AddedToken(name, **flags)])
                real_ids[aliased.token_to_id(name)] = index
        encoding, ids = aliased.encode(text), []
        unknown = getattr(aliased.model, "unk_token", None)
        for index, piece in zip(encoding.ids, encoding.tokens, strict=True):
            if index not in real_ids and piece in control and piece != unknown:
                # The vocabulary's own merges can lead to a control token.
                ids += [
                    part.id for character in piece for part in aliased.model.tokenize(character)
                ]
            else:
                ids.append(real_ids.get(index, index))
        return ids
