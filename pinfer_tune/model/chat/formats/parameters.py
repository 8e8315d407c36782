"""What a tool's JSON schema says of each of its parameters."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.system.errors import InputError

JSON_TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array",
              dict: "object", type(None): "null"}  # fmt: skip
_ANNOTATIONS = {"type", "description", "title", "default", "examples", "$comment"}
# All that the schema of the arguments as a whole may hold, if each is written on its own.
_OF_ARGUMENTS = _ANNOTATIONS | {
    "properties", "required", "additionalProperties", "$defs", "definitions", "$schema", "$id",
}  # fmt: skip
_MAX_STEPS = 64  # references can lead in a circle


def _target(root: Json, reference: str) -> Any:
    found: Any = root if reference.startswith("#") else None
    for step in reference.split("/")[1:]:
        key = unquote(step).replace("~1", "/").replace("~0", "~")
        if isinstance(found, list):
            found = {str(index): item for index, item in enumerate(found)}
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _values(branch: Json) -> list[Any]:
    values = [branch["const"]] if "const" in branch else branch.get("enum")
    return values if isinstance(values, list) else []


@dataclass(frozen=True)
class Parameter:
    schema: Json
    root: Json  # which its references lead into
    is_required: bool

    def _branches(self) -> Iterator[Json]:
        waiting: list[Any] = [self.schema]
        for _ in range(_MAX_STEPS):
            if not isinstance(one := waiting.pop() if waiting else None, dict):
                continue
            if isinstance(choices := one.get("anyOf") or one.get("oneOf"), list):
                waiting += choices
            elif isinstance(reference := one.get("$ref"), str):
                waiting.append(_target(self.root, reference))
            elif isinstance(kinds := one.get("type"), list):
                waiting += [one | {"type": kind} for kind in kinds if kind in JSON_TYPES.values()]
            else:
                yield one

    @property
    def types(self) -> set[str]:
        found: set[str] = set()
        for branch in self._branches():
            named = {str(branch["type"])} if "type" in branch else {*JSON_TYPES.values()}
            found |= {JSON_TYPES[type(value)] for value in _values(branch)} or named
        return found | ({"integer"} if "number" in found else set())

    @property
    def takes_any_string(self) -> bool:
        return any(
            branch.get("type", "string") == "string" and branch.keys() <= _ANNOTATIONS
            for branch in self._branches()
        )

    @property
    def string_choices(self) -> list[str]:
        """If it takes only some strings, and nothing else."""
        values = [value for branch in self._branches() for value in _values(branch) or [None]]
        return values if all(isinstance(value, str) for value in values) else []

    def alone(self) -> Json:
        """Its schema, with a definition of all that it refers to."""
        references: list[str] = []

        def moved(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(moved, value))
            if not isinstance(value, dict):
                return value
            copy = {key: moved(item) for key, item in value.items() if key != "$defs"}
            if isinstance(reference := value.get("$ref"), str):
                if reference not in references:
                    references.append(reference)
                copy["$ref"] = f"#/$defs/{references.index(reference)}"
            return copy

        schema, definitions = moved(self.schema), {}
        for index, reference in enumerate(references):  # which grows meanwhile
            if (target := _target(self.root, reference)) is None:
                raise InputError(f"a tool's schema refers to {reference[:64]}, which it lacks")
            definitions[str(index)] = moved(target)
        return dict(schema) | ({"$defs": definitions} if definitions else {})


def parameters(root: Json, *, exact: bool = False) -> dict[str, Parameter]:
    """With `exact`, it refuses a schema that says more than they do."""
    schema = root
    for _ in range(_MAX_STEPS):
        reference = schema.get("$ref")
        if isinstance(reference, str) and isinstance(target := _target(root, reference), dict):
            schema = {key: value for key, value in schema.items() if key != "$ref"} | target
    if exact and (other := schema.keys() - _OF_ARGUMENTS):
        raise InputError(
            f"this model's calls cannot be held to {min(other)[:64]} at a schema's top"
        )
    listed, required = schema.get("properties"), schema.get("required")
    listed = listed if isinstance(listed, dict) else {}
    names = [one for one in required if isinstance(one, str)] if isinstance(required, list) else []
    needed = dict.fromkeys(names, True)
    return {
        name: Parameter(own if isinstance(own, dict) else {}, root, name in needed)
        for name, own in (listed | needed | listed).items()
    }
