"""gpt-oss's format, Harmony: an answer is several messages, each on a channel such as `final`."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import partial

from pinfer_tune.model.chat.channels import AFTER_CHANNEL, CHANNEL
from pinfer_tune.model.chat.conversation import Conversation, Message
from pinfer_tune.model.chat.formats.base import Expected, Format, Tools, one_call_at_a_time
from pinfer_tune.model.chat.formats.json_calls import arguments_grammar
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner

_NEXT, _END, _CONSTRAIN = "<|start|>assistant", "<|end|>", "<|constrain|>"
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # it has three


def _with_thinking(message: Message) -> Message:
    """Beside a call, its template takes either thinking or text."""
    if not (message.get("tool_calls") and message.get("reasoning_content")):
        return message
    thinking = "\n\n".join(filter(None, [message["reasoning_content"], message["content"]]))
    return {**message, "thinking": thinking, "content": ""}


class Harmony(Format):
    signs = (CHANNEL, AFTER_CHANNEL)
    openers, markers = (), CHANNEL + AFTER_CHANNEL + _NEXT + _END + _CONSTRAIN

    def adapt(self, conversation: Conversation) -> Conversation:
        messages = one_call_at_a_time(list(map(_with_thinking, conversation.messages)))
        variables, opening = dict(conversation.variables), conversation.opening
        if (effort := str(variables.get("reasoning_effort"))) in _EFFORTS:
            variables["reasoning_effort"] = _EFFORTS[effort]
        opening = opening and f"{CHANNEL}final{AFTER_CHANNEL}{opening}"
        return replace(conversation, messages=messages, variables=variables, opening=opening)

    def thinking_closer(self, expected: Expected) -> str:
        return _END

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        """A message's body. Its header has named the tool."""
        yield from scanner.json_value(scanner.arguments)
        yield from scanner.until(lambda _: None, _END)

    def read_answer(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        text = partial(scanner.emit, "text")
        while (yield from scanner.peek(_NEXT, CHANNEL, " to=")):
            with suppress(MalformedError):
                header, _ = yield from scanner.word(AFTER_CHANNEL)
                recipient = re.search(r"to=(?:functions\.)?([^\s<]+)", header)
                if recipient and expected.tools:
                    scanner.emit("call", recipient[1])
                    yield from self.read_calls(scanner, expected)
                elif recipient or f"{CHANNEL}analysis" in header:
                    yield from scanner.until(partial(scanner.emit, "thinking"), _END)
                elif expected.schema is None:  # or its strings could spell the marker
                    yield from scanner.until(text, _END)
                else:
                    break
        yield from scanner.until(text)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        """The model stops after a call, so there are never several."""
        kind = any_of([grammar.marker(f" {_CONSTRAIN}json"), grammar.text(" json")])
        return any_of(
            f"{grammar.marker(f'{CHANNEL}commentary to=functions.{name}')} {kind} "
            f"{grammar.marker(AFTER_CHANNEL)} {arguments_grammar(grammar, schema)}"
            for name, schema in tools.items()
        )

    def answer_grammar(self, grammar: Grammar, expected: Expected) -> str:
        thought = (
            f"{grammar.marker(f'{CHANNEL}analysis{AFTER_CHANNEL}')} {grammar.text_until(_END)}"
        )
        choices = [self.calls_grammar(grammar, expected.tools, False)] if expected.tools else []
        if not expected.must_call:
            schema = expected.schema
            body = grammar.text_without(_END) if schema is None else grammar.json(schema)
            choices.append(f"{grammar.marker(f'{CHANNEL}final{AFTER_CHANNEL}')} {body}")
        return f"({thought} {grammar.marker(_NEXT)})? {any_of(choices)}"
