"""From a request's `prompt` or `messages` to token ids that fit the context."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from pinfer_tune.model.prompts import TooLongError, check_text
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.errors import ApiError
from pinfer_tune.serve.fields import Fields
from pinfer_tune.serve.limits import Limits
from pinfer_tune.system.errors import InputError

# Templates know the developer by the older name.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_NEUTRAL_IN_MESSAGES: dict[str, list[object]] = {"tool_calls": [[]], "annotations": [[]]}


def _text_part(part: Fields) -> str:
    if part.required("type", str) != "text":
        raise part.refusal("type", "must be text, the only kind of content that is supported")
    text = part.required("text", str)
    part.finish({})
    return text


def _message(fields: Fields) -> dict[str, str]:
    if (role := fields.required("role", str)) not in _ROLES:
        raise fields.refusal("role", f"must be one of {', '.join(_ROLES)}")
    content, path = fields.any("content"), fields.path("content")
    if isinstance(content, list):
        content = "\n".join(_text_part(Fields(p, f"{path}[{i}]")) for i, p in enumerate(content))
    name = fields.optional("name", str)
    fields.finish(_NEUTRAL_IN_MESSAGES)
    if not isinstance(content, str):
        raise fields.refusal("content", "must be a string, or an array of text parts")
    return {"role": _ROLES[role], "content": content} | ({"name": name} if name else {})


@contextmanager
def _refused_as(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        code = "context_length_exceeded" if isinstance(error, TooLongError) else None
        raise ApiError(400, str(error), param=param, code=code) from None


@dataclass(frozen=True)
class Prompts:
    tokenizer: Tokenizer
    vocab: int
    limits: Limits

    def of_chat(self, fields: Fields) -> Sequence[int]:
        if self.tokenizer.config.chat_template is None:
            raise ApiError(400, "this model has no chat template; use /v1/completions")
        if not (given := fields.required("messages", list)):
            raise fields.refusal("messages", "must not be empty")
        messages = [_message(Fields(one, f"messages[{i}]")) for i, one in enumerate(given)]
        with _refused_as("messages"):
            return self.tokenizer.encode_chat(messages, self.limits.prompt)

    def of_completion(self, fields: Fields) -> Sequence[int]:
        prompt = fields.any("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]  # a batch of one
        if isinstance(prompt, str):
            with _refused_as("prompt"):
                check_text(prompt)
                return self.tokenizer.encode_text(prompt, self.limits.prompt)
        if not isinstance(prompt, list) or any(type(token) is not int for token in prompt):
            raise fields.refusal("prompt", "must be one string, or one array of token ids")
        if not all(0 <= token < self.vocab for token in prompt):
            raise fields.refusal("prompt", f"has a token id outside 0 to {self.vocab - 1}")
        with _refused_as("prompt"):
            self.limits.prompt.check_count(prompt)
        return prompt
