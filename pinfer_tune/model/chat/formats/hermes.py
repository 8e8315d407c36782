"""Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4: a JSON object between two tags."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from pinfer_tune.model.chat.conversation import Conversation, Json, said_by_user
from pinfer_tune.model.chat.formats.base import Expected, Tools, WrittenOut
from pinfer_tune.model.chat.formats.json_calls import call_grammar, read_call, repeated
from pinfer_tune.model.chat.grammar import SPACE, Grammar
from pinfer_tune.model.chat.scanner import Reading, Scanner

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(WrittenOut):
    signs: ClassVar[tuple[str, ...]] = (_OPEN,)
    openers, markers = (_OPEN,), _OPEN + _CLOSE

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        yield from read_call(scanner)
        yield from scanner.accept(_CLOSE)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        call = grammar.rule(
            f"{SPACE} {call_grammar(grammar, tools)} {SPACE} {grammar.marker(_CLOSE)}"
        )
        return repeated(call, grammar.marker(f"\n{_OPEN}"), several)

    def write_calls(self, calls: Sequence[Json]) -> str:
        written = (json.dumps(call, ensure_ascii=False) for call in calls)
        return "\n".join(f"{_OPEN}\n{call}\n{_CLOSE}" for call in written)


class Untrained(Hermes):
    """For a template that knows no tools. The model is told of Hermes' format."""

    signs = ()

    @property
    def _template_writes_calls(self) -> bool:
        return False

    @property
    def _template_lists_tools(self) -> bool:
        return False

    def adapt(self, conversation: Conversation) -> Conversation:
        messages = super().adapt(conversation).messages
        messages = said_by_user(messages, "tool", "<tool_response>\n{}\n</tool_response>")
        return replace(conversation, messages=messages, tools=())
