"""`pinfer-tune plan`"""

import math
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import click
from pydantic_core import to_jsonable_python

from pinfer_tune.cli import output
from pinfer_tune.cli.options import (
    NUMBER,
    PATH,
    SIZE,
    SPEED,
    config_option,
    json_option,
    store_dir_option,
    workload_option,
)
from pinfer_tune.cost.device_file import read_device_file
from pinfer_tune.cost.rates import without_waiting
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.precisions import Offer, of_the_main_model, offers
from pinfer_tune.deploy.prepare import choose_context
from pinfer_tune.deploy.workloads import open_workload, workload_for
from pinfer_tune.measure.workload import Workload
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_figure, format_size
from pinfer_tune.targets.engine.forecast import Forecast
from pinfer_tune.targets.engine.plan import Machine, Option, Plan, filling, make_plan

SCHEMA_VERSION = 1

_LIMITS = {
    "disk": "reading from disk what does not fit in memory",
    "attention": "attention over the context",
    "weights": "the processor and its memory, which go through the weights",
}
_STREAMING = "the processor's work in streaming what does not fit in memory"
_NOTICEABLE = 1.05


def _figure(value: float | None) -> str:
    return "-" if value is None else format_figure(value)


def _name(plan: Plan, option: Option) -> str:
    is_ambiguous = sum(other.quant == option.quant for other in plan.options) > 1
    return f"{Path(option.model).name} at {option.quant}" if is_ambiguous else option.quant


def _rows(plan: Plan) -> Iterator[list[str]]:
    for index, option in enumerate(plan.options):
        yield [
            "*" * (index == plan.recommended),
            _name(plan, option),
            format_size(option.disk_bytes),
            format_size(option.least_memory_bytes),
            format_size(option.whole_memory_bytes),
            _figure(option.prefill_tokens_per_s),
            _figure(option.time_to_first_token_s),
            _figure(option.tokens_per_s),
            option.limit or "does not fit",
        ]


def _what_if(change: str, option: Option, speeds: Forecast | None) -> str:
    assert speeds
    assert option.tokens_per_s
    assert option.prefill_tokens_per_s
    gains = (
        speeds.tokens_per_s / option.tokens_per_s,
        speeds.prefill_tokens_per_s / option.prefill_tokens_per_s,
    )
    if max(gains) < _NOTICEABLE:
        return f"{change} would gain nothing."
    return (
        f"{change} would give {_figure(speeds.tokens_per_s)} tokens/s ({gains[0]:.1f}x), "
        f"and the first token in {_figure(speeds.time_to_first_token_s)} s."
    )


def _advice(plan: Plan, option: Option, flags: Sequence[str]) -> Iterator[str]:
    assert option.tokens_per_s
    assert option.limit
    assert option.with_twice_the_disk_speed
    name, goal = _name(plan, option), f"{plan.min_tokens_per_s:g} tokens/s"
    if option.tokens_per_s >= plan.min_tokens_per_s:
        yield f"Take {name}: it is the most precise worth having that reaches {goal}."
    else:
        yield f"None reaches {goal}. Take {name}, the fastest that is still precise."
    disk_gain = option.with_twice_the_disk_speed.tokens_per_s / option.tokens_per_s
    is_overhead = option.limit == "disk" and disk_gain < _NOTICEABLE
    yield f"Its speed is limited by {_STREAMING if is_overhead else _LIMITS[option.limit]}."
    yield _what_if("Twice the memory", option, option.with_twice_the_memory)
    yield _what_if("Twice the disk speed", option, option.with_twice_the_disk_speed)
    words = ["pinfer-tune", "run", option.model, *["--quant", option.quant] * option.is_converted]
    words += ["--memory", f"{plan.memory_bytes // MIB}MiB", "--context", str(plan.context)]
    yield f"Tune it with: {shlex.join([*words, *flags])}"


def _print(plan: Plan, flags: Sequence[str], notes: Sequence[str]) -> None:
    labels = ", ".join(dict.fromkeys(filter(None, ["Modelled", *(o.label for o in plan.options)])))
    alone = replace(plan.workload, concurrency=1)
    output.print_line(
        f"{labels}: one client with {alone}, in {format_size(plan.memory_bytes)}, with a "
        f"context of {plan.context} and a disk that reads {plan.disk_bytes_per_s / 1e9:.2g} GB/s."
    )
    click.echo()
    headers = ["", "precision", "disk", "least memory", "all in memory", "prompt tokens/s"]
    output.print_table(_rows(plan), [*headers, "first token, s", "tokens/s", "limit"])
    click.echo()
    advice = (
        () if plan.recommended is None else _advice(plan, plan.options[plan.recommended], flags)
    )
    for line in (*notes, *advice):
        output.print_line(line)


def _workload(
    found: Sequence[Offer], name: str | None, context: int | None, reporter: Reporter
) -> tuple[Workload, int]:
    """With its context."""
    description = found[0].description
    if not all(offer.description.architecture.transformer for offer in found):
        raise InputError("a replay has FFN layers only; `run --dry-run` plans for one")
    if name is not None:
        return workload_for(open_workload(name), description, context, reporter)
    context = choose_context(description.architecture, context, reporter)
    return filling(context), context


@click.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option(
    "--memory",
    "memory_bytes",
    type=SIZE,
    help="Peak memory of the whole process.  [default: 80% of what is available]",
)
@click.option(
    "--context", type=int, metavar="N", help="In tokens.  [default: 2048, or the workload's]"
)
@click.option("--min-speed", type=NUMBER, help="The tokens/s that you need.  [default: 10]")
@workload_option
@click.option(
    "--device",
    type=PATH,
    metavar="FILE",
    help="Plan for the machine that `devices --json` measured.",
)
@click.option("--disk-speed", type=SPEED, help="Plan for a disk that reads this, such as 7GB/s.")
@store_dir_option
@config_option
@json_option
def plan(
    models: tuple[str, ...],
    memory_bytes: int | None,
    context: int | None,
    min_speed: float | None,
    workload: str | None,
    device: Path | None,
    disk_speed: int | None,
    store_dir: Path | None,
    as_json: bool,
) -> None:
    """Say which precision to take, and how fast it will be. No weights are downloaded.

    MODEL is a repository or a folder of GGUF files, one such file, or a checkpoint.
    """
    reporter = Reporter(enabled=True)
    Setup(context=context)
    for flag, value in (("--min-speed", min_speed), ("--disk-speed", disk_speed)):
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{flag} must be more than 0, not {value:g}")
    machine = Machine(read_device_file(user_path(device)) if device else None, disk_speed)
    found = of_the_main_model(offers(models, reporter), reporter)
    requests, context = _workload(found, workload, context, reporter)
    setup = Setup(memory_bytes=memory_bytes, context=context, store_dir=store_dir)
    with without_waiting() as caveat:
        made = make_plan(found, setup, machine, requests, min_speed)
    notes = [caveat] if caveat and not device else []
    if as_json:
        described = {"schema_version": SCHEMA_VERSION, "modelled": True, "notes": notes}
        output.print_json(described | to_jsonable_python(made))
    else:
        kept = {"--workload": workload, "--store-dir": store_dir}
        _print(made, [str(word) for pair in kept.items() if pair[1] for word in pair], notes)
    if made.recommended is None:
        least = min(option.least_memory_bytes for option in made.options)
        raise InputError(
            f"no precision fits in {format_size(made.memory_bytes)} with a context of {context}: "
            f"the minimum is {least // MIB} MiB"
        )
