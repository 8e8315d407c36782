"""A command line with its environment, and templates with placeholders such as {threads}."""

import os
import re
import shutil
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.passwords import masked_command
from pinfer_tune.system.quoting import shell_line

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


def _shell_word(argument: str) -> str:
    """A reference becomes "${NAME:?}", at which a shell stops if the variable is not set."""
    parts = REFERENCE.split(argument)  # literal text and variables, in turn
    quoted = (
        f'"${{{part}:?}}"' if at % 2 else shell_line([part])
        for at, part in enumerate(parts)
        if part
    )
    return "".join(quoted) or "''"


@dataclass(frozen=True)
class Launch:
    """No shell ever runs it. Where it is shown or stored, {env:NAME} stands for that variable."""

    command: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        if not variables:
            return [*self.command]
        # env would take such a program for one more variable, and run its first argument.
        through = ["nice", "-n", "0"] if "=" in self.command[0] else []
        return ["env", *variables, *through, *self.command]

    @property
    def variables(self) -> list[str]:
        """The environment variables that it refers to."""
        names = (name for argument in self.arguments for name in REFERENCE.findall(argument))
        return list(dict.fromkeys(names))

    def __str__(self) -> str:
        return " ".join(map(_shell_word, self.arguments))


def find_program(name: str, folder: Path | None) -> str:
    """In the folder or its bin, where the user named one. Otherwise on PATH."""
    if "/" in name:
        found, where = shutil.which(name), ""
    elif folder:
        places = (folder.parent,) if folder.is_file() else (folder, folder / "bin")
        found = next(
            filter(None, (shutil.which(place.absolute() / name) for place in places)), None
        )
        where = f" in {folder}"
    else:
        found, where = shutil.which(name), " on PATH; name its folder with --runtime-path"
    if not found:
        raise InputError(f"there is no program {masked_command(name)}{where}")
    return os.fspath(Path(found).absolute())
