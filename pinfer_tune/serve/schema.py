"""The JSON bodies of OpenAI's two completion requests. An unknown field is refused by its name."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from pinfer_tune.serve.errors import ApiError

_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256
_MAX_QUOTED_CHARACTERS = 64  # of an unknown field's name


class _UnsupportedFieldError(ValueError):
    def __init__(self, name: str, neutral_values: list[object]) -> None:
        exception = f", except as {json.dumps(neutral_values[0])}" if neutral_values else ""
        super().__init__(f"is not supported{exception}")
        self.name = name[:_MAX_QUOTED_CHARACTERS]


def _is_same_json(a: object, b: object) -> bool:
    """To Python, 0 equals False. But `logprobs: 0` asks for something, and `false` does not."""
    return a == b and isinstance(a, bool) == isinstance(b, bool)


class _JsonObject(BaseModel):
    """An object in which a null field counts as absent.

    Its lists fail at their first bad item, and it reports only its first unknown field, because a
    list of all the errors in a body could take more memory than the budget has.
    """

    model_config = ConfigDict(strict=True)
    # Fields that the server does not implement, with the values that ask for nothing.
    neutral_values: ClassVar[dict[str, list[object]]] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_other_fields(cls, given: object, build: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        known = cls.model_fields
        built = build({name: given[name] for name in known if given.get(name) is not None})
        for name, value in given.items():
            neutral = cls.neutral_values.get(name, [])
            if not (
                name in known or value is None or any(_is_same_json(value, v) for v in neutral)
            ):
                raise _UnsupportedFieldError(name, neutral)
        return built

    @classmethod
    def parse(cls, body: bytes | bytearray) -> Self:
        try:
            content = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise _refusal(error) from None


def _refusal(error: ValidationError) -> ApiError:
    """Names the first bad field as OpenAI does, such as `messages[1].role`."""
    first = error.errors()[0]
    place, code = first["loc"], None
    if isinstance(cause := first.get("ctx", {}).get("error"), _UnsupportedFieldError):
        place, code = (*place, cause.name), "unsupported_parameter"
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
    param = "".join(steps).removeprefix(".")
    if first["type"] == "missing":
        complaint = "is required"
    elif first["type"] == "too_short":
        complaint = "must not be empty"
    else:
        complaint = str(cause or re.sub(r"^\w+ should", "must", first["msg"]))
    return ApiError(400, f"{param or 'the body'} {complaint}", param=param or None, code=code)


def _refused_with(complaint: str) -> WrapValidator:
    """Replaces whatever pydantic finds wrong inside a field by one message for the whole field."""

    def validate(value: object, build: ValidatorFunctionWrapHandler) -> Any:
        try:
            return build(value)
        except ValidationError:
            raise ValueError(complaint) from None

    return WrapValidator(validate)


_Share = Annotated[float | None, Field(ge=0, le=1), _refused_with("must be a number from 0 to 1")]


class _TextPart(_JsonObject):
    type: Annotated[
        Literal["text"], _refused_with("must be text, the only kind of content that is supported")
    ]
    text: str


_TEXT_PARTS: TypeAdapter[list[_TextPart]] = TypeAdapter(
    Annotated[list[_TextPart], Field(fail_fast=True)]
)


def _join_parts(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in _TEXT_PARTS.validate_python(content))
    if not isinstance(content, str):
        raise ValueError("must be a string, or an array of text parts")
    return content


class Message(_JsonObject):
    neutral_values = {"tool_calls": [[]], "annotations": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_parts)]
    name: str = ""

    def for_template(self) -> dict[str, str]:
        """Chat templates know the developer's role by its older name, `system`."""
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | ({"name": self.name} if self.name else {})


class _StreamOptions(_JsonObject):
    neutral_values = {"include_obfuscation": [False]}

    include_usage: bool = False


class _Request(_JsonObject):
    neutral_values = {
        "n": [1],
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "frequency_penalty": [0],
        "presence_penalty": [0],
        "logit_bias": [{}],
        "logprobs": [False],
        "top_logprobs": [0],
        "response_format": [{"type": "text"}],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "reasoning_effort": ["none"],
        "verbosity": ["medium"],
        "service_tier": ["auto", "default"],
        "store": [False],
        "metadata": [{}],
    }

    # These four label a request or steer a hosted service, and do not change the answer.
    model: str = ""
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""

    # Where one of these four is absent, the model's own value is used.
    temperature: Annotated[
        float | None, Field(ge=0, le=2), _refused_with("must be a number from 0 to 2")
    ] = None
    top_k: Annotated[
        int | None, Field(ge=-1), _refused_with("must be a count of tokens, or 0 or -1 for all")
    ] = None
    top_p: _Share = None
    min_p: _Share = None
    seed: int | None = None
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]],
        Field(max_length=_MAX_STOPS, fail_fast=True),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
        _refused_with(
            f"must be up to {_MAX_STOPS} strings of up to {_MAX_STOP_CHARACTERS} characters"
        ),
    ] = []
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()


def _unwrap_batch_of_one(prompt: object) -> object:
    if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
        return prompt[0]
    return prompt


class CompletionRequest(_Request):
    prompt: Annotated[
        str | Annotated[list[int], Field(fail_fast=True)],
        BeforeValidator(_unwrap_batch_of_one),
        _refused_with("must be one string, or one array of token ids"),
    ]


class ChatRequest(_Request):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
