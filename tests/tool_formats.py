"""For each format: what its template holds, its control tokens, and one answer as it writes it."""

import json
from typing import NamedTuple

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string"},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["C", "F"]},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "where": {"$ref": "#/$defs/place"},
        "exact": {"type": "boolean"},
    },
    "required": ["city", "days"],
    "$defs": {
        "place": {
            "type": "object",
            "properties": {"tags": {"type": "array", "items": {"type": "string"}, "maxItems": 2}},
            "additionalProperties": False,
        }
    },
}
TOOLS = {"weather": WEATHER, "now": {"type": "object", "properties": {}}}
CITY = 'Zü "r"\n<ich> {'
ARGUMENTS = {"city": CITY, "days": 3, "note": "12", "where": {"tags": ["a]"]}, "exact": True}
CALLS = [("weather", ARGUMENTS), ("now", {})]

_JSON, _WHERE = json.dumps(ARGUMENTS, ensure_ascii=False), '{"tags": ["a]"]}'
_OBJECTS = [f'{{"name": "weather", "arguments": {_JSON}}}', '{"name": "now", "arguments": {}}']
_BARE = {"city": CITY, "days": "3", "note": "12", "where": _WHERE, "exact": "true"}
_Q = '<|"|>'


def _deepseek(words):
    return "<\uff5ctool\u2581" + words.replace(" ", "\u2581") + "\uff5c>"


_DEEPSEEK = [_deepseek(w) for w in ("calls begin", "call begin", "sep", "call end", "calls end")]
_KIMI = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>",
         "<|tool_call_end|>", "<|tool_calls_section_end|>"]  # fmt: skip


def _each(form):
    return "".join(form.format(key, value) for key, value in _BARE.items())


def _section(tokens, first, second, between=""):
    begin, one, middle, end, close = tokens
    calls = (f"{one}{name}{middle}{arguments}{end}" for name, arguments in (first, second))
    return begin + between.join(calls) + close


class Sample(NamedTuple):
    signs: str
    control: list
    written: str
    thinking: tuple = ("<think>", "</think>")
    calls: list = CALLS

    @property
    def template(self):
        """It shows what it is given, so that a test can look for that in the prompt."""
        return (
            f"{{# {self.signs} {''.join(self.thinking)} #}}{{{{ tools | tojson }}}}"
            "{% for m in messages %}[{{ m.role }}] {{ m.content }}"
            "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}{{ eos_token }}"
        )


_TAGS = ["<tool_call>", "</tool_call>"]
_GLM = [*_TAGS, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
_HERMES = "\n".join(f"<tool_call>\n{one}\n</tool_call>" for one in _OBJECTS)
SAMPLES = {
    "Hermes": Sample("<tool_call>", _TAGS, _HERMES),
    "Untrained": Sample("", [], _HERMES),
    "Granite": Sample(
        "<|tool_call|> <|start_of_role|>",
        ["<|tool_call|>"],
        f"<|tool_call|>[{', '.join(_OBJECTS)}]",
    ),
    "Llama": Sample(
        "<|start_header_id|> ipython",
        [],
        f'{{"name": "weather", "parameters": {_JSON}}}',
        ("", ""),
        CALLS[:1],
    ),
    "Mistral": Sample(
        "[TOOL_CALLS] [ARGS]",
        ["[TOOL_CALLS]", "[ARGS]"],
        f"[TOOL_CALLS]weather[ARGS]{_JSON}[TOOL_CALLS]now[ARGS]{{}}",
        ("[THINK]", "[/THINK]"),
    ),
    "MistralList": Sample("[TOOL_CALLS]", ["[TOOL_CALLS]"], f"[TOOL_CALLS][{', '.join(_OBJECTS)}]"),
    "DeepSeek": Sample(
        _DEEPSEEK[0], _DEEPSEEK, _section(_DEEPSEEK, ("weather", _JSON), ("now", "{}"))
    ),
    "FencedDeepSeek": Sample(
        f"{_DEEPSEEK[0]} ```json",
        _DEEPSEEK,
        _section(
            _DEEPSEEK,
            ("function", f"weather\n```json\n{_JSON}\n```"),
            ("function", "now\n```json\n{}\n```"),
            "\n",
        ),
    ),
    "Kimi": Sample(
        _KIMI[0], _KIMI, _section(_KIMI, ("functions.weather:0", _JSON), ("functions.now:1", "{}"))
    ),
    "Qwen": Sample(
        "<tool_call> <function= <parameter=",
        _TAGS,
        "<tool_call>\n<function=weather>\n"
        + _each("<parameter={}>\n{}\n</parameter>\n")
        + "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "Glm": Sample(
        "<tool_call> <arg_key>",
        _GLM,
        "<tool_call>weather\n"
        + _each("<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
        + "</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "GlmOnOneLine": Sample(
        "<tool_call> </arg_key><arg_value>",
        _GLM,
        "<tool_call>weather"
        + _each("<arg_key>{}</arg_key><arg_value>{}</arg_value>")
        + "</tool_call><tool_call>now</tool_call>",
    ),
    "MiniMax": Sample(
        "<minimax:tool_call>",
        ["<minimax:tool_call>", "</minimax:tool_call>"],
        '<minimax:tool_call>\n<invoke name="weather">\n'
        + _each('<parameter name="{}">{}</parameter>\n')
        + '</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "Gemma": Sample(
        "<|tool_call>",
        ["<|tool_call>", "<tool_call|>", _Q],
        f"<|tool_call>call:weather{{city:{_Q}{CITY}{_Q},days:3,exact:true,note:{_Q}12{_Q},"
        f"where:{{tags:[{_Q}a]{_Q}]}}}}<tool_call|><|tool_call>call:now{{}}<tool_call|>",
        ("<|channel>thought", "<channel|>"),
    ),
    "Harmony": Sample(
        "<|channel|> <|message|>",
        ["<|channel|>", "<|message|>", "<|start|>", "<|end|>", "<|constrain|>"],
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}",
        ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        CALLS[:1],
    ),
}


def control_tokens(sample):
    thinking = [one.removesuffix("thought") for one in sample.thinking if one]
    return sample.control if "<|message|>" in sample.control else [*sample.control, *thinking]


def answer_of(sample):
    """With thinking, where the format has any."""
    return (
        "Hm, tides.".join(sample.thinking) + sample.written
        if sample.thinking[0]
        else sample.written
    )


def gathered(parts):
    """The thinking, the text, and each call's name and arguments."""
    calls = []
    for kind, text in parts:
        if kind == "call":
            calls.append([text, ""])
        elif kind == "arguments":
            calls[-1][1] += text
    thinking, text = ("".join(t for k, t in parts if k == kind) for kind in ("thinking", "text"))
    return thinking, text, [(name, json.loads(arguments)) for name, arguments in calls]
