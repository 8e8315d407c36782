"""Options that several commands share, on the command line or in a TOML file."""

import functools
import re
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args

import click
from click.core import ParameterSource

from pinfer_tune.deploy.options import Setup, knob_name
from pinfer_tune.measure.workload import PRESETS
from pinfer_tune.model.weight_types import Precision
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.files import check_version, read_settings, user_path
from pinfer_tune.system.units import parse_duration, parse_number, parse_size

Command = Callable[..., None]

SCHEMA_VERSION = 1  # of an options file
AUTO = "auto"


class _Parsed(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, name: str, parse: Callable[[str], float]) -> None:
        self.name, self._parse = name, parse

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        try:
            return self._parse(str(value))
        except InputError as error:
            self.fail(str(error), param, ctx)


SIZE = _Parsed("size", parse_size)
SPEED = _Parsed("size/s", lambda text: parse_size(re.sub(r"(?i)\s*/\s*s(ec)?\s*$", "", text)))
DURATION = _Parsed("time", parse_duration)
NUMBER = _Parsed("number", parse_number)
PATH = click.Path(path_type=Path)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
storage_option = click.option(
    "--storage",
    metavar="URL",
    help="A PostgreSQL database that devices share.  [default: SQLite, in the output folder]",
)
runtime_path_option = click.option(
    "--runtime-path",
    type=PATH,
    metavar="DIR",
    help="The folder of the runtime's programs.  [default: PATH]",
)
workload_option = click.option(
    "--workload",
    metavar="|".join([*PRESETS, "FILE"]),
    help="The requests to measure: a preset, or a JSON Lines file of your own.",
)
store_dir_option = click.option(
    "--store-dir",
    type=PATH,
    metavar="DIR",
    help="Where stores are kept: the disk being tuned.  [default: the user's cache folder]",
)


