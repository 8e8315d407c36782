"""Arguments that stand one by one between tags. A string has no quotes, so the schema must tell."""

import json
from typing import NamedTuple

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.formats.base import Expected
from pinfer_tune.model.chat.formats.parameters import JSON_TYPES, Parameter, parameters
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class _Takes(NamedTuple):
    """All that a reader needs of a parameter's schema."""

    types: set[str]
    bare_strings: bool  # a grammar puts the others in quotes, to hold them to their schema

    @classmethod
    def of(cls, parameter: Parameter, *, has_grammar: bool) -> "_Takes":
        is_bare = not has_grammar or parameter.takes_any_string or parameter.string_choices
        return cls(parameter.types, bool(is_bare))

    def as_json(self, text: str) -> str:
        written = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = JSON_TYPES[type(json.loads(written, parse_constant=_no_constant))]
        except (ValueError, RecursionError):
            return json.dumps(text, ensure_ascii=False)
        is_text = kind == "string" and self.bare_strings  # so its quotes are a part of it
        is_other = "string" in self.types and kind not in self.types
        return json.dumps(text, ensure_ascii=False) if is_text or is_other else written


def read_quoted(scanner: Scanner, *closers: str) -> Reading[None]:
    """Emits the text before a closer as a JSON string, as it arrives."""
    scanner.arguments('"')
    if not (
        yield from scanner.until(
            lambda text: scanner.arguments(json.dumps(text, ensure_ascii=False)[1:-1]), *closers
        )
    ):
        raise MalformedError
    scanner.arguments('"')


class TaggedArguments:
    """Emits one call, and its arguments as JSON."""

    def __init__(self, scanner: Scanner, name: str, expected: Expected) -> None:
        self._scanner, self._separator = scanner, ""
        self._takes = {
            key: _Takes.of(parameter, has_grammar=expected.has_grammar)
            for key, parameter in parameters(expected.tools.get(name, {})).items()
        }
        scanner.call(name)
        scanner.arguments("{")

    def read(self, key: str, *closers: str) -> Reading[None]:
        scanner, takes = self._scanner, self._takes.get(key) or _Takes({*JSON_TYPES.values()}, True)
        scanner.arguments(f"{self._separator}{json.dumps(key, ensure_ascii=False)}: ")
        self._separator = ", "
        if takes.bare_strings and takes.types == {"string"}:
            yield from read_quoted(scanner, *closers)
            return
        pieces: list[str] = []
        if "string" not in takes.types and (yield from scanner.peek("{", "[")):
            yield from scanner.json_value(pieces.append)  # whose strings may spell a closer
        if not (yield from scanner.until(pieces.append, *closers)):
            raise MalformedError
        scanner.arguments(takes.as_json("".join(pieces)))

    def close(self) -> None:
        self._scanner.arguments("}")


def tagged_grammar(grammar: Grammar, schema: Json, before: str, after: str, closer: str) -> str:
    """For each parameter: its name between `before` and `after`, its value, and `closer`.

    Any white space around the closer's tag is written with it.
    """
    items, tag = [], closer.strip()
    for name, own in parameters(schema, exact=True).items():
        if own.takes_any_string:
            value = f"{grammar.text_until(tag)} {grammar.marker(closer.partition(tag)[2])}"
        else:
            choices = own.string_choices
            value = any_of(map(grammar.text, choices)) if choices else grammar.json(own.alone())
            value += f" {grammar.marker(closer)}"
        key = f"{grammar.marker(before)} {grammar.text(name)} {grammar.marker(after)}"
        items.append(f"({key} {value}){'' if own.is_required else '?'}")
    return " ".join(items)
