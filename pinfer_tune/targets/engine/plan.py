"""What each precision of a model would need and give on a device, from its headers alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal

from pinfer_tune.cost.device_file import DeviceFile
from pinfer_tune.cost.rates import Rates, cpu_rates, storage_rates
from pinfer_tune.cost.typical import dense_trace, typical
from pinfer_tune.deploy.budget import Fitter
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.precisions import Offer
from pinfer_tune.deploy.prepare import DEFAULT_MEMORY_SHARE, plan_memory
from pinfer_tune.deploy.source import local_files
from pinfer_tune.engine.trace import Trace
from pinfer_tune.measure.workload import Workload
from pinfer_tune.store import catalog
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, round_up
from pinfer_tune.targets.engine.forecast import Forecast, forecast

Limit = Literal["disk", "attention", "weights"]

USUAL_MIN_SPEED = 10  # tokens/s: a little faster than people read
_MOST_USEFUL_BITS, _LEAST_SOUND_BITS = 9, 4  # for a weight: more gain nothing, fewer lose much
_PROMPT_SHARE = 7 / 8  # of the context, without a workload


@dataclass(frozen=True)
class Machine:
    """The one to plan for: this one, or one that was measured elsewhere."""

    file: DeviceFile | None = None
    disk_bytes_per_s: float | None = None  # in large reads, in place of the measured speed

    @property
    def cores(self) -> int:
        return self.file.device.cores if self.file else usable_cores()

    def rates(self, offers: Sequence[Offer], setup: Setup) -> list[Rates]:
        types = {quant for offer in offers for quant in offer.packing.computed_types}
        if self.file:
            cpu, storage = self.file.cpu(types), self.file.disk()
        else:
            cpu = cpu_rates(types, self.cores)
            storage = storage_rates(catalog.root_of(setup.store_dir), self.cores)
        if self.disk_bytes_per_s:
            storage = storage.faster(self.disk_bytes_per_s / storage.top_bytes_per_s)
        return [Rates(cpu.kernels[one.packing.layout.quant], storage, cpu) for one in offers]


@dataclass(frozen=True)
class Option:
    """The speeds are modelled, and None where it does not fit the memory."""

    model: str
    quant: str
    is_converted: bool  # by --quant
    label: str | None
    bits: float
    disk_bytes: int
    is_downloaded: bool
    least_memory_bytes: int
    whole_memory_bytes: int  # in which nothing is read from disk
    tokens_per_s: float | None = None
    prefill_tokens_per_s: float | None = None
    time_to_first_token_s: float | None = None
    limit: Limit | None = None  # what takes the most of a token's time
    with_twice_the_memory: Forecast | None = None
    with_twice_the_disk_speed: Forecast | None = None


@dataclass(frozen=True)
class Plan:
    memory_bytes: int
    context: int
    disk_bytes_per_s: float
    workload: Workload
    min_tokens_per_s: float
    options: list[Option]
    recommended: int | None  # None if nothing fits


def filling(context: int) -> Workload:
    """A prompt and an answer that fill the context."""
    prompt = max(int(_PROMPT_SHARE * context), 1)
    return Workload("context", prompt, 0, context - prompt, context)


@dataclass(frozen=True)
class _Modeller:
    fitter: Fitter
    trace: Trace
    threads: int
    workload: Workload

    def speeds(self, rates: Rates, budget_bytes: int) -> Forecast:
        fitter = self.fitter.within(budget_bytes)
        params = fitter.nearest({"threads": self.threads})
        is_dense = params.selector == "dense"
        trace = dense_trace(fitter.memory.packing) if is_dense else self.trace
        return forecast(fitter, params, trace, rates, self.workload)

    def limit(self, rates: Rates, token_s: float, whole_bytes: int) -> Limit:
        in_memory_s = 1 / self.speeds(rates, whole_bytes).tokens_per_s
        at_start = replace(self, workload=filling(2))
        weights_s = 1 / at_start.speeds(rates, whole_bytes).tokens_per_s
        parts: dict[Limit, float] = {
            "disk": token_s - in_memory_s,
            "attention": in_memory_s - weights_s,
            "weights": weights_s,
        }
        return max(parts, key=parts.__getitem__)


def _disk_bytes(offer: Offer) -> int:
    files = [] if offer.quant else local_files(offer.model)
    return sum(file.stat().st_size for file in files) or offer.packing.weight_bytes


def _option(offer: Offer, modeller: _Modeller, least_bytes: int, rates: Rates) -> Option:
    fitter, budget = modeller.fitter, modeller.fitter.budget_bytes
    whole = fitter.within(0).nearest({"hot_neuron_threshold": 1, "threads": modeller.threads})
    option = Option(
        model=offer.model,
        quant=offer.name,
        is_converted=bool(offer.quant),
        label=offer.description.architecture.label or None,
        bits=round(offer.packing.bits, 2),
        disk_bytes=_disk_bytes(offer),
        is_downloaded=bool(local_files(offer.model)),
        least_memory_bytes=round_up(least_bytes, MIB),
        whole_memory_bytes=round_up(max(fitter.plan(whole).total_bytes, least_bytes), MIB),
    )
    if least_bytes <= 2 * budget:
        option = replace(option, with_twice_the_memory=modeller.speeds(rates, 2 * budget))
    if least_bytes > budget:
        return option
    speeds = modeller.speeds(rates, budget)
    faster_disk = replace(rates, storage=rates.storage.faster(2))
    return replace(
        option,
        **vars(speeds),
        limit=modeller.limit(rates, 1 / speeds.tokens_per_s, option.whole_memory_bytes),
        with_twice_the_disk_speed=modeller.speeds(faster_disk, budget),
    )


def recommend(options: Sequence[Option], min_tokens_per_s: float) -> int | None:
    """The largest that is fast enough. If none is, the fastest that has not lost too many bits."""
    speeds = {at: one.tokens_per_s for at, one in enumerate(options) if one.tokens_per_s}
    if fast := [at for at, speed in speeds.items() if speed >= min_tokens_per_s]:
        useful = [at for at in fast if options[at].bits <= _MOST_USEFUL_BITS]
        return max(useful or fast, key=lambda at: options[at].disk_bytes)
    sound = [at for at in speeds if options[at].bits >= _LEAST_SOUND_BITS]
    return max(sound or speeds, key=speeds.__getitem__, default=None)


def make_plan(
    offers: Sequence[Offer],
    setup: Setup,
    machine: Machine,
    workload: Workload,
    min_tokens_per_s: float | None,
) -> Plan:
    """`setup` has the context."""
    if machine.file and setup.memory_bytes is None:
        usual = int(DEFAULT_MEMORY_SHARE * machine.file.available_memory_bytes)
        setup = replace(setup, memory_bytes=usual // MIB * MIB)
    setup = replace(setup, backend="native", knobs={"threads": machine.cores})
    every_rates, options = machine.rates(offers, setup), []
    by_shapes = {offer.packing.model.ffns: offer.packing for offer in offers}
    typical_of = cache(lambda ffns: typical(by_shapes[ffns]))
    for offer, rates in zip(offers, every_rates, strict=True):
        own = offer.applied_to(setup)
        fitter, least_bytes = plan_memory(offer.model, offer.description, own, Reporter())
        counts, trace = typical_of(offer.packing.model.ffns)
        trace = replace(trace, width=offer.packing.layout.expert_neurons if trace.width > 1 else 1)
        fitter = Fitter(fitter.memory, fitter.budget_bytes, counts)
        modeller = _Modeller(fitter, trace, machine.cores, workload)
        options.append(_option(offer, modeller, least_bytes, rates))
    goal = USUAL_MIN_SPEED if min_tokens_per_s is None else min_tokens_per_s
    return Plan(
        memory_bytes=fitter.budget_bytes,
        context=fitter.memory.context,
        disk_bytes_per_s=rates.storage.top_bytes_per_s,
        workload=workload,
        min_tokens_per_s=goal,
        options=options,
        recommended=recommend(options, goal),
    )
