"""`pinfer-tune plugins`"""

import click

from pinfer_tune import registry
from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option


def _offers(plugin: registry.Plugin) -> str:
    if plugin.error:
        return f"failed to load: {plugin.error}"
    kinds = (("backend", plugin.backends), ("reader", plugin.readers))
    return ", ".join(f"{kind} {name}" for kind, names in kinds for name in names)


@click.command()
@json_option
def plugins(as_json: bool) -> None:
    """List the installed plugins, and what each offers."""
    found = registry.plugins()
    if as_json:
        described = [
            vars(p) | {"backends": list(p.backends), "readers": list(p.readers)} for p in found
        ]
        output.print_json({"plugins": described})
    else:
        output.print_table(
            ((p.name, p.package, _offers(p)) for p in found), ["plugin", "package", "offers"]
        )
