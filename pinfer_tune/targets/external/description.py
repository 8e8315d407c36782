"""The TOML file that describes a runtime."""

import difflib
import math
import re
from collections.abc import Collection, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from pinfer_tune.measure.reading import Reading
from pinfer_tune.results.launch import VARIABLE_NAME, placeholders, variable_of
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.files import check_version, read_settings, validate
from pinfer_tune.system.units import parse_duration
from pinfer_tune.targets.external.knobs import UNSET, Knob, Value
from pinfer_tune.targets.external.program import Job, Phase

SCHEMA_VERSION = 1
# The placeholders beside the knobs.
GIVEN = ("model", "context", "cores", "prompt", "text_file", "folder")
GIVEN_TO_A_SERVER = ("port", "socket", "scratch", "clients", "total_context")

_MOST_CHOICES = 10_000


def _value(given: object) -> object:
    if isinstance(given, bool):
        return str(given).lower()
    return usable_cores() if given == "{cores}" else given


def _word(given: object) -> object:
    return str(given).lower() if isinstance(given, int | float) else given


def _seconds(given: object) -> float:
    try:
        return parse_duration(str(given))
    except InputError as error:
        raise ValueError(error) from error


_Value = Annotated[Value, BeforeValidator(_value)]
_Number = Annotated[int | float, BeforeValidator(_value)]
_Word = Annotated[str, BeforeValidator(_word)]
_UrlPath = Annotated[str, Field(pattern=r"^/[!-~]*$")]
_FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]
_HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$")]
_Argument = Annotated[list[_Word], BeforeValidator(lambda a: a if isinstance(a, list) else [a])]
Command = Annotated[
    list[_Argument], Field(min_length=1)
]  # each group is given whole, or not at all


