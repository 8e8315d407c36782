"""What a run would need and give, from the model's headers and this device's rates."""

import shutil
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from pinfer_tune.cost.rates import Rates, cpu_rates, device_rates, storage_rates, without_waiting
from pinfer_tune.cost.typical import dense_trace, typical
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.offloading import AcceleratorPlanner
from pinfer_tune.deploy.options import Setup, check_kv_budget, max_loss
from pinfer_tune.deploy.prepare import plan_memory
from pinfer_tune.deploy.prepared import speed_label
from pinfer_tune.deploy.profiler import counted_tokens
from pinfer_tune.deploy.store_choice import repeated_reads
from pinfer_tune.deploy.texts import read_texts
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.memory import MemoryPlan
from pinfer_tune.engine.profile import TRACE_TOKENS
from pinfer_tune.engine.trace import Trace
from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import nearest_existing_folder
from pinfer_tune.measure.kernels import noise
from pinfer_tune.measure.speed import PROMPT_TOKENS
from pinfer_tune.measure.workload import Workload
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.missing_tokenizer import MissingTokenizerError
from pinfer_tune.model.records import Layout, Neurons
from pinfer_tune.results.objective import Objective
from pinfer_tune.store import catalog
from pinfer_tune.store.checksums import table_bytes
from pinfer_tune.store.layout import PLAIN_TYPES, Packing
from pinfer_tune.store.store import is_packed_store, store_name
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, round_up
from pinfer_tune.targets.engine.forecast import forecast
from pinfer_tune.targets.engine.lengths import needed_time_s, typical_run_s
from pinfer_tune.targets.engine.space import Space, TimedWork

_SHORT_PROMPT = Workload("short", PROMPT_TOKENS, 0, 1, PROMPT_TOKENS)
_SAMPLE_NEURONS = 256
_PACKING_PASSES = 4  # on all cores: reading, checking, hashing and quantising the weights
_COUNTING = 1.5  # a profile also counts, in NumPy


@dataclass(frozen=True)
class DryRun:
    model: str
    label: str | None
    quant: str
    backend: str
    memory_bytes: int  # the budget; where that is too small, the least that works
    least_memory_bytes: int
    refusal: str | None  # why a real run would not start in the budget
    context: int
    params: Params  # the default config
    memory: MemoryPlan
    store_folder: str
    store_bytes: int
    disk_needed_bytes: int  # at the peak
    disk_free_bytes: int
    # The rest is modelled, for a model whose routes or activations are typical.
    packing_s: float
    profiling_s: float
    tokens_per_s: float
    time_to_first_token_s: float
    prompt_tokens: int  # that the first token follows
    has_workload: bool
    notes: list[str]

    @property
    def needed_time_s(self) -> float:
        run_s = typical_run_s(self.tokens_per_s) + self.has_workload * self.time_to_first_token_s
        return needed_time_s(run_s, has_workload=self.has_workload)


def _store_bytes(packing: Packing) -> int:
    if not packing.in_place:
        return packing.packed_bytes
    small = (t for name, t in packing.tensors.items() if t.kind in PLAIN_TYPES or "router" in name)
    return sum(tensor.paged_bytes for tensor in small)


def _packing_s(packing: Packing, store_bytes: int) -> float:
    quant = packing.layout.quant
    if packing.quant == "own" and quant != "f16":  # its blocks are only copied and checked
        quant = "q8_0"
    layout = Layout(quant, packing.record, "silu", True, packing.model.hidden, 1, _SAMPLE_NEURONS)
    sample, times = Neurons(*noise(3, _SAMPLE_NEURONS, layout.hidden)), []
    for _ in range(3):
        started = time.perf_counter()
        layout.pack(sample)
        times.append(time.perf_counter() - started)
    passes = 1 + _PACKING_PASSES / usable_cores()  # one thread writes
    return passes * min(times) * store_bytes / layout.layer_bytes


def _describe(name: str) -> tuple[Description, list[str]]:
    """A plan needs only the model's shapes. Also returns a note if there is no more than those."""
    try:
        return registry.reader(name).describe(name), []
    except MissingTokenizerError as error:
        note = f"The tokenizer's memory is estimated from the vocabulary's size, since {error}."
        return error.description, [note]


