"""The `pinfer-tune` command, and the one place where errors become messages and exit codes."""

import gc
import importlib
import io
import sys
from collections.abc import Iterator, Mapping
from typing import NoReturn

import click

from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.passwords import without_passwords
from pinfer_tune.system.progress import printable

# Each is the function of that name, in the module of that name.
_COMMAND_NAMES = (
    "bench", "cache", "chat", "devices", "export", "gate", "generate", "kernels", "plan",
    "plugins", "report", "run", "serve",
)  # fmt: skip


class _LazyCommands(Mapping[str, click.Command]):
    """Imports a command when it is looked up, so that a process loads only the one that it runs."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in _COMMAND_NAMES:
            raise KeyError(name)
        command: click.Command = getattr(importlib.import_module(f"pinfer_tune.cli.{name}"), name)
        return command

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMAND_NAMES)

    def __len__(self) -> int:
        return len(_COMMAND_NAMES)


@click.group(
    commands=_LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="pinfer-tune")
def cli() -> None:
    """Tune and run language models that are larger than the device's memory."""
    # The command is imported by now. Searching its modules for garbage at exit would take 0.1 s.
    gc.freeze()


def _fail(message: object, code: int) -> NoReturn:
    print(f"pinfer-tune: error: {printable(without_passwords(str(message)))}", file=sys.stderr)
    sys.exit(code)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model may write what the locale cannot
    try:
        sys.exit(cli.main(prog_name="pinfer-tune", standalone_mode=False))
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(2)
    except click.ClickException as error:
        _fail(error.format_message(), 2)
    except InputError as error:
        _fail(error, 2)
    except RunError as error:
        _fail(error, 1)
    except MemoryError:
        _fail("out of memory; lower --memory", 1)
    except OSError as error:
        _fail(
            f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error, 2
        )
    except click.Abort:
        _fail("interrupted", 130)
