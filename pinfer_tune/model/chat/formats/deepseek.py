"""DeepSeek's formats: a section of calls. Before V3.1, each call's JSON is fenced."""

import json
from collections.abc import Sequence
from typing import ClassVar

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.formats.base import Expected, Tools, WrittenOut
from pinfer_tune.model.chat.formats.json_calls import named_call_grammar, read_arguments, repeated
from pinfer_tune.model.chat.grammar import Grammar
from pinfer_tune.model.chat.scanner import Reading, Scanner


def _token(words: str) -> str:
    return "<\uff5c" + words.replace(" ", "\u2581") + "\uff5c>"


_OPEN, _CLOSE = _token("tool calls begin"), _token("tool calls end")
_BEGIN, _END, _SEPARATOR = _token("tool call begin"), _token("tool call end"), _token("tool sep")
_FENCE = "```"


class DeepSeek(WrittenOut):
    signs: ClassVar[tuple[str, ...]] = (_OPEN,)
    openers, markers = (_OPEN,), _OPEN + _CLOSE + _BEGIN + _END + _SEPARATOR
    _before_name, _before_arguments, _after_arguments, _between = _BEGIN, _SEPARATOR, _END, ""

    @property
    def _template_writes_calls(self) -> bool:
        """Its templates differ in whether they want the arguments as text, and a null content."""
        return False

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        while (yield from scanner.expect(_BEGIN, _CLOSE)) == _BEGIN:
            name, _ = yield from scanner.word(_SEPARATOR)
            yield from scanner.space()
            if name == "function" and not (yield from scanner.peek("{")):
                name, _ = yield from scanner.word(_FENCE)
                yield from scanner.take("json")
            yield from read_arguments(scanner, name)
            yield from scanner.accept(_FENCE)
            yield from scanner.expect(_END)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        call = named_call_grammar(grammar, tools, self._before_name, self._before_arguments)
        call = grammar.rule(f"{call} {grammar.marker(self._after_arguments)}")
        return f"{repeated(call, grammar.marker(self._between), several)} {grammar.marker(_CLOSE)}"

    def write_calls(self, calls: Sequence[Json]) -> str:
        written = (
            f"{self._before_name}{call['name']}{self._before_arguments}"
            f"{json.dumps(call['arguments'], ensure_ascii=False)}{self._after_arguments}"
            for call in calls
        )
        return _OPEN + self._between.join(written) + _CLOSE


class FencedDeepSeek(DeepSeek):
    signs = (_OPEN, f"{_FENCE}json")
    _before_name, _before_arguments = f"{_BEGIN}function{_SEPARATOR}", f"\n{_FENCE}json\n"
    _after_arguments, _between = f"\n{_FENCE}{_END}", "\n"
