"""What OpenAI's chats and completions share: fields, and a reply that is a list of choices."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.protocols.bodies import Generation
from pinfer_tune.serve.replies import Answer, Events, Reply, new_id
from pinfer_tune.serve.request import MAX_CHOICES, Stops, TokenLimit
from pinfer_tune.system.json_objects import FieldError, JsonObject, refused_with

ANY_OBJECT = {"type": "object"}


class StreamOptions(JsonObject):
    labels = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's


class _NamedSchema(JsonObject):
    labels = frozenset({"name", "description", "strict"})  # every schema is kept to strictly

    content: dict[str, Any] = Field(alias="schema")


class _ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    content: dict[str, Any] | None = Field(default=None, alias="schema")  # llama-server's form

    def answer_schema(self) -> Json | None:
        if self.type == "text":
            return None
        given = self.json_schema.content if self.json_schema else self.content
        if given is None and self.type == "json_schema":
            field = "response_format.json_schema"
            raise FieldError(f"{field} is required", field)
        return ANY_OBJECT if given is None else given


class ChoicesBody(Generation):
    neutral_values: ClassVar[dict[str, list[object]]] = {
        "best_of": [1],
        "echo": [False],
        "suffix": [""],
        "top_logprobs": [0],
        "modalities": [["text"]],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "verbosity": ["medium"],
        "min_tokens": [0],
        "stop_token_ids": [[]],
        "skip_special_tokens": [True],
        "typical_p": [1],
        "mirostat": [0],
        "grammar": [""],
    }

    max_tokens: TokenLimit = None
    max_completion_tokens: TokenLimit = None
    n_predict: TokenLimit = None  # llama-server's
    n: Annotated[
        int, Field(ge=1, le=MAX_CHOICES), refused_with(f"must be from 1 to {MAX_CHOICES}")
    ] = 1
    stop: Stops = []
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    response_format: _ResponseFormat | None = None

    def token_limit(self, default: int | None) -> int | None:
        given = {self.max_tokens, self.max_completion_tokens, self.n_predict} - {None}
        return (
            min((one for one in given if one is not None and one >= 0), default=-1)
            if given
            else default
        )

    def answer_schema(self) -> Json | None:
        return self.response_format.answer_schema() if self.response_format else None


class ChoicesReply(Reply):
    last_line = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(model, tokenizer, stream=body.stream)
        self._options, self._choices, self._id = body.stream_options, body.n, new_id(self.id_prefix)
        self._sent_scores: dict[int, int] = {}

    @abstractmethod
    def logprobs(self, answer: Answer, indices: range) -> Json: ...

    @abstractmethod
    def content(self, answer: Answer) -> Json:
        """The fields of a whole choice that hold its text."""

    def scored(self, answer: Answer) -> int:
        """The scores that updates have told of."""
        return answer.tokens

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [answer.outcome for answer in self.answers[:: self._choices]]
        prompt = sum(outcome.prompt_tokens for outcome in firsts)
        completion = sum(answer.tokens for answer in self.answers)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)},
        }

    def _with(self, choices: object) -> Json:
        kind = self.chunk_object if self.stream else self.whole_object
        fields = {"id": self._id, "object": kind, "created": self.created, "model": self.model}
        return fields | {"choices": choices}

    def _choice(self, answer: Answer, content: Json, *, is_last: bool) -> Json:
        logprobs, reason = None, answer.outcome.finish_reason if is_last else None
        if answer.outcome.scores is not None:
            new = range(self._sent_scores.get(answer.index, 0), self.scored(answer))
            self._sent_scores[answer.index], logprobs = new.stop, self.logprobs(answer, new)
        return {"index": answer.index, **content, "logprobs": logprobs, "finish_reason": reason}

    def chunk(self, answer: Answer, content: Json, *, is_last: bool = False) -> Json:
        chunk = self._with([self._choice(answer, content, is_last=is_last)])
        if self._options.continuous_usage_stats:
            return chunk | {"usage": self._usage()}
        return chunk | {"usage": None} if self._options.include_usage else chunk

    def finished(self) -> Events:
        if self._options.include_usage:
            yield self._with([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        choices = (self._choice(one, self.content(one), is_last=True) for one in self.answers)
        return self._with(choices) | {"usage": self._usage()}
