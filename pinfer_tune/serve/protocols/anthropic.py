"""Anthropic's /v1/messages."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.messages import CalledName, Function, Text, ToolName
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.planning import Planner
from pinfer_tune.serve.protocols.bodies import Generation, Question
from pinfer_tune.serve.protocols.turns import Turns
from pinfer_tune.serve.replies import Answer, Block, Events, Reply, new_id
from pinfer_tune.serve.request import (
    MAX_TOOLS,
    Effort,
    Request,
    Stops,
    TokenLimit,
    ToolChoice,
    conversation_of,
)
from pinfer_tune.system.json_objects import FieldError, JsonObject, by_type


class _Block(JsonObject):
    labels = frozenset({"cache_control", "citations", "signature", "caller", "parsed_output"})


class _Text(_Block):
    text: str


class _Thinking(_Block):
    thinking: str


class _Redacted(_Block):
    labels = frozenset({"data"})  # only the service that wrote it can read it


class _ToolUse(_Block):
    id: str
    name: CalledName
    input: dict[str, Any] = {}


class _ToolResult(_Block):
    tool_use_id: str
    content: Text = ""
    is_error: bool = False


_BLOCKS: dict[str, type[JsonObject]] = {
    "text": _Text,
    "thinking": _Thinking,
    "redacted_thinking": _Redacted,
    "tool_use": _ToolUse,
    "tool_result": _ToolResult,
}


class _Message(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Annotated[
        list[Annotated[Any, by_type(_BLOCKS)]],
        Field(fail_fast=True),
        BeforeValidator(
            lambda one: [{"type": "text", "text": one}] if isinstance(one, str) else one
        ),
    ]


class _Tool(JsonObject):
    labels = frozenset({"cache_control", "eager_input_streaming"})
    neutral_values: ClassVar[dict[str, list[object]]] = {"defer_loading": [False]}

    name: ToolName
    description: str = ""
    input_schema: dict[str, Any]
    strict: bool = False


class _ToolChoice(JsonObject):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: ToolName = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> ToolChoice:
        if self.type == "tool" and not self.name:
            raise FieldError("tool_choice.name is required", "tool_choice.name")
        several = not self.disable_parallel_tool_use
        if self.type == "any" or self.type == "tool":
            return ToolChoice("required", self.name, several)
        return ToolChoice(self.type, several=several)


class _ThinkingOptions(JsonObject):
    labels = frozenset({"display"})

    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=1)] | None = None


class _Format(JsonObject):
    type: Literal["json_schema"]
    content: dict[str, Any] = Field(alias="schema")


class _OutputOptions(JsonObject):
    effort: Effort | None = None
    format: _Format | None = None


class Body(Generation):
    neutral_values: ClassVar[dict[str, list[object]]] = {
        "context_management": [{"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}, {}],
        "mcp_servers": [[]],
    }

    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    system: Text = ""
    max_tokens: TokenLimit = None
    stop_sequences: Stops = []
    tools: Annotated[
        list[Annotated[Any, by_type({"custom": _Tool}, "custom")]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ] = []
    tool_choice: _ToolChoice = Field(default_factory=_ToolChoice)
    thinking: _ThinkingOptions | None = None
    output_config: _OutputOptions = Field(default_factory=_OutputOptions)
    chat_template_kwargs: dict[str, Any] = {}

    def _messages(self) -> list[Json]:
        turns = Turns()
        if self.system:
            turns.add_text("system", self.system)
        for message in self.messages:
            for block in message.content:
                match block:
                    case _Text():
                        turns.add_text(message.role, block.text)
                    case _Thinking():
                        turns.add_thinking(block.thinking)
                    case _ToolUse():
                        turns.add_call(block.id, block.name, block.input)
                    case _ToolResult():
                        text = f"Error: {block.content}" if block.is_error else block.content
                        turns.add_result(block.tool_use_id, text)
        return turns.messages

    def request(self) -> Request:
        messages, opening = self._messages(), ""
        if messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]:
            opening = messages.pop()["content"]
        if not messages:
            raise FieldError("messages has no turn of the user's", "messages")
        effort, thinking, output = self.output_config.effort, self.thinking, self.output_config
        if opening or (thinking and thinking.type == "disabled"):
            effort = "none"
        elif thinking:
            effort = effort or "medium"
        functions = [
            Function(name=tool.name, description=tool.description, parameters=tool.input_schema)
            for tool in self.tools
        ]
        return Request(
            self,
            conversation_of(messages, functions, self.chat_template_kwargs, effort, opening),
            "messages",
            max_tokens=self.max_tokens,
            stops=self.stop_sequences,
            schema=output.format.content if output.format else None,
            tool_choice=self.tool_choice.translated(),
            strict_tools=any(tool.strict for tool in self.tools),
            thinking_tokens=thinking.budget_tokens if thinking else None,
        )

    def reply(self, model: str, tokenizer: Tokenizer) -> Reply:
        return _Reply(model, tokenizer, stream=self.stream)


class Count(Body, Question):
    def answer(self, planner: Planner) -> Json:
        return {"input_tokens": len(planner.tokenise(self.request(), planner.limits.counted)[0])}


_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


def _content(block: Block) -> Json:
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = json.loads(block.text or "{}")
    except (ValueError, RecursionError):  # cut short, or malformed: it must not be run
        return {"type": "text", "text": f"{block.name}({block.text})"}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}


class _Reply(Reply):
    names_events = True

    def _ending(self) -> Json:
        outcome = self.answers[0].outcome
        reason = "stop_sequence" if outcome.stop_string else _STOP_REASONS[outcome.finish_reason]
        return {"stop_reason": reason, "stop_sequence": outcome.stop_string}

    def _usage(self) -> Json:
        outcome = self.answers[0].outcome
        return {
            "input_tokens": outcome.prompt_tokens - outcome.cached_tokens,
            "cache_read_input_tokens": outcome.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.answers[0].tokens,
        }

    def _message(self) -> Json:
        fields = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": self.model}
        return fields | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def whole(self) -> Json:
        message = self._message() | self._ending()
        message["content"] = list(map(_content, self.answers[0].blocks))
        has_calls = any(block["type"] == "tool_use" for block in message["content"])
        if message["stop_reason"] == "tool_use" and not has_calls:
            message["stop_reason"] = "end_turn"
        return message

    def began(self) -> Events:
        yield {"type": "message_start", "message": self._message()}

    def opened(self, answer: Answer, block: Block) -> Events:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": _content(block),
        }

    def grew(self, answer: Answer, block: Block, text: str) -> Events:
        kind, field = _DELTAS[block.kind]
        delta = {"type": kind, field: text}
        yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def closed(self, answer: Answer, block: Block) -> Events:
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self) -> Events:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}
