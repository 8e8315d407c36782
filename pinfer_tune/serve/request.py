"""The one kind of request that every route is translated into, and the fields that all take."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pinfer_tune.model.chat.conversation import Conversation, Json, Message
from pinfer_tune.model.chat.messages import Function, with_tool_names
from pinfer_tune.system.json_objects import FieldError, JsonObject, refused_with

MAX_CHOICES, MAX_TOOLS, MAX_TOP_LOGPROBS = 128, 256, 20
_MAX_STOPS, _MAX_STOP_CHARACTERS, _MAX_BIASES = 16, 256, 1024
_OWN_VARIABLES = ("messages", "tools", "add_generation_prompt")


def _number(low: int, high: int) -> tuple[Any, ...]:
    return Field(ge=low, le=high), refused_with(f"must be a number from {low} to {high}")


def _biases_by_id(given: Any) -> Any:
    """llama-server takes pairs too, and `false` to forbid a token."""
    if isinstance(given, list) and all(isinstance(one, list) and len(one) == 2 for one in given):
        return {str(token): -100 if bias is False else bias for token, bias in given}
    return given


Stops = Annotated[
    list[Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]],
    Field(max_length=_MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    refused_with(f"must be up to {_MAX_STOPS} strings of up to {_MAX_STOP_CHARACTERS} characters"),
]
TokenLimit = Annotated[
    int | None, Field(ge=-1), refused_with("must be a count of tokens, or -1 for no limit")
]
TopLogprobs = Annotated[int | None, *_number(0, MAX_TOP_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Factor = Annotated[float | None, Field(gt=0, le=100), refused_with("must be above 0, up to 100")]


class Options(JsonObject):
    """Where a setting of the sampling is absent, the model's own value is used."""

    labels = frozenset(
        {"model", "user", "safety_identifier", "metadata", "client_metadata", "service_tier"}
        | {"store", "prompt_cache_retention", "cache_control", "request_id"}
    )

    temperature: Annotated[float | None, *_number(0, 2)] = None
    top_k: Annotated[
        int | None, Field(ge=-1), refused_with("must be a count of tokens, or 0 or -1 for all")
    ] = None
    top_p: Annotated[float | None, *_number(0, 1)] = None
    min_p: Annotated[float | None, *_number(0, 1)] = None
    repetition_penalty: _Factor = None
    repeat_penalty: _Factor = None  # llama-server's, which looks at `repeat_last_n` tokens
    repeat_last_n: TokenLimit = None
    presence_penalty: Annotated[float, *_number(-2, 2)] = 0
    frequency_penalty: Annotated[float, *_number(-2, 2)] = 0
    logit_bias: Annotated[
        dict[
            Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
        ],
        Field(max_length=_MAX_BIASES, fail_fast=True),
        BeforeValidator(_biases_by_id),
        refused_with(f"must give up to {_MAX_BIASES} token ids a number from -100 to 100"),
    ] = {}
    seed: int | None = None
    ignore_eos: bool = False
    stream: bool = False
    cache_prompt: bool = True
    prompt_cache_key: str = ""
    cache_salt: str = ""  # its name in vLLM


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "none", "required"] = "auto"
    name: str = ""  # of the one tool that must be called
    several: bool = True


@dataclass(frozen=True)
class Request:
    options: Options
    prompts: Conversation | Sequence[str | Sequence[int]]
    prompt_field: str  # for errors
    max_tokens: int | None = None  # None and -1 are no limit
    choices: int = 1  # for each prompt
    stops: Sequence[str] = ()
    top_logprobs: int | None = None  # None for no log probabilities at all
    echo: bool = False
    schema: Json | None = None  # of the answer's text
    tool_choice: ToolChoice = ToolChoice()
    strict_tools: bool = False  # any call must keep to its tool's schema
    thinking_tokens: int | None = None  # at most


def conversation_of(
    messages: Sequence[Message],
    functions: Sequence[Function],
    variables: Json,
    effort: Effort | None,
    opening: str = "",
) -> Conversation:
    if taken := [name for name in _OWN_VARIABLES if name in variables]:
        raise FieldError(f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs")
    if len({function.name for function in functions}) < len(functions):
        raise FieldError("tools has two of the same name", "tools")
    if effort:  # templates know the switch by two names
        thinks = effort != "none"
        asked = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}
        variables = asked | variables
    tools = [function.for_template() for function in functions]
    return Conversation(with_tool_names(messages), tools, variables, opening)
