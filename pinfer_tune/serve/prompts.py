"""From a request's `prompt` or `messages` to token ids that fit the context."""

from collections.abc import Sequence
from dataclasses import dataclass

from pinfer_tune.errors import InputError
from pinfer_tune.model.tokenizer import Prompt, Tokenizer, render_messages
from pinfer_tune.serve.errors import ApiError
from pinfer_tune.serve.fields import Fields
from pinfer_tune.serve.limits import Limits

# Templates know the developer by the older name.
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_NEUTRAL_IN_MESSAGES: dict[str, list[object]] = {"tool_calls": [[]], "annotations": [[]]}
_PIECE_CHARACTERS = 1024
_TOKENS_PER_CUT = 16  # generous: cutting a word in two adds only a few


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
        try:
            text = render_messages(self.tokenizer.config, messages)
        except InputError as error:
            raise ApiError(400, str(error), param="messages") from None
        return self._encode(text, "messages", special=False)

    def of_completion(self, fields: Fields) -> Sequence[int]:
        prompt = fields.any("prompt")
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]  # a batch of one
        if isinstance(prompt, str):
            return self._encode(prompt, "prompt", special=True)
        if not isinstance(prompt, list) or any(type(token) is not int for token in prompt):
            raise fields.refusal("prompt", "must be one string, or one array of token ids")
        if not all(0 <= token < self.vocab for token in prompt):
            raise fields.refusal("prompt", f"has a token id outside 0 to {self.vocab - 1}")
        return self._fitting(prompt, "prompt")

    def _encode(self, text: str, param: str, *, special: bool) -> Sequence[int]:
        try:
            self._check_size(Prompt(text).text, param)
            return self._fitting(self.tokenizer.encode(text, special=special), param)
        except InputError as error:
            raise ApiError(400, str(error), param=param) from None

    def _check_size(self, text: str, param: str) -> None:
        """Tokenising takes hundreds of bytes a token, so a long text is first counted in pieces."""
        if (size := len(text.encode())) > self.limits.prompt_bytes:
            raise self._too_long(f"{size} bytes, over the {self.limits.prompt_bytes} for", param)
        if size > self.limits.context:
            starts = range(0, len(text), _PIECE_CHARACTERS)
            pieces = (text[start : start + _PIECE_CHARACTERS] for start in starts)
            count = sum(len(self.tokenizer.encode(piece, special=False)) for piece in pieces)
            if count - _TOKENS_PER_CUT * len(starts) > self.limits.context:
                raise self._too_long(f"about {count} tokens, more than", param)

    def _fitting(self, ids: Sequence[int], param: str) -> Sequence[int]:
        if not ids:
            raise ApiError(400, "the prompt has no tokens", param=param)
        if len(ids) > self.limits.context:
            raise self._too_long(f"{len(ids)} tokens, more than", param)
        return ids

    def _too_long(self, comparison: str, param: str) -> ApiError:
        message = f"the prompt has {comparison} the context of {self.limits.context} tokens"
        return ApiError(400, message, param=param, code="context_length_exceeded")
