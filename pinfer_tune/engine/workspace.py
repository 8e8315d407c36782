"""The loop over layers with its working memory, for a whole model and for a replay."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from pinfer_tune.engine.embeddings import Embedding, NgramEmbeddings, TableFile
from pinfer_tune.engine.ffn import StreamedFfn
from pinfer_tune.engine.mixers.states import ArrayStates
from pinfer_tune.engine.sequence import Step
from pinfer_tune.hooks.host import Buffers, HostDecoder, MixerStates, Segment
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Loaded, Store
from pinfer_tune.system import native
from pinfer_tune.system.units import round_up

_BATCH_TOKENS: int = native.lib.PT_BATCH_TOKENS
HEAD_TOKENS: int = native.lib.PT_HEAD_TOKENS  # whose logits are computed together


def mixer_tokens(max_tokens: int) -> int:
    """A mixer's weights are in memory, so it gains nothing from taking a long chunk at once."""
    return min(max_tokens, _BATCH_TOKENS)


@dataclass(frozen=True)
class Parts:
    """What every workspace is made of."""

    store: Store
    weights: Loaded
    ffn: StreamedFfn
    buffers: Buffers


class Workspace(ABC):
    """Takes steps of up to `max_tokens` through the layers."""

    def __init__(self, parts: Parts) -> None:
        self.ffn, self._buffers = parts.ffn, parts.buffers
        self.max_tokens = len(parts.buffers.residual)
        self._model = parts.store.architecture
        self._layers = range(len(self._model.layers))

    @abstractmethod
    def new_states(self) -> MixerStates: ...

    def lending_device_memory(self, state_bytes: int) -> AbstractContextManager[None]:
        """While the states on a device are resized, to so many bytes in all."""
        return nullcontext()

    def resize_states(self, resize: Callable[[], None]) -> None:
        resize()

    @abstractmethod
    def forward(self, step: Step, before_layer: Callable[[], None]) -> None: ...

    @abstractmethod
    def output(self, index: int) -> Floats: ...

    def logits(self, rows: range, out: Floats) -> None:
        """As HostDecoder.logits."""
        raise TypeError("a replay has no head")

    @property
    def table_bytes(self) -> int:
        """Read so far from tables of n-grams."""
        return 0


@dataclass
class Batch:
    """What a mixer takes together, and the states that then save a checkpoint."""

    segments: list[Segment] = field(default_factory=list)
    saving: list[Any] = field(default_factory=list)


def batches_of(step: Step) -> list[Batch]:
    batches, row, first_row = [Batch()], 0, 0
    for sequence, tokens in step.parts.items():
        checkpoint = sequence.tokens_before_checkpoint(len(tokens))
        ends = sorted({*range(0, len(tokens), _BATCH_TOKENS), checkpoint, len(tokens)})
        for start, stop in pairwise(ends):
            if start or row + stop - first_row > _BATCH_TOKENS:
                batches.append(Batch())
                first_row = row + start
            rows = range(row + start, row + stop)
            batches[-1].segments.append(Segment(sequence.states, sequence.position + start, rows))
            if stop == checkpoint:
                batches[-1].saving.append(sequence.states)
        row += len(tokens)
    return batches


class ModelWorkspace(Workspace):
    """Starts from tokens, and ends in logits."""

    def __init__(self, parts: Parts, embedding: Embedding) -> None:
        super().__init__(parts)
        assert self._model.transformer
        self._embedding, self._vocab = embedding, self._model.transformer.vocab
        self._logits = native.allocate(np.float32, 1, round_up(self._vocab, PANEL))

    def _embed(self, step: Step) -> int:
        """Returns the number of rows."""
        count = 0
        for sequence, tokens in step.parts.items():
            rows = self._buffers.residual[count : count + len(tokens)]
            self._embedding.fill(rows, tokens, sequence.position)
            count += len(tokens)
        self._buffers.ffn_outputs[:count] = 0  # an interrupted layer leaves its part there
        return count

    def output(self, index: int) -> Floats:
        self.logits(range(index, index + 1), self._logits)
        return self._logits[0, : self._vocab]

    def logits(self, rows: range, out: Floats) -> None:
        if len(rows) > HEAD_TOKENS or out.shape != (len(rows), self._logits.shape[1]):
            raise ValueError("the logits do not fit their array")
        self._fill_logits(rows, out)

    @abstractmethod
    def _fill_logits(self, rows: range, out: Floats) -> None: ...


class Decoder(ModelWorkspace):
    def __init__(
        self, parts: Parts, host: HostDecoder, embedding: Embedding, tables: Mapping[int, TableFile]
    ) -> None:
        super().__init__(parts, embedding)
        self._host = host
        self._ngrams = {
            layer: NgramEmbeddings(spec, tables[layer], self.max_tokens)
            for layer, spec in self._model.ngrams.items()
        }

    def new_states(self) -> MixerStates:
        return self._host.new_states()

    def forward(self, step: Step, before_layer: Callable[[], None]) -> None:
        host, ffn, count = self._host, self.ffn, self._embed(step)
        for table in self._ngrams.values():
            table.request(step)
        host.begin(count)
        # Only what has a state takes the step in parts, so that no expert is read twice.
        batches = batches_of(step)
        for layer in self._layers:
            before_layer()
            ngrams = self._ngrams[layer].collect() if layer in self._ngrams else None
            for batch in batches:
                if ngrams is not None:
                    for segment in batch.segments:
                        host.add_ngrams(layer, segment, ngrams)
                host.mix(layer, batch.segments)
                for states in batch.saving:
                    states.save_checkpoint(layer)
            host.add_mixer(layer, count)
            ffn.run(layer, step)
            host.add_ffn(layer, count)

    def _fill_logits(self, rows: range, out: Floats) -> None:
        self._host.logits(rows, out)

    @property
    def table_bytes(self) -> int:
        return sum(one.table.read_bytes for one in self._ngrams.values())


class Replay(Workspace):
    """FFN layers alone. A token is the index of a recorded input for each layer."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        shape = (len(self._layers), self._model.hidden)
        self._inputs = parts.weights.array("inputs").reshape(-1, *shape)
        self._outputs = native.allocate(np.float32, self.max_tokens, *shape)

    def new_states(self) -> MixerStates:
        return ArrayStates([], self._model, 0)

    def forward(self, step: Step, before_layer: Callable[[], None]) -> None:
        buffers, count = self._buffers, len(step.tokens)
        for layer in self._layers:
            before_layer()
            buffers.normed[:count] = buffers.ffn_inputs[:count] = self._inputs[step.tokens, layer]
            buffers.ffn_outputs[:count] = 0
            self.ffn.run(layer, step)
            self._outputs[:count, layer] = buffers.ffn_outputs[:count]

    def output(self, index: int) -> Floats:
        outputs: Floats = self._outputs[index]
        return outputs
