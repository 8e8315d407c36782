"""Calls whose arguments are JSON, which several formats have."""

import json
from collections.abc import Container

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.formats.base import Tools
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner


def read_string(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from scanner.json_value(pieces.append)
    try:
        value = json.loads("".join(pieces), strict=False)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, str):
        raise MalformedError
    return value


def read_arguments(scanner: Scanner, name: str) -> Reading[None]:
    """Emits the call, with the JSON that comes next."""
    scanner.call(name)
    yield from scanner.space()
    if (yield from scanner.peek('"')):  # a model may quote them, as OpenAI's API does
        scanner.arguments((yield from read_string(scanner)).strip() or "{}")
    elif (yield from scanner.peek("{")):
        yield from scanner.json_value(scanner.arguments)
    else:
        yield from scanner.take("null")
        scanner.arguments("{}")


def read_call(scanner: Scanner, known: Container[str] | None = None) -> Reading[None]:
    """An object with a name and arguments, in either order. With `known`, no other name counts."""
    name, is_emitted, early = "", False, list[str]()
    yield from scanner.expect("{")
    while True:
        key = yield from read_string(scanner)
        yield from scanner.expect(":")
        if key == "name" and not name:
            name = yield from read_string(scanner)
            if known is not None and name not in known:
                raise MalformedError
        elif key not in ("arguments", "parameters") or is_emitted or early:
            yield from scanner.json_value(lambda _: None)
        elif name:
            is_emitted = True
            yield from read_arguments(scanner, name)
        else:
            yield from scanner.json_value(early.append)
        if (yield from scanner.expect(",", "}")) == "}":
            break
    if not name:
        raise MalformedError
    if not is_emitted:
        scanner.emit("call", name)
        scanner.arguments("".join(early) or "{}")


def read_call_list(scanner: Scanner) -> Reading[None]:
    """An array of such objects, or one alone."""
    is_array = yield from scanner.accept("[")
    yield from read_call(scanner)
    while is_array and (yield from scanner.expect(",", "]")) == ",":
        yield from read_call(scanner)


def arguments_grammar(grammar: Grammar, schema: Json) -> str:
    """A forced call has no arguments but those that its tool lists."""
    closed = {"additionalProperties": False} if "properties" in schema else {}
    return grammar.json({"type": "object"} | closed | schema)


def named_call_grammar(grammar: Grammar, tools: Tools, before: str, after: str) -> str:
    """Any one tool's name between two markers, and then its arguments."""
    return grammar.rule(
        any_of(
            f"{grammar.marker(f'{before}{name}{after}')} {arguments_grammar(grammar, schema)}"
            for name, schema in tools.items()
        )
    )


def call_grammar(grammar: Grammar, tools: Tools, key: str = "arguments") -> str:
    call = named_call_grammar(grammar, tools, '{"name": "', f'", "{key}": ')
    return grammar.rule(f'{call} "}}"')


def repeated(one: str, between: str, several: bool) -> str:
    return f"{one} ({between} {one})*" if several else one


def call_list_grammar(grammar: Grammar, tools: Tools, several: bool) -> str:
    calls = repeated(call_grammar(grammar, tools), '", "', several)
    return f'"[" {calls} "]"'
