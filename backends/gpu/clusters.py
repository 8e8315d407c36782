"""The cluster-compute interface on a GPU, for work that a host on the CPU hands over."""

from abc import ABC, abstractmethod
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.backends.gpu.device import (
    POOL_BUFFERS,
    Arena,
    Buffer,
    Device,
    Pool,
    aligned,
    allocate,
    groups_for,
)
from pinfer_tune.backends.gpu.experts import ExpertBuffers, ExpertKernels, Jobs, NeuronRule
from pinfer_tune.backends.gpu.products import FEW_TOKENS, MANY_GROUP, PART

from pinfer_tune.hooks.device_host import CHOICE
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Bytes, pad
from pinfer_tune.plugin import SLOTS, Clusters, Layout, Task
from pinfer_tune.system.units import round_up

Ints = NDArray[np.int64]

_ROUND_CHOICES = 8  # of a token's experts, in one launch
_SLICE_ROWS = 128  # to fill a large GPU, down is sliced until slices x tokens reaches this
_SLICE_NEURONS = 64  # a slice with fewer would write more than it reads
_NEURON_LANES = 32  # as in kernels/neurons.cl


class GpuCompute(ABC):
    def __init__(self, device: Device, layout: Layout, max_tokens: int, group: int) -> None:
        self._device, self._stream, self._layout = device, device.stream(), layout
        self._group, sizes = group, self.sizes(layout, max_tokens)
        arena = Arena(device, sum(map(aligned, sizes.values())))
        self._buffers = {name: arena.take(size) for name, size in sizes.items()}
        self._add_up = device.kernel("elementwise.cl", "add_up", {"GROUP": group})
        self._sums = np.zeros((max_tokens, layout.hidden), np.float32)
        # A phone's largest buffer can be smaller than a layer.
        records = max(device.largest_buffer // layout.record_bytes, 1)
        self._buffer_bytes = records * layout.record_bytes
        self._pinned: list[Pool] = []
        self._running: tuple[Task, Pool] | None = None

    @classmethod
    def sizes(cls, layout: Layout, max_tokens: int) -> dict[str, int]:
        """Of its buffers, in bytes."""
        of_neurons = {"biases": 4, "up_biases": 4, "floors": 8, "mask": max_tokens}
        sizes = {name: size * layout.neurons for name, size in of_neurons.items()}
        return sizes | {"sums": 4 * max_tokens * layout.hidden}

    @classmethod
    def scratch_bytes(cls, layout: Layout, max_tokens: int) -> int:
        """The host's and the device's together, since they may share one memory."""
        on_host = 8 * max_tokens * (layout.hidden + 2 * layout.experts) + 48 * layout.neurons
        return on_host + sum(map(aligned, cls.sizes(layout, max_tokens).values()))

    def _upload(self, records: Bytes) -> Pool:
        pool, size = Pool([]), self._buffer_bytes
        if len(records) > POOL_BUFFERS * size:
            raise MemoryError("a layer is larger than the device's buffers")
        for start in range(0, len(records), size):
            part = records[start : start + size]
            pool.buffers.append(allocate(self._device, part.nbytes))
            self._stream.upload(pool.buffers[-1], part)
        self._stream.finish()
        return pool

    def pin(self, records: Bytes) -> int:
        self._pinned.append(self._upload(records))
        return len(self._pinned)

    def submit(self, task: Task, clusters: Clusters) -> None:
        for handle in sorted(set(clusters[:, 0].tolist())):
            some = clusters[clusters[:, 0] == handle]
            if handle != SLOTS:
                self._compute(task, self._pinned[handle - 1], some)
                continue
            sizes = some[:, 3] // self._layout.record_neurons * self._layout.record_bytes
            lent = [task.slots[at : at + size] for at, size in zip(some[:, 1], sizes, strict=True)]
            some[:, 1] = np.cumsum(sizes) - sizes
            self._compute(task, self._upload(np.concatenate(lent)), some)

    def _records(self, task: Task, pool: Pool, clusters: Clusters) -> tuple[Ints, Ints]:
        """The address and the index of each record, but for those that the mask drops."""
        width, size = self._layout.record_neurons, self._layout.record_bytes
        counts = clusters[:, 3] // width
        steps = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
        offsets = clusters[:, 1].repeat(counts) + steps * size
        indices = clusters[:, 2].repeat(counts) // width + steps
        if task.mask is not None:
            kept = np.asarray(task.mask[: task.tokens].reshape(task.tokens, -1, width).any((0, 2)))
            offsets, indices = offsets[kept[indices]], indices[kept[indices]]
        starts = np.array([self._device.address(pool, i) for i in range(len(pool.buffers))])
        return starts[offsets // self._buffer_bytes] + offsets % self._buffer_bytes, indices

    def _sent(self, name: str, array: NDArray[Any] | None) -> Buffer | None:
        if array is None:
            return None
        self._stream.upload(self._buffers[name], np.ascontiguousarray(array))
        return self._buffers[name]

    def _compute(self, task: Task, pool: Pool, clusters: Clusters) -> None:
        addresses, indices = self._records(task, pool, clusters)
        if not len(indices):
            return
        self.wait()  # the sums of the previous launch have yet to be collected
        vectors = {
            name: self._sent(name, getattr(task, name))
            for name in ("biases", "up_biases", "floors")
        }
        mask = self._sent("mask", None if task.mask is None else task.mask[: task.tokens])
        self._launch(
            task, pool, NeuronRule(task.threshold, **vectors, mask=mask), addresses, indices
        )

    @abstractmethod
    def _launch(
        self, task: Task, pool: Pool, rule: NeuronRule, addresses: Ints, indices: Ints
    ) -> None: ...

    def _collect(self, task: Task, pool: Pool, terms: Buffer, count: int) -> None:
        """Starts to bring back the sum of each token's terms."""
        hidden, sums = self._layout.hidden, self._buffers["sums"]
        groups = [groups_for(hidden, self._group), task.tokens]
        self._stream.launch(self._add_up, groups, hidden, count, terms, sums)
        self._stream.download(self._sums[: task.tokens], sums)
        self._running = task, pool

    def wait(self) -> None:
        if self._running:
            (task, _pool), self._running = self._running, None
            self._stream.finish()
            task.outputs[: task.tokens] += self._sums[: task.tokens]


class TileCompute(GpuCompute):
    def __init__(self, device: Device, layout: Layout, max_tokens: int, group: int) -> None:
        super().__init__(device, layout, max_tokens, group)
        self._kernels = ExpertKernels(device, self._stream, layout, layout.record_neurons, group)
        self._weigh = device.kernel("elementwise.cl", "weigh", {"GROUP": group})
        self._own = ExpertBuffers(*(self._buffers[one.name] for one in fields(ExpertBuffers)))

    @classmethod
    def sizes(cls, layout: Layout, max_tokens: int) -> dict[str, int]:
        top_k = min(layout.experts, _ROUND_CHOICES)
        return super().sizes(layout, max_tokens) | ExpertBuffers.sizes(layout, max_tokens, top_k)

    def _launch(
        self, task: Task, pool: Pool, rule: NeuronRule, addresses: Ints, indices: Ints
    ) -> None:
        layout, tokens, own = self._layout, task.tokens, self._own
        table = np.full(layout.neurons // layout.record_neurons, -1)
        table[indices] = addresses
        self._sent("table", table)
        values = self._sent("sums", task.inputs[:tokens])
        groups = [groups_for(layout.hidden, self._group), tokens]
        self._stream.launch(self._weigh, groups, layout.hidden, 0, values, None, None, own.inputs)

        scales = task.scales[:tokens] * (table.reshape(layout.experts, -1) >= 0).any(axis=1)
        used = np.argsort(scales == 0, axis=1, kind="stable")[:, : (scales != 0).sum(axis=1).max()]
        for first in range(0, used.shape[1], _ROUND_CHOICES):
            self.wait()
            experts = used[:, first : first + _ROUND_CHOICES]
            choices, top_k = np.zeros(experts.shape, CHOICE), experts.shape[1]
            choices["expert"], choices["weight"] = experts, np.take_along_axis(scales, experts, 1)
            self._sent("choices", choices)
            if tokens <= FEW_TOKENS or self._device.largest_group < MANY_GROUP:
                self._kernels.run_few(pool, own, rule, tokens, top_k)
            else:
                jobs = Jobs.of(choices, layout.experts)
                self._sent("order", jobs.order)
                self._kernels.run_many(pool, own, rule, jobs.rows, top_k)
            self._collect(task, pool, own.pair_outputs, top_k)
        if not used.size:
            self._stream.finish()  # it is still reading the task's arrays


class _Neurons(NamedTuple):
    hidden: int
    pieces: int
    row_bytes: int
    experts: int
    expert_neurons: int
    listed: int
    slices: int


def _row_width(layout: Layout) -> int:
    return round_up(layout.hidden, PART if layout.quant == "f16" else PANEL * PART)


class NeuronCompute(GpuCompute):
    def __init__(self, device: Device, layout: Layout, max_tokens: int, group: int) -> None:
        super().__init__(device, layout, max_tokens, group)
        defines: dict[str, int | str] = {"GROUP": group, "TYPE": layout.quant.upper()}
        kernel = partial(device.kernel, "neurons.cl", defines=defines | {"UNALIGNED": 0})
        self._activate, self._project = kernel("activate_neurons"), kernel("project_neurons")

    @classmethod
    def sizes(cls, layout: Layout, max_tokens: int) -> dict[str, int]:
        return super().sizes(layout, max_tokens) | {
            "list": 16 * layout.neurons,
            "scales": 4 * max_tokens * layout.experts,
            "inputs": 4 * max_tokens * _row_width(layout),
            "factors": 4 * max_tokens * layout.neurons,
            "slices": 4 * max(_SLICE_ROWS, max_tokens) * layout.hidden,
        }

    def _launch(
        self, task: Task, pool: Pool, rule: NeuronRule, addresses: Ints, indices: Ints
    ) -> None:
        layout, tokens, count = self._layout, task.tokens, len(indices)
        factors, terms, width = (
            self._buffers["factors"],
            self._buffers["slices"],
            _row_width(layout),
        )
        slices = max(min(_SLICE_ROWS // tokens, count // _SLICE_NEURONS), 1)
        sizes = layout.part_bytes[0], layout.experts, layout.expert_neurons
        shape = _Neurons(layout.hidden, width // 4, *sizes, count, slices)
        listed = self._sent("list", np.column_stack([addresses, indices]))
        scales = self._sent("scales", task.scales[:tokens])
        inputs = self._sent("inputs", pad(task.inputs[:tokens], 1, width))
        self._stream.launch(
            self._activate,
            [groups_for(count, self._group // _NEURON_LANES), tokens],
            *(pool, shape, listed, scales, inputs, factors, *rule.arguments(layout)),
        )
        self._stream.launch(
            self._project,
            [groups_for(shape.pieces, self._group), slices, tokens],
            *(pool, shape, sum(layout.part_bytes[:-1]), listed, factors, terms),
        )
        self._collect(task, pool, terms, slices)


def compute_for(layout: Layout) -> type[GpuCompute]:
    return TileCompute if layout.record == "tile" else NeuronCompute
