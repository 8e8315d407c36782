"""The residual in NumPy: what a block reads from it, and how the block's output is added to it.

With several streams, this is the twin of the files in csrc/streams.
"""

import numpy as np

from pinfer_tune.engine.numpy_blocks import Blocks, sigmoid
from pinfer_tune.model.activations import activate
from pinfer_tune.model.ngrams import Ngrams
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.streams import BLOCK_NORMS, LAYER_BLOCKS
from pinfer_tune.model.weight_types import Floats

_SMALLEST_MATCH = 1e-6
_ALL = slice(None)


class Residual:
    """Of some tokens, starting from their embeddings. One stream is kept in that very array."""

    def __init__(self, model: ModelSpec, embeddings: Floats) -> None:
        self._streams, values = model.streams, embeddings[:, None]
        self._values = values.repeat(model.streams.count, axis=1) if model.streams else values
        self._strengths = np.ones((*self._values.shape[:2], 1), np.float32)

    def _norm(self, blocks: Blocks, name: str, streams: Floats) -> Floats:
        """[tokens, streams, hidden], where each stream has its own weights."""
        return blocks.normalise(streams) * blocks.required(name).reshape(streams.shape[1:])

    def read(self, blocks: Blocks, block: str, rows: slice = _ALL) -> Floats:
        """[tokens, hidden]: the block's input, before the weights of its norm."""
        if not self._streams:
            return blocks.normalise(self._values[rows, 0])
        count, prefix = np.float32(self._streams.count), f"{block}_streams_"
        weighted = self._norm(blocks, f"{prefix}norm", self._values[rows])
        flat = weighted.reshape(len(weighted), -1)
        if block in LAYER_BLOCKS:
            strengths = 2 * sigmoid(blocks.multiply(f"{prefix}strength", flat) / count)
            self._strengths[rows, :, 0] = strengths
        reduced = activate("silu", blocks.multiply(f"{prefix}down", flat) / count)
        weighted *= sigmoid(blocks.multiply(f"{prefix}up", reduced)).reshape(weighted.shape)
        blend: Floats = weighted.mean(axis=1)
        return blend / blocks.required(BLOCK_NORMS[block])

    def add(self, blocks: Blocks, block: str, output: Floats) -> None:
        """The output of the `attention` or `ffn` block, which was the last to read."""
        self._values += self._strengths * blocks.residual_part(block, output)[:, None]

    def end_layer(self, blocks: Blocks, routed: Floats, shared: Floats) -> None:
        """Adds the FFN's outputs."""
        shared = blocks.norm("shared_output_norm", shared)
        self.add(blocks, "ffn", shared + blocks.norm("routed_output_norm", routed))
        if (scale := blocks.vector("layer_scale")) is not None:
            self._values *= scale

    def add_ngrams(
        self, blocks: Blocks, spec: Ngrams, embeddings: Floats, history: Floats, rows: slice
    ) -> None:
        """`embeddings` are those of all the tokens. `history` has the convolution's last inputs."""
        streams, x = self._values[rows], embeddings[rows]
        keys = blocks.multiply("ngram_key", x).reshape(streams.shape)
        keys = self._norm(blocks, "ngram_key_norm", keys)
        matches = (keys * self._norm(blocks, "ngram_query_norm", streams)).sum(axis=2)
        sizes = np.maximum(np.abs(matches) * streams.shape[2] ** -0.5, _SMALLEST_MATCH)
        gates = sigmoid(np.sign(matches) * np.sqrt(sizes))
        gated = gates[:, :, None] * blocks.multiply("ngram_value", x)[:, None]

        history = history.reshape(-1, *streams.shape[1:])
        inputs = np.vstack([history[1:], self._norm(blocks, "ngram_convolution_norm", gated)])
        history[:] = inputs[-len(history) :]
        taps = blocks.required("ngram_convolution").reshape(spec.taps, *streams.shape[1:])
        terms = (tap * inputs[age * spec.longest :][: len(x)] for age, tap in enumerate(taps))
        streams += gated + activate("silu", sum(terms, np.zeros_like(gated)))
