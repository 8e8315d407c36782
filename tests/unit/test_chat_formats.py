"""Each family's thinking and tool calls are read rightly, however the text is divided."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tool_formats import SAMPLES, TOOLS, answer_of, gathered

from pinfer_tune.model.chat.answer import AnswerReader
from pinfer_tune.model.chat.conversation import Conversation, tool_call
from pinfer_tune.model.chat.formats import FORMATS, format_of
from pinfer_tune.model.chat.formats.base import Expected, one_call_at_a_time
from pinfer_tune.model.chat.thinking import thinking_of


def parts_of(name, pieces, **expected):
    template = SAMPLES[name].template
    expected = Expected(thinking_of(template, ()), **{"tools": TOOLS} | expected)
    reader = AnswerReader(format_of(template), expected)
    return [part for piece in pieces for part in reader.feed(piece)] + reader.finish()


def read(name, text, **expected):
    whole = gathered(parts_of(name, [text], **expected))
    assert gathered(parts_of(name, text, **expected)) == whole
    return whole


def test_every_format_has_a_sample_and_is_known_by_its_template():
    found = {name: type(format_of(sample.template)).__name__ for name, sample in SAMPLES.items()}
    assert found == {kind.__name__: kind.__name__ for kind in FORMATS}


@pytest.mark.parametrize("name", SAMPLES)
def test_an_answer_is_read_the_same_wherever_it_is_cut(name):
    sample = SAMPLES[name]
    text, expected = answer_of(sample), ("Hm, tides." * bool(sample.thinking[0]), "", sample.calls)
    assert read(name, text) == expected
    for at in range(len(text)):
        assert gathered(parts_of(name, [text[:at], text[at:]])) == expected


@settings(max_examples=300)
@given(st.sampled_from(sorted(SAMPLES)), st.data())
def test_a_damaged_answer_is_read_the_same_in_any_pieces(name, data):
    text = answer_of(SAMPLES[name])
    start, end, *cuts = data.draw(st.lists(st.integers(0, len(text)), min_size=2, max_size=20))
    text = text[:start] + text[end:]

    def joined(pieces):
        parts = parts_of(name, pieces)
        return [(kind, character) for kind, piece in parts for character in piece]

    ends = sorted({0, len(text), *(min(cut, len(text)) for cut in cuts)})
    assert joined([text[a:b] for a, b in pairwise(ends)]) == joined([text])


@pytest.mark.parametrize("name", sorted(SAMPLES.keys() - {"Harmony", "Llama"}))
def test_text_before_a_call_is_kept_and_without_tools_a_call_is_text(name):
    sample = SAMPLES[name]
    assert read(name, f" I'll look.\n\n{sample.written}\n") == ("", " I'll look.", sample.calls)
    assert read(name, sample.written, tools={}) == ("", sample.written, [])


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("text", [" a <b> [c] \n", '{"name": "other"}', "<tool_call> no", "<think"])
def test_what_is_no_call_stays_text(name, text):
    assert read(name, text) == ("", text, [])


@pytest.mark.parametrize(
    ("name", "text", "arguments"),
    [
        ("Hermes", '<tool_call>{"arguments": {"a": 1}, "name": "now"}', {"a": 1}),
        ("Hermes", '<tool_call>{"name": "now", "arguments": "{\\"a\\": 1}"}', {"a": 1}),
        ("Hermes", '<tool_call>{"name": "now"}</tool_call>', {}),
        (
            "Hermes",
            '<tool_call>{"name":"now","arguments":{"a":"</tool_call>"}}',
            {"a": "</tool_call>"},
        ),
        (
            "Qwen",
            "<tool_call><function=now><parameter=a>\nTrue\n</parameter></function>",
            {"a": True},
        ),
        ("Qwen", "<tool_call><function=now><parameter=a>NaN</parameter></function>", {"a": "NaN"}),
        ("Qwen", "<function=now>\n</function>\n</tool_call>", {}),
        ("Mistral", '[TOOL_CALLS]now[CALL_ID]123456789[ARGS]{"a": 1}', {"a": 1}),
        ("Harmony", " to=functions.now<|channel|>commentary json<|message|>{}", {}),
    ],
)
def test_other_ways_in_which_models_write_a_call(name, text, arguments):
    assert read(name, text) == ("", "", [("now", arguments)])


def test_thinking_that_the_prompt_opened_and_markers_inside_json():
    assert read("Qwen", "\nHm.\n</think>\n\nOK", is_thinking=True) == ("Hm.", "OK", [])
    text = '["<think>", "<tool_call><function=now></function>"]'
    assert read("Qwen", text, schema={}) == ("", text, [])
    final = '<|channel|>final<|message|>["<|end|>"]'
    assert read("Harmony", final, schema={}) == ("", '["<|end|>"]', [])


CALLED = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "So", "tool_calls": [tool_call(c, "now", "") for c in "ab"]},
    {"role": "tool", "content": "B", "tool_call_id": "b"},
    {"role": "tool", "content": "A", "tool_call_id": "a"},
]


def test_for_some_templates_each_call_stands_before_its_own_result():
    found = one_call_at_a_time(CALLED)[1:]
    ids = [one.get("tool_call_id") or [call["id"] for call in one["tool_calls"]] for one in found]
    assert ids == [["b"], "b", ["a"], "a"]
    assert [one["content"] for one in found] == ["So", "B", "", "A"]


def test_a_template_without_tools_gets_them_as_text_in_turns_that_alternate():
    tools = [{"function": {"name": "now", "parameters": {}}}]
    first, answer, results = format_of("").adapt(Conversation(CALLED, tools)).messages
    assert '{"name": "now", "parameters": {}}' in first["content"]
    assert read("Untrained", answer["content"]) == ("", "So", [("now", {})] * 2)
    assert (results["role"], results["content"].count("<tool_response>")) == ("user", 2)


@pytest.mark.parametrize("written", ['"use strict"', "123"])
def test_a_string_stays_as_it_was_written_whatever_its_schema_adds(written):
    own = {"a": {"$ref": "#/$defs/all/properties/b"}, "b": {"type": "string", "minLength": 1}}
    tools = {"f": {"$ref": "#/$defs/all", "$defs": {"all": {"properties": own}}}}
    text = f"<tool_call><function=f><parameter=a>{written}</parameter></function>"
    assert read("Qwen", text, tools=tools) == ("", "", [("f", {"a": written})])


@pytest.mark.parametrize("broken", ['{"a": ', "[1]", '{"a": ' + "[" * 500 + "]" * 500 + "}"])
def test_broken_arguments_can_be_sent_back(broken):
    assert tool_call("", "f", broken)["function"]["arguments"] == {"": broken}


def test_mistral_gets_an_answer_between_a_result_and_the_user():
    turns = format_of("[TOOL_CALLS]").adapt(Conversation([*CALLED, CALLED[0]])).messages
    assert [turn["role"] for turn in turns[-3:]] == ["tool", "assistant", "user"]
