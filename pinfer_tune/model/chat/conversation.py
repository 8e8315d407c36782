"""A conversation, in the form that chat templates take."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

Json = dict[str, Any]
Message = Mapping[str, Any]  # as in OpenAI's API, but a call's arguments are an object

# Templates look for these in a tool's description, so they are structure and not a user's text.
_SCHEMA_WORDS = frozenset(
    [
        "type",
        "function",
        "name",
        "description",
        "parameters",
        "properties",
        "required",
        "items",
        "enum",
        "default",
        "nullable",
        "anyOf",
        "oneOf",
        "title",
        "object",
        "array",
        "string",
        "number",
        "integer",
        "boolean",
        "null",
    ]
)


def changed_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A copy of JSON, with every key and string changed."""
    if isinstance(value, str):
        return value if value in _SCHEMA_WORDS else change(value)
    if isinstance(value, Mapping):
        return {changed_texts(k, change): changed_texts(v, change) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [changed_texts(item, change) for item in value]
    return value


def tool_call(call_id: str, name: str, arguments: str | Json) -> Json:
    """A model may have written broken arguments. They must not end the conversation."""
    parsed: object = arguments
    if isinstance(arguments, str):
        try:
            parsed = json.loads(arguments.strip() or "{}")
        except (ValueError, RecursionError):
            parsed = None
    function = {"name": name, "arguments": parsed if isinstance(parsed, dict) else {"": arguments}}
    return {"id": call_id, "type": "function", "function": function}


def _changed_message(message: Message, change: Callable[[str, bool], str]) -> Message:
    def plain(text: str) -> str:
        return change(text, False)

    changed = dict(message)
    for key in message.keys() - {"role", "tool_calls"}:
        changed[key] = change(message[key], key == "content" and message["role"] == "assistant")
    if calls := message.get("tool_calls"):
        changed["tool_calls"] = [
            tool_call(
                plain(call["id"]),
                plain(call["function"]["name"]),
                changed_texts(call["function"]["arguments"], plain),
            )
            for call in calls
        ]
    return changed


@dataclass(frozen=True)
class Conversation:
    messages: Sequence[Message]
    tools: Sequence[Json] = ()  # each is {"type": "function", "function": {"name": ...}}
    variables: Mapping[str, Any] = field(default_factory=dict)  # more for the template
    opening: str = ""  # the start of the answer, for the model to continue

    def with_texts(self, change: Callable[[str, bool], str]) -> Self:
        """Changes all that a user wrote. `change` also hears whether a text is an answer."""

        def plain(text: str) -> str:
            return change(text, False)

        return replace(
            self,
            messages=[_changed_message(message, change) for message in self.messages],
            tools=changed_texts(self.tools, plain),
            variables={name: changed_texts(one, plain) for name, one in self.variables.items()},
            opening=change(self.opening, True),
        )

    def texts(self) -> list[tuple[str, bool]]:
        """What `with_texts` would change."""
        found: list[tuple[str, bool]] = []

        def collect(text: str, is_answer: bool) -> str:
            found.append((text, is_answer))
            return text

        self.with_texts(collect)
        return found

    @property
    def schemas(self) -> dict[str, Json]:
        """Of each tool's arguments, by its name."""
        return {tool["function"]["name"]: tool["function"]["parameters"] for tool in self.tools}
