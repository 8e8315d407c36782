"""Sorts a tokenizer's added tokens into control tokens, thinking markers and hidden tokens."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from tokenizers import AddedToken

from pinfer_tune.model.chat.channels import AFTER_CHANNEL, BETWEEN_MESSAGES, CHANNEL
from pinfer_tune.model.checkpoint import TextConfig

# Such as <think>, [/THINK], <seed:think>, <|END_THINKING|>, <|begin_of_thought|> and <|channel|>.
_THINKING = re.compile(
    r"(?<![a-z])(think(ing)?|thoughts?|reason(ing)?|reflection|scratch_?pad|channel"
    r"|inner_(prefix|suffix|monologue))(?![a-z])",
    re.IGNORECASE,
)
# Files often leave the flag `special` off a turn's markers, and templates build them from parts.
_TURN_MARKER = re.compile(
    r"<[|\uff5c].*>|<.*[|\uff5c]>"
    r"|[<\[](.*[^a-z])?(system|user|human|assistant|bot|model|tool|turn|inst|sys)([^a-z].*)?[>\]]",
    re.IGNORECASE,
)


def _marks_a_turn(text: str, config: TextConfig) -> bool:
    if _TURN_MARKER.fullmatch(text) or text in config.special_tokens.values():
        return True
    # Words and white space that were added to a vocabulary are text, in a template too.
    return bool(re.search(r"[^\w\s]", text)) and text in (config.chat_template or "")


@dataclass(frozen=True)
class Markers:
    control: Mapping[str, int]  # only the template may write these; their ids by text
    thinking: frozenset[str]  # an assistant's message may hold these too
    unseen: frozenset[int]  # the ids of the tokens that add nothing to an answer's text

    @classmethod
    def of(cls, added: Mapping[int, AddedToken], config: TextConfig) -> Self:
        ids = {token.content: index for index, token in added.items()}
        stops = added.keys() & config.stop_tokens
        flagged = stops | {index for index, token in added.items() if token.special}
        thinking = {text for text in ids if _THINKING.search(text) and not text.isalpha()}
        between = set[int]()
        if CHANNEL in ids and AFTER_CHANNEL in ids:
            thinking.add(AFTER_CHANNEL)  # or a channel's name would run into its text
            between = {ids[text] for text in BETWEEN_MESSAGES if text in ids} - stops
        thinking = {text for text in thinking if ids[text] not in stops}
        return cls(
            {text: i for text, i in ids.items() if i in flagged or _marks_a_turn(text, config)},
            frozenset(thinking),
            frozenset(flagged - between - {ids[text] for text in thinking}),
        )
