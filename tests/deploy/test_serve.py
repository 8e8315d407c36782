"""`serve`, on a small random model whose tokens are bytes."""

import json
import os
import select
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving import CHAT, COMPLETIONS, KEY_VARIABLE, answer_of, least_mib, serving
from support import cli, cli_json, make_checkpoint, refusal, wait_until

from pinfer_tune.serve.access import Access
from pinfer_tune.serve.startup import exposure_warning
from pinfer_tune.serve.stops import StopScanner
from pinfer_tune.store.store import RECORDS
from pinfer_tune.system.units import KIB, MIB

CONTEXT, QUEUE, KEY = 256, 2, "s3cret"
BODY_BYTES = 16 * KIB + 36 * CONTEXT
LONG_CONTEXT = 32768  # so slow to fill that a client always leaves first
ENDLESS = {"prompt": "Hi", "max_tokens": LONG_CONTEXT, "temperature": 0}
STREAMED = ["--set", "hot_neuron_threshold=0", "--set", "cache_size=0"]
PROMPT = "Once upon a time"
GREEDY = {"model": "any", "temperature": 0, "max_tokens": 40}

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, of /v1/completions


def user(content):
    return {"role": "user", "content": content}


def printable_only(tensors):
    """The first 94 tokens are ASCII, so an answer can be sent back as the same tokens."""
    tensors["lm_head.weight"][94:] = 0


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("serve")
    model = make_checkpoint(root / "tiny", edit=printable_only, max_position_embeddings=1 << 16)
    setup = ["--quant", "f16", "--context", CONTEXT, "--memory", "512MiB", "--max-kl", 0]
    search = ["--set", "threads=1", "--trials", 1, "--time", "1s"]
    cli("run", model, *setup, *search, "--store-dir", root / "stores", "--out", root / "tuned")
    return root / "tuned"


@pytest.fixture(scope="module")
def server(tuned):
    with serving(tuned, key=KEY) as served:
        yield served


@pytest.fixture(scope="module")
def long_server(tuned):
    with serving(tuned, "--context", LONG_CONTEXT, "--queue", QUEUE, "--parallel", 1) as served:
        yield served


@pytest.fixture
def idle(long_server):
    long_server.wait_for_active(0)
    return long_server


def complete(server, prompt=PROMPT, **options):
    return server.client.completions.create(prompt=prompt, **GREEDY | options)


def chat(server, messages, **options):
    return server.client.chat.completions.create(messages=messages, **GREEDY | options)


def text_of(server, prompt=PROMPT, **options):
    if options.get("stream"):
        return "".join(chunk.choices[0].text for chunk in complete(server, prompt, **options))
    return complete(server, prompt, **options).choices[0].text


def cached(answer):
    return answer.usage.prompt_tokens_details.cached_tokens


def test_a_completion_is_what_generate_gives(tuned, server):
    expected, answer = cli_json("generate", tuned, PROMPT, "--max-tokens", 40), complete(server)
    assert (answer.object, answer.model) == ("text_completion", "tiny")
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (expected["text"], "length")
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (16, 40, 56)


def test_a_sampled_chat_is_what_generate_gives_with_the_same_seed(tuned, server):
    options = ["--chat", "--max-tokens", 40, "--temperature", 0.8, "--top-p", 0.9, "--seed", 7]
    answer = chat(server, [user(PROMPT)], temperature=0.8, top_p=0.9, seed=7)
    assert (answer.object, answer.choices[0].message.role) == ("chat.completion", "assistant")
    assert (
        answer.choices[0].message.content == cli_json("generate", tuned, PROMPT, *options)["text"]
    )


