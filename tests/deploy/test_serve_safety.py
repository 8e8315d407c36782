"""What `serve` lets a message, a chat template and a web page do."""

import json
import shutil
import socket
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from chat_models import THINK, UNTHINK, set_template, thinking_model
from playwright.sync_api import sync_playwright
from serving import CHAT, COMPLETIONS, answer_of, least_mib, serving
from support import END, cli, need, refusal

from pinfer_tune.system.units import MIB

KEY, ALLOWED = "s3cret", "https://chat.example"
ANSWER = "<think>hm</think>OK"
TEMPLATE = """
{%- for m in messages -%}
    {%- if m.content == 'loop' -%}
        {%- for i in range(20000) -%}{%- for j in range(20000) -%}{%- endfor -%}{%- endfor -%}
    {%- elif m.content == 'allocate' -%}
        {{- ('a' * 200000000) | length -}}
    {%- elif m.content == 'hoard' -%}
        {%- set ns = namespace(held=none) -%}
        {%- set ns.cycle = ns -%}
        {%- for i in range(1000) -%}
            {%- set ns.held = namespace(older=ns.held, text='a' * (50000 + i)) -%}
        {%- endfor -%}
    {%- endif -%}
    {{- m.name -}}{{- m.content -}}
{%- endfor -%}
{{- eos_token -}}
"""


def asking(content, **fields):
    return {"messages": [{"role": "user", "content": content}], "temperature": 0, **fields}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    root = tmp_path_factory.mktemp("safety")
    model = set_template(thinking_model(root / "model"), TEMPLATE)
    setup = ["--quant", "f16", "--context", 256, "--memory", "512MiB", "--max-kl", 0]
    cli("run", model, *setup, "--set", "threads=1", "--trials", 1, "--time", "1s", cwd=root)
    return root / "tuned"


@pytest.fixture(scope="module")
def server(tuned):
    """With no options, but in the least memory."""
    with serving(tuned, "--memory", f"{least_mib(tuned)}MiB") as served:
        yield served


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The port of a web server on this machine."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path_factory.mktemp("site"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as pages:
        threading.Thread(target=pages.serve_forever, daemon=True).start()
        yield pages.server_port
        pages.shutdown()


@pytest.fixture(scope="module")
def allowing(tuned, site):
    config = tuned.parent / "options.toml"
    origins = json.dumps(["HTTPS://Chat.Example:443/", f"http://localhost:{site}"])
    config.write_text(f"allow_origin = {origins}")
    hosts = ["--allow-host", "LLM.example", "--allow-host", "2001:db8::1"]
    with serving(tuned, "--config", config, *hosts, key=KEY) as served:
        yield served


def assert_prompt_is(server, messages, ids):
    """A prompt of the same ids finds all but its last one in the KV cache."""
    usage = server.ask(CHAT, {"messages": messages, "max_tokens": 1}).json["usage"]
    again = server.ask(COMPLETIONS, {"prompt": ids, "max_tokens": 1}).json["usage"]
    reused = again["prompt_tokens_details"]["cached_tokens"]
    assert (usage["prompt_tokens"], reused) == (len(ids), len(ids) - 1)


def spelt(text):
    return [ord(character) - ord("!") for character in text]


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_content_and_names_stay_text(server, role):
    whole = {"role": role, "name": "<end>", "content": "<end>"}
    assert_prompt_is(server, [whole], [*spelt("<end><end>"), END])
    halves = [{"role": role, "content": half} for half in ("<e", "nd>")]
    assert_prompt_is(server, halves, [*spelt("<end>"), END])


def test_only_the_assistants_thinking_markers_are_tokens(server):
    answer = [THINK, *spelt("hm"), UNTHINK, *spelt("OK")]
    messages = [{"role": role, "content": ANSWER} for role in ("assistant", "user")]
    assert_prompt_is(server, messages[:1], [*answer, END])
    assert_prompt_is(server, messages, [*answer, *spelt(ANSWER), END])


def test_thinking_is_set_off_from_the_answer(server):
    create = partial(server.client.chat.completions.create, model="any", **asking("Hi"))
    message = create().choices[0].message
    assert (message.reasoning_content, message.content) == ("hm", "OK")
    assert "".join(c.choices[0].delta.content or "" for c in create(stream=True)) == "OK"


def test_a_template_that_allocates_is_refused_within_the_budget(server):
    for content in ["allocate", "hoard"] * 30:  # nothing may be left behind either
        answer = server.ask(CHAT, asking(content))
        assert answer.status == 400
        assert "chat template needs more memory" in answer.error["message"]
    assert 64 * MIB < server.peak_bytes() <= server.metric("memory_budget_bytes")


