"""Reads a workload from a JSON Lines file of requests. Their text is counted, and never kept."""

import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from pinfer_tune.engine.sequence import common_length
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.tuned import MAX_CONTEXT
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.files import misspelling_of, read_json_lines

CountTokens = Callable[[str], int]

MAX_REQUESTS, MAX_CONCURRENCY = 100_000, 256
_USUAL_ANSWER_TOKENS = 128
_TOKENS_PER_MESSAGE = 5  # that a chat template adds
_COUNTED_BYTES = 1 << 20  # of the text; the rest is taken to have as many bytes to a token

# Each in the order in which they count. The names are those of the usual APIs and benchmarks.
_TEXT_KEYS = ("system", "instructions", "tools", "messages", "input", "prompt")
_PROMPT_KEYS = ("prompt_tokens", "input_tokens", "input_length")
_ANSWER_KEYS = (
    "output_tokens", "completion_tokens", "output_length", "max_completion_tokens",
    "max_output_tokens", "max_new_tokens", "max_tokens",
)  # fmt: skip
_MEDIA = (
    "image", "image_url", "input_image", "audio", "audio_url", "input_audio", "video", "video_url",
    "file", "input_file", "document",
)  # fmt: skip
_ONLY_TEXT = "it has an image, a sound, a video or a file, and only text is supported"
_MESSAGE_KEYS = {"content", "tool_calls", "type"}  # a message has at least one
_KEYS = (*_TEXT_KEYS, *_PROMPT_KEYS, *_ANSWER_KEYS, "shared_tokens", "concurrency")


@dataclass(frozen=True)
class Request:
    text: bytes  # empty where the file has only a length, or has cut the text short
    stated_tokens: int | None  # the prompt's length, where the file gives it
    extra_tokens: int  # that the prompt has beside its text, such as a chat template's
    shared_tokens: int | None
    answer_tokens: int
    concurrency: int


def _number(line: Mapping[str, Any], keys: Sequence[str], least: int, most: int) -> int | None:
    for key in keys:
        if (value := line.get(key)) is None or (key in _ANSWER_KEYS and value in (0, -1)):
            continue
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise InputError(f"{key} must be a whole number from {least} to {most}")
        return int(value)
    return None


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _part_text(part: Mapping[str, Any]) -> object:
    """A tool's result has parts of its own."""
    return _message_text(part) if part.get("content") else part.get("text", part)


def _message_text(message: object) -> str:
    if not (isinstance(message, dict) and message.keys() & _MESSAGE_KEYS):
        raise InputError("each message must be an object with a role and a content")
    content = message.get("content") or message.get("output") or message.get("arguments") or ""
    parts = content if isinstance(content, list) else [content]
    kinds = [part.get("type") for part in parts if isinstance(part, dict)]
    if message.get("images") or any(kind in _MEDIA for kind in kinds):
        raise InputError(_ONLY_TEXT)
    texts = (_part_text(part) if isinstance(part, dict) else part for part in parts)
    return "".join(map(_as_text, [*texts, message.get("tool_calls") or ""]))


def _prompt(line: Mapping[str, Any]) -> Iterator[tuple[str, int]]:
    """Each part's text, and the tokens that it has beside that."""
    for key in _TEXT_KEYS:
        if not (value := line.get(key)):
            continue
        is_list = isinstance(value, list)
        if key == "messages" and not is_list:
            raise InputError("messages must be an array")
        if isinstance(value, str) or key == "tools":
            yield _as_text(value), 0
        elif not is_list or (key == "prompt" and set(map(type, value)) != {int}):
            raise InputError(f"{key} must be a string")
        elif key == "prompt":
            yield "", len(value)
        elif key == "system":
            yield _message_text({"content": value}), _TOKENS_PER_MESSAGE
        else:
            yield from ((_message_text(message), _TOKENS_PER_MESSAGE) for message in value)


