"""`pinfer-tune plugins`"""

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option
from pinfer_tune.hooks import registry


def _singular(kind: str) -> str:
    return "family" if kind == "families" else kind.removesuffix("s")


def _offers(plugin: registry.Plugin) -> str:
    if plugin.error:
        return f"failed to load: {plugin.error}"
    offered = ((kind, name) for kind in registry.KINDS for name in plugin.offers.get(kind, ()))
    return ", ".join(f"{_singular(kind)} {name}" for kind, name in offered)


@click.command()
@json_option
def plugins(as_json: bool) -> None:
    """List the installed plugins, and what each offers."""
    found = registry.plugins()
    if as_json:
        described = [
            {"name": p.name, "package": p.package, "error": p.error}
            | {kind: list(p.offers.get(kind, ())) for kind in registry.KINDS}
            for p in found
        ]
        output.print_json({"plugins": described})
    else:
        output.print_table(
            ((p.name, p.package, _offers(p)) for p in found), ["plugin", "package", "offers"]
        )
