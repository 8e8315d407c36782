"""From a request to the problem that a search solves, doing any one-off work on the way."""

from contextlib import suppress
from dataclasses import replace

from pinfer_tune.cost.rates import device_rates
from pinfer_tune.deploy.lossy import Offers, with_selector
from pinfer_tune.deploy.offloading import AcceleratorPlanner
from pinfer_tune.deploy.options import DEFAULT_MAX_ERROR, Knobs, Setup
from pinfer_tune.deploy.prepare import Prepared, pack, with_profile, with_trace
from pinfer_tune.deploy.sharing import profile_to_share
from pinfer_tune.deploy.source_loss import source_loss
from pinfer_tune.deploy.texts import Texts
from pinfer_tune.deploy.wish import RequestedKnobs
from pinfer_tune.hooks import registry
from pinfer_tune.results.tuned import Budget
from pinfer_tune.search.request import Request
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.engine.problem import Problem


def _announce(prepared: Prepared, accelerator: str, reporter: Reporter) -> None:
    manifest = prepared.store.manifest
    label = f" ({manifest.architecture.label})" if manifest.architecture.label else ""
    precision = "its own types" if manifest.quant == "own" else manifest.quant
    backends = " and ".join(filter(None, [prepared.backend, accelerator]))
    reporter.note(
        f"Tuning {prepared.model}{label}: {format_size(sum(manifest.file_bytes.values()))} at "
        f"{precision}, in {format_size(prepared.memory_bytes)}, on {backends}."
    )


def build_problem(
    request: Request, setup: Setup, texts: Texts, reporter: Reporter
) -> tuple[Problem, list[str]]:
    """Also gives a sentence for each thing that the search leaves out."""
    for failure in registry.failures():
        reporter.note(f"Warning: {failure}.")
    wish = RequestedKnobs.of(setup)
    equipper = AcceleratorPlanner.finding(wish, reporter)
    prepared = with_profile(pack(request.model, setup, reporter), texts, setup.profile, reporter)
    shared_profile = profile_to_share(prepared, setup, reporter)
    setup, knobs = wish.on_cpu, wish.knobs
    prepared, fixed = with_selector(
        prepared, Knobs.parse(setup.knobs).fixed, setup, texts, reporter
    )
    prepared = with_trace(prepared, prepared.fitter().nearest(fixed))
    fixed = knobs.fixed | fixed
    prepared = equipper.prepared(prepared, fixed)
    budget = Budget(
        memory_bytes=prepared.memory_bytes,
        max_kl=setup.max_kl or 0,
        max_error=DEFAULT_MAX_ERROR if setup.max_error is None else setup.max_error,
        context=prepared.context,
    )
    problem = Problem(
        prepared, replace(knobs, fixed=fixed), budget, request.objective, shared_profile
    )
    space = problem.space()
    _announce(prepared, wish.named, reporter)
    left_out = [] if request.objective.name == "memory" else space.left_out()
    for sentence in left_out:
        reporter.note(sentence)
    offers = Offers(prepared, setup, texts, reporter)
    offers.collect(space.default, decoding=request.objective.name != "ttft")
    offers.adapt(lambda option: equipper.prepared(option.prepared, fixed | option.setting.knobs))
    every = (prepared, *(option.prepared for option in offers.options))
    losses = {one.store.folder: source_loss(one, reporter) for one in every}
    problem = replace(problem, options=tuple(offers.options), source_losses=losses)
    with (
        reporter.task("Measuring the device"),
        suppress(InputError, RunError),
    ):  # screening says why
        for one in every:
            device_rates(one.backend, one.store.layout, one.store.folder.parent)
    return problem, left_out + offers.notes + equipper.notes
