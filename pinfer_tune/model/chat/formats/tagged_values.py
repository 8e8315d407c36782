"""Arguments that stand one by one between tags. A string has no quotes, so the schema must tell."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.grammar import Grammar, any_of
from pinfer_tune.model.chat.scanner import MalformedError, Reading, Scanner

_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them
_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array",
          dict: "object", type(None): "null"}  # fmt: skip
_ANNOTATIONS = {"type", "description", "title", "default", "examples"}
_MAX_BRANCHES = 64  # references can lead in a circle


def parameters(schema: Json) -> dict[str, tuple[Json, bool]]:
    """Each one's schema, with the definitions that it may need; and whether it is required."""
    listed, required = schema.get("properties"), schema.get("required")
    listed = listed if isinstance(listed, dict) else {}
    required = [n for n in required if isinstance(n, str)] if isinstance(required, list) else []
    shared = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
    found = {}
    for name in (*listed, *required):
        own = listed[name] if isinstance(listed.get(name), dict) else {}
        found[name] = (shared | own if "$ref" in json.dumps(own) else own), name in required
    return found


def _branches(schema: Json) -> Iterator[Json]:
    waiting: list[Any] = [schema]
    for _ in range(_MAX_BRANCHES):
        if not waiting:
            return
        if not isinstance(one := waiting.pop(), dict):
            continue
        if isinstance(choices := one.get("anyOf") or one.get("oneOf"), list):
            waiting += choices
        elif isinstance(path := one.get("$ref"), str):
            target: Any = schema
            for step in path.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            waiting.append(target)
        elif isinstance(kinds := one.get("type"), list):
            waiting += [one | {"type": kind} for kind in kinds]
        else:
            yield one


def _values(branch: Json) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


def _types(schema: Json) -> set[str]:
    found: set[str] = set()
    for branch in _branches(schema):
        listed = {_TYPES[type(value)] for value in _values(branch)}
        found |= listed or ({str(branch["type"])} if "type" in branch else {*_TYPES.values()})
    return found | ({"integer"} if "number" in found else set())


def takes_any_string(schema: Json) -> bool:
    return any(
        branch.get("type", "string") == "string" and branch.keys() <= _ANNOTATIONS
        for branch in _branches(schema)
    )


def string_choices(schema: Json) -> list[str]:
    """If it takes only some strings, and nothing else."""
    values = [value for branch in _branches(schema) for value in _values(branch) or [None]]
    return values if all(isinstance(value, str) for value in values) else []


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


class _Takes(NamedTuple):
    """All that a reader needs of a parameter's schema."""

    types: set[str]
    any_string: bool
    only_bare_strings: bool

    @classmethod
    def of(cls, schema: Json) -> "_Takes":
        types, any_string = _types(schema), takes_any_string(schema)
        is_bare = any_string or bool(string_choices(schema))
        return cls(types, any_string, is_bare and types == {"string"})

    def as_json(self, text: str) -> str:
        written = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = _TYPES[type(json.loads(written, parse_constant=_no_constant))]
        except (ValueError, RecursionError):
            return json.dumps(text, ensure_ascii=False)
        is_text = kind == "string" and self.any_string  # so its quotes are a part of it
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

    def __init__(self, scanner: Scanner, name: str, schema: Json) -> None:
        if not name or len(name.split()) > 1:
            raise MalformedError
        self._scanner, self._separator = scanner, ""
        self._takes = {key: _Takes.of(own) for key, (own, _) in parameters(schema).items()}
        scanner.emit("call", name)
        scanner.arguments("{")

    def read(self, key: str, *closers: str) -> Reading[None]:
        scanner, takes = self._scanner, self._takes.get(key) or _Takes.of({})
        scanner.arguments(f"{self._separator}{json.dumps(key, ensure_ascii=False)}: ")
        self._separator = ", "
        if takes.only_bare_strings:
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
    for name, (own, is_required) in parameters(schema).items():
        if takes_any_string(own):
            value = f"{grammar.text_until(tag)} {grammar.marker(closer.partition(tag)[2])}"
        else:
            choices = string_choices(own)
            value = any_of(map(grammar.text, choices)) if choices else grammar.json(own)
            value += f" {grammar.marker(closer)}"
        key = f"{grammar.marker(before)} {grammar.text(name)} {grammar.marker(after)}"
        items.append(f"({key} {value}){'' if is_required else '?'}")
    return " ".join(items)
