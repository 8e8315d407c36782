"""`pinfer-tune bench`"""

from dataclasses import asdict

import click

from pinfer_tune.cli import output
from pinfer_tune.cli.options import json_option, setup_options
from pinfer_tune.engine.profile import Profile
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.speed import DEFAULT_TOKENS, Passage, measure_with_quality
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.deploy import deployment
from pinfer_tune.tuning.prepare import BUILTIN
from pinfer_tune.tuning.setup import Setup

SCHEMA_VERSION = 1


@click.command()
@click.argument("target", metavar="[MODEL|TUNED]", default=BUILTIN)
@setup_options
@click.option(
    "--tokens",
    type=click.IntRange(1, 1_000_000),
    metavar="N",
    help=f"Tokens to time.  [default: as tuned, or {DEFAULT_TOKENS}]",
)
@json_option
def bench(target: str, setup: Setup, tokens: int | None, as_json: bool) -> None:
    """Measure one config: a tuned one, or a model's default.

    Without an argument, the synthetic workload is measured.
    """
    reporter = Reporter(enabled=True)
    deployed = deployment(target, setup, reporter, measured=True)
    prepared, params = deployed.prepared, deployed.spec.params
    assert prepared.profile
    tokens = tokens or (deployed.tuned.measured.tokens if deployed.tuned else DEFAULT_TOKENS)
    reporter.note(f"Measuring {prepared.model} on {tokens} tokens.")
    passage = Passage.of(Profile(prepared.profile).evaluation(), tokens)
    measured = measure_with_quality(deployed.spec, passage, prepared.reference())

    label = prepared.store.architecture.label
    if as_json:
        described = {
            "schema_version": SCHEMA_VERSION,
            "model": prepared.model,
            "label": label,
            "quant": prepared.store.manifest.quant,
            "device": asdict(this_device()),
            "backend": prepared.backend,
            "budget": {"memory_bytes": prepared.memory_bytes, "context": prepared.context},
            "params": params.model_dump(),
        }
        output.print_json(described | measured.model_dump())
    else:
        output.print_table(
            (output.knob_rows(params) | output.measured_rows(measured, label)).items()
        )
        output.print_io_caveat(measured)
