"""`pinfer-tune bench`"""

from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import (
    DURATION,
    PATH,
    is_typed,
    json_option,
    runtime_path_option,
    setup_options,
    workload_option,
)
from pinfer_tune.deploy.load import deployment, reopened_store
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.prepare import BUILTIN
from pinfer_tune.gate.bench_case import BenchCase
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.requests import time_requests
from pinfer_tune.measure.speed import (
    BENCH_SCHEMA_VERSION,
    DEFAULT_TOKENS,
    Details,
    Measured,
    measure_fully,
    trace,
)
from pinfer_tune.measure.workload import Workload
from pinfer_tune.report.wording import knob_rows, measured_rows, source_rows
from pinfer_tune.results.tuned import find_tuned
from pinfer_tune.sparsity.layers import selector_layers
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.turns import Turns
from pinfer_tune.system.units import format_figure, format_size

if TYPE_CHECKING:
    from pinfer_tune.targets.external.against import Against


def _detail_rows(measured: Measured, details: Details, context: int) -> dict[str, str]:
    def share(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}"

    split = measured.time_split
    assert split
    return {
        "timed from position": f"{details.first_position}, in a context of {context}",
        "prefetch precision": share(details.prefetch_precision),
        "token latency, p50 (s)": format_figure(details.latency_p50_s),
        "time computing": share(split.compute),
        "time waiting for storage": share(split.storage_wait),
        "time in overhead": share(split.overhead),
        f"prefill tokens/s, over {details.prompt_tokens}": f"{details.prefill_tokens_per_s:.1f}",
        "read for that prompt": format_size(details.prompt_read_bytes or 0),
    }


def _print_against(ours: Measured, against: "Against") -> None:
    def seconds(*values: float | None) -> list[str]:
        return [f"{format_figure(value or 0)} s" for value in values]

    figures = {
        "decoding": [f"{format_figure(one.tokens_per_s)} tokens/s" for one in (ours, against)],
        "first token": seconds(ours.time_to_first_token_s, against.time_to_first_token_s),
        "whole request": seconds(ours.request_latency_s, against.request_latency_s),
    }
    rows = [
        [name, *figures[name], f"{one.ratio:.2f}x ({one.low:.2f} to {one.high:.2f})"]
        for name, one in against.ratios.items()
    ]
    rows.append(["peak memory", *(format_size(one.peak_rss_bytes) for one in (ours, against)), ""])
    click.echo()
    output.print_table(
        rows, [f"{against.pairs} pairs", "ours", against.runtime, "our speed (95% interval)"]
    )
    click.echo()
    ahead = " and ".join(name for name, one in against.ratios.items() if one.low > 1)
    behind = " and ".join(name for name, one in against.ratios.items() if one.high < 1)
    lines = [f"pinfer-tune is faster here, at: {ahead}."] if ahead else []
    lines += [f"{against.runtime} is faster here, at: {behind}."] if behind else []
    lines = lines or ["Neither is shown to be faster; a longer --against-time may tell."]
    if any(one.ratio < 1 for one in against.ratios.values()):
        lines.append(f"Run it with: {against.command}")
    for line in (*against.notes, *lines):
        output.print_line(line)


def _workload(
    name: str | None, target: str, setup: Setup, reporter: Reporter
) -> tuple[Setup, Workload | None]:
    """The one that the user named, or else the one that a config was tuned for."""
    tuned = found[0] if (found := find_tuned(target)) else None
    if name is None:
        own = tuned.search.workload if tuned else None
        return setup, own.scaled_to(setup.context) if own and setup.context else own
    from pinfer_tune.deploy.workloads import choose_workload  # a deployed process reads none

    model, context = target, setup.context
    if tuned:
        store, context = reopened_store(tuned, setup, reporter), context or tuned.budget.context
        model = tuned.model if store.manifest.in_place else str(store.folder)
    workload, context = choose_workload(name, model, context, reporter)
    return replace(setup, context=context), workload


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
@workload_option
@click.option(
    "--against",
    metavar="RUNTIME",
    help="Take turns with llama.cpp, another runtime, or a folder that was tuned for one.",
)
@runtime_path_option
@click.option(
    "--against-time", type=DURATION, default="60s", help="For those turns.  [default: 60s]"
)
@json_option
def bench(target: str, setup: Setup, trace_path: Path | None, as_json: bool, **given: Any) -> None:
    """Measure one config: a tuned one, or a model's default.

    Without an argument, the synthetic workload is measured.
    """
    reporter, tokens, prompt_tokens = (
        Reporter(enabled=True),
        given["tokens"],
        given["prompt_tokens"],
    )
    if is_typed("runtime_path") and not given["against"]:
        raise InputError("--runtime-path needs --against")
    if is_typed("workload") and (tokens or prompt_tokens):
        raise InputError(
            "a workload has its own lengths, so leave out --tokens and --prompt-tokens"
        )
    click.get_current_context().with_resource(Turns(reporter.note).take())
    workload = None
    if not (tokens or prompt_tokens):
        setup, workload = _workload(given["workload"], target, setup, reporter)
    deployed = deployment(target, setup, reporter, measured=True)
    prepared, params = deployed.prepared, deployed.spec.params
    case = BenchCase.of(deployed, setup, tokens, prompt_tokens or 0)
    source, against = case.source_loss(reporter), None
    if trace_path:
        trace(deployed.spec, case.passage, trace_path)
        reporter.note(f"Wrote {trace_path}. Open it at ui.perfetto.dev.")
    if given["against"] is not None:
        from pinfer_tune.targets.external.against import Rival, race_against, requests_of

        if not prepared.store.architecture.transformer:
            raise InputError("a replay has FFN layers only, so no other runtime can run it")
        rival = Rival(given["against"], given["runtime_path"], given["against_time"])
        workload = workload or requests_of(prompt_tokens, tokens, prepared.context)
        timed, workload, against = race_against(rival, deployed, setup, workload, reporter)
        measured, details = timed.measured, timed.details
    elif workload:
        reporter.note(f"Measuring {prepared.model} on {workload}.")
        timed = time_requests(deployed.spec, deployed.whole_requests(workload))
        measured, details = timed.measured, timed.details
    else:
        reporter.note(f"Measuring {prepared.model} on {case.passage.timed} tokens.")
        measured, details = measure_fully(deployed.spec, case.passage)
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
            "work": digest(facts.work, asdict(workload)) if workload else facts.work,
            "workload": workload and asdict(workload),
            "params": params.model_dump(),
            "conversion": conversion and asdict(conversion),
            "selector_layers": [asdict(layer) for layer in layers],
        }
        described |= {"against": asdict(against)} if against else {}
        output.print_json(described | measured.model_dump() | asdict(details))
    else:
        rows = (
            source_rows(measured, conversion) | knob_rows(params) | measured_rows(measured, label)
        )
        output.print_table((rows | _detail_rows(measured, details, prepared.context)).items())
        output.print_selector(params, layers)
        output.print_conversion(conversion)
        output.print_io_caveat(measured)
        if against:
            _print_against(measured, against)
