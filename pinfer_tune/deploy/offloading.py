"""Prepares the accelerator that the user named, or finds those that could join a search."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pinfer_tune.cost.rates import accelerator_rates, device_rates
from pinfer_tune.cost.split import Planner, Sharing, Tiers
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import BUILTIN_WORKLOADS, Setup
from pinfer_tune.deploy.prepare import check_accelerator_supports
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.engine.accelerator.placement import Offload
from pinfer_tune.engine.device_plan import DRIVER_RESERVE_BYTES
from pinfer_tune.engine.knobs import ACCELERATOR_KNOBS, Params
from pinfer_tune.engine.support import check_support, token_obstacle
from pinfer_tune.engine.trace import Trace
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Processor
from pinfer_tune.measure.backends import (
    backend_statuses,
    copy_byte_s,
    driver_bytes,
    free_device_bytes,
    verify_backend,
)
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_size

_DEFAULT_VRAM_SHARE, _NO_LIMIT = 0.8, 1 << 50
_BUILTIN_ROOM = 64 * MIB  # beside the driver
_PLANNED_TOKENS = 64
_USUAL_GROUP = 256


def processor_of(name: str) -> Processor:
    registry.accelerator(name)
    (found,) = backend_statuses([name])
    if not found.processor:
        raise InputError(f"the backend {name} is unavailable: {found.unavailable}")
    return found.processor


def usual_vram(processor: Processor) -> int:
    return int(_DEFAULT_VRAM_SHARE * (processor.memory_bytes or _NO_LIMIT)) // MIB * MIB


def _beside_others(name: str, processor: Processor, vram_bytes: int, reporter: Reporter) -> int:
    if processor.shares_memory or not registry.device_host(name):
        return vram_bytes
    if (free := free_device_bytes(name)) is None:
        return vram_bytes
    # In coarse steps, so that a search can be resumed beside a desktop that grows and shrinks.
    left = max(free // DRIVER_RESERVE_BYTES - 1, 0) * DRIVER_RESERVE_BYTES
    if left < vram_bytes:
        reporter.note(
            f"Only {format_size(free)} is free on {name}, so --vram is {format_size(left)}."
        )
    return min(vram_bytes, left)


def checked_offload(
    name: str, processor: Processor, packing: Packing, vram_bytes: int | None, reporter: Reporter
) -> Offload:
    check_accelerator_supports(name, packing)
    most = processor.memory_bytes or _NO_LIMIT
    if vram_bytes is None:
        vram_bytes = usual_vram(processor)
    elif vram_bytes > most:
        reporter.note(f"Warning: --vram is more than the {format_size(most)} that {name} has.")
    with reporter.task(f"Checking {name}"):
        vram_bytes = _beside_others(name, processor, vram_bytes, reporter)
        verify_backend(name, packing.layouts, processor)
        return Offload(processor, vram_bytes, driver_bytes(name, packing, processor))


def _planned(fitter: Fitter, params: Params, trace: Trace, root: Path) -> Offload:
    """With the accelerator's rates, and the cost model's knobs for it."""
    memory, name = fitter.memory, params.accelerator
    offload = memory.offloads[name]
    rates = device_rates(memory.backend.name, memory.layout, root, params.threads)
    by_group = accelerator_rates(name, memory.layout, offload)
    group = params.work_group_size or min(
        by_group, key=lambda size: by_group[size].neuron_s(memory.layout)
    )
    planner = Planner(
        memory.clustering(params.cluster_size),
        fitter.ranking(params.cluster_size),
        trace.first(_PLANNED_TOKENS),
        rates.compute,
        by_group[group],
    )
    if params.whole_token:
        byte_s = copy_byte_s(name, offload.processor)
        # Its kernels take less time than the probe's calls do, so only a search can compare them.
        usual = _USUAL_GROUP if _USUAL_GROUP in by_group else group
        for_misses = {
            "split": planner.miss_split(byte_s),
            "prefill_split": planner.miss_split(byte_s, min(params.chunk_size, _PLANNED_TOKENS)),
            "work_group_size": params.work_group_size or usual,
        }
        return replace(offload, rates=by_group, start=for_misses, copy_byte_s=byte_s)
    alone = fitter.nearest({"selector": params.selector})
    cold = max(1 - fitter.free_bytes(alone) / memory.packing.record_bytes, 0)
    spared = 0 if offload.processor.shares_memory else cold  # of the reads, by its own memory
    layers = planner.cpu_layers(params, spared / rates.storage.top_bytes_per_s)
    start = {
        "cpu_layers": layers or (),
        "split": planner.split(),
        "prefill_split": planner.split(params.chunk_size),
        "work_group_size": group,
    }
    return replace(offload, rates=by_group, start=start, gains=layers is not None)


def sharing_of(fitter: Fitter, params: Params) -> Sharing | Tiers | None:
    """What the cost model needs to know of a config's accelerator."""
    if not params.accelerator:
        return None
    offload, placement = fitter.memory.offloads[params.accelerator], fitter.placement(params)
    rates = offload.rates
    hot = fitter.ranking(params.cluster_size).hot(params.hot_neuron_threshold)
    device = rates.get(params.work_group_size) or next(iter(rates.values()))
    if not (plan := fitter.memory.device_plan(params)):
        return Sharing(device, *placement.shares(hot))
    layers = np.arange(plan.clustering.layers)
    on_cpu = (np.isin(layers, list(one)) for one in (plan.job.cpu_mixers, plan.cpu_layers))
    resident = placement.resident_shares(params.vram_size // plan.slot_bytes)
    return Tiers(device, offload.copy_byte_s, resident, *on_cpu)


def warn_of_idle_knobs(setup: Setup, reporter: Reporter) -> None:
    """Warns of each accelerator's option that the user gave, where none is in use."""
    knobs = setup.requested
    given = sorted({*knobs.fixed, *knobs.bounds} & ACCELERATOR_KNOBS - {"accelerator"})
    for name in given if setup.vram_bytes is None else [*given, "--vram"]:
        reporter.note(f"Warning: {name} has no effect, since no accelerator is in use.")


@dataclass
class AcceleratorPlanner:
    """An accelerator that the user named must work. Any other that does not gets a note."""

    setup: Setup
    processors: dict[str, Processor]
    reporter: Reporter
    notes: list[str] = field(default_factory=list)

    @classmethod
    def find(cls, setup: Setup, reporter: Reporter, *, search: bool) -> "AcceleratorPlanner":
        """With `search`, it looks for accelerators unless the user named a backend.

        An emulated accelerator only takes cores from the CPU's backend, so it must be named.
        """
        named, looks = setup.accelerator, search and setup.leaves_backend_open
        self = cls(setup, {named: processor_of(named)} if named else {}, reporter)
        for found in backend_statuses(list(registry.accelerators()) if looks else ()):
            if found.processor and not found.emulated:
                self.processors[found.name] = found.processor
            elif found.faulty:
                self._note(f"Going on without {found.name}: {found.unavailable}.")
        for name, processor in self.processors.items():
            reporter.note(f"Found {name}: {processor}.")
        if not self.processors:
            warn_of_idle_knobs(setup, reporter)
        return self

    def _note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
            self.reporter.note(sentence)

    def _explain_ffn_only(self, fitter: Fitter, params: Params) -> None:
        if registry.device_host(name := params.accelerator):
            cause = token_obstacle(fitter.memory.backend, fitter.memory.packing, params)
            cause = cause or "the budgets have no room for the rest"
            self._note(f"{name} takes only a share of each FFN, since {cause}.")

    def add_to_fitter(
        self,
        fitter: Fitter,
        model: str,
        fixed: Mapping[str, Any],
        trace_for: Callable[[str], Trace],
        root: Path,
    ) -> Fitter:
        """Adds each accelerator that can run these knobs, with its measured rates."""
        setup, memory = self.setup, fitter.memory
        # The built-in workload's own budget has room for nothing else.
        grows = model in BUILTIN_WORKLOADS and setup.memory_bytes is None and not memory.offloads
        budget, ready = fitter.budget_bytes, {}
        for name, processor in self.processors.items():
            try:
                offload = checked_offload(
                    name, processor, memory.packing, setup.vram_bytes, self.reporter
                )
                wider = fitter.budget_bytes + (offload.driver_bytes + _BUILTIN_ROOM if grows else 0)
                tried = fitter.offloading({name: offload}).within(wider)
                params = tried.default({**fixed, "accelerator": name})
                check_support(memory.backend, memory.packing, params)
                with self.reporter.task(f"Measuring {name}"):
                    ready[name] = _planned(tried, params, trace_for(params.selector), root)
            except (InputError, RunError) as error:
                if setup.accelerator:
                    raise
                self._note(f"Going on without {name}: {error}.")
                continue
            budget = max(budget, wider)
            if not (params.whole_token or {"offload", "shared_size"} & fixed.keys()):
                self._explain_ffn_only(tried, params)
            if params.whole_token and params.cpu_layers and "cpu_layers" not in fixed:
                self._note(
                    f"--vram has no room on {name} for {len(params.cpu_layers)} of the layers, "
                    "so they stay on the CPU."
                )
            if not ready[name].gains:
                self._note(f"By the cost model, {name} makes no layer faster than the CPU alone.")
        return fitter.offloading(ready).within(budget)

    def add_to(self, prepared: Prepared, fixed: Mapping[str, Any]) -> Prepared:
        if not self.processors:
            return prepared
        root = prepared.store.folder.parent
        fitter = self.add_to_fitter(
            prepared.fitter(), prepared.model, fixed, prepared.trace_for, root
        )
        return replace(prepared, offloads=fitter.memory.offloads, memory_bytes=fitter.budget_bytes)
