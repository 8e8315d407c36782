"""`pinfer-tune serve`"""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from pinfer_tune.cli.options import PATH, SIZE, setup_options
from pinfer_tune.deploy.options import Setup
from pinfer_tune.engine.knobs import MAX_PARALLEL, USUAL_PARALLEL
from pinfer_tune.serve.limits import DEFAULT_QUEUE
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter

_KEY_VARIABLE = "PINFER_TUNE_API_KEY"
_EXTRA_MODULES = ("starlette", "uvicorn", "prometheus_client", "llguidance")


def check_installed() -> None:
    if missing := [name for name in _EXTRA_MODULES if not find_spec(name)]:
        raise InputError(f"serve needs {', '.join(missing)}; install pinfer-tune's serve extra")


def _keys(given: tuple[str, ...]) -> list[str]:
    """An empty key is most likely a secret that failed to load, and must not open the server."""
    variable, keys = os.environ.get(_KEY_VARIABLE), list(given)
    is_typed = (
        click.get_current_context().get_parameter_source("keys") is ParameterSource.COMMANDLINE
    )
    if variable is not None and not is_typed:
        keys = variable.splitlines() or [""]
    if not all(re.fullmatch(r"[!-~]+", key) for key in keys):
        raise InputError("the API key must be one or more ASCII characters, without spaces")
    return keys


@click.command()
@click.argument("target", metavar="MODEL|TUNED")
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    default=8000,
    show_default=True,
    help="0 takes any free port.",
)
@click.option(
    "--api-key",
    "keys",
    multiple=True,
    metavar="KEY",
    help="What clients must send. Repeats. Other users can read a command line, so prefer "
    f"{_KEY_VARIABLE}, with one key to a line.",
)
@click.option(
    "--allow-origin",
    "origins",
    multiple=True,
    metavar="URL",
    help="A site whose pages may use the server, such as http://localhost:3000. Repeats.",
)
@click.option(
    "--allow-host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="Another name by which clients reach the server. Repeats.",
)
@click.option(
    "--queue",
    type=click.IntRange(0, 512),
    metavar="N",
    default=DEFAULT_QUEUE,
    show_default=True,
    help="Requests that may wait beside those that run.",
)
@click.option(
    "--parallel",
    type=click.IntRange(1, MAX_PARALLEL),
    metavar="N",
    help=f"Answers that are decoded together.  [default: as tuned, or up to {USUAL_PARALLEL}]",
)
@click.option(
    "--conversation-cache",
    "conversation_cache_bytes",
    type=SIZE,
    default="4GiB",
    show_default=True,
    help="Disk space for conversations that do not fit in memory.",
)
@click.option(
    "--keep-conversations",
    type=PATH,
    metavar="DIR",
    help="Keep those files there, so that they outlast a restart.",
)
@setup_options
def serve(
    target: str,
    keys: tuple[str, ...],
    origins: tuple[str, ...],
    hosts: tuple[str, ...],
    keep_conversations: Path | None,
    setup: Setup,
    **given: Any,
) -> None:
    """Serve a model or a tuned config over OpenAI's and Anthropic's HTTP APIs."""
    check_installed()
    from pinfer_tune.serve.access import Access
    from pinfer_tune.serve.startup import ServeOptions, run

    if keep_conversations and not given["conversation_cache_bytes"]:
        raise InputError("--keep-conversations needs a --conversation-cache of more than 0")
    kept = keep_conversations and user_path(keep_conversations)
    access = Access.of(_keys(keys), origins, hosts)
    options = ServeOptions(access=access, keep_conversations=kept, **given)
    run(target, setup, options, Reporter(enabled=True))
