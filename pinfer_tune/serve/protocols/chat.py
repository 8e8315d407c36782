"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import Field

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.chat.messages import Chat, Function, ToolName
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.protocols.choices import ChoicesBody, ChoicesReply
from pinfer_tune.serve.replies import Answer, Block, Events, Reply
from pinfer_tune.serve.request import (
    MAX_TOOLS,
    Effort,
    Request,
    ToolChoice,
    TopLogprobs,
    conversation_of,
)
from pinfer_tune.serve.scores import Scored
from pinfer_tune.system.json_objects import FieldError, JsonObject, refused_with


class _Tool(JsonObject):
    labels = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function


class _Name(JsonObject):
    name: ToolName


class _NamedChoice(JsonObject):
    type: Literal["function"]
    function: _Name


class Body(Chat, ChoicesBody):
    logprobs: bool = False
    top_logprobs: TopLogprobs = None
    tools: Annotated[list[_Tool], Field(max_length=MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | _NamedChoice,
        refused_with("must be auto, none, required, or one function"),
    ] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise FieldError("top_logprobs needs logprobs: true", "top_logprobs")
        messages = [message.for_template() for message in self.messages]
        functions = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, str):
            choice = ToolChoice(self.tool_choice, several=self.parallel_tool_calls)
        else:
            choice = ToolChoice("required", self.tool_choice.function.name)
        return Request(
            self,
            conversation_of(messages, functions, self.chat_template_kwargs, self.reasoning_effort),
            "messages",
            max_tokens=self.token_limit(None),
            choices=self.n,
            stops=self.stop,
            top_logprobs=(self.top_logprobs or 0) if self.logprobs else None,
            schema=self.answer_schema(),
            tool_choice=choice,
            strict_tools=any(function.strict for function in functions),
        )

    def reply(self, model: str, tokenizer: Tokenizer) -> Reply:
        return _Reply(self, model, tokenizer)


def _call(block: Block) -> Json:
    function = {"name": block.name, "arguments": block.text}
    return {"id": f"call_{block.id}", "type": "function", "function": function}


class _Reply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: Body, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._calls: dict[int, int] = {}  # of each answer that has sent anything

    def logprobs(self, answer: Answer, indices: range) -> Json:
        scores = answer.outcome.scores
        assert scores is not None

        def described(scored: Scored) -> Json:
            name, spelling = self.named(scored)
            return {"token": name, "logprob": scored.logprob, "bytes": list(spelling)}

        content = (
            described(own) | {"top_logprobs": list(map(described, others))}
            for own, *others in map(scores.at, indices)
        )
        return {"content": content, "refusal": None}

    def content(self, answer: Answer) -> Json:
        calls, text = list(map(_call, answer.of_kind("call"))), answer.text("text")
        message = {"role": "assistant", "content": text or (None if calls else ""), "refusal": None}
        optional = {"reasoning_content": answer.text("thinking"), "tool_calls": calls}
        return {"message": message | {name: one for name, one in optional.items() if one}}

    def _delta(self, answer: Answer, delta: Json, *, is_last: bool = False) -> Events:
        yield from self.has_token(answer)
        yield self.chunk(answer, {"delta": delta}, is_last=is_last)

    def has_token(self, answer: Answer) -> Events:
        if answer.index not in self._calls:
            self._calls[answer.index] = 0
            yield self.chunk(answer, {"delta": {"role": "assistant", "content": ""}})

    def opened(self, answer: Answer, block: Block) -> Events:
        if block.kind == "call":
            index = self._calls.get(answer.index, 0)
            yield from self._delta(answer, {"tool_calls": [{"index": index, **_call(block)}]})
            self._calls[answer.index] += 1

    def grew(self, answer: Answer, block: Block, text: str) -> Events:
        if block.kind == "call":
            call = {"index": self._calls[answer.index] - 1, "function": {"arguments": text}}
            yield from self._delta(answer, {"tool_calls": [call]})
        else:
            field = "content" if block.kind == "text" else "reasoning_content"
            yield from self._delta(answer, {field: text})

    def ended(self, answer: Answer) -> Events:
        yield from self._delta(answer, {}, is_last=True)
