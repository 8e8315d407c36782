"""`pinfer-tune bench`"""

from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import PATH, json_option, setup_options
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.prepare import BUILTIN
from pinfer_tune.gate.bench_case import BenchCase
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.speed import (
    BENCH_SCHEMA_VERSION,
    DEFAULT_TOKENS,
    Details,
    Measured,
    measure_fully,
    trace,
)
from pinfer_tune.report.wording import knob_rows, measured_rows, source_rows
from pinfer_tune.sparsity.layers import selector_layers
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.system.units import format_size


def _detail_rows(measured: Measured, details: Details, context: int) -> dict[str, str]:
    def share(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}"

    split = measured.time_split
    assert split
    return {
        "timed from position": f"{details.first_position}, in a context of {context}",
        "prefetch precision": share(details.prefetch_precision),
        "token latency, p50 (s)": f"{details.latency_p50_s:.3g}",
        "time computing": share(split.compute),
        "time waiting for storage": share(split.storage_wait),
        "time in overhead": share(split.overhead),
        f"prefill tokens/s, over {details.prompt_tokens}": f"{details.prefill_tokens_per_s:.1f}",
        "read for that prompt": format_size(details.prompt_read_bytes or 0),
    }


@click.command()
@click.argument("target", metavar="[MODEL|TUNED]", default=BUILTIN)
@setup_options
@click.option(
    "--tokens",
    type=click.IntRange(1, 1_000_000),
    metavar="N",
    help=f"Tokens to time.  [default: as tuned, or {DEFAULT_TOKENS}]",
)
@click.option(
    "--prompt-tokens",
    type=click.IntRange(1, 10_000_000),
    metavar="N",
    help="Time a prompt of this length first, and decode after it.",
)
@click.option(
    "--trace", "trace_path", type=PATH, metavar="FILE", help="Write a timeline that Perfetto opens."
)
@json_option
def bench(
    target: str,
    setup: Setup,
    tokens: int | None,
    prompt_tokens: int | None,
    trace_path: Path | None,
    as_json: bool,
) -> None:
    """Measure one config: a tuned one, or a model's default.

    Without an argument, the synthetic workload is measured.
    """
    reporter = Reporter(enabled=True)
    click.get_current_context().with_resource(Turns(reporter.note).take())
    deployed = deployment(target, setup, reporter, measured=True)
    prepared, params = deployed.prepared, deployed.spec.params
    case = BenchCase.of(deployed, setup, tokens, prompt_tokens or 0)
    passage, source = case.passage, case.source_loss(reporter)
    reporter.note(f"Measuring {prepared.model} on {passage.timed} tokens.")
    if trace_path:
        trace(deployed.spec, passage, trace_path)
        reporter.note(f"Wrote {trace_path}. Open it at ui.perfetto.dev.")
    measured, details = measure_fully(deployed.spec, passage)
    quality = case.quality()
    measured = measured.model_copy(update=asdict(quality) | asdict(source))
    layers = selector_layers(deployed.spec)
    conversion = prepared.store.manifest.conversion

    label, offload = prepared.label(params), prepared.offloads.get(params.accelerator)
    if as_json:
        facts = case.facts(measured, quality)
        described = {
            "schema_version": BENCH_SCHEMA_VERSION,
            "datetime": datetime.now(UTC).isoformat(),
            "model": prepared.model,
            "label": label,
            "quant": prepared.store.manifest.quant,
            "device": asdict(this_device()),
            "backend": params.accelerator or prepared.backend,
            "processor": offload and asdict(offload.processor),
            "budget": {"memory_bytes": prepared.memory_bytes, "context": prepared.context},
            "limits": {name: held.budget for name, held in facts.budgets.items()},
            "work": facts.work,
            "params": params.model_dump(),
            "conversion": conversion and asdict(conversion),
            "selector_layers": [asdict(layer) for layer in layers],
        }
        output.print_json(described | measured.model_dump() | asdict(details))
    else:
        rows = (
            source_rows(measured, conversion) | knob_rows(params) | measured_rows(measured, label)
        )
        output.print_table((rows | _detail_rows(measured, details, prepared.context)).items())
        output.print_selector(params, layers)
        output.print_conversion(conversion)
        output.print_io_caveat(measured)
