"""Tools and thinking through each API, from models that say what a script says."""

import json

import pytest
from chat_models import scripted_model
from serving import CHAT, serving
from tool_formats import ARGUMENTS, CALLS, SAMPLES, TOOLS, answer_of, control_tokens

HI = [{"role": "user", "content": "Hi"}]
FUNCTIONS = [{"name": name, "parameters": schema} for name, schema in TOOLS.items()]
ASKED = {"model": "any", "temperature": 0}
FOR_CHAT = ASKED | {"tools": [{"type": "function", "function": one} for one in FUNCTIONS]}
FOR_RESPONSES = ASKED | {"tools": [{"type": "function", **one} for one in FUNCTIONS]}
FOR_ANTHROPIC = {
    "model": "any",
    "max_tokens": 500,
    "tools": [{"name": name, "input_schema": schema} for name, schema in TOOLS.items()],
    "extra_body": {"temperature": 0},
}


def scripted(folder, sample, text):
    model = scripted_model(folder / "model", text, sample.template, control_tokens(sample))
    return serving(model, "--quant", "f16", "--context", 2048, "--set", "threads=1")


def calls_of(message):
    return [(one.function.name, json.loads(one.function.arguments)) for one in message.tool_calls]


@pytest.mark.parametrize("name", SAMPLES)
def test_each_family_calls_tools_and_takes_their_results(tmp_path, name):
    sample = SAMPLES[name]
    with scripted(tmp_path, sample, answer_of(sample)) as server:
        first = server.client.chat.completions.create(messages=HI, **FOR_CHAT)
        message = first.choices[0].message
        assert (first.choices[0].finish_reason, message.content) == ("tool_calls", None)
        assert calls_of(message) == sample.calls
        assert getattr(message, "reasoning_content", "") == "Hm, tides." * bool(sample.thinking[0])
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "x" * 200}
            for call in message.tool_calls
        ]
        second = server.client.chat.completions.create(
            messages=[*HI, message, *results], **FOR_CHAT
        )
    grown = second.usage.prompt_tokens - first.usage.prompt_tokens
    assert grown > 200 * len(results) + len(json.dumps(ARGUMENTS, ensure_ascii=False))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    sample = SAMPLES["Hermes"]
    text = answer_of(sample._replace(written=f"I'll look.\n{sample.written}"))
    with scripted(tmp_path_factory.mktemp("tools"), sample, text) as served:
        yield served


def test_a_chat_streams_its_calls_in_pieces(server):
    with server.client.chat.completions.stream(messages=HI, **FOR_CHAT) as stream:
        pieces = [event for event in stream if event.type == "tool_calls.function.arguments.delta"]
        message = stream.get_final_completion().choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm, tides.", "I'll look.")
    assert (calls_of(message), len(pieces) > 10) == (CALLS, True)
    assert len({call.id for call in message.tool_calls}) == 2


def test_the_choice_of_tools_has_its_effect(server):
    def choice(**options):
        return server.client.chat.completions.create(messages=HI, **FOR_CHAT | options).choices[0]

    assert calls_of(choice(parallel_tool_calls=False).message) == CALLS[:1]
    assert choice(tool_choice="none").message.tool_calls is None
    forced = choice(
        tool_choice={"type": "function", "function": {"name": "now"}}, reasoning_effort="low"
    )
    assert (calls_of(forced.message), forced.finish_reason) == (CALLS[1:], "tool_calls")
    assert choice(max_tokens=25).finish_reason == "length"
    assert (choice(stop=["tides"]).finish_reason, choice(stop=["look"]).message.content) == (
        "tool_calls",
        "I'll ",
    )


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "x"}}}, "names x"),
        ({"tools": FOR_CHAT["tools"] * 2}, "two of the same name"),
        ({"tools": [{"type": "function", "function": {"name": "a b"}}]}, "tools[0].function.name"),
        ({"chat_template_kwargs": {"messages": []}}, "cannot set messages"),
        ({"response_format": {"type": "json_schema"}}, "json_schema is required"),
        (
            {"response_format": {"type": "json_object", "schema": {"not": {}}}},
            "schema cannot be used",
        ),
        (
            {"response_format": {"type": "json_object", "schema": {"title": "a" * 70_000}}},
            "over 64",
        ),
        ({"n": 100}, "lower max_tokens or n"),
    ],
)
def test_what_cannot_be_honoured_is_refused_with_its_cause(server, fields, cause):
    answer = server.ask(CHAT, {"messages": HI, "stream": True} | fields)
    assert (answer.status, cause in answer.error["message"]) == (400, True), answer.body


def test_responses_give_the_same_whole_and_streamed_and_take_their_output_back(server):
    whole = server.client.responses.create(input="Hi", **FOR_RESPONSES)
    with server.client.responses.stream(input="Hi", **FOR_RESPONSES) as stream:
        numbers = [event.sequence_number for event in stream]
        streamed = stream.get_final_response()
    assert numbers == list(range(len(numbers)))
    for response in (whole, streamed):
        thinking, _, *calls = response.output
        assert (thinking.content[0].text, response.output_text) == ("Hm, tides.", "I'll look.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10
    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "21"} for c in calls
    ]
    second = server.client.responses.create(
        input=[*HI, *streamed.output, *results], **FOR_RESPONSES
    )
    assert second.usage.input_tokens > whole.usage.input_tokens + 200
    cut = server.client.responses.create(input="Hi", max_output_tokens=2, **ASKED)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    refused = server.ask("/v1/responses", {"input": "Hi", "previous_response_id": "resp_1"})
    assert refused.error["param"] == "previous_response_id"


def test_anthropics_messages_are_the_same_whole_and_streamed_and_can_be_sent_back(server):
    messages = server.anthropic.messages
    whole = messages.create(messages=HI, **FOR_ANTHROPIC)
    with messages.stream(messages=HI, **FOR_ANTHROPIC) as stream:
        streamed = stream.get_final_message()
    for message in (whole, streamed):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text) == ("Hm, tides.", "I'll look.")
        assert ([(call.name, call.input) for call in calls], message.stop_reason) == (
            CALLS,
            "tool_use",
        )
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "21"} for call in calls]
    turns = [
        *HI,
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": results},
    ]
    usage = messages.create(messages=turns, **FOR_ANTHROPIC).usage
    counted = messages.count_tokens(model="any", messages=turns, tools=FOR_ANTHROPIC["tools"])
    assert usage.cache_read_input_tokens > 0
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    stopped = messages.create(messages=HI, stop_sequences=["look"], **FOR_ANTHROPIC)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", "look")


def test_a_budget_ends_the_thinking(server):
    thinking = {"type": "enabled", "budget_tokens": 3}
    found = server.anthropic.messages.create(messages=HI, thinking=thinking, **FOR_ANTHROPIC)
    assert found.content[0].thinking == "Hm, t"


def test_effort_and_variables_reach_the_template(tmp_path):
    template = "{{ reasoning_effort }}{{ enable_thinking }}{{ own }}{# </think> #}<think>"
    model = scripted_model(tmp_path, "Hm.</think>OK", template)
    with serving(model, "--context", 256) as server:

        def ask(**fields):
            found = server.ask(CHAT, {"messages": HI, "temperature": 0} | fields).json
            return found["usage"]["prompt_tokens"], found["choices"][0]["message"]["content"]

        assert ask(reasoning_effort="high") == (len("highTrue<think>"), "OK")
        assert ask(chat_template_kwargs={"own": "abc"}) == (len("abc<think>"), "OK")
        assert ask(reasoning_effort="none") == (
            len("noneFalse<think></think>\n\n"),
            "Hm.</think>OK",
        )
