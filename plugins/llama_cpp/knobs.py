"""The knobs that are worth a search, for one llama-server, model and objective."""

import os
from collections.abc import Iterator
from dataclasses import replace

from pinfer_tune.plugins.llama_cpp.dialect import KNOBS, Dialect

from pinfer_tune.cores import usable_cores
from pinfer_tune.runtime.knobs import Knob, Value, Values

FRUGAL: Values = {"repack": "off", "load_mode": "auto", "ubatch_size": 128, "flash_attn": "on"}

_STEPS = 8


def _ladder(most: int, *others: int) -> tuple[int, ...]:
    return tuple(sorted({*(round(most * step / _STEPS) for step in range(_STEPS + 1)), *others}))


def _knob(name: str, *choices: Value, idle: str = "", start: Value | None = None) -> Knob:
    return Knob(name, KNOBS[name][1], choices, idle, name.startswith("cache_type"), start)


def _all(objective: str, layers: int, *, experts: bool, gpu: bool) -> Iterator[Knob]:
    cores = usable_cores()
    logical = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else cores
    threads = [n for n in _ladder(cores, cores - 1, min(logical, 2 * cores)) if n]
    decoding = "" if objective == "speed" else "since they change only decoding"
    prompts = "" if objective == "ttft" else "since they change only prompts (see --objective ttft)"
    yield _knob("threads", *threads, idle=decoding, start=cores)
    yield _knob("threads_batch", *threads, idle=prompts, start=cores)
    yield _knob("batch_size", 128, 256, 512, 1024, 2048, 4096, idle=prompts)
    yield _knob("ubatch_size", 32, 64, 128, 256, 512, 1024, 2048, idle=prompts)
    yield _knob("flash_attn", "auto", "off", "on")
    yield _knob("load_mode", "auto", "none", "dio", "mmap+mlock")
    yield _knob("repack", "on", "off")
    yield _knob("poll", 0, 50, 100)
    if gpu:
        yield _knob("gpu_layers", "auto", *reversed(_ladder(layers + 1)))
    if gpu and experts:
        yield _knob("cpu_moe_layers", *_ladder(layers))
        yield _knob("moe_cache_mib", 0, 256, 512, 1024, 2048, 4096, 8192)
    for name in ("cache_type_k", "cache_type_v"):
        yield _knob(
            name, "f16", "q8_0", "q4_0", idle="since they are lossy, unless --set lists values"
        )


def knobs(dialect: Dialect, objective: str, layers: int, *, experts: bool, gpu: bool) -> list[Knob]:
    """Less the choices that this build lacks."""
    kept = (
        replace(knob, choices=tuple(c for c in knob.choices if dialect.takes(knob.name, c)))
        for knob in _all(objective, layers, experts=experts, gpu=gpu)
    )
    return [knob for knob in kept if set(knob.choices) - {knob.default}]


def allows(values: Values) -> bool:
    given = {name: default for name, (_, default) in KNOBS.items()} | dict(values)
    ubatch = given["ubatch_size"]  # llama.cpp lowers its own to fit a smaller batch
    return (
        (ubatch == KNOBS["ubatch_size"][1] or int(ubatch) <= int(given["batch_size"]))
        and not (given["cache_type_v"] != "f16" and given["flash_attn"] == "off")
        and not (given["moe_cache_mib"] and not given["cpu_moe_layers"])
    )
