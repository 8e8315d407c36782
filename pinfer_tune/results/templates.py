"""Arguments and values with placeholders in them, such as {threads} and {env:HF_TOKEN}."""

import re
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass

VARIABLE_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
REFERENCE = re.compile(rf"\{{env:({VARIABLE_NAME})\}}")


def reference(variable: str) -> str:
    """The placeholder for the value of an environment variable."""
    return f"{{env:{variable}}}"


def escaped(text: str) -> str:
    """The template that gives this very text."""
    return text.replace("{", "{{").replace("}", "}}")


def pieces(template: str) -> list[tuple[str, str | None]]:
    """Each stretch of literal text, with the placeholder that follows it, if one does."""
    try:
        parsed = list(string.Formatter().parse(template))
    except ValueError as error:
        raise ValueError("it has a lone brace; write it twice") from error
    return [
        (text, None if name is None else name + f"!{how}" * bool(how) + f":{form}" * bool(form))
        for text, name, form, how in parsed
    ]


def placeholders(template: str) -> list[str]:
    return [name for _, name in pieces(template) if name is not None]


def variable_of(placeholder: str) -> str | None:
    """HF_TOKEN for env:HF_TOKEN, and None for any other kind of placeholder."""
    match = REFERENCE.fullmatch(f"{{{placeholder}}}")
    return match[1] if match else None


@dataclass(frozen=True)
class Filler:
    """Fills templates in. `variable` gives the text that stands for an environment variable."""

    known: Mapping[str, object]
    variable: Callable[[str], str]

    def _value(self, placeholder: str) -> str:
        name = variable_of(placeholder)
        return self.variable(name) if name else str(self.known[placeholder])

    def __call__(self, template: str) -> str:
        return "".join(
            text if name is None else text + self._value(name) for text, name in pieces(template)
        )
