"""Llama 3: the whole answer is a JSON object that names a tool."""

from contextlib import suppress
from dataclasses import replace

from pinfer_tune.model.chat.conversation import Conversation
from pinfer_tune.model.chat.formats.base import Expected, Format, Tools, one_call_at_a_time
from pinfer_tune.model.chat.formats.json_calls import call_grammar, read_call
from pinfer_tune.model.chat.grammar import Grammar
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner

_TAG = "<|python_tag|>"


class Llama(Format):
    signs = ("<|start_header_id|>", "ipython")
    openers, markers = ("",), ""  # its tag is optional, and stays hidden

    def adapt(self, conversation: Conversation) -> Conversation:
        return replace(conversation, messages=one_call_at_a_time(conversation.messages))

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        yield from read_call(scanner, known=expected.tools)
        while (yield from scanner.accept(";")):
            yield from read_call(scanner, known=expected.tools)

    def read_answer(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        if expected.tools:
            scanner.unclaimed = []
            with suppress(MalformedError):
                yield from scanner.accept(_TAG)
                yield from self.read_calls(scanner, expected)
            scanner.unread = "".join(scanner.unclaimed or ()) + scanner.unread
            scanner.unclaimed = None
        yield from super().read_answer(scanner, replace(expected, tools={}))

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        return call_grammar(grammar, tools, "parameters")

    def _text_or_calls(self, grammar: Grammar, calls: str) -> list[str]:
        return [r"/\s*[^{\s](?s:.*)/", calls]
