"""A conversation, in the form that chat templates take."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any, Self

from pinfer_tune.system.json_objects import is_too_deep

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
    if isinstance(text := arguments, str):
        arguments = {"": text}
        with suppress(ValueError, RecursionError):
            parsed = json.loads(text.strip() or "{}")
            if isinstance(parsed, dict) and not is_too_deep(parsed):
                arguments = parsed
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def said_by_user(messages: Sequence[Message], role: str, form: str = "{}") -> list[Message]:
    """For a template that lacks a role. Its texts join the user's turn, so the turns alternate."""
    turns: list[Message] = []
    for is_users, group in groupby(messages, lambda message: message["role"] in ("user", role)):
        run = list(group)
        if not (is_users and any(message["role"] == role for message in run)):
            turns += run
            continue
        texts = ((form if one["role"] == role else "{}").format(one["content"]) for one in run)
        turns.append({"role": "user", "content": "\n\n".join(texts)})
    return turns


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    first = list(takewhile(lambda message: message["role"] == "system", messages))
    joined = {"role": "system", "content": "\n\n".join(message["content"] for message in first)}
    rest = said_by_user(messages[len(first) :], "system")
    return [joined, *rest] if first else rest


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
