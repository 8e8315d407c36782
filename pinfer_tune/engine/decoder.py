"""The loop over layers, for a whole model and for a replay."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from pinfer_tune.engine.ffn import StreamedFfn
from pinfer_tune.engine.host import Buffers, DecoderOps
from pinfer_tune.engine.residency import Counters
from pinfer_tune.model.blocks import PANEL, panel_bytes, unpack_panels
from pinfer_tune.model.weight_types import Floats, Quant
from pinfer_tune.store.store import TENSORS, Loaded, Store
from pinfer_tune.system import native
from pinfer_tune.system.errors import DamagedStoreError, InputError


class Engine(ABC):
    """Takes tokens, and gives an output for each."""

    def __init__(self, store: Store, ffn: StreamedFfn, buffers: Buffers, context: int) -> None:
        self.store = store
        self.ffn = ffn
        self.buffers = buffers
        self.context = context
        self.chunk_size = len(buffers.state)
        self.position = 0  # set it to 0 to start a new text
        self._layers = range(store.architecture.layers)
        self._last_chunk = 0

    def feed(self, tokens: Sequence[int]) -> None:
        """Appends tokens to the text, a chunk at a time."""
        if self.position + len(tokens) > self.context:
            raise InputError(
                f"{self.position + len(tokens)} tokens do not fit the context of {self.context}"
            )
        for start in range(0, len(tokens), self.chunk_size):
            chunk = tokens[start : start + self.chunk_size]
            self.ffn.selector.begin(self.position)
            try:
                self._forward(chunk)
            except DamagedStoreError as damage:
                self.ffn.residency.recover(damage)
                self._forward(chunk)
            self.position += len(chunk)
            self._last_chunk = len(chunk)

    def read(self, tokens: Sequence[int], step: int) -> Iterator[int]:
        """Feeds a new text, yielding each step's size. A full context starts afresh."""
        done = 0
        while done < len(tokens):
            self.position = done % self.context
            chunk = tokens[done : done + min(step, self.context - self.position)]
            self.feed(chunk)
            done += len(chunk)
            yield len(chunk)

    def output(self, index: int = -1) -> Floats:
        """For a token of the last chunk: the logits, or a replay's [layers, hidden] FFN outputs.

        The next call may overwrite it.
        """
        return self._output(range(self._last_chunk)[index])

    def counters(self) -> Counters:
        return self.ffn.residency.counters()

    @abstractmethod
    def _forward(self, tokens: Sequence[int]) -> None: ...

    @abstractmethod
    def _output(self, index: int) -> Floats: ...


class _Embedding:
    """A tied embedding is the head. An untied one stays on disk, since a token needs one row."""

    def __init__(self, store: Store, weights: Loaded) -> None:
        self._head = weights.matrix("head")
        self._stored = store.manifest.tensors.get("embedding")
        self._quant = cast(Quant, self._stored.kind) if self._stored else self._head.quant
        self._panel_bytes = panel_bytes(self._quant, self._head.cols)
        self._pages = native.allocate(np.uint8, self._panel_bytes + 2 * native.PAGE)
        self.file = store.file(TENSORS)

    def row(self, token: int) -> Floats:
        if not 0 <= token < self._head.rows:
            raise InputError(f"token {token} is outside the vocabulary of {self._head.rows}")
        offset = token // PANEL * self._panel_bytes
        if self._stored:
            panel = self.file.read(self._stored.offset + offset, self._panel_bytes, self._pages)
        else:
            panel = self._head.data[offset : offset + self._panel_bytes]
        row: Floats = unpack_panels(panel, self._quant, self._head.cols)[token % PANEL]
        return row


class Decoder(Engine):
    def __init__(
        self,
        store: Store,
        ffn: StreamedFfn,
        buffers: Buffers,
        context: int,
        weights: Loaded,
        ops: DecoderOps,
    ) -> None:
        super().__init__(store, ffn, buffers, context)
        assert store.architecture.transformer
        self._shape = store.architecture.transformer
        self._embedding = _Embedding(store, weights)
        self._positions = weights.array("positions") if "positions" in weights else None
        self.ops = ops

    def _forward(self, tokens: Sequence[int]) -> None:
        ops, ffn, position, count = self.ops, self.ffn, self.position, len(tokens)
        for index, token in enumerate(tokens):
            self.buffers.state[index] = self._embedding.row(token) * self._shape.embedding_scale
        if self._positions is not None:
            self.buffers.state[:count] += self._positions[position : position + count]
        self.buffers.ffn_outputs[:count] = 0  # an interrupted layer leaves its part there
        for layer in self._layers:
            ops.attend(layer, position, count)
            ffn.run(layer, count)
            ops.merge(count)

    def _output(self, index: int) -> Floats:
        return self.ops.logits(index)

    def counters(self) -> Counters:
        counters = super().counters()
        return replace(counters, read_bytes=counters.read_bytes + self._embedding.file.read_bytes)


class Replay(Engine):
    """FFN layers alone. A token is the index of a recorded input for each layer."""

    def __init__(
        self, store: Store, ffn: StreamedFfn, buffers: Buffers, context: int, weights: Loaded
    ) -> None:
        super().__init__(store, ffn, buffers, context)
        shape = (store.architecture.layers, store.architecture.hidden)
        self._inputs = weights.array("inputs").reshape(-1, *shape)
        self._outputs = native.allocate(np.float32, self.chunk_size, *shape)

    def _forward(self, tokens: Sequence[int]) -> None:
        buffers, count = self.buffers, len(tokens)
        for layer in self._layers:
            buffers.normed[:count] = buffers.ffn_inputs[:count] = self._inputs[list(tokens), layer]
            buffers.ffn_outputs[:count] = 0
            self.ffn.run(layer, count)
            self._outputs[:count, layer] = buffers.ffn_outputs[:count]

    def _output(self, index: int) -> Floats:
        outputs: Floats = self._outputs[index]
        return outputs
