"""Turns a request into all that its jobs need, in a form that is small while it waits."""

import hashlib
import json
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pinfer_tune.engine.sampler import Penalties
from pinfer_tune.model.chat.conversation import Conversation, Json
from pinfer_tune.model.chat.formats.base import Expected
from pinfer_tune.model.chat.grammar import SPACE, Grammar
from pinfer_tune.model.prompts import PromptLimits, TooLongError, check_text
from pinfer_tune.model.sampling import Sampling
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.limits import MAX_SCHEMA_BYTES, Limits
from pinfer_tune.serve.request import MAX_CHOICES, Options, Request
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.json_objects import FieldError
from pinfer_tune.system.units import format_size

_LLAMA_CPP_WINDOW = 64  # its default for repeat_last_n
_BYTES_PER_BIAS = 100


def _packed(schema: Json, field: str) -> str:
    if len(text := json.dumps(schema, separators=(",", ":"))) > MAX_SCHEMA_BYTES:
        raise FieldError(f"{field} has a schema of over {format_size(MAX_SCHEMA_BYTES)}", field)
    return text


class _PackedSchemas(Mapping[str, Json]):
    """As objects, they would take up to 32 times the memory."""

    def __init__(self, schemas: Mapping[str, Json]) -> None:
        self.texts = {name: _packed(schema, "tools") for name, schema in schemas.items()}

    def __getitem__(self, name: str) -> Json:
        return dict(json.loads(self.texts[name]))

    def __iter__(self) -> Iterator[str]:
        return iter(self.texts)

    def __len__(self) -> int:
        return len(self.texts)


@dataclass(frozen=True)
class Plan:
    prompts: Sequence[Sequence[int]]
    choices: int  # for each prompt
    max_tokens: int
    sampling: Sampling
    penalties: Penalties
    seed: int | None
    stops: Sequence[str]
    ignore_eos: bool
    top_logprobs: int | None
    echo: bool
    expected: Expected | None  # None for a plain completion
    continues: bool  # its text goes on from that of the prompt
    grammar: str | None
    thinking_tokens: int | None
    owner: bytes  # only conversations of the same owner are reused
    reuse: bool

    @property
    def count(self) -> int:
        return len(self.prompts) * self.choices

    def answer_tokens(self, context: int) -> int:
        """The most that its answers can have in all."""
        return self.choices * sum(
            min(self.max_tokens, context + 1 - len(prompt)) + self.echo * len(prompt)
            for prompt in self.prompts
        )


