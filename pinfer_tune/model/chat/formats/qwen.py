"""Qwen3-Coder, Qwen3.5 and later: a line of its own for each tag of a call."""

from pinfer_tune.model.chat.formats.base import Expected, Format, Tools
from pinfer_tune.model.chat.formats.json_calls import repeated
from pinfer_tune.model.chat.formats.tagged_values import TaggedArguments, tagged_grammar
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_FUNCTION, _END_FUNCTION = "<function=", "</function>"
_PARAMETER, _END_PARAMETER = "<parameter=", "</parameter>"


class Qwen(Format):
    signs = (_OPEN, _FUNCTION, _PARAMETER)
    openers = (_OPEN, _FUNCTION)  # the model sometimes leaves out the first
    markers = _OPEN + _CLOSE + _END_FUNCTION + _END_PARAMETER

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        if not (is_bare := scanner.last_marker == _FUNCTION):
            yield from scanner.expect(_FUNCTION)
        name, _ = yield from scanner.word(">")
        if is_bare and name not in expected.tools:
            raise MalformedError
        arguments = TaggedArguments(scanner, name, expected)
        while (yield from scanner.expect(_PARAMETER, _END_FUNCTION)) == _PARAMETER:
            key, _ = yield from scanner.word(">")
            yield from scanner.take("\n")
            yield from arguments.read(key, f"\n{_END_PARAMETER}", _END_PARAMETER)
        arguments.close()
        yield from scanner.accept(_CLOSE)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        choices = (
            grammar.marker(f"\n{_FUNCTION}{name}>\n")
            + " "
            + tagged_grammar(grammar, schema, _PARAMETER, ">\n", f"\n{_END_PARAMETER}\n")
            for name, schema in tools.items()
        )
        ending = grammar.marker(f"{_END_FUNCTION}\n{_CLOSE}")
        call = grammar.rule(f"{any_of(choices)} {ending}")
        return repeated(call, grammar.marker(f"\n{_OPEN}"), several)