class _Table(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class KnobTable(_Table):
    default: _Value = UNSET
    values: list[_Value] | None = Field(default=None, min_length=1, max_length=_MOST_CHOICES)
    low: _Number | None = None
    high: _Number | None = None
    step: _Number = 1
    search: bool = True
    lossy: bool = False
    affects: Phase | None = None
    flag: str | None = Field(default=None, min_length=1)  # of a switch, which is off or on

    @model_validator(mode="after")
    def _has_choices(self) -> Self:
        self.choices()
        return self

    def choices(self) -> tuple[Value, ...]:
        if self.flag:
            if self.model_fields_set & {"values", "low", "high", "default"}:
                raise ValueError("a flag is off or on, so it takes no values, range or default")
            return ("off", "on")
        if self.values and self.low is None and self.high is None:
            values = dict.fromkeys(self.values)
            return tuple(values if str in map(type, values) else sorted(values))
        if self.values or self.low is None or self.high is None:
            raise ValueError("give either values, or low and high")
        if self.step <= 0 or not 0 <= (self.high - self.low) / self.step < _MOST_CHOICES:
            raise ValueError(f"from low to high must be 0 to {_MOST_CHOICES} steps upwards")
        kind = float if float in map(type, (self.low, self.high, self.step)) else int
        if kind is float and "step" not in self.model_fields_set:
            raise ValueError("a range of decimals needs a step")
        low, high, step = (Decimal(str(number)) for number in (self.low, self.high, self.step))
        return tuple(kind(low + n * step) for n in range(math.floor((high - low) / step) + 1))

    def knob(self, name: str, job: Job) -> Knob:
        idle = job.why_idle(self.affects) if self.search else "unless --set gives a range"
        return Knob(name, "off" if self.flag else self.default, self.choices(), idle, self.lossy)

    def spelt(self, value: Value) -> Value:
        """What its placeholder stands for."""
        if not self.flag:
            return value
        return self.flag if value == "on" else UNSET


class SpeedTable(_Table, Reading):
    unit: Literal["tokens/s", "ms/token", "s/token"] = "tokens/s"

    def tokens_per_s(self, figure: float) -> float:
        return {"ms/token": 1000 / figure, "s/token": 1 / figure}.get(self.unit, figure)


class LimitTable(_Table, Reading):
    command: Command | None = None
    min: float | None = None
    max: float | None = None
    max_ratio: float | None = Field(default=None, ge=1)

    @model_validator(mode="after")
    def _limits(self) -> Self:
        if (self.min, self.max, self.max_ratio) == (None, None, None):
            raise ValueError("give a min, a max or a max_ratio")
        return self

    def excess(self, figure: float, default: float) -> str | None:
        if self.min is not None and figure < self.min:
            return f"under the least of {self.min:g}"
        if self.max is not None and figure > self.max:
            return f"over the most of {self.max:g}"
        if self.max_ratio and figure > default + (self.max_ratio - 1) * abs(default):
            return f"over {self.max_ratio:g} times the default's {default:g}"
        return None


def strings_of(field: object) -> Iterator[str]:
    """Those in a field of a request, at any depth."""
    if isinstance(field, str):
        yield field
    elif isinstance(field, dict | list):
        for inner in field.values() if isinstance(field, dict) else field:
            yield from strings_of(inner)


class ServerTable(_Table):
    health: _UrlPath = "/health"
    endpoint: _UrlPath = "/v1/completions"
    setup: Command | None = None
    files: dict[_FileName, list[str]] = {}  # the lines of each
    request: dict[str, JsonValue] = {}
    headers: dict[_HeaderName, str] = {}
    environment: dict[str, _Word] = {}  # only while it is measured
    hide: list[Annotated[str, Field(min_length=1)]] = []  # the starts of variables' names

    def templates(self) -> Iterator[tuple[str, str]]:
        """Each with its place in the file, apart from those of the set-up."""
        for key in ("files", "request", "headers", "environment"):
            for name, field in getattr(self, key).items():
                yield from ((f"server.{key}.{name}", text) for text in strings_of(field))


def _check_template(template: str, known: Collection[str]) -> None:
    """The template may hold a secret, so only a name that is nearly a known one is quoted."""
    for name in placeholders(template):
        if name in known or variable_of(name):
            continue
        if re.fullmatch(r"[\w.]+", name) and difflib.get_close_matches(name, known):
            raise ValueError(unknown("placeholder", name, known))
        raise ValueError(
            f"it has an unknown placeholder; choose from {', '.join(known)} and env:NAME, "
            "or write a literal brace twice"
        )


class Description(_Table):
    schema_version: Literal[1] = 1
    name: str | None = Field(default=None, min_length=1)
    command: Command
    launch: Command | None = None
    timeout: Annotated[float, BeforeValidator(_seconds), Field(gt=0)] = 600
    constraints: list[str] = []
    environment: dict[str, _Word] = {}
    speed: SpeedTable | None = None
    server: ServerTable | None = None
    notes: list[str] = []
    knobs: dict[str, KnobTable] = Field(min_length=1)
    limits: dict[str, LimitTable] = {}

    def measured_commands(self) -> list[Command]:
        """Those that each run needs."""
        setup = self.server.setup if self.server else None
        return [self.command, setup] if setup else [self.command]

    def commands(self) -> list[Command]:
        others = (self.launch, *(limit.command for limit in self.limits.values()))
        return [*self.measured_commands(), *filter(None, others)]

    def used(self, *commands: Command) -> Iterator[str]:
        """The placeholders in these commands, and in all that is no command."""
        words = (word for command in commands for group in command for word in group)
        of_server = (text for _, text in self.server.templates()) if self.server else ()
        for template in (*self.environment.values(), *words, *of_server):
            yield from placeholders(template)

    def variables(self, *commands: Command) -> list[str]:
        """Those of the user's that the environment and these commands name as {env:NAME}."""
        return list(dict.fromkeys(filter(None, map(variable_of, self.used(*commands)))))

    def _templates(self) -> Iterator[tuple[str, str]]:
        """Each with its place in the file, in words."""
        for name, template in self.environment.items():
            yield f"environment.{name}", template
        commands = {"command": self.command, "launch": self.launch}
        if self.server:
            yield from self.server.templates()
            commands["server.setup"] = self.server.setup
        commands |= {f"limits.{name}.command": one.command for name, one in self.limits.items()}
        for key, command in commands.items():
            words = (word for group in command or () for word in group)
            for number, template in enumerate(words, 1):
                yield f"word {number} of {key}", template

    @model_validator(mode="after")
    def _names_agree(self) -> Self:
        if (self.speed is None) == (self.server is None):
            raise ValueError("give either speed, for a program that prints it, or server")
        given = [*GIVEN, *(GIVEN_TO_A_SERVER if self.server else ())]
        for name in self.knobs:
            if not re.fullmatch(r"[a-z][a-z0-9_]*", name) or name in given:
                raise ValueError(
                    f"a knob cannot be named {name!r}; use lower case, digits and _, "
                    f"and none of {', '.join(given)}"
                )
        for name in (*self.environment, *(self.server.environment if self.server else ())):
            if not re.fullmatch(VARIABLE_NAME, name):
                without_value = "".join(name.partition("=")[:2])
                raise ValueError(f"{without_value!r} is no name for an environment variable")
        for place, template in self._templates():
            try:
                _check_template(template, [*self.knobs, *given])
            except ValueError as error:
                raise ValueError(f"{place}: {error}") from error
        used = set(self.used(*self.measured_commands()))
        if unused := self.knobs.keys() - used:
            raise ValueError(f"neither the command nor the environment has {{{min(unused)}}}")
        if self.server and len(used & {"port", "socket"}) != 1:
            raise ValueError("a server must be told where to listen, by either {port} or {socket}")
        if self.server and used & {"prompt", "text_file"}:
            raise ValueError("a server is sent its prompts, so it takes no {prompt} or {text_file}")
        for first, *_ in self.commands():
            if not first or not first[0] or set(placeholders(first[0])) - {"folder"}:
                raise ValueError("a command must start with its program")
            if any(self.knobs.keys() & placeholders(word) for word in first):
                raise ValueError("the program's own list cannot hold a knob, which may be unset")
        return self


def read_description(path: Path) -> Description:
    content = read_settings(path, "TOML")
    check_version(content.get("schema_version", SCHEMA_VERSION), SCHEMA_VERSION, path)
    if isinstance(content.get("command"), str):
        raise InputError(f"{path}: command is a list of arguments, since no shell splits it")
    return validate(Description, content, path)
