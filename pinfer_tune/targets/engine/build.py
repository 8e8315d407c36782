"""Builds the engine's target: packs, profiles and calibrates the model, unless that is done."""

from dataclasses import replace

from pinfer_tune.deploy.lossy import LossyOptions, with_selector
from pinfer_tune.deploy.offloading import AcceleratorPlanner
from pinfer_tune.deploy.options import Setup, check_kv_budget
from pinfer_tune.deploy.prepare import pack
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.profiles import (
    profile_to_share,
    with_held_out_text,
    with_profile,
    with_trace,
)
from pinfer_tune.deploy.source_loss import source_loss
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.hooks import registry
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.objective import Objective
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.engine.precision_choice import ChosenPrecision
from pinfer_tune.targets.engine.target import EngineTarget
from pinfer_tune.targets.engine.variants import Variants


def _announce(prepared: Prepared, accelerator: str, reporter: Reporter) -> None:
    manifest = prepared.store.manifest
    label = f" ({manifest.architecture.label})" if manifest.architecture.label else ""
    precision = "its own types" if manifest.quant == "own" else manifest.quant
    backends = " and ".join(filter(None, [prepared.backend, accelerator]))
    reporter.note(
        f"Tuning {prepared.model}{label}: {format_size(prepared.store.packing.weight_bytes)} at "
        f"{precision}, in {format_size(prepared.memory_bytes)}, on {backends}."
    )


def _needs_profile(prepared: Prepared, setup: Setup, objective: Objective) -> bool:
    """A model that streams does, if its tokens differ in what they need or the user pins a part."""
    model, knobs = prepared.store.architecture, setup.on_cpu.requested
    if "hot_neuron_threshold" in knobs.bounds or 0 < knobs.fixed.get("hot_neuron_threshold", 0) < 1:
        return True
    if not (model.main_ffn.top_k or model.rectified or "selector" in knobs.fixed):
        return False
    streams = prepared.fitter().nearest(knobs.fixed).hot_neuron_threshold < 1
    return streams or objective.name == "memory"


def build_target(
    model: str,
    setup: Setup,
    objective: Objective,
    reporter: Reporter,
    workload: Workload | None = None,
    precision: ChosenPrecision | None = None,
) -> EngineTarget:
    texts, requested, on_cpu = read_texts(setup.text), setup.requested, setup.on_cpu
    check_kv_budget(setup, setup.max_kl)
    for failure in registry.failures():
        reporter.note(f"Warning: {failure}.")
    accelerators = AcceleratorPlanner.find(setup, reporter, search=True)

    # The model as the user set it up, with any selector and accelerator that they named.
    prepared = pack(model, setup, reporter)
    if accelerators.processors or _needs_profile(prepared, setup, objective):
        prepared = with_profile(prepared, texts, setup.profile, reporter)
    else:
        prepared = with_held_out_text(prepared, texts, setup.profile)
    shared_profile = profile_to_share(prepared, setup, reporter)
    prepared, fixed = with_selector(prepared, on_cpu.requested.fixed, on_cpu, texts, reporter)
    prepared = with_trace(prepared, prepared.fitter().nearest(fixed))
    fixed = requested.fixed | fixed
    prepared = accelerators.add_to(prepared, fixed)
    variants = Variants(prepared, replace(requested, fixed=fixed), objective, workload=workload)
    space = variants.space()
    _announce(prepared, setup.accelerator, reporter)
    left_out = [] if objective.name == "memory" else space.left_out()
    for sentence in left_out:
        reporter.note(sentence)

    # The lossy options that the quality budget allows.
    lossy = LossyOptions(
        prepared, on_cpu, texts, reporter, lambda one, own: accelerators.add_to(one, fixed | own)
    )
    lossy.collect(space.default, decoding=objective.name != "ttft", at_depth=bool(workload))
    variants = replace(variants, options=tuple(lossy.options))

    every = (prepared, *(option.prepared for option in lossy.options))
    source_losses = {
        one.store.folder: (precision and precision.loss) or source_loss(one, reporter)
        for one in every
    }
    notes = left_out + lossy.notes + accelerators.notes
    if setup.reserved_bytes:
        size = format_size(setup.reserved_bytes)
        notes.append(
            f"Of the memory for Python, {size} is set aside for serving. No peak includes it."
        )
    return EngineTarget(variants, setup, shared_profile, source_losses, notes, reporter, precision)
