"""`pinfer-tune report`"""

from pathlib import Path
from typing import TYPE_CHECKING

import click
from pydantic_core import to_jsonable_python

from pinfer_tune.cli import output
from pinfer_tune.cli.options import PATH, config_option, json_option, storage_option
from pinfer_tune.measure.speed import Measured, Speed
from pinfer_tune.report.wording import knob_rows
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import format_size

if TYPE_CHECKING:
    from pinfer_tune.report.devices import Best

SCHEMA_VERSION = 1
_KNOBS = ("cluster_size", "cache_size", "hot_neuron_threshold", "prefetch_depth")
_HEADERS = (
    "device", "model", "loss from the file", "budget", "objective", "trials", *_KNOBS, "tokens/s",
    "speed-up",
)  # fmt: skip


def _objective(best: "Best") -> str:
    objective = best.objective
    if goal := objective.min_tokens_per_s:
        if best.measured.tokens_per_s < goal:
            return f"short of {goal:g} tokens/s"
        return f"{format_size(best.measured.peak_rss_bytes)} for {goal:g} tokens/s"
    if objective.name == "speed":
        return objective.name
    return f"{objective.name} of {1000 / objective.rate(best.measured):.0f} ms"


def _source_loss(measured: Speed) -> str:
    """What packing the weights cost, where that was measured."""
    if isinstance(measured, Measured):
        if measured.source_kl is not None:
            return f"KL {measured.source_kl:.2g}"
        if measured.source_error is not None:
            return f"error {measured.source_error:.2g}"
    return "-"


def _row(best: "Best") -> list[object]:
    device, knobs, gain = best.device, knob_rows(best.params), best.speedup
    proof = "unconfirmed" if not gain else "default kept"
    if gain and gain.pairs:
        proof = f"{gain.ratio:.2f}x ({gain.low:.2f} to {gain.high:.2f})"
    return [
        ", ".join(filter(None, [device["cpu"], f"{device['cores']} cores", device.get("disk")])),
        f"{best.model}, {best.quant or best.runtime}",
        _source_loss(best.measured),
        format_size(memory) if (memory := best.budget["memory_bytes"]) else "-",
        _objective(best),
        best.trials,
        *("-" if best.runtime else knobs[name] for name in _KNOBS),
        f"{best.measured.tokens_per_s:.1f}" + (f" ({best.label})" if best.label else ""),
        proof,
    ]


@click.command()
@click.argument("folders", metavar="[DIR]...", nargs=-1, type=PATH)
@storage_option
@config_option
@json_option
def report(folders: tuple[Path, ...], storage: str | None, as_json: bool) -> None:
    """List the best config for each device.

    DIR is a folder that `run` wrote.  [default: tuned]
    """
    from pinfer_tune.report.devices import best_by_device  # it imports Optuna

    if any(folder.parts[:1] and folder.parts[0].endswith(":") for folder in folders):
        raise InputError("DIR is a folder; a database's URL goes after --storage")
    folders = folders or (() if storage else (Path("tuned"),))
    found = best_by_device(folders, storage)
    if as_json:
        output.print_json({"schema_version": SCHEMA_VERSION, "best": to_jsonable_python(found)})
        return
    if found:
        output.print_table(map(_row, found), _HEADERS)
    else:
        output.print_line("No study has a result yet, or a trial that beat the default.")
    for best in (best for best in found if best.runtime):
        knobs = ", ".join(f"{name}={value}" for name, value in knob_rows(best.params).items())
        output.print_line(f"{best.model} with {best.runtime}, on {best.device['cpu']}: {knobs}")
    for page in (folder / "report.html" for folder in folders):
        if page.is_file():
            output.print_line(f"The last run's report: {page}")
