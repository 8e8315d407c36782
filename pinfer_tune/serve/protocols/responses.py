"""OpenAI's /v1/responses, without stored state."""

import json
from itertools import count
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.messages import CalledName, Function, Text, ToolName
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.errors import ApiError
from pinfer_tune.serve.protocols.bodies import Generation
from pinfer_tune.serve.protocols.choices import ANY_OBJECT
from pinfer_tune.serve.protocols.turns import Turns
from pinfer_tune.serve.replies import Answer, Block, Events, Reply, new_id
from pinfer_tune.serve.request import (
    MAX_TOOLS,
    Effort,
    Request,
    TokenLimit,
    ToolChoice,
    conversation_of,
)
from pinfer_tune.system.json_objects import FieldError, JsonObject, by_type, refused_with


class _Item(JsonObject):
    labels = frozenset({"id", "status", "phase", "parsed_arguments"})


class _Message(_Item):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text


class _Call(_Item):
    call_id: str
    name: CalledName
    arguments: str = ""


class _Result(_Item):
    call_id: str
    output: Text


class _Thought(JsonObject):
    type: Literal["reasoning_text", "summary_text", "text"]
    text: str


class _Reasoning(_Item):
    labels = _Item.labels | {"encrypted_content"}  # only the service that wrote it can read it

    content: Annotated[list[_Thought], Field(fail_fast=True)] = []
    summary: Annotated[list[_Thought], Field(fail_fast=True)] = []


_ITEMS: dict[str, type[JsonObject]] = {
    "message": _Message,
    "function_call": _Call,
    "function_call_output": _Result,
    "reasoning": _Reasoning,
}


class _NamedChoice(JsonObject):
    type: Literal["function"]
    name: ToolName


class _ReasoningOptions(JsonObject):
    labels = frozenset({"summary", "generate_summary"})  # the thinking itself is given

    effort: Effort | None = None


class _Format(JsonObject):
    labels = frozenset({"name", "description", "strict"})

    type: Literal["text", "json_object", "json_schema"] = "text"
    content: dict[str, Any] | None = Field(default=None, alias="schema")

    def answer_schema(self) -> Json | None:
        if self.type == "json_schema" and self.content is None:
            raise FieldError("text.format.schema is required", "text.format.schema")
        return {"text": None, "json_object": ANY_OBJECT, "json_schema": self.content}[self.type]


class _TextOptions(JsonObject):
    neutral_values: ClassVar[dict[str, list[object]]] = {"verbosity": ["medium"]}

    format: _Format = Field(default_factory=_Format)


class Body(Generation):
    labels = Generation.labels | {"stream_options"}
    neutral_values: ClassVar[dict[str, list[object]]] = {
        "include": [[], ["reasoning.encrypted_content"]],
        "background": [False],
        "truncation": ["disabled"],
        "top_logprobs": [0],
    }

    input: Annotated[
        list[Annotated[Any, by_type(_ITEMS, "message")]],
        Field(min_length=1, fail_fast=True),
        BeforeValidator(
            lambda one: [{"role": "user", "content": one}] if isinstance(one, str) else one
        ),
    ]
    instructions: str = ""
    max_output_tokens: TokenLimit = None
    tools: Annotated[
        list[Annotated[Any, by_type({"function": Function})]],
        Field(max_length=MAX_TOOLS, fail_fast=True),
    ] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | _NamedChoice,
        refused_with("must be auto, none, required, or one function"),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _ReasoningOptions = Field(default_factory=_ReasoningOptions)
    text: _TextOptions = Field(default_factory=_TextOptions)
    chat_template_kwargs: dict[str, Any] = {}

    def _messages(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.add_text("system", self.instructions)
        for item in self.input:
            match item:
                case _Message():
                    turns.add_text(item.role, item.content)
                case _Call():
                    turns.add_call(item.call_id, item.name, item.arguments)
                case _Result():
                    turns.add_result(item.call_id, item.output)
                case _Reasoning():
                    turns.add_thinking("\n".join(one.text for one in item.content or item.summary))
        if not turns.messages:
            raise FieldError("input has no message", "input")
        return turns.messages

    def request(self) -> Request:
        if isinstance(self.tool_choice, str):
            choice = ToolChoice(self.tool_choice, several=self.parallel_tool_calls)
        else:
            choice = ToolChoice("required", self.tool_choice.name)
        variables, effort = self.chat_template_kwargs, self.reasoning.effort
        return Request(
            self,
            conversation_of(self._messages(), self.tools, variables, effort),
            "input",
            max_tokens=self.max_output_tokens,
            schema=self.text.format.answer_schema(),
            tool_choice=choice,
            strict_tools=any(tool.strict for tool in self.tools),
        )

    def reply(self, model: str, tokenizer: Tokenizer) -> Reply:
        return _Reply(self, model, tokenizer)


_TEXT_EVENTS = {
    "text": "output_text",
    "thinking": "reasoning_text",
    "call": "function_call_arguments",
}
_ID_PREFIXES = {"text": "msg_", "thinking": "rs_", "call": "fc_"}


def _part(block: Block) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _TEXT_EVENTS[block.kind], "text": block.text, **more}


