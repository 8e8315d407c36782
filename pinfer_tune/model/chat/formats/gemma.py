"""Gemma 4: like JSON, but keys have no quotes, and a token stands on each side of a string."""

import json
import re

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.formats.base import Expected, Format, Tools
from pinfer_tune.model.chat.formats.json_calls import read_string, repeated
from pinfer_tune.model.chat.formats.parameters import parameters
from pinfer_tune.model.chat.formats.tagged_values import read_quoted
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner
from pinfer_tune.system.json_objects import MAX_DEPTH

_OPEN, _CLOSE, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_NULLS = ("None", "none")  # as its template writes null


def _read_key(scanner: Scanner) -> Reading[str]:
    if (yield from scanner.peek('"')):
        key = yield from read_string(scanner)
        yield from scanner.expect(":")
        return key
    return (yield from scanner.word(":"))[0].replace(_QUOTE, "")


def _read_items(scanner: Scanner, opener: str, depth: int) -> Reading[None]:
    """The rest of an object or an array."""
    closer, separator = "}" if opener == "{" else "]", ""
    if depth > MAX_DEPTH:
        raise MalformedError
    scanner.arguments(opener)
    while not (yield from scanner.accept(closer)):
        if separator:
            yield from scanner.expect(",")
            yield from scanner.space()
        scanner.arguments(separator)
        if opener == "{":
            key = yield from _read_key(scanner)
            scanner.arguments(f"{json.dumps(key, ensure_ascii=False)}: ")
        found = yield from scanner.accept(_QUOTE, "{", "[", *_NULLS)
        if found == _QUOTE:
            yield from read_quoted(scanner, _QUOTE)
        elif found in _NULLS:
            scanner.arguments("null")
        elif found:
            yield from _read_items(scanner, found, depth + 1)
        else:
            yield from scanner.json_value(scanner.arguments)
        separator = ", "
    scanner.arguments(closer)


def _arguments_grammar(grammar: Grammar, schema: Json) -> str:
    """Values other than plain strings are written as JSON, which the reader takes too."""
    quote, first, later = grammar.marker(_QUOTE), "", ""
    for name, own in sorted(parameters(schema, exact=True).items(), reverse=True):
        if own.takes_any_string:
            value = f"{quote} {grammar.text_until(_QUOTE)}"
        elif choices := own.string_choices:
            value = f"{quote} {any_of(map(grammar.text, choices))} {quote}"
        else:
            value = grammar.json(own.alone())
        key = name if re.fullmatch(r"[\w.-]+", name) else json.dumps(name)
        item = grammar.rule(f"{grammar.text(f'{key}:')} {value}")
        with_it = f"{item} {later}"
        if not own.is_required:
            with_it = f"{with_it} | {first}" if first else f"({with_it})?"
        first = grammar.rule(with_it)
        later = grammar.rule(f'("," {item}){"" if own.is_required else "?"} {later}')
    return first


class Gemma(Format):
    signs = openers = (_OPEN,)
    markers = _OPEN + _CLOSE + _QUOTE

    def read_calls(self, scanner: Scanner, expected: Expected) -> Reading[None]:
        yield from scanner.expect("call:")
        name, _ = yield from scanner.word("{")
        scanner.call(name)
        yield from _read_items(scanner, "{", 0)
        yield from scanner.accept(_CLOSE)

    def calls_grammar(self, grammar: Grammar, tools: Tools, several: bool) -> str:
        choices = (
            grammar.text(f"call:{name}{{") + " " + _arguments_grammar(grammar, schema)
            for name, schema in tools.items()
        )
        call = grammar.rule(f"{any_of(choices)} " + grammar.marker("}" + _CLOSE))
        return repeated(call, grammar.marker(_OPEN), several)
