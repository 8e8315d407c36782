"""Kimi K2: a section of calls, each named by an id such as `functions.search:0`."""

from dataclasses import replace

from pinfer_tune.model.chat.conversation import Conversation, Json, Message
from pinfer_tune.model.chat.formats.base import Expected, Format, Tools
from pinfer_tune.model.chat.formats.json_calls import arguments_grammar, read_arguments, repeated
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import Reading, Scanner

_OPEN, _CLOSE = "<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"
_BEGIN, _ARGUMENTS = "<|tool_call_begin|>", "<|tool_call_argument_begin|>"
_END, _PREFIX = "<|tool_call_end|>", "functions."


class Kimi(Format):
    signs = openers = (_OPEN,)
    markers = _OPEN + _CLOSE + _BEGIN + _ARGUMENTS + _END

    def adapt(self, conversation: Conversation) -> Conversation:
        """The model imitates the ids of earlier calls, so they must have its own form."""
        ids, messages, count = dict[str, str](), list[Message](), 0
        for message in conversation.messages:
            calls = []
            for call in message.get("tool_calls", ()):
                ids[call["id"]] = f"{_PREFIX}{call['function']['name']}:{count}"
                calls.append(call | {"id": ids[call["id"]]})
                count += 1
            changed: Json = {"tool_calls": calls} if calls else {}
            if message.get("tool_call_id") in ids:
                changed["tool_call_id"] = ids[message["tool_call_id"]]
            messages.append({**message, **changed})
        return replace(conversation, messages=messages)

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        while (yield from scanner.expect(_BEGIN, _CLOSE)) == _BEGIN:
            call_id, _ = yield from scanner.word(_ARGUMENTS)
            yield from read_arguments(scanner, call_id.removeprefix(_PREFIX).partition(":")[0])
            yield from scanner.expect(_END)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        choices = (
            f"{grammar.text(f'{_PREFIX}{name}:')} /[0-9]{{1,4}}/ {grammar.marker(_ARGUMENTS)} "
            + arguments_grammar(grammar, schema)
            for name, schema in tools.items()
        )
        call = grammar.rule(f"{grammar.marker(_BEGIN)} {any_of(choices)} {grammar.marker(_END)}")
        return f"{repeated(call, '', several)} {grammar.marker(_CLOSE)}"