def _item(block: Block, status: str) -> Json:
    item = {"id": _ID_PREFIXES[block.kind] + block.id, "status": status}
    if block.kind == "call":
        call = {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        return {"type": "function_call", **item, **call}
    content = [] if status == "in_progress" else [_part(block)]
    if block.kind == "thinking":
        return {"type": "reasoning", **item, "summary": [], "content": content}
    return {"type": "message", **item, "role": "assistant", "content": content}


def _status(answer: Answer, block: Block) -> str:
    is_cut = answer.has_ended and answer.outcome.finish_reason == "length"
    return "incomplete" if is_cut and block is answer.blocks[-1] else "completed"


class _Reply(Reply):
    names_events = True

    def __init__(self, body: Body, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(model, tokenizer, stream=body.stream)
        self._id, self._numbers = new_id("resp_"), count()
        # As text, which takes far less memory.
        self._tools = [json.dumps({"type": "function", **dict(tool)}) for tool in body.tools]
        repeated = {
            "tool_choice",
            "parallel_tool_calls",
            "max_output_tokens",
            "temperature",
            "top_p",
        }
        self._repeated = body.model_dump(include=repeated)

    def _response(self, status: str) -> Json:
        fields = {"id": self._id, "object": "response", "created_at": self.created}
        fields |= {"model": self.model, "status": status, "store": False, "error": None}
        fields |= {"incomplete_details": None, "output": [], "usage": None}
        return fields | self._repeated | {"tools": map(json.loads, self._tools)}

    def whole(self) -> Json:
        answer = self.answers[0]
        outcome = answer.outcome
        is_cut = outcome.finish_reason == "length"
        return self._response("incomplete" if is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": [_item(block, _status(answer, block)) for block in answer.blocks],
            "usage": {
                "input_tokens": outcome.prompt_tokens,
                "input_tokens_details": {"cached_tokens": outcome.cached_tokens},
                "output_tokens": answer.tokens,
                "output_tokens_details": {"reasoning_tokens": answer.thinking_tokens},
                "total_tokens": outcome.prompt_tokens + answer.tokens,
            },
        }

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _about(self, block: Block, kind: str, **fields: object) -> Json:
        place = {"item_id": _ID_PREFIXES[block.kind] + block.id, "output_index": block.index}
        place |= {} if block.kind == "call" else {"content_index": 0}
        place |= {"logprobs": []} if kind.startswith("output_text") else {}
        return self._event(kind, **place, **fields)

    def began(self) -> Events:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def opened(self, answer: Answer, block: Block) -> Events:
        item = _item(block, "in_progress")
        yield self._event("output_item.added", output_index=block.index, item=item)
        if block.kind != "call":
            yield self._about(block, "content_part.added", part=_part(block))

    def grew(self, answer: Answer, block: Block, text: str) -> Events:
        yield self._about(block, f"{_TEXT_EVENTS[block.kind]}.delta", delta=text)

    def closed(self, answer: Answer, block: Block) -> Events:
        done = f"{_TEXT_EVENTS[block.kind]}.done"
        if block.kind == "call":
            yield self._about(block, done, name=block.name, arguments=block.text)
        else:
            yield self._about(block, done, text=block.text)
            yield self._about(block, "content_part.done", part=_part(block))
        item = _item(block, _status(answer, block))
        yield self._event("output_item.done", output_index=block.index, item=item)

    def finished(self) -> Events:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def error_event(self, error: ApiError) -> Json:
        own = {"message": str(error), "code": error.code, "param": error.param}
        return error.body | own | {"sequence_number": next(self._numbers)}
