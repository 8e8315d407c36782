"""Hermes, Qwen2.5, Qwen3, SmolLM3 and Granite 4: a JSON object between two tags."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from pinfer_tune.model.chat.conversation import Conversation, Json, Message
from pinfer_tune.model.chat.formats.base import Tools, WrittenOut
from pinfer_tune.model.chat.formats.json_calls import call_grammar, read_call, repeated
from pinfer_tune.model.chat.grammar import SPACE, Grammar
from pinfer_tune.model.chat.scanner import Reading, Scanner

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(WrittenOut):
    signs: ClassVar[tuple[str, ...]] = (_OPEN,)
    openers, markers = (_OPEN,), _OPEN + _CLOSE

    def read_calls(self, scanner: Scanner, tools: Tools) -> Reading[None]:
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
        """Results become one turn of the user's, since the roles may have to alternate."""
        messages: list[Message] = []
        follows_result = False
        for message in super().adapt(conversation).messages:
            content, is_result = message["content"], message["role"] == "tool"
            if is_result:
                content = f"<tool_response>\n{content}\n</tool_response>"
            if follows_result and message["role"] in ("tool", "user"):
                messages[-1] = {"role": "user", "content": f"{messages[-1]['content']}\n{content}"}
            else:
                messages.append({"role": "user", "content": content} if is_result else message)
            follows_result = is_result
        return replace(conversation, messages=messages, tools=())
