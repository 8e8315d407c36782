"""`pinfer-tune run`"""

import shlex
from pathlib import Path

import click

from pinfer_tune.api import tune
from pinfer_tune.cli import output
from pinfer_tune.cli.options import DURATION, PATH, json_option, setup_options
from pinfer_tune.measure.paired import Ratio
from pinfer_tune.tuning.setup import Setup
from pinfer_tune.tuning.tuned import FILE_NAME, Tuned


def _interval(ratio: Ratio) -> str:
    interval = f"95% interval {ratio.low:.2f} to {ratio.high:.2f}"
    return f"{ratio.ratio:.2f}x ({interval}, {ratio.pairs} fresh pairs)"


def _verdict(tuned: Tuned) -> str:
    if tuned.params != tuned.default.params:
        label = f" ({tuned.label})" if tuned.label else ""
        return f"Speed-up over the default{label}: {_interval(tuned.speedup)}."
    if rival := tuned.search.unproven:
        return f"No proven gain, so the default is kept. The best rival: {_interval(rival)}."
    return "The default is kept: no other config was left to race it."


def _print_result(tuned: Tuned, out: Path) -> None:
    default, best = (
        output.knob_rows(params) | output.measured_rows(measured, tuned.label)
        for params, measured in (
            (tuned.default.params, tuned.default),
            (tuned.params, tuned.measured),
        )
    )
    rows = ([name, default.get(name, "-"), value] for name, value in best.items())
    output.print_table(rows, ["", "default", "tuned"])
    output.print_selector(tuned.params, tuned.selector_layers)
    click.echo()
    for line in (_verdict(tuned), *tuned.notes):
        output.print_line(line)
    output.print_conversion(tuned.store.conversion)
    output.print_io_caveat(tuned.measured)
    folder = shlex.quote(str(out))
    is_text = tuned.measured.kl is not None
    command = f'generate {folder} "Once upon a time"' if is_text else f"bench {folder}"
    output.print_line(f"Wrote {out / FILE_NAME}. Run it with: pinfer-tune {command}")


@click.command()
@click.argument("model", required=False)
@setup_options
@click.option(
    "--time",
    "time_s",
    type=DURATION,
    help="For search and confirmation.  [default: 5m; 1m without a MODEL]",
)
@click.option("--trials", type=int, metavar="N", help="End the search after this many configs.")
@click.option("--seed", type=int, metavar="N", default=0, help="Seed of the search.")
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    default="tuned",
    show_default=True,
    help="Where to write the result.",
)
@json_option
def run(
    model: str | None,
    setup: Setup,
    time_s: float | None,
    trials: int | None,
    seed: int,
    out: Path,
    as_json: bool,
) -> None:
    """Find the fastest config inside a memory budget.

    MODEL is a Hugging Face name, a folder, a GGUF file or a captured replay. Without one, a
    synthetic workload is tuned.
    """
    tuned = tune(model, setup, out=out, time_s=time_s, trials=trials, seed=seed, progress=True)
    if as_json:
        output.print_json(tuned.model_dump(mode="json"))
    else:
        _print_result(tuned, out)
