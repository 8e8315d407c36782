"""GLM-4.5 and later: the tool's name, and then tags for each key and each value."""

from typing import ClassVar

from pinfer_tune.model.chat.formats.base import Expected, Format, Tools
from pinfer_tune.model.chat.formats.json_calls import repeated
from pinfer_tune.model.chat.formats.tagged_values import TaggedArguments, tagged_grammar
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import Reading, Scanner

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"


class Glm(Format):
    signs: ClassVar[tuple[str, ...]] = (_OPEN, _KEY)
    openers, markers = (_OPEN,), _OPEN + _CLOSE + _KEY + _END_KEY + _VALUE + _END_VALUE
    _gap = "\n"

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        name, marker = yield from scanner.word(_KEY, _CLOSE)
        arguments = TaggedArguments(scanner, name, expected)
        while marker == _KEY:
            key, _ = yield from scanner.word(_END_KEY)
            yield from scanner.expect(_VALUE)
            yield from arguments.read(key, _END_VALUE)
            marker = yield from scanner.expect(_KEY, _CLOSE)
        arguments.close()

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        gap = self._gap
        choices = (
            f"{grammar.text(name + gap)} "
            + tagged_grammar(grammar, schema, _KEY, _END_KEY + gap + _VALUE, _END_VALUE + gap)
            for name, schema in tools.items()
        )
        call = grammar.rule(f"{any_of(choices)} {grammar.marker(_CLOSE)}")
        return repeated(call, grammar.marker(gap + _OPEN), several)


class GlmOnOneLine(Glm):
    """From GLM-4.7 on."""

    signs, _gap = (_OPEN, _END_KEY + _VALUE), ""
