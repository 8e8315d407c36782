"""What a completion request asks for."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from pinfer_tune.engine.generation import Sampler
from pinfer_tune.serve.fields import Fields
from pinfer_tune.serve.prompts import Prompts

_DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat has no default
_MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 256

# They label a request or steer a hosted service, and have no bearing on the answer.
_LABELS = ("model", "user", "safety_identifier", "prompt_cache_key")
# What the server cannot do, with the values that do not ask for it.
_NEUTRAL: dict[str, list[object]] = {
    "n": [1],
    "best_of": [1],
    "echo": [False],
    "suffix": [""],
    "frequency_penalty": [0],
    "presence_penalty": [0],
    "logit_bias": [{}],
    "logprobs": [False],
    "top_logprobs": [0],
    "response_format": [{"type": "text"}],
    "modalities": [["text"]],
    "tools": [[]],
    "tool_choice": ["none", "auto"],
    "parallel_tool_calls": [True, False],
    "functions": [[]],
    "function_call": ["none", "auto"],
    "reasoning_effort": ["none"],
    "verbosity": ["medium"],
    "service_tier": ["auto", "default"],
    "store": [False],
    "metadata": [{}],
}


@dataclass(frozen=True)
class Job:
    chat: bool
    prompt: Sequence[int]
    sampler: Sampler
    max_tokens: int
    stops: Sequence[str]
    stream: bool
    stream_usage: bool


def _sampler(fields: Fields) -> Sampler:
    temperature, top_p = fields.number("temperature", 2, 1), fields.number("top_p", 1, 1)
    seed = fields.optional("seed", int)
    return Sampler(temperature, top_p, seed) if top_p else Sampler()


def _max_tokens(fields: Fields, default: int) -> int:
    given = []
    for name in ("max_tokens", "max_completion_tokens"):
        if (count := fields.optional(name, int)) is not None:
            if count < 1:
                raise fields.refusal(name, "must be 1 or more")
            given.append(count)
    return min(given, default=default)


def _stops(fields: Fields) -> list[str]:
    given = fields.any("stop")
    stops = given if isinstance(given, list) else [] if given is None else [given]
    if len(stops) > _MAX_STOPS or not all(
        isinstance(stop, str) and len(stop) <= _MAX_STOP_CHARACTERS for stop in stops
    ):
        raise fields.refusal(
            "stop", f"must be up to {_MAX_STOPS} strings of up to {_MAX_STOP_CHARACTERS} characters"
        )
    return [stop for stop in stops if stop]


def _stream_usage(fields: Fields) -> bool:
    options = Fields(fields.optional("stream_options", dict) or {}, "stream_options")
    wanted = options.optional("include_usage", bool)
    options.finish({"include_obfuscation": [False]})
    return bool(wanted)


def parse(body: bytes | bytearray, prompts: Prompts, *, chat: bool) -> Job:
    fields = Fields.parse(body)
    for name in _LABELS:
        fields.optional(name, str)
    prompt = prompts.of_chat(fields) if chat else prompts.of_completion(fields)
    job = Job(
        chat,
        array("i", prompt),  # a tenth of a list's size, while it waits in the queue
        _sampler(fields),
        _max_tokens(fields, prompts.limits.context if chat else _DEFAULT_COMPLETION_TOKENS),
        _stops(fields),
        bool(fields.optional("stream", bool)),
        _stream_usage(fields),
    )
    fields.finish(_NEUTRAL)
    return job