@pytest.mark.parametrize("temperature", [0, 2])  # at 2, characters span tokens
def test_a_stream_adds_up_to_the_whole_answer(server, temperature):
    options = {"temperature": temperature, "seed": 1}
    assert text_of(server, stream=True, **options) == text_of(server, **options)
    whole = chat(server, [user(PROMPT)], **options)
    *chunks, last = chat(
        server, [user(PROMPT)], stream=True, stream_options={"include_usage": True}, **options
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    reasons = [choice.finish_reason for choice in choices]
    assert reasons == [None] * (len(choices) - 1) + [whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)


def test_a_stream_is_server_sent_events_with_one_for_each_token(server):
    answer = server.ask(COMPLETIONS, GREEDY | {"prompt": PROMPT, "stream": True})
    assert answer.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = answer.body.decode().split("\n\n")
    assert (len(events), done, rest) == (40 + 1, "data: [DONE]", "")
    assert len({json.loads(event.removeprefix("data: "))["id"] for event in events}) == 1


def test_the_other_forms_of_a_request_mean_the_same(server):
    ids = [ord(character) - ord("!") for character in "Hi!"]
    assert len({text_of(server, prompt) for prompt in ("Hi!", ["Hi!"], ids, [ids])}) == 1
    assert text_of(server, n=1, echo=False, presence_penalty=0, user="me") == text_of(server)
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    plain = chat(server, [{"role": "system", "content": "x"}, user("a\nb")])
    other = chat(server, [{"role": "developer", "content": "x"}, user(parts)])
    assert other.choices == plain.choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_ends_the_text_before_it(server, stream):
    free = text_of(server)
    stop = free[10:13]
    assert text_of(server, stop=["é", stop], stream=stream) == free[: free.index(stop)]
    assert complete(server, stop=stop).choices[0].finish_reason == "stop"
    assert text_of(server, stop=free[-2:] + "é", stream=stream) == free  # held back to the end


@given(
    st.lists(st.text("ab", max_size=4), max_size=8),
    st.lists(st.text("ab", min_size=1, max_size=4), max_size=3),
)
def test_stop_strings_are_found_however_the_tokens_divide_them(pieces, stops):
    scanner, text = StopScanner(stops), "".join(pieces)
    found = "".join(scanner.feed(piece) for piece in pieces if not scanner.found) + scanner.flush()
    starts = (
        start for end in range(len(text) + 1) for start in range(end) if text[start:end] in stops
    )
    assert found == text[: next(starts, len(text))]


def test_an_answer_ends_at_a_stop_token_or_a_full_context(server):
    tries = (complete(server, temperature=2, seed=seed, max_tokens=200) for seed in range(50))
    stopped = next(answer for answer in tries if answer.usage.completion_tokens < 200)
    assert stopped.choices[0].finish_reason == "stop"
    assert "<end>" not in stopped.choices[0].text
    full = chat(server, [user("Hi")], max_tokens=None)
    assert (full.choices[0].finish_reason, full.usage.total_tokens) == ("length", CONTEXT + 1)
    assert complete(server, "x" * CONTEXT).usage.completion_tokens == 1


def test_a_follow_up_turn_reuses_its_prefix_and_answers_as_a_cold_server_does(server):
    first = chat(server, [user(PROMPT)], prompt_cache_key="mine")
    turns = [user(PROMPT), first.choices[0].message, user("And then?")]
    chat_prefix = len(f"[user] {PROMPT}") + 1 + len("[")  # up to where [bot] is now [assistant]
    warm = chat(server, turns, prompt_cache_key="mine")
    cold = chat(server, turns, prompt_cache_key="another's")
    assert (cached(warm), cached(cold)) == (chat_prefix, 0)
    assert warm.choices == cold.choices


def test_generated_tokens_are_reused_too(server):
    expected, first = text_of(server, max_tokens=80), complete(server)
    second = complete(server, PROMPT + first.choices[0].text)
    assert (cached(first), cached(second)) == (len(PROMPT) - 1, first.usage.total_tokens - 1)
    assert first.choices[0].text + second.choices[0].text == expected


def test_requests_at_the_same_time_each_get_their_own_answer(server):
    prompts = [f"{PROMPT}, {number}" * (1 + number) for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(lambda prompt: text_of(server, prompt, stream=True), prompts))
    assert together == [text_of(server, prompt) for prompt in prompts]


def test_it_lists_its_model_without_the_folder(server):
    (model,) = server.client.models.list()
    assert model.id == "tiny"
    assert server.client.models.retrieve("tiny") == model
    with pytest.raises(openai.NotFoundError, match="the only model here is tiny"):
        server.client.models.retrieve("some/other")


@pytest.mark.parametrize("header", ["", "Bearer", "Bearer wrong", f"Basic {KEY}", KEY, "Bearer é"])
def test_everything_but_the_health_check_needs_the_key(server, header):
    headers = {"authorization": header}
    for path, body in [("/v1/models", None), ("/metrics", None), ("/no", None), (CHAT, {})]:
        answer = server.ask(path, body, headers)
        assert (answer.status, answer.error["code"]) == (401, "invalid_api_key")
    assert server.ask("/health", None, headers).json == {"status": "ok"}


def test_an_empty_key_does_not_open_the_server(tuned):
    assert "API key" in refusal("serve", tuned, env=os.environ | {KEY_VARIABLE: ""}, timeout=120)


def test_it_listens_on_loopback_and_would_warn_elsewhere_without_a_key(server):
    assert server.url.startswith("http://127.0.0.1:")
    assert "no --api-key" in exposure_warning("0.0.0.0", Access())
    assert not exposure_warning("0.0.0.0", Access((KEY,)))
    assert not exposure_warning("::1", Access())


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b"\xff\xfe\xff", b"[" * 20_000, b"9" * 20_000],
    ids=lambda body: repr(body[:4]),
)
def test_a_body_that_is_no_json_object_gets_400(server, body):
    answer = server.ask(COMPLETIONS, body)
    assert (answer.status, answer.error["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize(
    ("field", "values"),
    {
        "prompt": [None, "", [], 5, ["a", 5], [259], [-1], [True], "\ud800"],
        "max_tokens": [-2, 1.5, True, "1"],
        "temperature": [-1, 2.1, float("nan"), "hot", True, 10**400],
        "top_p": [1.1],
        "top_k": [-2, 1.5],
        "min_p": [-0.1, 1.1],
        "seed": [0.5],
        "stream": [1],
        "stop": [5, [5], ["a"] * 17, "a" * 257],
        "n": [0, 129, True],
        "logprobs": [21, True],
        "logit_bias": [{"259": 1}, {"a": 1}, {"1": 101}, [1]],
        "repetition_penalty": [0],
        "presence_penalty": [2.5],
        "best_of": [2],
        "tools": [[{"type": "function"}]],
        "temprature": [1],
        "\ud800": [1],
        "stream_options": [5, []],
    }.items(),
)
def test_a_bad_field_gets_400_by_its_name(server, field, values):
    for value in values:
        answer = server.ask(COMPLETIONS, {"prompt": "Hi", field: value})
        assert (answer.status, answer.error["param"]) == (400, field), value


@pytest.mark.parametrize(
    ("messages", "param"),
    [
        (None, "messages"),
        ([], "messages"),
        (["Hi"], "messages[0]"),
        ([user("Hi"), {"role": "function", "content": "1"}], "messages[1].role"),
        ([user(None)], "messages[0].content"),
        ([user([{"type": "image_url"}])], "messages[0].content[0].type"),
        ([user("\ud800")], "messages"),
        ([{"role": "\ud800", "content": "Hi"}], "messages[0].role"),
        ([user([{"type": "text", "text": "a", "b": 1}])], "messages[0].content[0].b"),
    ],
)
def test_bad_messages_get_400_even_for_a_stream(server, messages, param):
    answer = server.ask(CHAT, {"messages": messages, "stream": True})
    assert (answer.status, answer.error["param"]) == (400, param)


@pytest.mark.parametrize("size", [CONTEXT + 1, 4 * CONTEXT, 20 * CONTEXT])
def test_a_prompt_over_the_context_gets_400(server, size):
    for prompt in ("x" * size, [1] * size):
        with pytest.raises(openai.BadRequestError) as refused:
            complete(server, prompt)
        assert refused.value.code == "context_length_exceeded"


def test_other_routes_get_404_and_other_methods_405(server):
    assert server.ask("/v1/embeddings", {}).status == 404
    answer = server.ask(CHAT)
    assert (answer.status, answer.headers["allow"]) == (405, "POST")
    assert CHAT in answer.error["message"]


def test_a_body_that_is_nested_too_deep_gets_400(server):
    deep = json.loads('{"a": ' * 70 + "1" + "}" * 70)
    answer = server.ask(CHAT, {"messages": [user("Hi")], "chat_template_kwargs": deep})
    assert (answer.status, answer.error["message"]) == (400, "the body is nested more than 64 deep")


def test_a_body_over_the_limit_gets_413_with_or_without_a_length(server):
    largest = b'{"prompt": "Hi"}'.ljust(BODY_BYTES)
    assert server.ask(COMPLETIONS, largest).status == 200
    for body in (largest + b" ", iter([largest, b" "])):
        answer = server.ask(COMPLETIONS, body)
        assert (answer.status, answer.error["code"]) == (413, "request_too_large")


@pytest.mark.parametrize("connection", ["keep-alive", "close"])
@pytest.mark.parametrize(("key", "status"), [(KEY, 413), ("wrong", 401)])
def test_a_client_that_is_still_sending_hears_its_refusal(server, connection, key, status):
    headers = {"connection": connection, "authorization": f"Bearer {key}"}
    assert server.ask(COMPLETIONS, bytes(32 * MIB), headers).status == status


def test_what_is_not_http_gets_400(server):
    with closing(server.connect()) as connection:
        connection.sock.sendall(b"hello\r\n\r\n")
        assert connection.sock.recv(KIB).startswith(b"HTTP/1.1 400")


def test_a_full_queue_gets_429_and_those_in_it_get_their_turn(idle):
    expected = text_of(idle)
    with closing(idle.send(COMPLETIONS, ENDLESS)):
        idle.wait_for_active(1)
        waiting = [idle.send(COMPLETIONS, GREEDY | {"prompt": PROMPT}) for _ in range(QUEUE)]
        idle.wait_for_active(1 + QUEUE)
        with pytest.raises(openai.RateLimitError) as refused:
            complete(idle, stream=True)
        assert refused.value.response.headers["retry-after"] == "1"
        assert idle.ask("/health").status == 200
    assert [answer_of(one).json["choices"][0]["text"] for one in waiting] == [expected] * QUEUE


def test_nothing_is_streamed_before_the_first_token(idle):
    with closing(idle.send(COMPLETIONS, ENDLESS)):
        idle.wait_for_active(1)
        waiting = idle.send(CHAT, GREEDY | {"messages": [user("Hi")], "stream": True})
        idle.wait_for_active(2)
        assert select.select([waiting.sock], [], [], 0.3)[0] == []
    first = json.loads(answer_of(waiting).body.split(b"\n")[0].removeprefix(b"data: "))
    assert first["choices"][0]["delta"]["role"] == "assistant"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_engine_and_leaves_its_cache_sound(idle, stream):
    expected = text_of(idle, "Hi")
    tokens, left = (
        idle.metric("generated_tokens_total"),
        idle.metric("requests_total", status="499"),
    )
    with closing(idle.send(COMPLETIONS, ENDLESS | {"stream": stream})):
        wait_until(lambda: idle.metric("generated_tokens_total") > tokens + 40)
    answer = complete(idle, "Hi" + expected[:20], max_tokens=20)
    assert (answer.choices[0].text, cached(answer)) == (expected[20:], 21)
    assert idle.metric("generated_tokens_total") - tokens < LONG_CONTEXT - 2
    assert idle.metric("requests_total", status="499") == left + 1


def test_clients_may_leave_while_they_send_wait_or_have_their_prompt_read(idle):
    prompts, tokens = idle.metric("prompt_tokens_total"), idle.metric("generated_tokens_total")
    with closing(idle.send(COMPLETIONS, {"prompt": [5] * LONG_CONTEXT})):
        wait_until(lambda: idle.metric("prompt_tokens_total") > prompts)
        with (
            closing(idle.send(COMPLETIONS, ENDLESS)),
            closing(idle.send(COMPLETIONS, b"{", {"content-length": "100"})),
        ):
            idle.wait_for_active(3)
        idle.wait_for_active(1)
    idle.wait_for_active(0)
    assert idle.metric("prompt_tokens_total") == prompts + LONG_CONTEXT
    assert idle.metric("generated_tokens_total") == tokens


def test_a_client_that_does_not_read_holds_up_no_other(idle):
    request = json.dumps(ENDLESS | {"stream": True, "max_tokens": 2000})
    tokens = idle.metric("generated_tokens_total")
    with closing(idle.connect()) as connection:
        connection.sock.close()
        connection.sock = socket.socket()  # with the smallest buffers, on both sides
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        connection.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 256)
        connection.sock.connect(("127.0.0.1", idle.port))
        connection.request("POST", COMPLETIONS, request)
        wait_until(lambda: idle.metric("generated_tokens_total") > tokens)
        text_of(idle)
        assert idle.metric("requests_active") == 1  # it was passed, and not waited out


