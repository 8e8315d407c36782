"""Granite 3: one marker, and a JSON array of calls."""

import json
from collections.abc import Sequence

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.formats.base import Expected, Tools, WrittenOut
from pinfer_tune.model.chat.formats.json_calls import call_list_grammar, read_call_list
from pinfer_tune.model.chat.grammar import Grammar
from pinfer_tune.model.chat.scanner import Reading, Scanner

_OPEN = "<|tool_call|>"


class Granite(WrittenOut):
    signs = (_OPEN, "<|start_of_role|>")
    openers = (_OPEN, "<tool_call>")  # the small models often write the second
    markers = "".join(openers)

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        yield from read_call_list(scanner)
        yield from scanner.accept("</tool_call>")

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        return call_list_grammar(grammar, tools, several)

    def write_calls(self, calls: Sequence[Json]) -> str:
        return _OPEN + json.dumps(calls, ensure_ascii=False)