@dataclass(frozen=True)
class Planner:
    tokenizer: Tokenizer
    limits: Limits

    def plan(self, request: Request, api_key: str) -> Plan:
        options, given = request.options, request.prompts
        if not isinstance(given, Conversation) and len(given) * request.choices > MAX_CHOICES:
            raise FieldError(f"there can be {MAX_CHOICES} answers to one request, at most", "n")
        prompts = self.tokenise(request, self.limits.prompt)
        tools = _PackedSchemas(_callable_tools(request))
        expected = self._expected(request, prompts[0], tools)
        grammar = self._grammar(request, expected)
        owner = json.dumps([api_key, options.prompt_cache_key, options.cache_salt])
        limit = request.max_tokens
        plan = Plan(
            prompts=prompts,
            choices=request.choices,
            max_tokens=self.limits.context if limit is None or limit < 0 else limit,
            sampling=self._sampling(options),
            penalties=self._penalties(options),
            seed=options.seed,
            stops=[stop for stop in request.stops if stop],
            ignore_eos=options.ignore_eos,
            top_logprobs=request.top_logprobs,
            echo=request.echo,
            expected=replace(expected, schema=expected.schema and {})
            if isinstance(given, Conversation)
            else None,
            continues=bool(given.opening) if isinstance(given, Conversation) else not request.echo,
            grammar=grammar,
            thinking_tokens=request.thinking_tokens,
            owner=hashlib.sha256(owner.encode()).digest(),
            reuse=options.cache_prompt,
        )
        self._check_memory(plan, sum(map(len, tools.texts.values())), request.prompt_field)
        return plan

    def tokenise(self, request: Request, limits: PromptLimits) -> list[Sequence[int]]:
        given, field = request.prompts, request.prompt_field
        try:
            if not isinstance(given, Conversation):
                return [array("i", self._encode(prompt, limits)) for prompt in given]
            if self.tokenizer.config.chat_template is None:
                raise InputError("this model has no chat template; use /v1/completions")
            if request.tool_choice.mode == "none":
                given = replace(given, tools=())
            return [array("i", self.tokenizer.encode_chat(given, limits))]
        except InputError as error:
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            raise FieldError(str(error), field, code) from None

    def check_ids(self, ids: Sequence[int], field: str) -> None:
        if not all(0 <= token < self.tokenizer.vocab for token in ids):
            last = self.tokenizer.vocab - 1
            raise FieldError(f"{field} has a token id outside 0 to {last}", field)

    def _encode(self, prompt: str | Sequence[int], limits: PromptLimits) -> Sequence[int]:
        if isinstance(prompt, str):
            check_text(prompt)
            return self.tokenizer.encode_text(prompt, limits)
        self.check_ids(prompt, "prompt")
        limits.check_count(prompt)
        return prompt

    def _sampling(self, options: Options) -> Sampling:
        return self.tokenizer.config.sampling.changed(
            temperature=0 if options.top_p == 0 else options.temperature,
            top_k=0 if options.top_k == -1 else options.top_k,  # vLLM's clients send -1
            top_p=options.top_p or None,
            min_p=options.min_p,
            repetition_penalty=options.repetition_penalty or options.repeat_penalty,
        )

    def _penalties(self, options: Options) -> Penalties:
        biases = {int(token): bias for token, bias in options.logit_bias.items()}
        self.check_ids(list(biases), "logit_bias")
        window = options.repeat_last_n
        if window is None and options.repeat_penalty:
            window = _LLAMA_CPP_WINDOW
        window = None if window == -1 else window
        return Penalties(options.presence_penalty, options.frequency_penalty, biases, window)

    def _expected(self, request: Request, prompt: Sequence[int], tools: _PackedSchemas) -> Expected:
        is_chat, choice = isinstance(request.prompts, Conversation), request.tool_choice
        must_call = choice.mode == "required"
        if request.schema is not None:
            _packed(request.schema, "response_format")
        return replace(
            self.tokenizer.expected_after(prompt) if is_chat else Expected(),
            tools=tools,
            must_call=must_call,
            several_calls=choice.several and not choice.name,
            schema=request.schema,
            has_grammar=request.schema is not None
            or must_call
            or bool(request.strict_tools and tools),
        )

    def _grammar(self, request: Request, expected: Expected) -> str | None:
        if not expected.has_grammar:
            return None
        grammar = Grammar(self.tokenizer.control_tokens, self.limits.place_bytes)
        if not isinstance(request.prompts, Conversation):
            return grammar.starting_with(f"{SPACE} {grammar.json(expected.schema or {})}")
        if request.prompts.opening:
            message = "an answer that is begun for the model cannot have a schema or a forced tool"
            raise FieldError(message, request.prompt_field)
        return grammar.starting_with(self.tokenizer.chat_format.answer_grammar(grammar, expected))

    def _check_memory(self, plan: Plan, tools_bytes: int, field: str) -> None:
        limits = self.limits
        held = 4 * sum(map(len, plan.prompts)) + tools_bytes + len(plan.grammar or "")
        if held + _BYTES_PER_BIAS * len(plan.penalties.biases) > limits.place_bytes:
            raise FieldError(
                f"its prompts, schemas and biases take over {format_size(limits.place_bytes)}; "
                "send fewer, or raise --context",
                field,
                "request_too_large",
            )
        tokens = plan.answer_tokens(limits.context)
        if tokens > (most := limits.answers_bytes // limits.token_bytes(plan.top_logprobs)):
            message = f"its answers could have {tokens} tokens, and the server holds {most}"
            raise FieldError(f"{message}; lower max_tokens or n", "max_tokens")


def _callable_tools(request: Request) -> Mapping[str, Json]:
    given, choice = request.prompts, request.tool_choice
    schemas = given.schemas if isinstance(given, Conversation) and choice.mode != "none" else {}
    if choice.name and choice.name not in schemas:
        raise FieldError(f"tool_choice names {choice.name}, which tools lacks", "tool_choice")
    if choice.mode == "required" and not schemas:
        raise FieldError("tool_choice requires a call, but there are no tools", "tool_choice")
    return {choice.name: schemas[choice.name]} if choice.name else schemas
