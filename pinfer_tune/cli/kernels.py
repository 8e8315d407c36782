"""`pinfer-tune kernels`"""

from dataclasses import asdict
from typing import get_args

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import DURATION, SIZE, json_option
from pinfer_tune.engine.accelerator.lane import blaming
from pinfer_tune.hooks import registry
from pinfer_tune.measure.backends import BackendStatus, backend_statuses, verify_backend
from pinfer_tune.measure.device import available_memory, this_device
from pinfer_tune.measure.kernels import KernelResult, Shape, ffn_layout, measure_kernels
from pinfer_tune.measure.pruning import SPARSITIES, PruningResult, measure_pruning
from pinfer_tune.model.records import Record
from pinfer_tune.model.weight_types import BLOCK, Precision, Quant
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.system.units import GIB, MIB, format_size, round_up

SCHEMA_VERSION = 1
_HEADERS = (
    "backend",
    "quant",
    "kernel",
    "cluster",
    "density",
    "GB/s",
    "of bandwidth",
    "over dense",
)


def _row(result: KernelResult, emulated: bool) -> tuple[object, ...]:
    share, gain = result.share, result.over_dense
    return (
        f"{result.backend} (emulated)" if emulated else result.backend,
        result.quant,
        result.kernel,
        result.cluster_size or "-",
        f"{result.density:.0%}",
        f"{result.bytes_per_s / 1e9:.1f}",
        f"{share.ratio:.0%} ({100 * share.low:.0f} to {100 * share.high:.0f})",
        f"{gain.ratio:.1f}x ({gain.low:.1f} to {gain.high:.1f})" if gain else "-",
    )


def _print_pruning(results: list[PruningResult]) -> None:
    def row(result: PruningResult) -> list[str]:
        found = "never" if result.break_even is None else f"{result.break_even:.0%}"
        if result.break_even == SPARSITIES[0]:
            found += " or less"
        gains = (f"{gain.ratio:.2f}x" for gain in result.over_dense)
        return [result.backend, result.format, *gains, found]

    click.echo()
    output.print_line("Pruned f16 matrices over dense ones, by the share that is pruned:")
    shares = (f"{sparsity:.0%}" for sparsity in SPARSITIES)
    output.print_table(map(row, results), ["backend", "format", *shares, "beats dense from"])


def _check_memory(memory_bytes: int, quants: tuple[Quant, ...], shape: Shape) -> None:
    layouts = (ffn_layout(quant, record, shape) for quant in quants for record in get_args(Record))
    least = round_up(max(layout.layer_bytes for layout in layouts), MIB)
    if memory_bytes < least:
        raise InputError(
            f"one layer needs --memory {least // MIB}MiB; or lower --hidden or --neurons"
        )
    if memory_bytes > (available := available_memory()):
        raise InputError(f"--memory is more than the {format_size(available)} that is free")


def _choose_backends(names: tuple[str, ...]) -> dict[str, BackendStatus]:
    for name in names:
        registry.installed(name)
    statuses = backend_statuses(names or list(registry.backends()))
    if names and (missing := [found for found in statuses if found.unavailable]):
        raise InputError(f"the backend {missing[0].name} is unavailable: {missing[0].unavailable}")
    return {one.name: one for one in statuses if names or not (one.unavailable or one.emulated)}


def _time_backend(
    found: BackendStatus, quants: tuple[Quant, ...], shape: Shape, memory_bytes: int, time_s: float
) -> list[KernelResult]:
    """Checks its answers first, since a wrong backend's speed means nothing."""
    reporter, cores = Reporter(enabled=True), this_device().cores
    backend, results = registry.backend(found.name), []
    capabilities = backend.capabilities
    targets = [(backend, quant) for quant in quants if quant in capabilities.quants]
    with reporter.task(f"Timing {found.name}") as update:
        layouts = [
            ffn_layout(q, record, shape) for _, q in targets for record in capabilities.records
        ]
        verify_backend(found.name, layouts, found.processor)
        with blaming(found.name):
            measured = measure_kernels(targets, shape, memory_bytes, cores, time_s)
            for done, rows in enumerate(measured, 1):
                results += rows
                update(done / len(targets))
    return results


@click.command()
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="Repeats.  [default: all but emulated accelerators]",
)
@click.option(
    "--quant",
    "quants",
    multiple=True,
    type=click.Choice(get_args(Precision), case_sensitive=False),
    help="Repeats.  [default: all]",
)
@click.option(
    "--hidden",
    type=click.IntRange(1, 1 << 16),
    metavar="N",
    default=4096,
    help="The layers' width.  [default: 4096]",
)
@click.option(
    "--neurons",
    type=click.IntRange(1, 1 << 18),
    metavar="N",
    default=11008,
    help="Neurons in a layer.  [default: 11008]",
)
@click.option(
    "--memory",
    "memory_bytes",
    type=SIZE,
    help="Weights to rotate through.  [default: 1 GiB, or half of what is free]",
)
@click.option(
    "--time",
    "time_s",
    type=DURATION,
    default="0.5s",
    show_default=True,
    help="For each row of the table.",
)
@json_option
def kernels(
    backends: tuple[str, ...],
    quants: tuple[Quant, ...],
    hidden: int,
    neurons: int,
    memory_bytes: int | None,
    time_s: float,
    as_json: bool,
) -> None:
    """Time the kernels on synthetic weights, against memory bandwidth."""
    chosen, quants = _choose_backends(backends), quants or get_args(Precision)
    shape, device = Shape(hidden, round_up(neurons, BLOCK)), this_device()
    if memory_bytes is None:
        memory_bytes = min(GIB, available_memory() // 2)
    _check_memory(memory_bytes, quants, shape)

    reporter = Reporter(enabled=True)
    click.get_current_context().with_resource(Turns(reporter.note).take())
    results: list[KernelResult] = []
    for found in chosen.values():
        try:
            results += _time_backend(found, quants, shape, memory_bytes, time_s)
        except RunError as error:
            if len(chosen) == 1:
                raise
            reporter.note(f"Going on without {found.name}: {error}.")
    timed = [registry.backend(name) for name in dict.fromkeys(one.backend for one in results)]
    pruning: list[PruningResult] = []
    with reporter.task("Timing pruned matrices") as update:
        for done, backend in enumerate(timed if "f16" in quants else (), 1):
            pruning += measure_pruning(backend, shape, memory_bytes, device.cores, time_s)
            update(done / len(timed))

    if as_json:
        processors = {name: asdict(one.processor) for name, one in chosen.items() if one.processor}
        output.print_json(
            {
                "schema_version": SCHEMA_VERSION,
                "label": "synthetic",
                "device": asdict(device),
                **asdict(shape),
                "memory_bytes": memory_bytes,
                "processors": processors,
                "kernels": [asdict(result) for result in results],
                "pruned": [asdict(result) for result in pruning],
            }
        )
        return
    output.print_table((_row(one, chosen[one.backend].emulated) for one in results), _HEADERS)
    if pruning:
        _print_pruning(pruning)
    click.echo()
    output.print_line(
        f"Synthetic layers of {shape.hidden} x {shape.neurons}, rotating through "
        f"{format_size(memory_bytes)}, on {device.cores} threads, with 95% intervals."
    )
    for name in (name for name, found in chosen.items() if found.processor):
        output.print_line(f"{name} ran on: {chosen[name].processor}. The bandwidth is the host's.")
