"""What a chat template may do, and what it may cost."""

import time
import tracemalloc

import pytest
import tokenizers
from chat_models import byte_tokenizer

from pinfer_tune import InputError
from pinfer_tune.model.checkpoint import TextConfig
from pinfer_tune.model.tokenizer import Prompt, Tokenizer
from pinfer_tune.system.units import MIB

CONTEXT = 256
LONG = "{% set s = '世' * 30000 %}"
STATE = "{% set ns = namespace(v=['x'], w=['x']) %}"


def repeated(body, times=40):
    return f"{{% for i in range({times}) %}}{body}{{% endfor %}}"


@pytest.fixture(scope="module")
def render(tmp_path_factory):
    path = byte_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    library = tokenizers.Tokenizer.from_file(str(path))

    def render(template):
        tokenizer = Tokenizer(path, TextConfig(chat_template=template), 1000)
        return library.decode(tokenizer.encode_prompt(Prompt("Hi", chat=True), CONTEXT))

    render("Jinja is imported now")
    return render


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("a{% generation %}{{ messages[0].content }}{% endgeneration %}b", "aHib"),
        ("{% set a = 1 %}{%- generation -%} {% set a = 2 %}{% endgeneration %}{{ a }}", "1"),
        ("{{ {'b': '<é', 'a': 1} | tojson }}", '{"b": "<é", "a": 1}'),
        (
            "{{ {'b': 'é', 'a': 1} | tojson(true, none, (',', ':'), true) }}",
            r'{"a":1,"b":"\u00e9"}',
        ),
        ("{{ [1] | tojson(indent=2) }}", "[\n  1\n]"),
        (
            "{% for i in range(9) if i %}{% if i > 2 %}{% break %}{% endif %}{{ i }}{% endfor %}",
            "12",
        ),
        ("{% for a, b in {1: 2, 3: 0}.items() if b %}{{ a }}/{{ loop.length }}{% endfor %}", "1/1"),
        ("{{ strftime_now('%Y') | int > 2000 }} {{ tools }} {{ documents }}", "True None None"),
        ("{{ dict.fromkeys('ab', 1) }} {{ dict(a=2) }}", "{'a': 1, 'b': 1} {'a': 2}"),
        ("{% set c = cycler('a', 'b') %}{{ c.next() ~ c.next() ~ c.current }}", "aba"),
        ("{{ '%3d%%' % 5 }} {{ '{0.role:>{1}}'.format(messages[0], 5) }}", "  5%  user"),
        ("{{ ', '.join(messages | map(attribute='role')) }} {{ 2 ** 10 }}", "user 1024"),
        ("{% macro m(a) %}{{ a }}{{ caller() }}{% endmacro %}{% call m(1) %}2{% endcall %}", "12"),
        (STATE + repeated("{% set ns.v = ns.v ~ 'ab' %}", 5000) + "{{ ns.v | length }}", "10005"),
    ],
)
def test_a_template_has_what_transformers_offers(render, template, expected):
    assert render(template) == expected


def test_a_templates_own_refusal_is_passed_on(render):
    with pytest.raises(InputError, match="failed: Roles must alternate"):
        render("{{ raise_exception('Roles must alternate') }}")


def test_a_template_can_neither_reach_python_nor_change_a_value(render):
    with pytest.raises(InputError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="update"):
        render("{{ dict.update(messages[0], role='system') }}")


# Each would take 8 MiB or more, and then give a short text.
GREEDY = {
    "constant": "{{ ('a' * 50000000) | length }}",
    "while compiling": "{% autoescape 'a' | center(50000000) %}{% endautoescape %}",
    "list": "{{ ([0] * 9000000) | length }}",
    "power": "{{ 2 ** 200000000 > 0 }}",
    "padding": "{{ 'a'.zfill(50000000) | length }}",
    "percent": "{{ ('%*d' % (50000000, 1)) | length }}",
    "test": "{{ '%50000000d' is odd }}",
    "format": "{{ '{:{}{}}'.format(1, 5000, '0000') | length }}",
    "format of an attribute": LONG + "{{ ('{0.s}' * 500).format(namespace(s=s)) | length }}",
    "replace": LONG + "{{ s | replace('世', 'a' * 500) | length }}",
    "join": LONG + "{{ s.join('a' * 500) | length }}",
    "join of attributes": LONG + "{{ ([namespace(s=s)] * 500) | join(attribute='s') | length }}",
    "indent": "{{ ('a\\r' * 5000) | indent(5000) | length }}",
    "json": "{{ ([0] * 5000) | tojson(indent=5000) | length }}",
    "tabs": "{{ '\\t'.expandtabs(50000000) | length }}",
    "batch": "{{ [1] | batch(9000000, 0) | first | length }}",
    "generator": "{{ ('a' * 5000) | map('center', 5000) | list | length }}",
    "doubling": STATE + repeated("{% set ns.v = ns.v ~ ns.v %}", 23),
    "sharing": STATE + repeated("{% set ns.v = [ns.v, ns.v] %}", 21) + "{{ (ns.v ~ '')[0] }}",
    "many values": LONG + "".join(f"{{% set v{i} = s ~ s %}}" for i in range(70)),
    "chain": STATE + LONG + repeated("{% set ns.v = namespace(a=ns.v, b=s ~ i) %}", 500),
    "undefined": STATE + repeated(repeated("{% set ns.v = messages[ns.v] %}", 500), 500),
    "block": LONG + "{% set b %}" + repeated("{{ s }}", 500) + "{% endset %}",
    "recursion": LONG + "{% macro m(t) %}{{ m(t ~ 'a') }}{% endmacro %}{{ m(s ~ s) }}",
    "source": "{#" + "a\n" * 400_000 + "#}",
}  # fmt: skip


@pytest.mark.parametrize("name", GREEDY)
def test_a_template_that_allocates_is_stopped_before_it_has(render, name):
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=r"template (needs more memory|is too large)"):
            render(GREEDY[name] + "short")
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * MIB


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (repeated(repeated("", 100_000), 5000), "did not end within 2 s"),
        (STATE + repeated("{% set ns.v = (ns.v, ) %}", 100), "nests lists"),
        ("{% set ns = namespace(v=3) %}" + repeated("{% set ns.v = ns.v * ns.v %}", 24), "bits"),
        ("{{ a + a + a }}" * 1500, "too large to compile"),
    ],
    ids=["loop", "nesting", "squaring", "compiling"],
)
def test_a_template_that_would_take_long_is_stopped(render, template, cause):
    started = time.process_time()
    with pytest.raises(InputError, match=cause):
        render(template + "short")
    assert time.process_time() - started < 3
