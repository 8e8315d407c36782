"""The knobs that are worth a search, for one llama-server, model and objective."""

import os
import resource
from collections.abc import Iterator
from dataclasses import dataclass, replace

from pinfer_tune.plugins.llama_cpp.build import Build
from pinfer_tune.plugins.llama_cpp.dialect import KNOBS, Dialect

from pinfer_tune.system.cores import usable_cores
from pinfer_tune.targets.external.knobs import Knob, Value, Values
from pinfer_tune.targets.external.program import Job

FRUGAL: Values = {"repack": "off", "load_mode": "auto", "ubatch_size": 128, "flash_attn": "on"}

_STEPS = 8


@dataclass(frozen=True)
class Situation:
    """All that decides which knobs can change anything."""

    build: Build
    gpus: list[str]
    job: Job
    prompt_tokens: int  # the most that are read at once
    layers: int
    experts: bool
    quantised: bool
    weight_bytes: int


def _steps_up_to(most: int, *others: int) -> tuple[int, ...]:
    return tuple(sorted({*(round(most * step / _STEPS) for step in range(_STEPS + 1)), *others}))


def _knob(name: str, *choices: Value, idle: str = "", start: Value | None = None) -> Knob:
    return Knob(name, KNOBS[name][1], choices, idle, start=start)


def _without(knob: Knob, *redundant: Value) -> Knob:
    choices = tuple(choice for choice in knob.choices if choice not in redundant)
    return replace(knob, choices=choices, redundant=redundant)


def _can_lock(size_bytes: int) -> bool:
    """Otherwise llama.cpp only warns, and runs as it would without locking."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    return limit == resource.RLIM_INFINITY or limit >= size_bytes or os.geteuid() == 0


def _threads_and_batches(situation: Situation) -> Iterator[Knob]:
    cores, job = usable_cores(), situation.job
    logical = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    threads = [n for n in _steps_up_to(cores, cores - 1, min(logical, 2 * cores)) if n]
    decoding, prompts = job.why_idle("decoding"), job.why_idle("prompts")
    yield _knob("threads", *threads, idle=decoding, start=cores)
    yield _knob("threads_batch", *threads, idle=prompts, start=cores)

    # Work is done a ubatch at a time. A larger batch only lets several GPUs overlap theirs.
    capping = "" if len(situation.gpus) > 1 else "since it only caps ubatch_size"
    yield _knob("batch_size", 128, 256, 512, 1024, 2048, 4096, idle=prompts or capping)
    ubatch = _knob("ubatch_size", 32, 64, 128, 256, 512, 1024, 2048, idle=prompts)
    whole = [size for size in ubatch.numbers if size >= situation.prompt_tokens]
    yield ubatch if prompts else _without(ubatch, *whole[1:])
    if job.clients > 1:
        yield _knob("parallel", "auto", *filter(None, _steps_up_to(job.clients)))


def _kernels_and_loading(situation: Situation) -> Iterator[Knob]:
    # A CPU always has flash attention, so there auto is on.
    flash = replace(_knob("flash_attn", "auto", "off", "on"), rounds=True)
    yield flash if situation.gpus else _without(flash, "on")

    # dio leaves the weights where none does. It differs only in the load, which is not timed.
    loading = _knob("load_mode", "auto", "none", "dio", "mmap+mlock")
    yield _without(loading, "dio", *([] if _can_lock(situation.weight_bytes) else ["mmap+mlock"]))

    repacks = situation.build.repacks(quantised=situation.quantised)
    unpacked = "" if repacks else "since this build repacks none of this model's weights"
    yield replace(_knob("repack", "on", "off", idle=unpacked), rounds=True)
    openmp = "" if situation.build.polls else "since a build with OpenMP ignores it"
    yield _knob("poll", 0, 50, 100, idle=openmp)


def _offloading(situation: Situation) -> Iterator[Knob]:
    if situation.gpus:
        yield _knob("gpu_layers", "auto", *reversed(_steps_up_to(situation.layers + 1)))
    if situation.gpus and situation.experts:
        yield _knob("cpu_moe_layers", *_steps_up_to(situation.layers))
        yield _knob("moe_cache_mib", 0, 256, 512, 1024, 2048, 4096, 8192)


def _lossy(situation: Situation) -> Iterator[Knob]:
    idle = "since they are lossy, unless --set lists values and --max-kl is above 0"
    locked = "" if situation.job.max_kl else "is lossy, so it needs a --max-kl above 0"
    for name in ("cache_type_k", "cache_type_v"):
        yield replace(_knob(name, "f16", "q8_0", "q4_0", idle=idle), lossy=True, locked=locked)


def knobs(dialect: Dialect, situation: Situation) -> list[Knob]:
    """All the knobs, without the values that this build lacks."""

    def taken(name: str, values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(value for value in values if dialect.takes(name, value))

    kinds = (_threads_and_batches, _kernels_and_loading, _offloading, _lossy)
    kept = (
        replace(k, choices=taken(k.name, k.choices), redundant=taken(k.name, k.redundant))
        for kind in kinds
        for k in kind(situation)
    )
    return [knob for knob in kept if {*knob.choices, *knob.redundant} - {knob.default}]


def allows(values: Values) -> bool:
    given = {name: default for name, (_, default) in KNOBS.items()} | dict(values)
    ubatch = given["ubatch_size"]  # llama.cpp lowers its own to fit a smaller batch
    return (
        (ubatch == KNOBS["ubatch_size"][1] or int(ubatch) <= int(given["batch_size"]))
        and not (given["cache_type_v"] != "f16" and given["flash_attn"] == "off")
        and not (given["moe_cache_mib"] and not given["cpu_moe_layers"])
    )
