"""`pinfer-tune devices`"""

from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np

from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option, store_dir_option
from pinfer_tune.cost.device_file import SCHEMA_VERSION
from pinfer_tune.cost.rates import measure_cpu, measure_drag
from pinfer_tune.hooks import registry
from pinfer_tune.measure.backends import BackendStatus, backend_statuses
from pinfer_tune.measure.bandwidth import (
    DEPTHS,
    READ_SIZES,
    MemoryProbe,
    scratch_file,
    storage_table,
)
from pinfer_tune.measure.device import available_memory, this_device
from pinfer_tune.model.weight_types import WEIGHT_TYPES
from pinfer_tune.store import catalog
from pinfer_tune.system import native
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.system.units import MIB, format_size

_SWEEP_BYTES, _SWEEPS = 512 * MIB, 9


def _runs_on(found: BackendStatus) -> str:
    if found.unavailable:
        return f"unavailable: {found.unavailable}"
    if found.processor and found.processor.memory_bytes and not found.emulated:
        return f"{found.runs_on}, with {format_size(found.processor.memory_bytes)}"
    return str(found.runs_on)


def _measure_speeds(root: Path, threads: int, *, for_plans: bool) -> dict[str, Any]:
    """`for_plans` adds the rates that `plan --device` needs."""
    click.get_current_context().with_resource(Turns(Reporter(enabled=True).note).take())
    with scratch_file(root) as file:
        reads = [asdict(speed) for speed in storage_table(file)]
        drag = asdict(measure_drag(file, threads)) if for_plans else None
    probe = MemoryProbe(
        native.allocate(np.uint8, min(_SWEEP_BYTES, available_memory() // 2)), threads
    )
    return {
        "memory_bytes_per_s": median(probe.bytes_per_s() for _ in range(_SWEEPS)),
        "storage": {
            "folder": str(root),
            "direct_io": file.direct,
            "random_reads": reads,
            "drag": drag,
        },
        "rates": asdict(measure_cpu(WEIGHT_TYPES, threads)) if for_plans else None,
    }


def _print_speeds(found: dict[str, Any]) -> None:
    storage = found["storage"]
    speeds = {
        (read["read_bytes"], read["depth"]): read["bytes_per_s"] for read in storage["random_reads"]
    }
    click.echo()
    output.print_line(f"Memory reads: {found['memory_bytes_per_s'] / 1e9:.1f} GB/s on all cores.")
    how = "direct" if storage["direct_io"] else "buffered, since direct ones are refused"
    output.print_line(f"Random reads ({how}) in {storage['folder']}, in MB/s:")
    rows = (
        [format_size(size), *(f"{speeds[size, depth] / 1e6:.0f}" for depth in DEPTHS)]
        for size in READ_SIZES
    )
    output.print_table(rows, ["read size", *(f"depth {depth}" for depth in DEPTHS)])


@click.command()
@store_dir_option
@click.option("--quick", is_flag=True, help="Skip the measurements, and their 256 MiB test file.")
@json_option
def devices(store_dir: Path | None, quick: bool, as_json: bool) -> None:
    """Show the backends, and measure this device's memory and storage."""
    device, available = this_device(), available_memory()
    backends, failures = backend_statuses(list(registry.backends())), registry.failures()
    speeds = (
        {}
        if quick
        else _measure_speeds(catalog.root_of(store_dir), device.cores, for_plans=as_json)
    )
    if as_json:
        output.print_json(
            {
                "schema_version": SCHEMA_VERSION,
                "device": asdict(device),
                "available_memory_bytes": available,
                "backends": [asdict(found) for found in backends],
                "plugin_failures": failures,
            }
            | speeds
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
    output.print_table(
        ((found.name, _runs_on(found)) for found in backends), ["backend", "runs on"]
    )
    for failure in failures:
        output.print_line(f"Left out: {failure}.")
    if speeds:
        _print_speeds(speeds)
