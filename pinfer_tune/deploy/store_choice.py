"""Chooses the kind of store: its precision and records, and whether it reads in place."""

from dataclasses import replace
from pathlib import Path

from pinfer_tune.deploy.options import BUILTIN_WORKLOADS, RequestedKnobs, Setup
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.support import lossy_selector, runnable_on
from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.weight_types import FLOAT_TYPES
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.store import Manifest, is_packed_store
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import format_size


def _packed(description: Description, setup: Setup, knobs: RequestedKnobs) -> Packing:
    model = description.architecture
    # Neuron records would quantise a quantised file again, which only the user may ask for.
    keeps_blocks = not setup.quant and set(description.own_quants.values()) - FLOAT_TYPES
    named = lossy_selector(knobs.fixed.get("selector", "dense"))
    skips = named or (model.rectified and not keeps_blocks and knobs.layout != "in_place")
    record = knobs.record or ("neuron" if skips or knobs.order == "frequency" else "tile")
    # Only a ReLU's neurons differ much in how often they fire. The built-in ones are in order.
    skewed = record == "neuron" and model.rectified and description.name not in BUILTIN_WORKLOADS
    order = knobs.order or ("frequency" if skewed else "original")
    if setup.quant or not description.own_quants:
        return Packing(model, setup.quant or "q8_0", record, order)
    return Packing(model, "own", record, order, description.own_quants)


def _why_not_in_place(description: Description, packing: Packing) -> str | None:
    if not description.can_stay_in_place:
        return "a GGUF whose experts need no converting"
    if packing.quant != "own":
        return "the file's own precision, without --quant"
    if packing.own_quants != description.own_quants:
        return "a backend that has the file's own weight types"
    return "tile records" if packing.record != "tile" else None


def _splits_experts(packing: Packing, knobs: RequestedKnobs) -> bool:
    """In place, each cluster reads all of its expert's down."""
    smallest, _ = knobs.bounds.get("cluster_size", (knobs.fixed.get("cluster_size"), None))
    return smallest is not None and smallest < packing.layout.expert_neurons


def _as_it_is(packing: Packing, setup: Setup, knobs: RequestedKnobs) -> Packing:
    """For a bundle's store, which comes without its model."""
    asked = setup.quant, knobs.record, knobs.order, knobs.layout
    for wanted, stored in zip(
        asked, (packing.quant, packing.record, packing.order, "packed"), strict=True
    ):
        if wanted not in (None, stored):
            raise InputError(
                f"these weights are stored as {stored}; for {wanted}, use the model itself"
            )
    return packing


def choose_packing(description: Description, setup: Setup) -> Packing:
    """A GGUF stays in place, unless an option asks for what only packing gives."""
    knobs, named = setup.on_cpu.requested, (setup.on_cpu.backend, setup.accelerator)
    if is_packed_store(Path(description.name)):
        return _as_it_is(Manifest.read(Path(description.name)).packing, setup, knobs)
    backends = [registry.installed(name) for name in named if name]
    packing = runnable_on(backends, _packed(description, setup, knobs))
    lacks = _why_not_in_place(description, packing)
    if knobs.layout == "in_place" and lacks:
        raise InputError(f"layout=in_place needs {lacks}")
    is_usual = not (knobs.layout or lacks or _splits_experts(packing, knobs))
    return replace(packing, in_place=is_usual or knobs.layout == "in_place")


def repeated_reads(packing: Packing, params: Params) -> str | None:
    """A sentence for a config whose clusters are too small to be read well in place."""
    factor = packing.read_factor(params.cluster_size)
    if factor == 1 or params.hot_neuron_threshold == 1:
        return None
    return (
        f"In place, clusters this small read {factor:.1f} times their bytes. To spare that, raise "
        f"--memory, or give --set layout=packed, for {format_size(packing.packed_bytes)} of disk."
    )