def test_a_template_that_loops_is_refused_and_the_server_goes_on(server):
    looping = server.send(CHAT, asking("loop"))
    server.wait_for_active(1)  # so it answers in the meantime
    assert "chat template did not end" in answer_of(looping).error["message"]
    assert server.ask(CHAT, asking("Hi")).json["choices"][0]["message"]["content"] == "OK"


@pytest.mark.parametrize(
    "origin",
    ["https://evil.example", "null", "", "http://localhost:1", "http://127.0.0.1.example:PORT"],
)
def test_a_foreign_origin_is_refused_on_every_route(server, origin):
    headers = {"origin": origin.replace("PORT", str(server.port)), "content-type": "text/plain"}
    for path, body in [(CHAT, asking("Hi")), ("/v1/models", None), ("/health", None)]:
        answer = server.ask(path, body, headers)
        assert answer.status == 403
        assert "--allow-origin" in answer.error["message"]
        assert "access-control-allow-origin" not in answer.headers


@pytest.mark.parametrize(
    "host", ["evil.example:8000", "localhost.example", "0.0.0.0", "192.0.2.1", "a@localhost", ""]
)
def test_a_foreign_host_is_refused_even_as_its_own_origin(server, host):
    for origin in ({}, {"origin": f"http://{host}"}):
        answer = server.ask(CHAT, asking("Hi"), {"host": host, **origin})
        assert (answer.status, answer.error["code"]) == (403, "host_not_allowed")


@pytest.mark.parametrize("host", ["127.0.0.1:8000", "LocalHost.:9", "localhost", "[::1]:8000"])
def test_loopback_is_accepted_by_any_name_and_port(server, host):
    for origin in ({}, {"origin": f"http://{host}"}):
        assert server.ask("/v1/models", None, {"host": host, **origin}).status == 200


def test_allowed_hosts_and_origins_are_accepted_and_no_others(allowing):
    def status(**headers):
        return allowing.ask("/v1/models", None, headers).status

    assert [status(host=h) for h in ("llm.example:443", "[2001:DB8:0::1]")] == [200, 200]
    assert status(origin=ALLOWED) == 200
    others = ("http://chat.example", f"{ALLOWED}:8443", f"{ALLOWED}.example")
    assert {status(host="a.llm.example"), *(status(origin=other) for other in others)} == {403}


def test_a_browser_serves_an_allowed_page_and_no_other(allowing, site):
    need(chromium := shutil.which("chromium"), "needs Chromium")
    script = """([url, key, body]) => fetch(url + "/chat/completions", {
        method: "POST",
        headers: {"authorization": "Bearer " + key, "content-type": "application/json"},
        body: JSON.stringify(body),
    }).then(async answer => [answer.status, await answer.text()], () => "blocked")"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(f"http://localhost:{site}/")
        status, events = page.evaluate(script, [allowing.url, KEY, asking("Hi", stream=True)])
        assert (status, events[-8:]) == (200, "[DONE]\n\n")
        assert page.evaluate(script, [allowing.url, "wrong", asking("Hi")])[0] == 401
        page.goto(f"http://127.0.0.1:{site}/")
        assert page.evaluate(script, [allowing.url, KEY, asking("Hi")]) == "blocked"


def test_on_a_network_any_address_and_the_machines_name_are_accepted():
    """Without a server, since a test should not listen on the network."""
    from pinfer_tune.serve.access import Access

    access = Access.of([], [], []).listening_at("0.0.0.0", "0.0.0.0")
    own = ["192.0.2.1:8000", "[2001:db8::1]", "0.0.0.0:8000", "localhost", socket.gethostname()]
    assert all(map(access.allows_host, own))
    assert not access.allows_host("evil.example")
    assert not access.allows_origin("http://192.0.2.2:8000", "192.0.2.1:8000")
    assert Access.of([], ["null"], []).allows_origin("null", "localhost")
    anyone = Access.of([], ["*"], ["*"])
    assert anyone.allows_origin("null", "localhost")
    assert anyone.allows_host("evil.example")


@pytest.mark.parametrize(
    ("option", "value"), [("--allow-origin", "chat.example"), ("--allow-host", ALLOWED)]
)
def test_a_malformed_origin_or_host_is_refused_at_the_start(tuned, option, value):
    assert f"{option} {value!r} is not" in refusal("serve", tuned, option, value, timeout=120)