@pytest.mark.parametrize("count", [QUEUE + 1, QUEUE + 1 + 32])  # all places; all connections
def test_stalled_uploads_keep_no_other_client_out(idle, count):
    with ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(closing(idle.send(COMPLETIONS, b"{", {"content-length": "100"})))
        time.sleep(1.2)
        assert idle.ask(COMPLETIONS, GREEDY | {"prompt": PROMPT}).status == 200


def test_metrics_count_requests_and_tokens(server):
    def counts():
        names = ("prompt_tokens_total", "cached_tokens_total", "generated_tokens_total")
        totals = [server.metric(name) for name in (*names, "first_text_seconds_count")]
        return totals + [server.metric("requests_total", status=s) for s in ("200", "400")]

    complete(server)
    before = counts()
    complete(server)
    server.ask(CHAT, {})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [16, 15, 40, 1, 1, 1]
    assert server.metric("memory_budget_bytes") == 512 * MIB
    assert server.metric("peak_rss_bytes") == pytest.approx(server.peak_bytes(), rel=0.05)


def test_a_damaged_store_is_repaired_or_else_gets_500_and_fails_the_health_check(tuned, tmp_path):
    stores = shutil.copytree(tuned.parent / "stores", tmp_path / "stores")
    (records,), model = stores.glob(f"*/{RECORDS}"), tuned.parent / "tiny"
    with serving(tuned, "--store-dir", stores, *STREAMED) as server, ExitStack() as afterwards:
        expected = text_of(server)
        assert server.metric("read_bytes_total") > 0
        records.write_bytes(b"")
        assert (text_of(server), server.ask("/health").status) == (expected, 200)

        afterwards.callback(model.rename(tuned.parent / "gone").rename, model)
        records.write_bytes(b"")
        for stream in (False, True):
            with pytest.raises(openai.APIError, match="the generation failed") as failed:
                text_of(server, stream=stream)
            assert str(stores) not in str(failed.value)
        assert server.ask("/health").status == 503
        assert "A generation failed" in server.log


