"""What every format has: it adapts a conversation, reads an answer, and writes a grammar."""

import json
import re
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import ClassVar

from pinfer_tune.model.chat.conversation import Conversation, Json, Message
from pinfer_tune.model.chat.grammar import SPACE, Grammar, any_of
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner, Trimmed
from pinfer_tune.model.chat.thinking import Thinking

Tools = Mapping[str, Json]  # the schema of each one's arguments, by its name


@dataclass(frozen=True)
class Expected:
    """What an answer may hold."""

    thinking: Thinking | None = None  # if the model may think
    is_thinking: bool = False  # the prompt has opened its thinking
    tools: Tools = field(default_factory=dict)
    must_call: bool = False
    several_calls: bool = True
    schema: Json | None = None  # of its text
    has_grammar: bool = False


def one_call_at_a_time(messages: Sequence[Message]) -> list[Message]:
    """For templates that take one call a message. Each call then stands before its result."""
    arranged: list[Message] = []
    waiting: OrderedDict[str | int, Json] = OrderedDict()  # calls that are yet to be written
    first: Message = {}

    def write(key: object = None) -> None:
        nonlocal first
        call = (
            waiting.pop(key)
            if isinstance(key, str) and key in waiting
            else waiting.popitem(last=False)[1]
        )
        arranged.append({"role": "assistant", "content": "", **first, "tool_calls": [call]})
        first = {}

    for message in messages:
        if message["role"] == "tool" and waiting:
            write(message.get("tool_call_id"))
        while message["role"] != "tool" and waiting:
            write()
        if "tool_calls" not in message:
            arranged.append(message)
        for index, call in enumerate(message.get("tool_calls", ())):
            waiting[index if call["id"] in waiting else call["id"]], first = call, message
    while waiting:
        write()
    return arranged


class Format(ABC):
    signs: ClassVar[tuple[str, ...]]  # texts that its templates hold
    openers: ClassVar[tuple[str, ...]]  # one of them comes before calls; a grammar takes the first
    markers: ClassVar[str]  # holds the text of every control token that the reader must see

    def __init__(self, template: str) -> None:
        self._template = template

    @abstractmethod
    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        """What follows an opener."""

    @abstractmethod
    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        """What follows the first opener."""

    def adapt(self, conversation: Conversation) -> Conversation:
        """Into what the template takes. Markers that this adds count as the template's own."""
        return conversation

    def thinking_closer(self, expected: Expected) -> str:
        return expected.thinking.closer if expected.thinking else ""

    def read_answer(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        text = Trimmed(partial(scanner.emit, "text"))
        space = yield from self._read_thinking(scanner, expected)
        openers = self.openers if expected.tools else ()
        if openers and expected.schema is not None:  # in its strings, an opener is only text
            space += yield from scanner.space()
            openers = openers if (yield from scanner.peek(*openers)) else ()
        if not openers:
            scanner.emit("text", space)
            yield from scanner.until(partial(scanner.emit, "text"))
            return
        text(space)
        while opener := (yield from scanner.until(text, *openers)):
            scanner.unclaimed = [opener]
            with suppress(MalformedError):
                yield from self.read_calls(scanner, expected)
                yield from scanner.space()
            if scanner.unclaimed is None:
                text.held = ""
            else:  # it was no call
                written, scanner.unclaimed = "".join(scanner.unclaimed), None
                text(written)
        scanner.emit("text", text.held)

    def _read_thinking(self, scanner: Scanner, expected: Expected) -> Reading[str]:
        """Returns the white space that it read, if no thinking followed."""
        if not expected.thinking:
            return ""
        space = yield from scanner.space()
        if not ((yield from scanner.take(expected.thinking.opener)) or expected.is_thinking):
            return space
        yield from scanner.space()
        yield from scanner.until(
            Trimmed(partial(scanner.emit, "thinking")), expected.thinking.closer
        )
        yield from scanner.space()
        return ""

    def answer_grammar(self, grammar: Grammar, expected: Expected) -> str:
        choices = []
        if expected.tools:
            calls = grammar.rule(
                self.calls_grammar(grammar, expected.tools, expected.several_calls)
            )
            if expected.must_call or expected.schema is not None:
                choices.append(f"{SPACE} {grammar.marker(self.openers[0])} {calls}")
            else:
                choices += self._text_or_calls(grammar, calls)
        if expected.schema is not None and not expected.must_call:
            choices.append(f"{SPACE} {grammar.json(expected.schema)}")
        if not (thinking := expected.thinking):
            return any_of(choices)
        thought = grammar.text_until(thinking.closer)
        if not expected.is_thinking:
            thought = f"({SPACE} {grammar.marker(thinking.opener)} {thought})?"
        return f"{thought} {any_of(choices)}"

    def _text_or_calls(self, grammar: Grammar, calls: str) -> list[str]:
        return [
            grammar.text_without(*self.openers),
            f"{grammar.text_until(*self.openers)} {calls}",
        ]


class WrittenOut(Format):
    """A format some of whose templates leave out the tools, or the calls of earlier answers."""

    @abstractmethod
    def write_calls(self, calls: Sequence[Json]) -> str:
        """Each has a name and arguments."""

    @property
    def _template_writes_calls(self) -> bool:
        return "tool_calls" in self._template

    @property
    def _template_lists_tools(self) -> bool:
        return bool(re.search(r"\{[%{][^}]*\btools\b", self._template))

    def _with_calls_as_text(self, message: Message) -> Message:
        if not (calls := message.get("tool_calls")):
            return message
        written = self.write_calls([call["function"] for call in calls])
        content = "\n".join(filter(None, [message["content"], written]))
        return {key: message[key] for key in message.keys() - {"tool_calls"}} | {"content": content}

    def _instructions(self, tools: Sequence[Json]) -> str:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.write_calls([{"name": "tool_name", "arguments": {"parameter": "value"}}])
        return (
            f"These tools are available, with the JSON schema of their parameters:\n{listed}\n\n"
            f"To use a tool, answer in this form, and wait for its result:\n{example}"
        )

    def adapt(self, conversation: Conversation) -> Conversation:
        messages = list(conversation.messages)
        if not self._template_writes_calls:
            messages = list(map(self._with_calls_as_text, messages))
        if conversation.tools and not self._template_lists_tools:
            first, told = messages[0], self._instructions(conversation.tools)
            parts = [first["content"], told]
            content = "\n\n".join(parts if first["role"] == "system" else parts[::-1])
            messages[0] = {**first, "content": content}
        return replace(conversation, messages=messages)
