"""Whatever a model prefers, an answer keeps to its schema, and a forced call to its tool's."""

import json

import jsonschema
import numpy as np
import pytest
from chat_models import byte_tokenizer
from support import END
from tool_formats import SAMPLES, TOOLS, answer_of, control_tokens, gathered

from pinfer_tune import InputError
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.constraints import Constraints
from pinfer_tune.serve.jobs import Job
from pinfer_tune.serve.limits import Limits
from pinfer_tune.serve.planning import Planner
from pinfer_tune.serve.protocols.chat import Body
from pinfer_tune.system.units import GIB

CONTEXT = 4096
FUNCTIONS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in TOOLS.items()
]


@pytest.fixture(params=[(name, own) for name in SAMPLES for own in (True, False)], ids=str)
def family(request, tmp_path):
    """Its markers are tokens of their own, or else only text."""
    name, has_tokens = request.param
    sample = SAMPLES[name]
    tokens = control_tokens(sample) * has_tokens
    config = TextConfig((END,), sample.template, {"eos_token": "<end>"})
    return sample, Tokenizer(
        byte_tokenizer(tmp_path, special=tokens), config, END + 1 + len(tokens)
    )


def run(tokenizer, wished, seed=0, **fields):
    """The model wants those tokens, and wherever it may not have one, chooses at random."""
    body = Body.of({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0} | fields)
    plan, updates = Planner(tokenizer, Limits(CONTEXT)).plan(body.request(), ""), []
    job, rng = Job(plan, 0, tokenizer, CONTEXT, updates.append), np.random.default_rng(seed)
    job.constraint = Constraints(tokenizer, GIB, 1).compile(plan.grammar)
    job.begin(0)
    while not job.has_ended:
        logits = rng.gumbel(size=tokenizer.vocab).astype(np.float32)
        logits[tokenizer.encode('"]}')] += 2
        logits[END:] += 2
        if (done := job.outcome.completion_tokens) < len(wished):
            logits[wished[done]] = 99
        job.take(logits)
    return job.outcome.finish_reason, [(update.kind, update.text) for update in updates]


@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_call_as_its_family_writes_it_is_allowed(family, choice):
    sample, tokenizer = family
    text = answer_of(sample).replace('{tags:[<|"|>a]<|"|>]}', '{"tags": ["a]"]}')  # as it must
    reason, parts = run(
        tokenizer, [*tokenizer.encode(text), END], tools=FUNCTIONS, tool_choice=choice
    )
    assert (reason, gathered(parts)[1:]) == ("tool_calls", ("", sample.calls))


def test_a_forced_call_keeps_to_its_tools_schema(family):
    sample, tokenizer = family
    named, checked = {"type": "function", "function": {"name": "weather"}}, 0
    # Thinking ends at once, and a string that no token ends is ended for the model.
    opening = tokenizer.encode("".join(sample.thinking))
    for seed in range(12):
        wished = opening + tokenizer.encode(sample.written)[: 25 * seed]
        reason, parts = run(
            tokenizer, wished, seed, tools=FUNCTIONS, tool_choice=named, max_tokens=600
        )
        if reason != "length":
            _, text, ((name, arguments),) = gathered(parts)
            assert (reason, text.strip(), name) == ("tool_calls", "", "weather")
            jsonschema.validate(arguments, TOOLS["weather"])
            checked += 1
    assert checked >= 2


def test_a_schema_holds_after_the_thinking(family):
    sample, tokenizer = family
    schema = {
        "type": "array",
        "items": {"enum": ["<tool_call>", "</think>"]},
        "minItems": 2,
        "maxItems": 3,
    }
    wished = tokenizer.encode(answer_of(sample._replace(written="No JSON")))
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    reason, parts = run(tokenizer, wished, response_format=form)
    thinking, text, calls = gathered(parts)
    assert (reason, thinking, calls) == ("stop", "Hm, tides." * bool(sample.thinking[0]), [])
    jsonschema.validate(json.loads(text), schema)


def test_a_forced_call_follows_references_or_is_refused(family):
    sample, tokenizer = family
    own = {"a": {"$ref": "#/$defs/all/properties/b"}, "b": {"type": "string", "pattern": "^x{3}$"}}
    whole = {"type": "object", "properties": own, "required": ["a"], "additionalProperties": False}

    def arguments(schema):
        tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
        asked = {"tools": tools, "tool_choice": "required", "parallel_tool_calls": False}
        return gathered(run(tokenizer, tokenizer.encode("".join(sample.thinking)), **asked)[1])[2][
            0
        ][1]

    assert arguments({"$ref": "#/$defs/all", "$defs": {"all": whole}})["a"] == "xxx"
    either = {"anyOf": [whole], "$defs": {"all": whole}}
    if '"city": ' in sample.written:
        assert arguments(either)["a"] == "xxx"
    else:
        with pytest.raises(InputError, match="cannot be held to anyOf"):
            arguments(either)
