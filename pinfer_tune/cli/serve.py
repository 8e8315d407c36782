"""`pinfer-tune serve`"""

import os
import re
from importlib.util import find_spec

import click

from pinfer_tune.cli.options import setup_options
from pinfer_tune.deploy.options import Setup
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

_KEY_VARIABLE = "PINFER_TUNE_API_KEY"
_EXTRA_MODULES = ("starlette", "uvicorn", "prometheus_client")
_TUNING_ONLY_OPTIONS = ("quant", "max_error", "text", "profile")


def _check_key(key: str | None) -> None:
    """An empty key is most likely a secret that failed to load, and must not open the server."""
    if key is None:
        key = os.environ.get(_KEY_VARIABLE)  # click takes an empty variable for an unset one
    if key is not None and not re.fullmatch(r"[!-~]+", key):
        raise InputError("the API key must be one or more ASCII characters, without spaces")


@click.command()
@click.argument("target", metavar="TUNED")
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
    metavar="KEY",
    envvar=_KEY_VARIABLE,
    help=f"What clients must send. Other users can read a command line, so prefer {_KEY_VARIABLE}.",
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
    default=16,
    show_default=True,
    help="Requests that may wait beside the one that runs.",
)
@setup_options
def serve(
    target: str,
    host: str,
    port: int,
    api_key: str | None,
    origins: tuple[str, ...],
    hosts: tuple[str, ...],
    queue: int,
    setup: Setup,
) -> None:
    """Serve a tuned config over OpenAI's HTTP API."""
    if missing := [name for name in _EXTRA_MODULES if not find_spec(name)]:
        raise InputError(f"serve needs {', '.join(missing)}; install pinfer-tune's serve extra")
    _check_key(api_key)
    from pinfer_tune.serve.access import Access
    from pinfer_tune.serve.startup import run

    access = Access.of(api_key, origins, hosts)
    run(target, setup, (host, port), access, queue, Reporter(enabled=True))


# A tuned config fixes some of the shared options, and gives the defaults of the others.
serve.params = [param for param in serve.params if param.name not in _TUNING_ONLY_OPTIONS]
for _param in serve.params:
    if isinstance(_param, click.Option) and _param.help:
        _param.help = re.sub(r"\[default: .*\]", "[default: as tuned]", _param.help)
