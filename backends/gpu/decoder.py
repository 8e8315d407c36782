"""DeviceDecoder on a GPU: what crosses between the host and the device, and when either waits."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.backends.gpu.device import Device, Event, groups_for
from pinfer_tune.backends.gpu.experts import Jobs
from pinfer_tune.backends.gpu.graphs import Graphs
from pinfer_tune.backends.gpu.products import FEW_TOKENS
from pinfer_tune.backends.gpu.sizes import logit_rows
from pinfer_tune.backends.gpu.slots import GpuSlots
from pinfer_tune.backends.gpu.stages import Stages
from pinfer_tune.backends.gpu.states import GpuStates

from pinfer_tune.hooks.device_host import CHOICE, Choices, DeviceJob, Part, Slots, WeightReader
from pinfer_tune.hooks.host import Buffers
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system import native

_GRAPH_TOKENS = 64  # in a longer step, launching takes little of the time


class _Exchange:
    """The locked arrays on the host. Each has the name of the buffer that it is copied with."""

    def __init__(self, device: Device, job: DeviceJob, stages: Stages) -> None:
        self._device, self._stages, self._locks = device, stages, list[object]()
        tokens, top_k = job.max_tokens, max(ffn.top_k or 1 for ffn in job.model.ffns)
        self.arrays: dict[str, NDArray[Any]] = {
            name: self._locked(np.float32, tokens, job.model.hidden)
            for name in ("residual", "normed", "cpu_outputs")
        }
        self.arrays["positions"] = self._locked(np.int32, tokens)
        self.arrays["choices"] = self._locked(np.int64, tokens * top_k).view(CHOICE)
        self.arrays["products"] = self._locked(np.float32, *logit_rows(job))
        sizes = [x.experts * groups_for(x.expert_neurons, job.cluster_neurons) for x in job.layouts]
        tables = self._locked(np.int64, sum(sizes))
        tables[:] = -1
        self.tables = np.split(tables, list(accumulate(sizes[:-1])))

    def _locked(self, dtype: Any, *shape: int) -> NDArray[Any]:
        array = native.allocate(dtype, *shape)
        self._locks.append(self._device.lock(array))
        return array

    def upload(self, name: str, rows: int) -> None:
        self._stages.stream.upload(self._stages.buffers[name], self.arrays[name][:rows])

    def download(self, name: str, rows: int) -> None:
        self._stages.stream.download(self.arrays[name][:rows], self._stages.buffers[name])

    def upload_table(self, layer: int) -> None:
        self._stages.stream.upload(self._stages.buffers["table"], self.tables[layer])


class GpuDecoder:
    def __init__(self, device: Device, job: DeviceJob, reader: WeightReader, group: int) -> None:
        self._device, self._job, self._ffns = device, job, job.model.ffns
        self._stages = stages = Stages(device, job, reader, group)
        self._stream, self._graphs = stages.stream, Graphs(stages.stream)
        self._exchange = exchange = _Exchange(device, job, stages)
        # The CPU's outputs take the place of its inputs.
        arrays, sums = (
            exchange.arrays,
            native.allocate(np.float64, job.max_tokens, job.model.hidden),
        )
        self.buffers = Buffers(arrays["residual"], arrays["normed"], arrays["cpu_outputs"], sums)
        self._dense_choices = np.array([[(0, 1)]] * job.max_tokens, CHOICE)
        self._slots: GpuSlots
        self._jobs: Jobs | None = None
        self._tokens, self._is_finished = 0, True

    def open_slots(self, slot_bytes: int, fixed: int, most: int) -> GpuSlots:
        self._slots = GpuSlots(self._device, self._stages.pool, slot_bytes, fixed, most)
        return self._slots

    def new_states(self) -> GpuStates:
        saved = self._job.model.checkpointed_layers(self._job.context)
        return GpuStates(self._device, self._stream, self._stages.mixers, saved)

    def place(self, layer: int, slots: Slots) -> None:
        self._exchange.tables[layer][:] = self._slots.addresses[slots]

    def begin(self, parts: Sequence[Part]) -> None:
        stages, exchange, graphs = self._stages, self._exchange, self._graphs
        if not self._is_finished:  # a layer has left its part there
            self._stream.zero(stages.buffers["pair_outputs"])
        self._is_finished, self._tokens = False, parts[-1].rows.stop
        stages.parts, stages.tokens = parts, self._tokens
        for _, position, rows, _ in parts:
            exchange.arrays["positions"][rows.start : rows.stop] = range(
                position, position + len(rows)
            )
        shape = tuple((part.states.version, part.rows, part.saves_checkpoint) for part in parts)
        graphs.begin(shape if self._tokens <= _GRAPH_TOKENS else None)
        graphs.add(exchange.upload, "positions", self._tokens)
        self._take_residual(0, "attention_norm")

    def _take_residual(self, layer: int, norm: str) -> None:
        self._graphs.add(self._exchange.upload, "residual", self._tokens)
        self._graphs.add(self._stages.normalise, layer, norm)

    def _fetch(self, name: str, rows: int) -> None:
        self._graphs.add(self._exchange.download, name, rows)
        self._graphs.flush()
        self._stream.finish()

    def mix(self, layer: int) -> None:
        self._graphs.add(self._stages.mix, layer)

    def read_residual(self) -> None:
        self._fetch("residual", self._tokens)

    def write_residual(self, layer: int) -> None:
        self._take_residual(layer, "ffn_norm")

    def start_experts(self, layer: int, *, report: bool) -> Choices | None:
        graphs, stages, exchange, tokens = self._graphs, self._stages, self._exchange, self._tokens
        ffn, is_few, routed = self._ffns[layer], tokens <= FEW_TOKENS, None
        if ffn.top_k:
            graphs.add(stages.route, layer)
        if report or not is_few:
            if ffn.top_k:
                graphs.add(exchange.download, "choices", tokens * ffn.top_k)
            if is_few:  # that costs less than a second wait would
                graphs.add(exchange.download, "normed", tokens)
            graphs.flush()
            routed = self._stream.mark()
        graphs.add(exchange.upload_table, layer)
        if is_few:
            graphs.add(stages.run_experts, layer)
        if ffn.shared_neurons:
            graphs.add(stages.run_shared, layer)
        if not routed:
            return None
        graphs.flush()
        routed.wait()
        choices = self._dense_choices[:tokens]
        if ffn.top_k:
            choices = exchange.arrays["choices"][: tokens * ffn.top_k].reshape(tokens, -1)
        self._jobs = None if is_few else Jobs.of(choices, ffn.experts)
        if self._jobs:
            self._stream.upload(stages.buffers["order"], self._jobs.order)
            stages.run_experts(layer, self._jobs.within(exchange.tables[layer], ffn.experts))
        return choices

    def read_normed(self) -> None:
        if self._tokens > FEW_TOKENS:
            self._fetch("normed", self._tokens)

    def add_experts(self, layer: int, slots: Slots, copied: Any) -> Event:
        table, experts = self._slots.addresses[slots], self._ffns[layer].experts
        self._stream.upload(self._stages.buffers["table"], table)
        self._stream.follow(copied)
        self._stages.run_experts(layer, self._jobs.within(table, experts) if self._jobs else None)
        return self._stream.mark()

    def add_ffn(self, layer: int, *, with_cpu: bool) -> None:
        if with_cpu:
            outputs = self.buffers.ffn_outputs[: self._tokens]
            self.buffers.ffn_inputs[: self._tokens], outputs[:] = outputs, 0
            self._graphs.add(self._exchange.upload, "cpu_outputs", self._tokens)
        self._graphs.add(self._stages.add_ffn, layer, with_cpu)
        if layer == len(self._ffns) - 1:
            self._graphs.flush()
            self._is_finished = True

    def finish(self) -> None:
        self._stream.finish()

    def logits(self, rows: range, out: Floats) -> None:
        self._graphs.add(self._stages.head, rows)
        self._fetch("products", len(rows))
        out[:] = self._exchange.arrays["products"][: len(rows)]
