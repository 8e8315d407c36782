"""Typed reading of a request's JSON. Every field is either taken or refused by its name."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeVar

from pinfer_tune.serve.errors import ApiError

T = TypeVar("T")

_KINDS = {
    bool: "true or false",
    int: "an integer",
    str: "a string",
    list: "an array",
    dict: "an object",
}
_LONGEST_NAME = 64  # that a refusal repeats


class Fields:
    """A JSON object, in which null is the same as absent."""

    def __init__(self, content: object, path: str = "") -> None:
        if not isinstance(content, dict):
            raise ApiError(400, f"{path or 'the body'} must be a JSON object", param=path or None)
        self._left = {name: value for name, value in content.items() if value is not None}
        self._path = path

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        try:
            return cls(json.loads(body))
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None

    def path(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name

    def refusal(self, name: str, complaint: str, code: str | None = None) -> ApiError:
        path = self.path(name[:_LONGEST_NAME])
        return ApiError(400, f"{path} {complaint}", param=path, code=code)

    def any(self, name: str) -> Any:
        return self._left.pop(name, None)

    def optional(self, name: str, kind: type[T]) -> T | None:
        value: T | None = self.any(name)
        if value is not None and type(value) is not kind:  # a bool must not pass for an int
            raise self.refusal(name, f"must be {_KINDS[kind]}")
        return value

    def required(self, name: str, kind: type[T]) -> T:
        if (value := self.optional(name, kind)) is None:
            raise self.refusal(name, "is required")
        return value

    def number(self, name: str, highest: float, default: float) -> float:
        if (value := self.any(name)) is None:
            return default
        if type(value) not in (int, float) or not 0 <= value <= highest:
            raise self.refusal(name, f"must be a number from 0 to {highest}")
        return float(value)

    def finish(self, neutral: Mapping[str, Sequence[object]]) -> None:
        """Refuses the fields that were not taken, unless their values ask for nothing."""
        for name, value in self._left.items():
            # To Python, 0 is False. But `logprobs: 0` asks for something, and `false` does not.
            harmless = neutral.get(name, ())
            if any(v == value and (type(v) is bool) == (type(value) is bool) for v in harmless):
                continue
            but = f", except as {json.dumps(harmless[0])}" if harmless else ""
            raise self.refusal(name, f"is not supported{but}", "unsupported_parameter")
