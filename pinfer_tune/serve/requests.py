"""Turns the body of a completion request into a job for the engine."""

from array import array
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from pinfer_tune.engine.generation import Sampler
from pinfer_tune.model.prompts import TooLongError, check_text
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.errors import ApiError
from pinfer_tune.serve.limits import Limits
from pinfer_tune.serve.schema import ChatRequest, CompletionRequest
from pinfer_tune.system.errors import InputError

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's default. A chat may fill the context.


@dataclass(frozen=True)
class Job:
    chat: bool
    prompt: Sequence[int]
    sampler: Sampler
    max_tokens: int
    stops: Sequence[str]
    stream: bool
    stream_usage: bool


@dataclass(frozen=True)
class RequestParser:
    tokenizer: Tokenizer
    vocab_size: int
    limits: Limits

    def parse(self, body: bytes | bytearray, *, chat: bool) -> Job:
        if chat and self.tokenizer.config.chat_template is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions")
        request = ChatRequest.parse(body) if chat else CompletionRequest.parse(body)
        try:
            prompt = self._tokenise(request)
        except InputError as error:
            param = "messages" if chat else "prompt"
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            raise ApiError(400, str(error), param=param, code=code) from None
        token_limits = filter(None, (request.max_tokens, request.max_completion_tokens))
        default_limit = self.limits.context if chat else _DEFAULT_COMPLETION_TOKENS
        return Job(
            chat=chat,
            prompt=array("i", prompt),  # a tenth of a list's size, while it waits in the queue
            sampler=self._sampler(request),
            max_tokens=min(token_limits, default=default_limit),
            stops=[stop for stop in request.stop if stop],
            stream=request.stream,
            stream_usage=request.stream_options.include_usage,
        )

    def _sampler(self, request: ChatRequest | CompletionRequest) -> Sampler:
        if request.top_p == 0:
            return Sampler()
        sampling = self.tokenizer.config.sampling.changed(
            temperature=request.temperature,
            top_k=0 if request.top_k == -1 else request.top_k,  # vLLM's clients send -1
            top_p=request.top_p,
            min_p=request.min_p,
        )
        return Sampler(**asdict(sampling), seed=request.seed)

    def _tokenise(self, request: ChatRequest | CompletionRequest) -> Sequence[int]:
        limits = self.limits.prompt
        if isinstance(request, ChatRequest):
            messages = [message.for_template() for message in request.messages]
            return self.tokenizer.encode_chat(messages, limits)
        if isinstance(request.prompt, str):
            check_text(request.prompt)
            return self.tokenizer.encode_text(request.prompt, limits)
        if not all(0 <= token < self.vocab_size for token in request.prompt):
            raise InputError(f"prompt has a token id outside 0 to {self.vocab_size - 1}")
        limits.check_count(request.prompt)
        return request.prompt
