"""The object that the `pinfer_benchmark` fixture gives to a test."""

import gc
import os
from typing import Any, get_args

import numpy as np

from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.prepare import BUILTIN
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.decoder import Engine
from pinfer_tune.engine.residency import Counters
from pinfer_tune.gate.bench_case import BenchCase
from pinfer_tune.gate.measurements import EXTRA_INFO_KEY, Facts
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Accelerator
from pinfer_tune.measure.backends import verify_backend
from pinfer_tune.measure.kernels import FfnLayers, Shape, ffn_layout, held_bytes
from pinfer_tune.measure.speed import DecodeLimit, decode, measure
from pinfer_tune.model.records import Record
from pinfer_tune.model.weight_types import BLOCK, Precision
from pinfer_tune.system import native
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.memo import digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB


class Benchmarker:
    """Each method runs one benchmark, and returns the counters that it recorded."""

    def __init__(self, benchmark: Any, timings_only: bool) -> None:
        """The gate sets `timings_only` after two runs, to skip measuring quality and memory."""
        self._benchmark, self._timings_only = benchmark, timings_only

    def _record(self, facts: Facts) -> dict[str, float]:
        self._benchmark.extra_info[EXTRA_INFO_KEY] = facts.model_dump()
        return dict(facts.counters)

    def config(
        self,
        target: str | os.PathLike[str] = BUILTIN,
        setup: Setup | None = None,
        *,
        tokens: int | None = None,
        rounds: int = 3,
    ) -> dict[str, float]:
        """A tuned config, or a model's default. A round decodes fixed tokens in a new engine."""
        if tokens is not None and tokens < 1:
            raise InputError(f"tokens must be 1 or more, not {tokens}")
        setup = setup or Setup()
        deployed = deployment(os.fspath(target), setup, Reporter(), measured=True)
        case, opened = BenchCase.of(deployed, setup, tokens), list[tuple[Engine, Counters]]()
        passage = case.passage

        def warm_up() -> None:
            opened.clear()
            gc.collect()  # or there would be two engines at once
            engine = open_engine(deployed.spec)
            decode(engine, passage.tokens[: passage.warm_up], DecodeLimit(), [])
            opened.append((engine, engine.counters()))

        def run() -> Counters:
            ((engine, before),) = opened
            decode(engine, passage.tokens[passage.warm_up :], DecodeLimit(), [])
            return engine.counters() - before

        counters = self._benchmark.pedantic(run, setup=warm_up, rounds=rounds)
        opened.clear()
        gc.collect()
        facts = case.counter_facts(counters.read_bytes / passage.timed, counters.hit_rate)
        if not self._timings_only:  # pytest's own memory is no part of the budget
            peak_bytes = measure(deployed.spec, passage).peak_rss_bytes
            budgets = case.budgets(peak_bytes, case.quality())
            facts = facts.model_copy(update={"budgets": budgets})
        return self._record(facts)

    def backend(
        self,
        name: str,
        *,
        quant: Precision = "q4_0",
        record: Record = "tile",
        hidden: int = 4096,
        neurons: int = 11008,
        density: float = 1,
        memory_bytes: int = 512 * MIB,
    ) -> dict[str, float]:
        """Times a token through a synthetic FFN layer, using a scattered `density` of its neurons.

        The layers rotate through `memory_bytes`, so that the processor's cache cannot help.
        """
        backend = registry.backend(name)
        quants = set(backend.capabilities.quants) & set(get_args(Precision))
        if quant not in quants:
            raise unknown(f"precision of {name}", quant, sorted(quants))
        if record not in backend.capabilities.records:
            raise unknown(f"record of {name}", record, sorted(backend.capabilities.records))
        if hidden < 1 or neurons < 1 or neurons % BLOCK or not 0 < density <= 1:
            raise InputError(
                f"hidden must be 1 or more, neurons a multiple of {BLOCK}, "
                "and density above 0 and at most 1"
            )
        layout = ffn_layout(quant, record, Shape(hidden, neurons))
        processor = backend.processor() if isinstance(backend, Accelerator) else None
        verify_backend(name, [layout], processor)
        size = held_bytes(backend, layout, max(memory_bytes, layout.layer_bytes))
        threads = 0 if processor else usable_cores()
        layers = FfnLayers(backend, layout, native.allocate(np.uint8, size), threads)
        weight_bytes = self._benchmark(layers.masked(layout.record_neurons, density))
        emulated = f", {name} emulated on the CPU" if processor and processor.kind == "cpu" else ""
        work, label = digest(hidden, neurons, density), f"synthetic, FFN-only{emulated}"
        return self._record(Facts(counters={"weight_bytes": weight_bytes}, work=work, label=label))
