"""OpenAI's /v1/completions."""

import math
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.protocols.choices import ChoicesBody, ChoicesReply
from pinfer_tune.serve.replies import Answer, Block, Events, Reply
from pinfer_tune.serve.request import Request, TopLogprobs
from pinfer_tune.system.json_objects import refused_with

_DEFAULT_TOKENS = 16  # OpenAI's


def _as_batch(prompt: Any) -> Any:
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


class Body(ChoicesBody):
    prompt: Annotated[
        list[str | Annotated[list[int], Field(fail_fast=True)]],
        Field(fail_fast=True),
        BeforeValidator(_as_batch),
        refused_with("must be a string or an array of token ids, or an array of those"),
    ]
    echo: bool = False
    logprobs: Annotated[TopLogprobs, BeforeValidator(lambda one: None if one is False else one)] = (
        None
    )

    def request(self) -> Request:
        return Request(
            self,
            self.prompt,
            "prompt",
            max_tokens=self.token_limit(_DEFAULT_TOKENS),
            choices=self.n,
            stops=self.stop,
            top_logprobs=self.logprobs,
            echo=self.echo,
            schema=self.answer_schema(),
        )

    def reply(self, model: str, tokenizer: Tokenizer) -> Reply:
        return _Reply(self, model, tokenizer)


class _Reply(ChoicesReply):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Body, model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, model, tokenizer)
        self._echoes = body.echo

    def scored(self, answer: Answer) -> int:
        return answer.tokens + self._echoes * answer.outcome.prompt_tokens

    def logprobs(self, answer: Answer, indices: range) -> Json:
        scores = answer.outcome.scores
        assert scores is not None

        def likeliest(index: int) -> Json | None:
            """With the token itself. Of two with the same name, the likelier counts."""
            if math.isnan((row := scores.at(index))[0].logprob):
                return None
            found: Json = {}
            for one in sorted(row, key=lambda one: -one.logprob):
                found.setdefault(self.named(one)[0], one.logprob)
            return found

        own = (scores.at(index)[0].logprob for index in indices)
        return {
            "tokens": (self.named(scores.at(index)[0])[0] for index in indices),
            "token_logprobs": (None if math.isnan(one) else one for one in own),
            "top_logprobs": map(likeliest, indices),
            "text_offset": (scores.offsets[index] for index in indices),
        }

    def content(self, answer: Answer) -> Json:
        return {"text": answer.text("text")}

    def has_token(self, answer: Answer) -> Events:
        yield self.chunk(answer, {"text": ""})

    def grew(self, answer: Answer, block: Block, text: str) -> Events:
        yield self.chunk(answer, {"text": text})

    def ended(self, answer: Answer) -> Events:
        yield self.chunk(answer, {"text": ""}, is_last=True)
