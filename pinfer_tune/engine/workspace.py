"""The loop over layers with its working memory, for a whole model and for a replay."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from pinfer_tune.engine.embeddings import Embedding, NgramEmbeddings, TableFile
from pinfer_tune.engine.ffn import StreamedFfn
from pinfer_tune.engine.mixers.states import ArrayStates
from pinfer_tune.engine.sequence import Step
from pinfer_tune.hooks.host import Buffers, HostDecoder, MixerStates
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Loaded, Store
from pinfer_tune.system import native

_BATCH_TOKENS: int = native.lib.PT_BATCH_TOKENS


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

    @abstractmethod
    def forward(self, step: Step, checkpoint: int | None, before_layer: Callable[[], None]) -> None:
        """The sequence's checkpoint is to be saved after that many of the tokens."""

    @abstractmethod
    def output(self, index: int) -> Floats: ...

    @property
    def table_bytes(self) -> int:
        """Read so far from tables of n-grams."""
        return 0


def _batches(tokens: int, checkpoint: int | None) -> list[range]:
    """The rows that a mixer takes together. One of them ends at any checkpoint."""
    ends = sorted({*range(0, tokens, _BATCH_TOKENS), checkpoint or 0, tokens})
    return [*map(range, ends, ends[1:])]


class Decoder(Workspace):
    def __init__(
        self, parts: Parts, host: HostDecoder, embedding: Embedding, tables: Mapping[int, TableFile]
    ) -> None:
        super().__init__(parts)
        self._host, self._embedding = host, embedding
        self._ngrams = {
            layer: NgramEmbeddings(spec, tables[layer], self.max_tokens)
            for layer, spec in self._model.ngrams.items()
        }

    def new_states(self) -> MixerStates:
        return self._host.new_states()

    def forward(self, step: Step, checkpoint: int | None, before_layer: Callable[[], None]) -> None:
        host, ffn = self._host, self.ffn
        states, position, count = step.sequence.states, step.sequence.position, len(step.tokens)
        self._embedding.fill(self._buffers.residual[:count], step.tokens, position)
        self._buffers.ffn_outputs[:count] = 0  # an interrupted layer leaves its part there
        for table in self._ngrams.values():
            table.request(step)
        host.begin(count)
        # Only what has a state takes the step in parts, so that no expert is read twice.
        batches = _batches(count, checkpoint)
        for layer in self._layers:
            before_layer()
            ngrams = self._ngrams[layer].collect() if layer in self._ngrams else None
            for rows in batches:
                if ngrams is not None:
                    host.add_ngrams(layer, states, position + rows.start, rows, ngrams)
                host.mix(layer, states, position + rows.start, rows)
                if rows.stop == checkpoint:
                    states.save_checkpoint(layer)
            host.add_mixer(layer, count)
            ffn.run(layer, step)
            host.add_ffn(layer, count)

    def output(self, index: int) -> Floats:
        return self._host.logits(index)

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

    def forward(self, step: Step, checkpoint: int | None, before_layer: Callable[[], None]) -> None:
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
