"""Messages and tools as OpenAI's chat API has them, and as the Python API takes them."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, model_validator

from pinfer_tune.model.chat.conversation import Json, Message, tool_call
from pinfer_tune.system.json_objects import JsonObject, refused_with

ToolName = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9_.-]+$", max_length=128),
    refused_with("must be up to 128 letters, digits, dots, dashes and underscores"),
]

CalledName = Annotated[str, Field(min_length=1)]  # a model may have made it up


class _TextPart(JsonObject):
    labels = frozenset({"cache_control", "citations", "annotations", "logprobs", "parsed"})

    type: Annotated[
        Literal["text", "input_text", "output_text"],
        refused_with("must be text, the only kind of content that is supported"),
    ]
    text: str


@cache
def _text_parts() -> TypeAdapter[list[_TextPart]]:
    return TypeAdapter(Annotated[list[_TextPart], Field(fail_fast=True)])


def _join_parts(content: object) -> str:
    if isinstance(content, list):
        return "\n".join(part.text for part in _text_parts().validate_python(content))
    if not isinstance(content, str):
        raise ValueError("must be a string, or an array of text parts")
    return content


Text = Annotated[str, BeforeValidator(_join_parts)]


class _CalledFunction(JsonObject):
    labels = frozenset({"parsed_arguments"})

    name: CalledName
    arguments: Annotated[str | dict[str, Any], refused_with("must be JSON, as a string")] = ""


class _ToolCall(JsonObject):
    labels = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction


class ChatMessage(JsonObject):
    labels = frozenset({"annotations", "parsed", "cache_control", "provider_specific_fields"})
    neutral_values = {"type": ["text", "message"]}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text
    name: str = ""
    reasoning_content: str = ""
    reasoning: str = ""  # its name in vLLM
    tool_calls: Annotated[list[_ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str = ""

    @model_validator(mode="before")
    @classmethod
    def _an_answer_may_be_empty(cls, given: Any) -> Any:
        is_answer = isinstance(given, dict) and given.get("role") == "assistant"
        return given | {"content": given.get("content") or ""} if is_answer else given

    def for_template(self) -> Message:
        """Chat templates know the developer's role by its older name, `system`."""
        optional = {
            "name": self.name,
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_call_id": self.tool_call_id,
            "tool_calls": [
                tool_call(call.id, call.function.name, call.function.arguments)
                for call in self.tool_calls
            ],
        }
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | {k: v for k, v in optional.items() if v}


class Function(JsonObject):
    name: ToolName
    description: str = ""
    parameters: dict[str, Any] = {}
    strict: bool = False

    def for_template(self) -> Json:
        """Templates expect every field."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Chat(JsonObject):
    messages: Annotated[list[ChatMessage], Field(min_length=1, fail_fast=True)]


def with_tool_names(messages: Sequence[Message]) -> list[Message]:
    """Some templates need a result to name its tool."""
    names, named = dict[str, str](), []
    for message in messages:
        names |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", ())}
        name = names.get(message.get("tool_call_id", "")) if message["role"] == "tool" else None
        named.append({**message, "name": name} if name else message)
    return named
