"""The launches of kernels/experts.cl, which defines tables, pairs and jobs."""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.backends.gpu.device import Argument, Buffer, Device, Pool, Stream, groups_for
from pinfer_tune.backends.gpu.products import MANY_GROUP, PART, SIDE, input_bytes, lanes_for

from pinfer_tune.hooks.device_host import CHOICE
from pinfer_tune.model.records import Layout

ACTIVATIONS = ("silu", "relu", "gelu", "drelu", "clamped_swiglu")  # as in kernels/activation.h


class _Rule(NamedTuple):
    activation: int
    gated: int
    neurons: int
    threshold: float


class _Experts(NamedTuple):
    hidden: int
    expert_neurons: int
    top_k: int
    record_parts: int
    cluster_records: int
    expert_clusters: int
    record_bytes: int
    up_offset: int
    down_offset: int
    lanes: int


@dataclass(frozen=True)
class NeuronRule:
    """The rest of a Task's formula."""

    threshold: float = 0
    biases: Buffer | None = None
    up_biases: Buffer | None = None
    floors: Buffer | None = None
    mask: Buffer | None = None

    def arguments(self, layout: Layout) -> list[Argument]:
        activation = ACTIVATIONS.index(layout.activation)
        rule = _Rule(activation, layout.gated, layout.neurons, self.threshold)
        return [rule, self.biases, self.up_biases, self.floors, self.mask]


@dataclass(frozen=True)
class ExpertBuffers:
    table: Buffer
    order: Buffer
    jobs: Buffer
    choices: Buffer
    inputs: Buffer
    activated: Buffer
    pair_outputs: Buffer

    @staticmethod
    def sizes(layout: Layout, tokens: int, top_k: int) -> dict[str, int]:
        pairs = tokens * top_k
        return {
            "table": 8 * layout.neurons // layout.record_neurons,
            "order": 4 * pairs,
            "jobs": 12 * (layout.experts + pairs // SIDE),
            "choices": CHOICE.itemsize * pairs,
            "inputs": input_bytes(tokens, layout.hidden),
            "activated": input_bytes(pairs, layout.expert_neurons),
            "pair_outputs": 4 * pairs * layout.hidden,
        }


@dataclass(frozen=True)
class Jobs:
    """The pairs of many tokens, sorted by their experts."""

    order: NDArray[np.int32]
    rows: NDArray[np.int32] = field(repr=False)  # [jobs, (expert, first, count)]

    @classmethod
    def of(cls, choices: NDArray[np.void], experts: int) -> Self:
        used = np.flatnonzero(choices["weight"])
        chosen = choices["expert"].ravel()[used].astype(np.uint16)  # for which the sort is linear
        counts = np.bincount(chosen, minlength=experts)
        per_expert = -(-counts // SIDE)
        owners = np.arange(experts).repeat(per_expert)
        done = SIDE * (np.arange(len(owners)) - (per_expert.cumsum() - per_expert)[owners])
        firsts, sizes = (counts.cumsum() - counts)[owners] + done, counts[owners] - done
        rows = np.column_stack([owners, firsts, np.minimum(sizes, SIDE)])
        return cls(used[chosen.argsort(kind="stable")].astype(np.int32), rows.astype(np.int32))

    def within(self, table: NDArray[np.int64], experts: int) -> NDArray[np.int32]:
        """The rows of the experts that have a cluster in this table."""
        is_there = table.reshape(experts, -1).max(axis=1) >= 0
        rows: NDArray[np.int32] = self.rows[is_there[self.rows[:, 0]]]
        return rows


class ExpertKernels:
    """For one layout. Each call adds the clusters of the table to the pairs' outputs."""

    def __init__(
        self, device: Device, stream: Stream, layout: Layout, cluster_neurons: int, group: int
    ) -> None:
        self._stream, self._layout, self._group = stream, layout, group
        self._cluster_neurons = min(cluster_neurons, layout.expert_neurons)
        self._kernel = cache(partial(_kernel, device, layout))

    def _shape(self, top_k: int) -> _Experts:
        layout, sizes = self._layout, self._layout.part_bytes
        return _Experts(
            layout.hidden,
            layout.expert_neurons,
            top_k,
            record_parts=layout.record_neurons // PART,
            cluster_records=self._cluster_neurons // layout.record_neurons,
            expert_clusters=groups_for(layout.expert_neurons, self._cluster_neurons),
            record_bytes=layout.record_bytes,
            up_offset=sum(sizes[:-2]),
            down_offset=sum(sizes[:-1]),
            lanes=lanes_for(
                layout.down_quant, top_k * layout.hidden, layout.expert_neurons, self._group
            ),
        )

    def run_few(
        self, pool: Pool, buffers: ExpertBuffers, rule: NeuronRule, tokens: int, top_k: int
    ) -> None:
        layout, shape, pairs = self._layout, self._shape(top_k), tokens * top_k
        common = pool, shape, buffers.table, buffers.choices
        self._stream.launch(
            self._kernel("activate_few", self._group),
            [layout.expert_neurons // PART, pairs],
            *(*common, buffers.inputs, buffers.activated, *rule.arguments(layout)),
        )
        self._stream.launch(
            self._kernel("project_few", self._group),
            [groups_for(layout.hidden, 4 * self._group // shape.lanes), pairs],
            *(*common, buffers.activated, buffers.pair_outputs),
        )

    def run_many(
        self,
        pool: Pool,
        buffers: ExpertBuffers,
        rule: NeuronRule,
        jobs: NDArray[np.int32],
        top_k: int,
    ) -> None:
        """The buffers already hold the jobs' order."""
        if not len(jobs):
            return
        layout, common = self._layout, (pool, self._shape(top_k), buffers.table)
        self._stream.upload(buffers.jobs, jobs)
        self._stream.launch(
            self._kernel("activate_many", MANY_GROUP),
            [groups_for(layout.expert_neurons, SIDE), len(jobs)],
            *(*common, buffers.choices, buffers.order, buffers.jobs),
            *(buffers.inputs, buffers.activated, *rule.arguments(layout)),
        )
        self._stream.launch(
            self._kernel("project_many", MANY_GROUP),
            [groups_for(layout.hidden, SIDE), len(jobs)],
            *(*common, buffers.order, buffers.jobs, buffers.activated, buffers.pair_outputs),
        )


def _kernel(device: Device, layout: Layout, name: str, group: int) -> Any:
    defines: dict[str, int | str] = {
        "GROUP": group,
        "GATE_TYPE": layout.gate_quant.upper(),
        "UP_TYPE": layout.quant.upper(),
        "DOWN_TYPE": layout.down_quant.upper(),
        "UNALIGNED": any(size % 16 for size in layout.part_bytes),
    }
    return device.kernel("experts.cl", name, defines)
