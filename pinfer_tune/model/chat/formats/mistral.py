"""Mistral's formats: each call after a marker, or in older models an array of them."""

import hashlib
from dataclasses import replace
from typing import ClassVar

from pinfer_tune.model.chat.conversation import Conversation, Message
from pinfer_tune.model.chat.formats.base import Expected, Format, Tools
from pinfer_tune.model.chat.formats.json_calls import (
    call_list_grammar,
    named_call_grammar,
    read_arguments,
    read_call_list,
    repeated,
)
from pinfer_tune.model.chat.grammar import SPACE, Grammar
from pinfer_tune.model.chat.scanner import Reading, Scanner

_OPEN, _ARGUMENTS, _ID = "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"
_ID_LENGTH = 9  # its templates refuse any other


def _short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:_ID_LENGTH]


def _with_short_ids(message: Message) -> Message:
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id", ""))}
    calls = [call | {"id": _short_id(call["id"])} for call in message.get("tool_calls", ())]
    return {**message, "tool_calls": calls} if calls else message


class Mistral(Format):
    signs: ClassVar[tuple[str, ...]] = (_OPEN, _ARGUMENTS)
    openers, markers = (_OPEN,), _OPEN + _ARGUMENTS + _ID

    def adapt(self, conversation: Conversation) -> Conversation:
        messages: list[Message] = []
        for message in conversation.messages:
            if messages and (messages[-1]["role"], message["role"]) == ("tool", "user"):
                messages.append({"role": "assistant", "content": "Done."})  # it wants an answer
            messages.append(_with_short_ids(message))
        return replace(conversation, messages=messages)

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        name, marker = yield from scanner.word(_ARGUMENTS, _ID)
        if marker == _ID:
            yield from scanner.word(_ARGUMENTS)
        yield from read_arguments(scanner, name)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        call = named_call_grammar(grammar, tools, "", _ARGUMENTS)
        return repeated(call, grammar.marker(_OPEN), several)


class MistralList(Mistral):
    signs = (_OPEN,)

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        yield from read_call_list(scanner)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        return f"{SPACE} {call_list_grammar(grammar, tools, several)}"