def _dry_run(
    name: str, setup: Setup, objective: Objective, reporter: Reporter, workload: Workload | None
) -> DryRun:
    read_texts(setup.text)
    check_kv_budget(setup, setup.max_kl)
    accelerators = AcceleratorPlanner.find(setup, reporter, search=True)
    description, notes = _describe(registry.resolve(name, reporter))
    fitter, least_bytes = plan_memory(name, description, setup, reporter)
    budget_bytes, refusal = fitter.budget_bytes, None
    if least_bytes > budget_bytes:
        refusal = str(fitter.too_small(least_bytes, setup.on_cpu.requested.fixed))
        budget_bytes = round_up(least_bytes, MIB)
        notes.append("The budget is too small, so this plan is for the least memory.")
    root = catalog.root_of(setup.store_dir)
    memory, packing = fitter.memory, fitter.memory.packing
    model, (counts, trace) = packing.model, typical(packing)

    def trace_for(selector: str) -> Trace:
        return dense_trace(packing) if selector == "dense" else trace

    fitter = Fitter(memory, budget_bytes, counts)
    fitter = accelerators.add_to_fitter(fitter, name, setup.requested.fixed, trace_for, root)
    space = Space(fitter, setup.requested, TimedWork.of(objective, workload))
    params = space.default
    notes += space.left_out() + accelerators.notes
    notes += filter(None, [repeated_reads(packing, params)])

    if memory.backend.name == "native" and packing.record == "tile":
        cpu = cpu_rates(packing.computed_types, params.threads)
        rates = Rates(cpu.kernels[packing.layout.quant], storage_rates(root, params.threads), cpu)
    else:
        rates = device_rates(memory.backend.name, packing.layout, root, params.threads)
    speeds_of = partial(forecast, fitter, params, trace_for(params.selector), rates)
    short = speeds_of(_SHORT_PROMPT)
    speeds = speeds_of(workload) if workload else short
    tokens = counted_tokens(packing) if model.transformer else model.replay_tokens // 3
    profiled = space.streams and (model.main_ffn.top_k or model.rectified) and not setup.profile
    prompts = (tokens + TRACE_TOKENS) / PROMPT_TOKENS if profiled else 0
    store_bytes, is_bundled = _store_bytes(packing), is_packed_store(Path(description.name))
    if packing.in_place:
        notes.append("The model is read where it lies, so only its small tensors are stored.")
    elif any(entry.model == description.name for entry in catalog.entries(root)):
        notes.append("This model has a store already. If it is this one, nothing is packed.")
    if max_loss(setup, model):
        notes.append("Calibrating lossy knobs takes more time, and may pack a second store.")
    copies = 1 if packing.order == "original" else 2  # reordering writes a second store
    needed = 0 if is_bundled else copies * (store_bytes + table_bytes(store_bytes))
    begun = store_name("", packing.quant, packing.record)  # its identity would need the weights
    for one in () if packing.in_place else catalog.unfinished(root):
        if one.model == description.name and one.store.endswith(begun) and one.share_done:
            notes.append(f"Packing resumes at {one.share_done:.0%}, if the weights are the same.")
            needed = max(needed - one.size_bytes, 0)
            break
    free = shutil.disk_usage(nearest_existing_folder(root)).free
    if needed > free:
        notes.append("The store does not fit on this disk; choose another with --store-dir.")
    speed = speeds.tokens_per_s
    if speed < (objective.min_tokens_per_s or 0):
        notes.append("The modelled speed is below --min-speed, even with all of the memory.")
    return DryRun(
        model=description.name,
        label=speed_label(model, params, fitter.memory.offloads),
        quant=packing.quant,
        backend=params.accelerator or memory.backend.name,
        memory_bytes=fitter.budget_bytes,
        least_memory_bytes=round_up(least_bytes, MIB),
        refusal=refusal,
        context=memory.context,
        params=params,
        memory=fitter.plan(params),
        store_folder=str(Path(description.name).parent if is_bundled else root),
        store_bytes=store_bytes,
        disk_needed_bytes=needed,
        disk_free_bytes=free,
        packing_s=0 if packing.in_place or is_bundled else _packing_s(packing, store_bytes),
        profiling_s=_COUNTING * prompts * short.time_to_first_token_s,
        tokens_per_s=speed,
        time_to_first_token_s=speeds.time_to_first_token_s,
        prompt_tokens=(workload or _SHORT_PROMPT).new_tokens,
        has_workload=bool(workload),
        notes=notes,
    )


def dry_run(
    name: str,
    setup: Setup,
    objective: Objective,
    reporter: Reporter,
    workload: Workload | None = None,
) -> DryRun:
    with without_waiting() as caveat:
        found = _dry_run(name, setup, objective, reporter, workload)
    return replace(found, notes=[*found.notes, caveat]) if caveat else found