@pytest.mark.parametrize(("signal_", "code"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_tells_the_clients_and_ends_the_server(tuned, signal_, code):
    with serving(tuned, "--context", LONG_CONTEXT, "--parallel", 1) as server:
        running = complete(server, stream=True, max_tokens=LONG_CONTEXT)
        next(running)
        waiting = server.send(COMPLETIONS, ENDLESS)
        server.wait_for_active(2)
        server.process.send_signal(signal_)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(running)
        assert answer_of(waiting).status == 503
        assert server.process.wait(120) == code


def test_a_port_in_use_is_refused(tuned, server):
    assert "already in use" in refusal("serve", tuned, "--port", server.port, timeout=120)


def test_a_model_needs_no_tuning_and_gets_the_context_that_its_budget_holds(tuned, server):
    contexts = []
    for memory in (f"{least_mib(tuned, '--context', 2048) + 4}MiB", "2GiB"):
        with serving(tuned.parent / "tiny", "--quant", "f16", "--memory", memory) as untuned:
            assert text_of(untuned) == text_of(server)
            contexts.append(untuned.client.models.retrieve("tiny").max_model_len)
    assert contexts == [2048, 32768]


def test_a_replay_is_refused():
    assert "FFN layers only" in refusal("serve", "builtin-small", "--port", 0, timeout=120)


def test_a_config_that_was_tuned_for_serving_is_served_as_it_is(streaming, tmp_path):
    model, *setup = streaming
    memory = ["--memory", f"{least_mib(model, *setup) + 6}MiB"]
    options = [*setup, *memory, "--trials", 1, "--time", "1s"]
    for name, flags in (("plain", []), ("served", ["--serve"])):
        said = cli("run", model, *options, *flags, "--out", tmp_path / name).stdout
        with serving(tmp_path / name) as server:
            assert ("so the cache is now" in server.log) != bool(flags)
        assert f"Serve it with: pinfer-tune serve {tmp_path / name}" in said


def test_the_least_budget_holds_the_costliest_requests_and_less_is_refused(tuned):
    context = 2048
    least = least_mib(tuned, "--context", context)
    less = ["--context", context, "--port", 0, "--memory", f"{least - 1}MiB"]
    assert f"the minimum is {least} MiB" in refusal("serve", tuned, *less, timeout=120)
    body_bytes, prompt_bytes = 16 * KIB + 36 * context, KIB + 12 * context
    bodies = [
        b'{"prompt": [' + b"{}," * (body_bytes // 3 - 10) + b"{}]}",
        {"prompt": " " * prompt_bytes},
        {"prompt": "a " * (context // 2), "temperature": 1, "top_p": 0.9},
        bytes(MIB),
    ]
    message, part = b'{"role":"user","content":""},', b'{"type":"text","text":""},'
    chats = [
        b'{"messages": [' + b"{}," * (body_bytes // 3 - 10) + b"{}]}",
        b'{"messages": [' + message * (body_bytes // len(message) - 1) + b"{}]}",
        b'{"messages": [{"content": [' + part * (body_bytes // len(part) - 2) + b"{}]}]}",
        b"{" + b"".join(b'"%x":0,' % key for key in range(body_bytes // 9)) + b'"":0}',
    ]
    with serving(tuned, "--context", context, "--memory", f"{least}MiB") as server:
        assert {server.ask(CHAT, body).status for body in chats * 5} == {400}
        with ThreadPoolExecutor(17) as pool:
            statuses = list(pool.map(lambda b: server.ask(COMPLETIONS, b).status, bodies * 17))
        assert statuses == [400, 400, 200, 413] * 17
        assert server.peak_bytes() <= least * MIB
