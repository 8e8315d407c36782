"""`pinfer-tune run`. It imports the search late, to keep Optuna out of a deployed process."""

import signal
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import click
from pydantic_core import to_jsonable_python

from pinfer_tune.cli import output
from pinfer_tune.cli.options import (
    DURATION,
    NUMBER,
    PATH,
    is_typed,
    json_option,
    runtime_path_option,
    setup_options,
    storage_option,
    workload_option,
)
from pinfer_tune.deploy.options import SearchOptions, Setup
from pinfer_tune.deploy.prepare import BUILTIN, search_time_s, time_is_fixed
from pinfer_tune.deploy.workloads import with_workload
from pinfer_tune.engine.knobs import MAX_PARALLEL, USUAL_PARALLEL
from pinfer_tune.measure.workload import Workload
from pinfer_tune.report.wording import (
    comparison_table,
    deploy_command,
    evidence,
    memory_parts,
    source_sentence,
    verdict,
)
from pinfer_tune.results.objective import Objective, ObjectiveName, usual_objective
from pinfer_tune.results.out_folder import Subject
from pinfer_tune.results.tuned import FILE_NAME, Tuned
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_duration, format_figure, format_size

if TYPE_CHECKING:
    from pinfer_tune.search.target import Target
    from pinfer_tune.targets.engine.dry_run import DryRun
    from pinfer_tune.targets.external.target import RuntimeTarget

SCHEMA_VERSION = 1  # of a dry run's JSON
_REPORTER = Reporter(enabled=True)


def _search(
    subject: Subject,
    build: Callable[[], "Target[Any]"],
    options: SearchOptions,
    as_json: bool,
) -> None:
    from pinfer_tune.report.resources import precision_rows
    from pinfer_tune.report.writing import render_report
    from pinfer_tune.search.driver import run_search

    tuned, out = run_search(subject, build, options, render_report, _REPORTER), options.out
    if as_json:
        output.print_json(tuned.model_dump(mode="json"))
        return
    if isinstance(tuned, Tuned) and tuned.precisions[1:]:
        precisions = precision_rows(tuned)
        output.print_table(precisions.rows, precisions.headers)
        click.echo()
    output.print_table(*comparison_table(tuned))
    if isinstance(tuned, Tuned):
        output.print_selector(tuned.params, tuned.selector_layers)
    click.echo()
    for line in filter(
        None, (verdict(tuned), evidence(tuned), source_sentence(tuned), *tuned.notes)
    ):
        output.print_line(line)
    if isinstance(tuned, Tuned):
        output.print_conversion(tuned.store.conversion)
        output.print_io_caveat(tuned.measured)
    output.print_line(f"The config is {out / FILE_NAME}, and its report {out / 'report.html'}.")
    output.print_line(f"Run it with: {(command := deploy_command(tuned, out))}")
    if (serving := deploy_command(tuned, out, serve=True)) != command:
        output.print_line(f"Serve it with: {serving}")


def _for_serving(model: str, setup: Setup, workload: Workload | None, *, may_grow: bool) -> Setup:
    from pinfer_tune.cli.serve import check_installed
    from pinfer_tune.deploy.conversing import for_conversations
    from pinfer_tune.serve.limits import DEFAULT_QUEUE, reserved_bytes

    check_installed()
    knobs, clients = setup.requested, workload.concurrency if workload else 0
    _, asked = knobs.bounds.get("parallel", (0, knobs.fixed.get("parallel", 0)))
    parallel = int(asked) or min(max(clients, USUAL_PARALLEL), MAX_PARALLEL)
    reserved = partial(reserved_bytes, DEFAULT_QUEUE, parallel)
    return for_conversations(model, setup, reserved, _REPORTER, may_grow=may_grow)


def _dry_run(model: str, setup: Setup, options: SearchOptions, as_json: bool) -> None:
    from pinfer_tune.search.storage import Database
    from pinfer_tune.targets.engine.dry_run import dry_run

    Database.of(options.storage, options.out)
    found = dry_run(model, setup, options.objective, _REPORTER, options.workload)
    if not options.time_is_fixed:
        options = replace(options, time_s=found.needed_time_s)
    if as_json:
        described = {"schema_version": SCHEMA_VERSION, "modelled": True, "search_s": options.time_s}
        output.print_json(described | to_jsonable_python(found))
    else:
        _print_plan(found, options)
    if found.refusal:
        raise InputError(found.refusal)


def _print_plan(found: "DryRun", options: SearchOptions) -> None:
    modelled = ", ".join(filter(None, ["modelled", found.label]))
    plan, free = found.memory, format_size(found.disk_free_bytes)
    output.print_table(
        [
            ("model", f"{found.model} at {found.quant}, on {found.backend}"),
            ("memory", f"{format_size(plan.total_bytes)} of {format_size(found.memory_bytes)}"),
            *((f"- {name}", format_size(size)) for name, size in memory_parts(plan).items()),
            (
                "least memory",
                f"{found.least_memory_bytes // MIB} MiB, at a context of {found.context}",
            ),
            (
                "disk needed",
                f"{format_size(found.disk_needed_bytes)} of {free} free in {found.store_folder}",
            ),
            ("packing (modelled)", format_duration(found.packing_s)),
            ("profiling (modelled)", format_duration(found.profiling_s)),
            ("search", format_duration(options.time_s)),
            (f"tokens/s ({modelled})", format_figure(found.tokens_per_s)),
            (
                f"first token ({modelled})",
                f"{format_figure(found.time_to_first_token_s)} s, "
                f"after {found.prompt_tokens} tokens",
            ),
        ]
    )
    click.echo()
    caveat = "For the default config, if routes and activations are typical. A download is extra."
    for line in (caveat, *found.notes):
        output.print_line(line)


