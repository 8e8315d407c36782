"""OpenAI's objects for an answer: whole, or as server-sent events."""

import json
import secrets
import time
from typing import Any

from pinfer_tune.serve.generator import Outcome
from pinfer_tune.serve.requests import Job

Json = dict[str, Any]


def event(content: Json) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()


def _usage(outcome: Outcome) -> Json:
    return {
        "prompt_tokens": outcome.prompt_tokens,
        "completion_tokens": outcome.completion_tokens,
        "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": outcome.cached_tokens},
    }


class Reply:
    def __init__(self, job: Job, model: str) -> None:
        self._job = job
        chat_object = "chat.completion.chunk" if job.stream else "chat.completion"
        self._common_fields = {
            "id": f"{'chatcmpl' if job.chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": chat_object if job.chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def _with_choice(self, content: Json, finish_reason: str | None = None) -> Json:
        choice = {"index": 0, **content, "logprobs": None, "finish_reason": finish_reason}
        usage = {"usage": None} if self._job.stream_usage else {}
        return {**self._common_fields, "choices": [choice], **usage}

    def whole(self, text: str, outcome: Outcome) -> Json:
        message = {"role": "assistant", "content": text, "refusal": None}
        content: Json = {"message": message} if self._job.chat else {"text": text}
        return self._with_choice(content, outcome.finish_reason) | {"usage": _usage(outcome)}

    def first_event(self) -> bytes:
        delta = {"role": "assistant", "content": ""}
        return event(self._with_choice({"delta": delta})) if self._job.chat else b""

    def text_event(self, text: str) -> bytes:
        content: Json = {"delta": {"content": text}} if self._job.chat else {"text": text}
        return event(self._with_choice(content))

    def last_events(self, outcome: Outcome) -> bytes:
        content: Json = {"delta": {}} if self._job.chat else {"text": ""}
        events = event(self._with_choice(content, outcome.finish_reason))
        if self._job.stream_usage:
            events += event({**self._common_fields, "choices": [], "usage": _usage(outcome)})
        return events + b"data: [DONE]\n\n"
