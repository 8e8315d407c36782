"""Replaces the values of a launch that may be secret with references to variables.

Those are the literal values of its environment, and of its key-like flags. A value that comes from
a placeholder, such as a knob's, is a result and stays.
"""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import count

from pinfer_tune.results.launch import REFERENCE, Filler, Launch, escaped, pieces, reference
from pinfer_tune.system.passwords import Secret, find_in_argument, find_in_file, with_leaders

_GAP = "\0"  # stands for a placeholder while secrets are looked for; no argument can hold one
# Between two placeholders, a unit, punctuation and the name of the next setting are no secret.
_UNIT, _PUNCTUATION = r"(?i:[kmgt]i?b?|b|ms|s)?", r"[\s,;:/=%]*"
_SETTING = r"(?:--?[a-z][a-z_-]*[ =]|[A-Za-z_-]+=)?"
# Every shell has these set already, so a reference to one would quietly get another value.
_ALWAYS_SET = ("HOME", "LANG", "PATH", "PWD", "SHELL", "USER")


def _is_plain(text: str, *, follows_value: bool, precedes_value: bool) -> bool:
    pattern = _UNIT * follows_value + _PUNCTUATION + _SETTING * precedes_value
    return bool(re.fullmatch(pattern, text))


class _Template:
    """A template as plain text with a gap for each placeholder, so that it can be cut anywhere."""

    def __init__(self, template: str) -> None:
        self.text, self._sources = "", list[str]()
        for literal, name in pieces(template):
            self.text += literal + ("" if name is None else _GAP)
            self._sources += [*map(escaped, literal), *([] if name is None else [f"{{{name}}}"])]

    def source(self, start: int, end: int | None = None) -> str:
        return "".join(self._sources[start:end])


class Withholder:
    """Rewrites templates, and remembers what it took out of them."""

    def __init__(self, taken: Collection[str]) -> None:
        """`taken` names the variables that the launch already uses for something else."""
        self._taken = {*taken, *_ALWAYS_SET}
        self.values: dict[str, str] = {}  # by the variable that stands for each
        self._origins: dict[str, str] = {}  # the same, for where each came from, in words

    def _variable(self, wanted: str, value: str, origin: str) -> str:
        numbered = (f"{wanted}_{number}" if number > 1 else wanted for number in count(1))
        name = next(
            name
            for name in numbered
            if name not in self._taken and self.values.setdefault(name, value) == value
        )
        self._origins.setdefault(name, origin)
        return name

    def _value(self, template: _Template, secret: Secret, wanted: str) -> str:
        """One value of the template, whose placeholders stay. `wanted` names its variable."""
        text = template.text[secret.start : secret.end]
        owner = secret.name or "an argument"
        result, parts = "", count(1)
        for match in re.finditer(f"{_GAP}|[^{_GAP}]+", text):
            start, end = match.span()
            beside = {"follows_value": start > 0, "precedes_value": end < len(text)}
            if match[0] == _GAP or _is_plain(match[0], **beside):
                result += template.source(secret.start + start, secret.start + end)
            elif match[0] == text:
                origin = f"the value of {owner}" if secret.name else f"a secret in {owner}"
                result += reference(self._variable(wanted, text, origin))
            else:
                part = next(parts)
                origin = f"part {part} of the fixed text of {owner}"
                result += reference(self._variable(f"{wanted}_PART_{part}", match[0], origin))
        return result

    def environment(self, templates: Mapping[str, str]) -> dict[str, str]:
        parsed = {name: _Template(template) for name, template in templates.items()}
        return {
            name: self._value(template, Secret(0, len(template.text), name), name)
            for name, template in parsed.items()
        }

    def _without(self, template: _Template, secrets: Iterable[Secret]) -> str:
        result, done = "", 0
        for secret in secrets:
            wanted = re.sub(r"[^A-Z0-9]+", "_", secret.name.upper()).lstrip("_0123456789")
            result += template.source(done, secret.start)
            result += self._value(template, secret, wanted or "SECRET")
            done = secret.end
        return result + template.source(done)

    def argument(self, source: str, previous: str = "") -> str:
        template = _Template(source)
        return self._without(template, find_in_argument(template.text, previous))

    def file(self, lines: Sequence[str]) -> list[str]:
        """A setting's name and its values may lie in different lines."""
        templates = [_Template(line) for line in lines]
        secrets = find_in_file("\n".join(template.text for template in templates))
        rewritten, first = [], 0
        for template in templates:
            after = first + len(template.text) + 1
            own = [
                Secret(start - first, end - first, name)
                for start, end, name in secrets
                if first <= start < after
            ]
            rewritten.append(self._without(template, own))
            first = after
        return rewritten

    def command(self, groups: Sequence[Sequence[str]]) -> list[list[str]]:
        """A flag and its value may lie in different groups."""
        words = [word for group in groups for word in group]
        _, *arguments = with_leaders(words)
        rewritten = iter([words[0], *(self.argument(*pair) for pair in arguments)])
        return [[next(rewritten) for _ in group] for group in groups]

    def notes(self, variables: Iterable[str]) -> list[str]:
        """Tells the user which of these to set, for a launch command that refers to them."""
        named = [
            f"{name} ({self._origins[name]})" if name in self._origins else name
            for name in variables
        ]
        advice = "The launch command leaves out values that may be secret. Set these first"
        return [f"{advice}: {', '.join(named)}."] if named else []


def withheld_launch(launch: Launch, results: Iterable[object]) -> tuple[Launch, list[str]]:
    """For a launch whose templates are not at hand. Gives the notes for the user too.

    `results` are the values that may be shown, such as the knobs'.
    """
    shown = {str(result) for result in results} - {""}
    known = {f"result{index}": text for index, text in enumerate(shown)}

    def template_of(text: str) -> str:
        for name, result in known.items():
            rest = text.removeprefix(result)
            if rest != text and _is_plain(rest, follows_value=True, precedes_value=False):
                return f"{{{name}}}{rest}"
        parts = REFERENCE.split(text)  # literal text and variables, in turn
        return "".join(reference(one) if at % 2 else escaped(one) for at, one in enumerate(parts))

    withholder, fill = Withholder(launch.variables), Filler(known, reference)
    environment = withholder.environment(
        {name: template_of(value) for name, value in launch.environment.items()}
    )
    (command,) = withholder.command([[template_of(word) for word in launch.command]])
    safe = Launch(
        tuple(map(fill, command)), {name: fill(value) for name, value in environment.items()}
    )
    return safe, withholder.notes(withholder.values)
