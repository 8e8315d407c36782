"""MiniMax M2: a section of `invoke` elements, with one element for each parameter."""

from pinfer_tune.model.chat.formats.base import Expected, Format, Tools
from pinfer_tune.model.chat.formats.json_calls import repeated
from pinfer_tune.model.chat.formats.tagged_values import TaggedArguments, tagged_grammar
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import Reading, Scanner

_OPEN, _CLOSE = "<minimax:tool_call>", "</minimax:tool_call>"
_INVOKE, _END_INVOKE = "<invoke name=", "</invoke>"
_PARAMETER, _END_PARAMETER = "<parameter name=", "</parameter>"


class MiniMax(Format):
    signs = openers = (_OPEN,)
    markers = _OPEN + _CLOSE + _END_INVOKE + _END_PARAMETER

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        while (yield from scanner.expect(_INVOKE, _CLOSE)) == _INVOKE:
            name = (yield from scanner.word(">"))[0].strip("\"'")
            arguments = TaggedArguments(scanner, name, expected)
            while (yield from scanner.expect(_PARAMETER, _END_INVOKE)) == _PARAMETER:
                key = (yield from scanner.word(">"))[0].strip("\"'")
                yield from arguments.read(key, _END_PARAMETER)
            arguments.close()

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        choices = (
            grammar.marker(f'\n{_INVOKE}"{name}">\n')
            + " "
            + tagged_grammar(grammar, schema, f'{_PARAMETER}"', '">', f"{_END_PARAMETER}\n")
            for name, schema in tools.items()
        )
        call = grammar.rule(f"{any_of(choices)} {grammar.marker(_END_INVOKE)}")
        return f"{repeated(call, '', several)} " + grammar.marker(f"\n{_CLOSE}")
