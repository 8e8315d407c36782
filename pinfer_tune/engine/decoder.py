"""The loop over layers, for a whole model and for a replay."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import cast

import numpy as np

from pinfer_tune.engine.ffn import StreamedFfn
from pinfer_tune.engine.knobs import Params, can_retune
from pinfer_tune.engine.mixers.states import ArrayStates
from pinfer_tune.engine.residency import Counters
from pinfer_tune.engine.sequence import Phase, Sequence, Step
from pinfer_tune.hooks.host import Buffers, HostDecoder, MixerStates
from pinfer_tune.model.blocks import PANEL, panel_bytes, unpack_panels
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.weight_types import Floats, Quant
from pinfer_tune.store.direct import DirectReader
from pinfer_tune.store.in_place_tensors import RowReader
from pinfer_tune.store.store import TENSORS, Loaded, Store
from pinfer_tune.store.table import Table
from pinfer_tune.system import native
from pinfer_tune.system.errors import InputError


class Engine(ABC):
    """Takes tokens, and gives an output for each.

    The memory plan has room for one sequence, `self.sequence`, which every method uses unless it
    is given another.
    """

    def __init__(self, store: Store, ffn: StreamedFfn, buffers: Buffers, context: int) -> None:
        self.store = store
        self.ffn = ffn
        self.buffers = buffers
        self.context = context
        self.chunk_size = len(buffers.residual)
        self.sequence = self.new_sequence()
        self._layers = range(len(store.architecture.layers))
        self._last_step_tokens = 0
        self._threads = ffn.params.threads

    def can_retune(self, params: Params) -> bool:
        """A plugin's own threads are out of the engine's reach."""
        opened_with = self.ffn.params
        is_native = all(hasattr(layer.compute, "drain_natively") for layer in self.ffn.layers)
        same_threads = params.threads == opened_with.threads
        return can_retune(opened_with, params) and (is_native or same_threads)

    def retune(self, params: Params) -> None:
        """Changes the live knobs. The cache keeps its contents."""
        if not self.can_retune(params):
            raise ValueError("these knobs need a new engine")
        self.ffn.retune(params)
        self.chunk_size, self._threads = min(params.chunk_size, self.context), params.threads

    def new_sequence(self) -> Sequence:
        return Sequence(self._new_states(), self.store.architecture, self.context)

    def prefill(self, tokens: Iterable[int], sequence: Sequence | None = None) -> None:
        """Appends tokens of a prompt, a chunk at a time."""
        tokens, sequence = list(tokens), sequence or self.sequence
        self._check_room(sequence, len(tokens))
        for start in range(0, len(tokens), self.chunk_size):
            self._run(Step(sequence, tokens[start : start + self.chunk_size], "prefill"))

    def decode(self, token: int, sequence: Sequence | None = None) -> None:
        """Appends one generated token."""
        sequence = sequence or self.sequence
        self._check_room(sequence, 1)
        self._run(Step(sequence, [token], "decode"))

    def read(self, tokens: Iterable[int], phase: Phase = "prefill") -> Iterator[int]:
        """Goes through a new text, yielding the size of each step. A full context starts afresh."""
        tokens, done = list(tokens), 0
        size = self.chunk_size if phase == "prefill" else 1
        while done < len(tokens):
            if done % self.context == 0:
                self.sequence.reset()
            chunk = tokens[done : done + min(size, self.context - self.sequence.position)]
            self._run(Step(self.sequence, chunk, phase))
            done += len(chunk)
            yield len(chunk)

    def _check_room(self, sequence: Sequence, tokens: int) -> None:
        if (total := sequence.position + tokens) > self.context:
            raise InputError(f"{total} tokens do not fit the context of {self.context}")

    def _run(self, step: Step) -> None:
        try:
            with self._working_threads():
                self._forward(step, step.sequence.begin_step(len(step.tokens)))
            self.ffn.residency.check_source()  # before anyone sees what the step computed
        except BaseException:
            step.sequence.abandon_step()
            raise
        step.sequence.finish_step(step.tokens)
        self._last_step_tokens = len(step.tokens)

    def output(self, index: int = -1) -> Floats:
        """For a token of the last step: the logits, or a replay's [layers, hidden] FFN outputs.

        The next call may overwrite it.
        """
        with self._working_threads():
            return self._output(range(self._last_step_tokens)[index])

    def _working_threads(self) -> AbstractContextManager[None]:
        return native.fewer_threads(self.ffn.params.threads, self._threads)

    def counters(self) -> Counters:
        return self.ffn.residency.counters()

    @abstractmethod
    def _new_states(self) -> MixerStates: ...

    @abstractmethod
    def _forward(self, step: Step, checkpoint: int | None) -> None:
        """The sequence's checkpoint is to be saved after that many of the tokens."""

    @abstractmethod
    def _output(self, index: int) -> Floats: ...


