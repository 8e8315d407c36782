"""DeviceDecoder on a GPU: what crosses between the host and the device, and when either waits."""

from collections.abc import Mapping, Sequence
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
        self.arrays["table"] = self._locked(np.int64, max(sizes))  # of a layer's last wave
        guesses = self._locked(np.int64, len(sizes), top_k).view(CHOICE)
        self.guesses = [row[: ffn.top_k] for row, ffn in zip(guesses, job.model.ffns, strict=True)]
        self.tables = np.split(tables, list(accumulate(sizes[:-1])))

    def _locked(self, dtype: Any, *shape: int) -> NDArray[Any]:
        array = native.allocate(dtype, *shape)
        self._locks.append(self._device.lock(array))
        return array

    def upload(self, name: str, rows: int) -> None:
        self._stages.stream.upload(self._stages.buffers[name], self.arrays[name][:rows])

    def download(self, name: str, rows: int) -> None:
        self._stages.stream.download(self.arrays[name][:rows], self._stages.buffers[name])

    def download_guesses(self, layer: int) -> None:
        self._stages.stream.download(self.guesses[layer], self._stages.buffers["guesses"])

    def upload_table(self, layer: int) -> None:
        self._stages.stream.upload(self._stages.buffers["table"], self.tables[layer])


class GpuDecoder:
    def __init__(self, device: Device, job: DeviceJob, reader: WeightReader, group: int) -> None:
        self._device, self._job, self._ffns = device, job, job.model.ffns
        self._stages = stages = Stages(device, job, reader, group)
        self._stream, self._graphs = stages.stream, Graphs(stages.stream)
        self._exchange = exchange = _Exchange(device, job, stages)
        arrays = exchange.arrays
        sums = native.allocate(np.float64, job.max_tokens, job.model.hidden)
        # The CPU's outputs take the place of its inputs.
        self.buffers = Buffers(arrays["residual"], arrays["normed"], arrays["cpu_outputs"], sums)
        self._slots: GpuSlots
        self._jobs: Jobs | None = None
        self._routed: Event
        self._guessed: tuple[Event | None, Event | None] = None, None  # this layer, and the next
        self._tokens, self._layer, self._is_finished = 0, 0, True
        self._owes_last_wave = self._has_last_wave = False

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
        self._has_last_wave = False
        stages.parts, stages.tokens = parts, self._tokens
        for _, position, rows, _ in parts:
            exchange.arrays["positions"][rows.start : rows.stop] = range(
                position, position + len(rows)
            )
        shape = tuple((part.rows, part.saves_checkpoint) for part in parts)
        versions = tuple(part.states.version for part in parts)
        graphs.begin(shape if self._tokens <= _GRAPH_TOKENS else None, versions)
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
        self._graphs.add(self._stages.mix, layer, uses_states=True)

    def read_residual(self) -> None:
        self._fetch("residual", self._tokens)

    def write_residual(self, layer: int) -> None:
        self._take_residual(layer, "ffn_norm")

    def start_experts(self, layer: int, *, report: bool, guess: bool = False) -> None:
        graphs, stages, exchange, tokens = self._graphs, self._stages, self._exchange, self._tokens
        ffn, is_few = self._ffns[layer], tokens <= FEW_TOKENS
        self._layer, self._jobs, self._owes_last_wave = layer, None, report and is_few
        if ffn.top_k:
            graphs.add(stages.route, layer)
        if report or not is_few:
            if ffn.top_k:
                graphs.add(exchange.download, "choices", tokens * ffn.top_k)
            if is_few:  # that costs less than a second wait would
                graphs.add(exchange.download, "normed", tokens)
            graphs.flush()
            self._routed = self._stream.mark()
        if guess:
            graphs.add(stages.guess, layer + 1)
            graphs.add(exchange.download_guesses, layer + 1)
        graphs.add(exchange.upload_table, layer)
        if is_few:
            graphs.add(stages.run_experts, layer)
        if ffn.shared_neurons:
            graphs.add(stages.run_shared, layer)
        if report or not is_few:
            graphs.flush()
        self._guessed = self._guessed[1], self._stream.mark() if guess else None
        if not is_few:
            self._jobs = Jobs.of(self.choices(), ffn.experts)
            self._stream.upload(stages.buffers["order"], self._jobs.order)
            stages.run_experts(layer, self._jobs.within(exchange.tables[layer], ffn.experts))

    def guesses(self) -> list[int]:
        assert self._guessed[0]
        self._guessed[0].wait()
        experts: list[int] = self._exchange.guesses[self._layer]["expert"].tolist()
        return experts

    def choices(self) -> Choices:
        tokens, top_k = self._tokens, self._ffns[self._layer].top_k
        found = self._stages.dense_choices[:tokens]
        if top_k:
            found = self._exchange.arrays["choices"][: tokens * top_k].reshape(tokens, top_k)
        self._routed.wait()
        return found

    def read_normed(self) -> None:
        if self._tokens > FEW_TOKENS:
            self._fetch("normed", self._tokens)

    def _fill_table(self, table: NDArray[np.int64], slots: Mapping[int, int]) -> None:
        address_of = self._slots.addresses.item
        table.fill(-1)
        for cluster, slot in slots.items():
            table[cluster] = address_of(slot)

    def add_experts(self, layer: int, slots: Mapping[int, int], copied: Any) -> Event:
        table, experts = np.empty_like(self._exchange.tables[layer]), self._ffns[layer].experts
        self._fill_table(table, slots)
        self._stream.upload(self._stages.buffers["table"], table)
        self._stream.follow(copied)
        self._stages.run_experts(layer, self._jobs.within(table, experts) if self._jobs else None)
        return self._stream.mark()

    def add_last_experts(self, layer: int, slots: Mapping[int, int], copied: Any) -> None:
        if self._owes_last_wave:
            self._fill_table(self._exchange.arrays["table"], slots)
            self._stream.follow(copied)
            self._has_last_wave = True
        else:
            self.add_experts(layer, slots, copied)

    def add_ffn(self, layer: int, *, with_cpu: bool) -> None:
        """After a report for few tokens, the stages are the same whatever missed: one graph."""
        graphs, exchange, tokens = self._graphs, self._exchange, self._tokens
        if with_cpu:
            outputs = self.buffers.ffn_outputs[:tokens]
            self.buffers.ffn_inputs[:tokens] = outputs
            outputs.fill(0)
        if self._owes_last_wave:
            if not self._has_last_wave:
                exchange.arrays["table"].fill(-1)
            if not with_cpu:
                self.buffers.ffn_inputs[:tokens].fill(0)
            graphs.add(exchange.upload, "table", len(exchange.tables[layer]))
            graphs.add(self._stages.run_experts, layer)
            self._has_last_wave, with_cpu = False, True
        if with_cpu:
            graphs.add(exchange.upload, "cpu_outputs", tokens)
        graphs.add(self._stages.add_ffn, layer, with_cpu)
        if layer == len(self._ffns) - 1:
            graphs.flush()
            self._is_finished = True

    def finish(self) -> None:
        self._stream.finish()

    def logits(self, rows: range, out: Floats) -> None:
        self._graphs.add(self._stages.head, rows)
        self._fetch("products", len(rows))
        out[:] = self._exchange.arrays["products"][: len(rows)]