def _print_space(target: "RuntimeTarget", as_json: bool) -> None:
    """Another runtime has no cost model, so its dry run predicts nothing."""
    space, (launch, notes) = target.space, target.launch(target.default)
    knobs = {
        knob.name: {"default": knob.default, "searched": [] if knob.idle else knob.choices}
        for knob in space.knobs
    }
    if as_json:
        described = {"knobs": knobs, "launch": launch, "notes": notes}
        output.print_json({"schema_version": SCHEMA_VERSION, **to_jsonable_python(described)})
        return
    rows = (
        [k.name, k.default, "-" if k.idle else ", ".join(map(str, k.choices))] for k in space.knobs
    )
    output.print_table(rows, ["knob", "default", "searched"])
    for line in ("", *notes, f"The default is: {launch}"):
        output.print_line(line)


def _run_runtime(
    models: tuple[str, ...],
    setup: Setup,
    options: SearchOptions,
    given: dict[str, Any],
    *,
    dry_run: bool,
    as_json: bool,
) -> None:
    from pinfer_tune.targets.external.build import build_target

    if given["for_serving"]:
        raise InputError("--serve is for our own server, so it cannot go with --runtime")
    if models[1:] or options.chooses_quant or options.max_source_kl is not None:
        raise InputError("only our own engine chooses a precision; give --runtime one model")
    (model,), name, folder = models, given["runtime"], given["runtime_path"]
    setup, options = with_workload(
        given["workload"], model, setup, options, _REPORTER, is_ours=False
    )
    target = build_target(name, folder, model, given["knobs"], setup, options, _REPORTER)
    if dry_run:
        _print_space(target, as_json)
    else:
        _search(Subject(target.model, target.name), target.digest_model, options, as_json)


def _search_options(model: str, given: dict[str, Any]) -> SearchOptions:
    if given["objective"] != "memory" and not is_typed("min_speed"):  # it is there for `plan`
        given["min_speed"] = None
    return SearchOptions(
        given["out"],
        search_time_s(model, given["time_s"]),
        Objective(given["objective"] or usual_objective(given["workload"]), given["min_speed"]),
        given["trials"],
        given["seed"],
        given["storage"],
        time_is_fixed=time_is_fixed(model, given["time_s"]),
        chooses_quant=given.get("chooses_quant", False),
        max_source_kl=given["max_source_kl"],
    )


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@setup_options
@click.option(
    "--time",
    "time_s",
    type=DURATION,
    help="For search and confirmation.  [default: what the model's speed needs]",
)
@click.option(
    "--trials", type=int, metavar="N", help="End the search when the study has this many."
)
@click.option(
    "--objective",
    type=click.Choice(get_args(ObjectiveName), case_sensitive=False),
    help="Decode speed, p99 token latency, time to first token, the least memory, a whole "
    "request's latency, or all clients' throughput.  [default: speed; with a workload, latency]",
)
@workload_option
@click.option(
    "--max-source-kl",
    type=NUMBER,
    help="Most KL divergence from the best precision at hand.  [default: 0.05, given a choice]",
)
@click.option("--min-speed", type=NUMBER, help="The tokens/s that the least memory must reach.")
@click.option("--seed", type=int, metavar="N", default=0, help="Seed of the search.")
@click.option(
    "--out",
    type=PATH,
    metavar="DIR",
    default="tuned",
    show_default=True,
    help="Where to write the result.",
)
@click.option(
    "--runtime",
    metavar="NAME|FILE.toml",
    help="Tune another program's own knobs: llama.cpp, powerinfer, or one that a file describes.",
)
@runtime_path_option
@storage_option
@click.option(
    "--dry-run", is_flag=True, help="Predict memory, disk, time and speed from the headers."
)
@click.option(
    "--serve", "for_serving", is_flag=True, help="Leave room for `serve`, with its default options."
)
@json_option
def run(models: tuple[str, ...], setup: Setup, dry_run: bool, as_json: bool, **given: Any) -> None:
    """Find the fastest config inside a memory budget. The same command resumes.

    MODEL is a Hugging Face name, a folder, a GGUF file or a captured replay. Without one, a
    synthetic workload is tuned. Of several files of one model, the fastest that is precise enough
    is taken.
    """
    models = models or (BUILTIN,)
    options = _search_options(models[0], given)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled job keeps its best too
    if given["runtime"]:
        _run_runtime(models, setup, options, given, dry_run=dry_run, as_json=as_json)
        return
    if given["runtime_path"]:
        raise InputError("--runtime-path needs --runtime")
    from pinfer_tune.targets.engine.tuning import engine_search, precisions_to_try

    choices = precisions_to_try(models, setup, options, _REPORTER)
    model = choices[-1].model if choices else models[0]
    is_context_open = not setup.context
    setup, options = with_workload(given["workload"], model, setup, options, _REPORTER)
    if given["for_serving"]:
        setup = _for_serving(model, setup, options.workload, may_grow=is_context_open)
    if dry_run and choices[1:]:
        raise InputError("a dry run is for one precision; `pinfer-tune plan` compares them")
    if dry_run:
        _dry_run(model, setup, options, as_json)
    else:
        subject, build = engine_search(model, choices, setup, options, _REPORTER)
        _search(subject, build, options, as_json)
