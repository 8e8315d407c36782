"""Runs a layer on two backends at once: hot clusters on an accelerator, and the rest on the CPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.accelerator.activity import Activity, Overlap, now_ns
from pinfer_tune.engine.accelerator.balance import Balance
from pinfer_tune.engine.accelerator.lane import Lane
from pinfer_tune.engine.clusters import Clustering, Ints
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.residency import Residency, pin_clusters
from pinfer_tune.engine.sequence import Phase
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import ClusterCompute, Clusters, Task
from pinfer_tune.model.weight_types import Bytes
from pinfer_tune.store.cluster_source import ClusterSource
from pinfer_tune.system import native

BYTES_PER_CLUSTER = 32  # of the bookkeeping, for the memory plan

Drain = Callable[[Task, Residency], None]

_DEVICE_ONLY, _EITHER, _CPU_ONLY = range(3)


class Scheduler(Activity):
    def __init__(self, params: Params, clustering: Clustering, max_tokens: int) -> None:
        super().__init__(params.accelerator)
        self._clustering, self._lane = clustering, Lane(self.backend)
        accelerator = registry.accelerator(self.backend)
        opened = {
            layout: self._lane.call(
                partial(accelerator.open, layout, max_tokens, params.work_group_size)
            )
            for layout in set(clustering.layouts)
        }
        self._computes = [opened[layout] for layout in clustering.layouts]
        self._outputs = native.allocate(np.float64, max_tokens, clustering.layouts[0].hidden)
        layers = range(clustering.layers)
        self._firsts = [widths.cumsum() - widths for widths in map(clustering.widths, layers)]
        self._mean_widths = [int(clustering.widths(layer).mean()) for layer in layers]
        self._places, self._offsets = list[NDArray[np.int8]](), list[Ints]()  # by layer
        self._handles = list[int]()
        self.phase: Phase = "decode"  # of the step that is running
        self._balances = {
            phase: Balance(split, clustering.layers, adaptive=params.adaptive_split)
            for phase, split in (("decode", params.split), ("prefill", params.prefill_split))
        }

    def pin(self, source: ClusterSource, held: Ints, shared: Ints) -> None:
        """`shared` are those of the held clusters that the CPU has too."""

        def pin(compute: ClusterCompute, records: Bytes) -> int:
            return self._lane.call(partial(compute.pin, records))

        pins = [partial(pin, compute) for compute in self._computes]
        offsets, handles = pin_clusters(source, self._clustering, held, pins)
        places = np.full(self._clustering.count, _CPU_ONLY, np.int8)
        places[held], places[shared] = _DEVICE_ONLY, _EITHER
        self._offsets = self._clustering.by_layer(offsets)
        self._places = self._clustering.by_layer(places)
        self._handles = handles.tolist()

    def drain(self, layer: int, cpu: ClusterCompute, alone: Drain, task: Task) -> Drain:
        """Takes the place of `alone`, which computes all of the layer's task on the CPU."""
        own = replace(task, outputs=self._outputs)
        return partial(self._run, layer, cpu, alone, own)

    def _on_device(self, layer: int, task: Task, clusters: Clusters) -> tuple[int, int]:
        started, compute = now_ns(), self._computes[layer]
        task.outputs[: task.tokens] = 0
        compute.submit(task, clusters)
        compute.wait()
        return started, now_ns()

    def _divide(self, layer: int, batch: Clusters, late: int, tokens: int) -> list[Clusters]:
        """The accelerator's clusters, at its own addresses, and the CPU's."""
        ids = self._firsts[layer].searchsorted(batch[:, 2])
        places = self._places[layer][ids]
        order = places.argsort(kind="stable")
        least, most = places[order].searchsorted((_EITHER, _CPU_ONLY)).tolist()
        batch, work = batch[order], np.zeros(len(batch) + 1, np.int64)
        batch[:, 3].cumsum(out=work[1:])
        work *= tokens
        count = least + self._balances[self.phase].choose(work[least : most + 1], work[-1], late)
        batch[:count, 0] = self._handles[layer]
        batch[:count, 1] = self._offsets[layer][ids[order[:count]]]
        return [batch[:count], batch[count:]]

    def _run(
        self,
        layer: int,
        cpu: ClusterCompute,
        alone: Drain,
        own: Task,
        task: Task,
        residency: Residency,
    ) -> None:
        tokens, totals = task.tokens, self.totals
        # The first batch has every cluster that is in memory, and so every pinned one.
        if self._handles[layer] < 0 or (count := residency.next()) <= 0:
            totals.neurons += residency.left() * self._mean_widths[layer] * tokens
            alone(task, residency)
            return
        late = residency.left() * self._mean_widths[layer] * tokens
        theirs, ours = self._divide(layer, residency.batch[:count], late, tokens)

        own.tokens, started, finish = tokens, now_ns(), None
        if len(theirs):
            finish = self._lane.start(partial(self._on_device, layer, own, theirs))
        try:
            if len(ours):
                try:
                    cpu.submit(task, ours)
                finally:
                    cpu.wait()
            computed = now_ns()
            alone(task, residency)
            drained = now_ns()
        finally:
            begun, ended = finish() if finish else (started, started)
        if finish:
            task.outputs[:tokens] += own.outputs[:tokens]
            totals.waited_ns += max(ended - drained, 0)
            if self.spans is not None:
                self.spans.append(Overlap((begun, ended), (started, drained), len(theirs)))

        work = (int(theirs[:, 3].sum()) * tokens, int(ours[:, 3].sum()) * tokens, late)
        seconds = ((ended - started) / 1e9, (computed - started) / 1e9, (drained - computed) / 1e9)
        self._balances[self.phase].record(work, seconds)
        totals.device_neurons += work[0]
        totals.neurons += sum(work)
