"""`pinfer-tune devices`"""

from dataclasses import asdict

import click

from pinfer_tune import registry
from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option
from pinfer_tune.measure.device import available_memory, this_device
from pinfer_tune.units import format_size


@click.command()
@json_option
def devices(as_json: bool) -> None:
    """Show this device, and what each backend would run on."""
    device, available = this_device(), available_memory()
    backends = [
        {
            "name": name,
            "unavailable": (why := backend.unavailable()),
            "runs_on": None if why else backend.describe(),
        }
        for name, backend in registry.backends().items()
    ]
    if as_json:
        output.print_json(
            {"device": asdict(device), "available_memory_bytes": available, "backends": backends}
        )
        return
    output.print_table(
        [
            ("processor", f"{device.cpu} ({device.system}, {device.machine}, {device.isa})"),
            ("usable cores", device.cores),
            ("memory", f"{format_size(available)} available of {format_size(device.memory_bytes)}"),
        ]
    )
    click.echo()
    rows = ((b["name"], b["runs_on"] or f"unavailable: {b['unavailable']}") for b in backends)
    output.print_table(rows, ["backend", "runs on"])