def _stated_lengths(line: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """Of the prompt, and of its start that an earlier request had."""
    read, written = (
        _number(line, [f"cache_{use}_input_tokens"], 0, MAX_CONTEXT) or 0
        for use in ("read", "creation")
    )
    # Anthropic's input_tokens leaves out what its cache read or wrote. OpenAI's counts it.
    apart = read + written if line.get("prompt_tokens") is None else 0
    length = _number(line, _PROMPT_KEYS, 0 if apart else 1, MAX_CONTEXT - apart)
    length = None if length is None else length + apart
    for key in ("prompt_tokens_details", "input_tokens_details"):
        if isinstance(details := line.get(key), dict):
            read = read or _number(details, ["cached_tokens"], 0, length or MAX_CONTEXT) or 0
    shared = _number(line, ["shared_tokens"], 0, length or MAX_CONTEXT)
    return length, (read or None) if shared is None else shared


def _request(line: Mapping[str, Any]) -> Request:
    for nested in ("body", "usage"):  # as in OpenAI's batch files, and in its answers
        if isinstance(line.get(nested), dict):
            line = {**line, **line[nested]}
    for key in line.keys() - _KEYS:
        if meant := misspelling_of(key.lower(), [one for one in _KEYS if one not in line]):
            raise unknown("key", key, [meant])
    if line.get("images"):
        raise InputError(_ONLY_TEXT)
    parts, (length, shared) = list(_prompt(line)), _stated_lengths(line)
    if not (parts or length):
        raise InputError("a request needs a prompt, messages or prompt_tokens")
    text = "".join(text for text, _ in parts).encode(errors="replace")
    return Request(
        text=text if len(text) >= (length or 0) else b"",  # a token has at least one byte
        stated_tokens=length,
        extra_tokens=sum(tokens for _, tokens in parts),
        shared_tokens=shared,
        answer_tokens=_number(line, _ANSWER_KEYS, 1, MAX_CONTEXT) or _USUAL_ANSWER_TOKENS,
        concurrency=_number(line, ["concurrency"], 1, MAX_CONCURRENCY) or 1,
    )


def _requests(path: Path) -> Iterator[Request]:
    for count, (number, line) in enumerate(read_json_lines(path), 1):
        if count > MAX_REQUESTS:
            raise InputError(f"{path} has more than {MAX_REQUESTS} requests; give a sample")
        try:
            yield _request(line)
        except RecursionError as error:
            raise InputError(f"{path}, line {number}, is nested too deeply") from error
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error


def _text_tokens(texts: Sequence[bytes], count_tokens: CountTokens) -> list[float]:
    """Of a large file, an evenly spread sample is tokenised."""
    step = max(math.ceil(sum(map(len, texts)) / _COUNTED_BYTES), 1)
    sample = {text[:_COUNTED_BYTES] for text in [*filter(None, texts)][::step]}
    counted = {text: count_tokens(text.decode(errors="ignore")) for text in sample}
    per_byte = sum(counted.values()) / max(sum(map(len, counted)), 1)
    return [counted.get(text, per_byte * len(text)) for text in texts]


def _shared_share(texts: Sequence[bytes]) -> float:
    """Of a prompt, the part that another began with too. In sorted order, that is its neighbour."""
    if len(texts) < 2:
        return 0
    arrays = [np.frombuffer(text, np.uint8).data for text in sorted(texts)]
    return fmean(common_length(*pair) for pair in pairwise(arrays)) / fmean(map(len, texts))


def read_requests(path: Path) -> list[Request]:
    if not (requests := list(_requests(path))):
        raise InputError(f"{path} has no requests")
    return requests


def workload_of(requests: Sequence[Request], count_tokens: CountTokens) -> Workload:
    texts = [request.text for request in requests]
    counts = zip(requests, _text_tokens(texts, count_tokens), strict=True)
    prompts = [(one, one.stated_tokens or tokens + one.extra_tokens) for one, tokens in counts]
    share = _shared_share([*filter(None, texts)])
    shared = fmean(
        share * tokens * bool(one.text) if one.shared_tokens is None else one.shared_tokens
        for one, tokens in prompts
    )
    prompt_tokens = max(round(fmean(tokens for _, tokens in prompts)), 1)
    return Workload(
        name="file",
        prompt_tokens=prompt_tokens,
        shared_tokens=min(round(shared), prompt_tokens - 1),
        answer_tokens=round(fmean(request.answer_tokens for request in requests)),
        longest_tokens=max(math.ceil(tokens) + one.answer_tokens for one, tokens in prompts),
        concurrency=max(request.concurrency for request in requests),
    )
