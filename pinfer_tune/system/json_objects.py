"""Strict JSON objects, such as a request's body. A bad or unknown field is refused by its name."""

import json
import re
from collections.abc import ValuesView
from typing import Any, ClassVar, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from pinfer_tune.system.errors import InputError

MAX_DEPTH = 64
_MAX_QUOTED_CHARACTERS = 64  # of an unknown field's name


class FieldError(InputError):
    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code


class _UnsupportedFieldError(ValueError):
    def __init__(self, name: str, neutral_values: list[object]) -> None:
        exception = f", except as {json.dumps(neutral_values[0])}" if neutral_values else ""
        super().__init__(f"is not supported{exception}")
        self.name = name[:_MAX_QUOTED_CHARACTERS]


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        lists = (items for items in inner if isinstance(items, list | ValuesView))
        level = [one for items in lists for one in items if one and isinstance(one, dict | list)]
    return bool(level)


def _is_same_json(a: object, b: object) -> bool:
    """To Python, 0 equals False. But `logprobs: 0` asks for something, and `false` does not."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


class JsonObject(BaseModel):
    """An object in which a null field counts as absent.

    Its lists fail at their first bad item, and it reports only its first unknown field, because a
    list of all the errors in a body could take more memory than the budget has.
    """

    model_config = ConfigDict(strict=True, defer_build=True)
    # Fields that are not implemented, with the values that ask for nothing.
    neutral_values: ClassVar[dict[str, list[object]]] = {}
    # Fields that do not change the answer, whatever their value.
    labels: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_other_fields(cls, given: object, build: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(given, cls):
            return given
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        known = [field.alias or name for name, field in cls.model_fields.items()]
        built = build({name: given[name] for name in known if given.get(name) is not None})
        for name, value in given.items():
            neutral = cls.neutral_values.get(name, [])
            is_idle = value is None or any(_is_same_json(value, one) for one in neutral)
            if not (name in known or name in cls.labels or is_idle):
                raise _UnsupportedFieldError(str(name), neutral)
        return built

    @classmethod
    def build_validators(cls) -> None:
        """Of every kind that is imported, so that they take their memory now."""
        for kind in cls.__subclasses__():
            kind.model_rebuild()
            kind.build_validators()

    @classmethod
    def of(cls, content: object) -> Self:
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise _refusal(error) from None


def _refusal(error: ValidationError) -> FieldError:
    """Names the first bad field as OpenAI does, such as `messages[1].role`."""
    first = error.errors()[0]
    place, code = first["loc"], None
    if isinstance(cause := first.get("ctx", {}).get("error"), _UnsupportedFieldError):
        place, code = (*place, cause.name), "unsupported_parameter"
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    field = "".join(steps).removeprefix(".")
    if first["type"] == "missing":
        complaint = "is required"
    elif first["type"] == "too_short":
        complaint = "must not be empty"
    else:
        complaint = str(cause or re.sub(r"^\w+ should", "must", first["msg"]))
    return FieldError(f"{field or 'the body'} {complaint}", field or None, code)


def refused_with(complaint: str) -> WrapValidator:
    """Replaces whatever pydantic finds wrong inside a field by one message for the whole field."""

    def validate(value: object, build: ValidatorFunctionWrapHandler) -> Any:
        try:
            return build(value)
        except ValidationError:
            raise ValueError(complaint) from None

    return WrapValidator(validate)


def by_type(kinds: dict[str, type[JsonObject]], default: str | None = None) -> WrapValidator:
    """For a union whose field `type` says which kind an object is."""

    def validate(value: object, _: ValidatorFunctionWrapHandler) -> JsonObject:
        if not isinstance(value, dict):
            raise ValueError("must be a JSON object")
        name = value.get("type") or default
        if not isinstance(name, str) or name not in kinds:
            quoted = json.dumps(str(name)[:_MAX_QUOTED_CHARACTERS])
            raise ValueError(f"has the type {quoted}; only {', '.join(kinds)} can be served")
        return kinds[name].model_validate({key: value[key] for key in value.keys() - {"type"}})

    return WrapValidator(validate)
