"""The `pinfer-tune` command, and the one place where errors become messages and exit codes."""

import io
import sys
from typing import NoReturn

import click

from pinfer_tune.cli import (
    bench,
    cache,
    devices,
    export,
    gate,
    generate,
    kernels,
    plugins,
    report,
    run,
    serve,
)
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.passwords import without_passwords
from pinfer_tune.system.progress import printable


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="pinfer-tune")
def cli() -> None:
    """Tune and run language models that are larger than the device's memory."""


for _command in (
    run.run,
    bench.bench,
    generate.generate,
    serve.serve,
    export.export,
    gate.gate,
    report.report,
    devices.devices,
    kernels.kernels,
    plugins.plugins,
    cache.cache,
):
    cli.add_command(_command)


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