def is_typed(name: str) -> bool:
    """Whether an option is on the command line. A file's may be meant for another command."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


def _options_of(command: click.Command) -> dict[str, click.Option]:
    options = (param for param in command.params if isinstance(param, click.Option))
    return {option.opts[0].removeprefix("--"): option for option in options if option.expose_value}


def _as_typed(setting: object) -> str:
    return ", ".join(map(str, setting)) if isinstance(setting, list) else str(setting)


def _config_value(option: click.Option, value: Any, folder: Path) -> object:
    if option.multiple:
        if isinstance(value, dict):
            return [f"{knob}={_as_typed(setting)}" for knob, setting in value.items()]
        return [str(item) for item in value] if isinstance(value, list) else [str(value)]
    text = str(value)
    names_runtime = option.name in ("runtime", "against")
    is_file = names_runtime and (text.lower().endswith(".toml") or "/" in text)
    is_file |= option.name == "workload" and text.strip().lower() not in PRESETS
    return str(folder / user_path(text)) if option.type is PATH or is_file else text


def _check_value(option: click.Option, value: object, place: str) -> None:
    """click would blame a flag that nobody typed."""
    if isinstance(value, dict | list):
        raise InputError(f"{place} takes one value, not a list or a table")
    try:
        option.type(str(value))
    except click.BadParameter as error:
        raise InputError(f"{place}: {error.message}") from error


def _read_config(context: click.Context, _: click.Parameter, path: Path | None) -> None:
    """One file can serve every command: each takes the keys that it has options for."""
    if path is None:
        return
    content = read_settings(path, "TOML")
    keys = {key.lower().replace("_", "-"): key for key in content}
    if repeated := content.keys() - keys.values():
        raise InputError(f"{path}: {min(repeated)} is given twice, in different spellings")
    if version := keys.pop("schema-version", None):
        check_version(content[version], SCHEMA_VERSION, path)
    group = context.find_root().command
    assert isinstance(group, click.Group)
    known = {name for command in group.commands.values() for name in _options_of(command)}
    own, context.default_map = _options_of(context.command), {}
    for name, key in keys.items():
        if name not in known:
            raise InputError(
                f"{path}: {unknown('option', key, [*sorted(known), 'schema_version'])}"
            )
        if option := own.get(name):
            if not option.multiple:
                _check_value(option, content[key], f"{path}: {key}")
            context.default_map[str(option.name)] = _config_value(option, content[key], path.parent)


def _read_knobs(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, str]:
    knobs, from_file = {}, (context.default_map or {}).get(str(option.name), ())
    if context.get_parameter_source(str(option.name)) is not ParameterSource.COMMANDLINE:
        given = ()
    # A file's ranges are for `run`, and must not stop the other commands that share it.
    for setting in (
        *(s for s in from_file if ".." not in s or context.command.name == "run"),
        *given,
    ):
        name, equals, value = setting.partition("=")
        if not equals:
            raise click.BadParameter(f"{setting!r} is not KNOB=VALUE")
        knobs[knob_name(name)] = value
    return knobs


config_option = click.option(
    "--config",
    type=PATH,
    metavar="FILE",
    is_eager=True,
    expose_value=False,
    callback=_read_config,
    help="Read options from a TOML file.",
)

_SETUP_OPTIONS = (
    click.option(
        "--memory",
        "memory_bytes",
        type=SIZE,
        help="Peak memory of the whole process.  [default: 80% of what is available]",
    ),
    click.option(
        "--vram",
        "vram_bytes",
        type=SIZE,
        help="Memory that an accelerator may use.  [default: 80% of what it has]",
    ),
    click.option(
        "--context",
        type=int,
        metavar="N",
        help="Tokens that the KV cache holds.  [default: 2048; to converse, what fits with ease]",
    ),
    click.option(
        "--quant",
        type=click.Choice([*get_args(Precision), AUTO], case_sensitive=False),
        help="Precision of the weights; `run` can choose it.  "
        "[default: a GGUF's own types; otherwise q8_0]",
    ),
    click.option(
        "--max-kl",
        type=NUMBER,
        help="Most KL divergence that skipping may cost; 0 is lossless.  [default: 0]",
    ),
    click.option(
        "--max-error",
        type=NUMBER,
        help="The same for a replay, as relative error.  [default: 0.05]",
    ),
    click.option(
        "--text",
        type=PATH,
        metavar="FILE",
        help="Text like yours, to profile and measure on.  [default: built in]",
    ),
    click.option(
        "--backend",
        metavar="NAME",
        help="What computes the FFN; an accelerator works beside the CPU.  "
        "[default: the fastest measured]",
    ),
    click.option(
        "--set",
        "knobs",
        multiple=True,
        callback=_read_knobs,
        metavar="KNOB=VALUE",
        help="Fix a knob; for `run`, also LOW..HIGH. Repeats.",
    ),
    store_dir_option,
    click.option(
        "--profile", type=PATH, metavar="DIR", help="Reuse the profile of a tuned folder."
    ),
    config_option,
)


def setup_options(command: Command) -> Command:
    """Gives a command the setup options, as one argument named `setup`."""

    @functools.wraps(command)
    def with_setup(**options: Any) -> None:
        given = [field.name for field in fields(Setup) if field.name in options]
        if options.get("runtime"):
            given.remove("knobs")  # they are that runtime's own
        if options["quant"] == AUTO:
            options["quant"], context = None, click.get_current_context()
            if context.command.name == "run":
                options["chooses_quant"] = True
            elif is_typed("quant"):
                raise InputError("only `run` measures precisions; `plan` recommends one")
        setup = Setup(**{name: options.pop(name) for name in given})
        command(setup=setup, **options)

    decorated: Command = with_setup
    for option in reversed(_SETUP_OPTIONS):
        decorated = option(decorated)
    return decorated


_SAMPLING_OPTIONS = (
    click.option("--temperature", type=NUMBER, help="0 takes the likeliest token."),
    click.option(
        "--top-k",
        type=click.IntRange(0),
        metavar="N",
        help="Sample from this many of the likeliest tokens. 0 keeps all.",
    ),
    click.option(
        "--top-p", type=NUMBER, help="Sample from the likeliest tokens that add up to this."
    ),
    click.option(
        "--min-p",
        type=NUMBER,
        help="Leave out tokens below this share of the best one's probability.",
    ),
    click.option(
        "--repetition-penalty",
        type=NUMBER,
        help="Above 1, tokens of the text so far get less likely.",
    ),
    click.option("--seed", type=int, metavar="N", help="Makes sampling repeat."),
)


def sampling_options(command: Command) -> Command:
    for option in reversed(_SAMPLING_OPTIONS):
        command = option(command)
    return command
