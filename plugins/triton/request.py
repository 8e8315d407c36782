"""What a client asks for, in the tensors and parameters of Triton's vLLM backend."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator

from pinfer_tune.api import DEFAULT_MAX_TOKENS
from pinfer_tune.plugin import InputError, validate

# Each token's text is compared with every stop string.
_MAX_STOPS = 64
_StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class Parameters(BaseModel):
    """`Model.generate`'s, and `stop`. A number may be in quotes, as Triton's clients send it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_tokens: int = DEFAULT_MAX_TOKENS
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    recommended_sampling: bool = False
    seed: int | None = None
    chat: bool = False
    stop: list[_StopString] = Field(default=[], max_length=_MAX_STOPS)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: object) -> object:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("top_k")
    @classmethod
    def _minus_one_keeps_all(cls, top_k: int | None) -> int | None:
        return 0 if top_k == -1 else top_k


def _text(name: str, data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        raise InputError(f"{name} is not UTF-8, at byte {error.start}") from error


def _parameters(source: str, text: str) -> Parameters:
    try:
        content = json.loads(text or "{}")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{source} must be a JSON object")
    given = {name: value for name, value in content.items() if value is not None}
    return validate(Parameters, given, source)


@dataclass(frozen=True)
class Request:
    prompt: str
    parameters: Parameters
    stream: bool
    repeats_prompt: bool
    outputs: frozenset[str]  # the names of the tensors to answer with

    @classmethod
    def of(cls, inputs: Mapping[str, Any], own_parameters: str) -> Self:
        """`inputs` has each tensor's one value. The request's own parameters come as JSON."""
        source = "sampling_parameters"
        if source in inputs:
            parameters = _parameters(source, _text(source, inputs[source]))
        else:
            parameters = _parameters("parameters", own_parameters)
        stream = inputs.get("stream", False)
        switches = (name for name in inputs if name.startswith("return_") and inputs[name])
        return cls(
            prompt=_text("text_input", inputs["text_input"]),
            parameters=parameters,
            stream=stream,
            repeats_prompt=not inputs.get("exclude_input_in_output", stream),
            outputs=frozenset(["text_output", *(one.removeprefix("return_") for one in switches)]),
        )