class _Embedding:
    """A tied embedding is the head. An untied one stays on disk, since a token needs one row."""

    def __init__(self, store: Store, weights: Loaded) -> None:
        self._head = weights.matrix("head")
        self._stored = store.manifest.stored_tensors.get("embedding")
        self._quant = cast(Quant, self._stored.kind) if self._stored else self._head.quant
        self._panel_bytes = panel_bytes(self._quant, self._head.cols)
        self._pages = native.allocate(np.uint8, self._panel_bytes + 2 * native.PAGE)
        self.file: DirectReader = store.file(TENSORS)
        self._in_place: RowReader | None = None
        if (untied := store.manifest.tensors.get("embedding")) and not self._stored:
            found = store.in_model_file("embedding")
            assert found
            self._in_place, self.file = RowReader(*found, cast(Quant, untied.kind)), found[0]

    def row(self, token: int) -> Floats:
        if not 0 <= token < self._head.rows:
            raise InputError(f"token {token} is outside the vocabulary of {self._head.rows}")
        if self._in_place:
            return self._in_place.row(token)[: self._head.cols]
        offset = token // PANEL * self._panel_bytes
        if self._stored:
            panel = self.file.read(self._stored.offset + offset, self._panel_bytes, self._pages)
        else:
            panel = self._head.data[offset : offset + self._panel_bytes]
        row: Floats = unpack_panels(panel, self._quant, self._head.cols)[token % PANEL]
        return row


class _NgramEmbeddings:
    """One layer's. Their rows are read while the layers before it run."""

    def __init__(self, store: Store, layer: int, max_tokens: int) -> None:
        self._spec = store.architecture.ngrams[layer]
        name, rows = f"{layer}.{TABLE}", max_tokens * self._spec.heads
        if found := store.in_model_file(name):
            tensor = replace(store.manifest.tensors[name], offset=found[1].offset)
            self.table = Table(found[0], tensor, rows)
        else:
            self.table = Table(store.file(TENSORS), store.manifest.stored_tensors[name], rows)

    def request(self, step: Step) -> None:
        earlier = step.sequence.last_tokens(self._spec.longest)
        self.table.request(self._spec.rows_of(earlier, step.tokens))

    def collect(self) -> Floats:
        """[tokens, width]"""
        return self.table.collect().reshape(-1, self._spec.width)


class Decoder(Engine):
    def __init__(
        self,
        store: Store,
        ffn: StreamedFfn,
        buffers: Buffers,
        context: int,
        weights: Loaded,
        host: HostDecoder,
    ) -> None:
        self._host = host
        super().__init__(store, ffn, buffers, context)
        assert store.architecture.transformer
        self._shape = store.architecture.transformer
        self._embedding = _Embedding(store, weights)
        self._positions = weights.array("positions") if "positions" in weights else None
        self._ngrams = {
            layer: _NgramEmbeddings(store, layer, self.chunk_size)
            for layer in store.architecture.ngrams
        }

    def _new_states(self) -> MixerStates:
        return self._host.new_states()

    def _forward(self, step: Step, checkpoint: int | None) -> None:
        host, ffn, residual = self._host, self.ffn, self.buffers.residual
        states, position, count = step.sequence.states, step.sequence.position, len(step.tokens)
        for index, token in enumerate(step.tokens):
            residual[index] = self._embedding.row(token) * self._shape.embedding_scale
        if self._positions is not None:
            residual[:count] += self._positions[position : position + count]
        self.buffers.ffn_outputs[:count] = 0  # an interrupted layer leaves its part there
        for table in self._ngrams.values():
            table.request(step)
        host.begin(count)
        # Only what has a state takes the step in two parts, so that no expert is read twice.
        parts = [*filter(None, (range(checkpoint or 0), range(checkpoint or 0, count)))]
        for layer in self._layers:
            ngrams = self._ngrams[layer].collect() if layer in self._ngrams else None
            for rows in parts:
                if ngrams is not None:
                    host.add_ngrams(layer, states, position + rows.start, rows, ngrams)
                host.mix(layer, states, position + rows.start, rows)
                if rows.stop == checkpoint:
                    states.save_checkpoint(layer)
            host.add_mixer(layer, count)
            ffn.run(layer, step)
            host.add_ffn(layer, count)

    def _output(self, index: int) -> Floats:
        return self._host.logits(index)

    def counters(self) -> Counters:
        counters, tables = super().counters(), (one.table for one in self._ngrams.values())
        row_bytes = self._embedding.file.read_bytes + sum(table.read_bytes for table in tables)
        return replace(counters, read_bytes=counters.read_bytes + row_bytes)


class Replay(Engine):
    """FFN layers alone. A token is the index of a recorded input for each layer."""

    def __init__(
        self, store: Store, ffn: StreamedFfn, buffers: Buffers, context: int, weights: Loaded
    ) -> None:
        super().__init__(store, ffn, buffers, context)
        shape = (len(store.architecture.layers), store.architecture.hidden)
        self._inputs = weights.array("inputs").reshape(-1, *shape)
        self._outputs = native.allocate(np.float32, self.chunk_size, *shape)

    def _new_states(self) -> MixerStates:
        return ArrayStates([], self.store.architecture, self.context)

    def _forward(self, step: Step, checkpoint: int | None) -> None:
        buffers, count = self.buffers, len(step.tokens)
        for layer in self._layers:
            buffers.normed[:count] = buffers.ffn_inputs[:count] = self._inputs[step.tokens, layer]
            buffers.ffn_outputs[:count] = 0
            self.ffn.run(layer, step)
            self._outputs[:count, layer] = buffers.ffn_outputs[:count]

    def _output(self, index: int) -> Floats:
        outputs: Floats = self._outputs[index]
        return outputs
