"""Gated DeltaNet: the calls to csrc/mixers/delta_net.c, and the NumPy twin of that file."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.engine.mixers.base import NativeMixer, NumpyMixer, StatefulMixer, Text
from pinfer_tune.engine.native_structs import c_matrix
from pinfer_tune.engine.numpy_blocks import Blocks, sigmoid
from pinfer_tune.hooks.host import ResidentWeights
from pinfer_tune.model.activations import activate
from pinfer_tune.model.delta_net import DeltaNet
from pinfer_tune.model.weight_types import Bytes, Floats
from pinfer_tune.system.native import pointer

_UNIT_LENGTH_EPS = 1e-6
_SIZES = ("key_heads", "value_heads", "key_dim", "value_dim", "taps", "tiled_heads", "sigmoid_gate")
_MATRICES = ("query", "key", "value", "gate", "strength", "decay", "out")
_VECTORS = {
    "convolution": "linear_convolution",
    "rates": "linear_rates",
    "step_biases": "linear_decay_bias",
    "output_norm": "linear_norm",
}


class _RecurrentState(StatefulMixer):
    """The heads' matrices and then the convolution's last inputs. All of it is always in use."""

    def state_in(self, memory: Bytes) -> Floats:
        return memory.view(np.float32)

    def filled(self, state: NDArray[Any], position: int) -> list[NDArray[Any]]:
        return [state]


class NativeDeltaNet(_RecurrentState, NativeMixer):
    def __init__(self, spec: DeltaNet, hidden: int, context: int, max_tokens: int) -> None:
        shape = {name: getattr(spec, name) for name in _SIZES}
        super().__init__(spec.kind, shape | {"hidden": hidden, "max_tokens": max_tokens})

    def _weights(self, weights: ResidentWeights, prefix: str) -> dict[str, Any]:
        matrices = {name: c_matrix(weights.matrix(f"{prefix}linear_{name}")) for name in _MATRICES}
        vectors = {key: pointer(weights.vector(prefix + name)) for key, name in _VECTORS.items()}
        return matrices | vectors


class NumpyDeltaNet(_RecurrentState, NumpyMixer):
    def __init__(self, spec: DeltaNet, hidden: int, context: int, max_tokens: int) -> None:
        self._spec, rows = spec, max_tokens + spec.taps
        self.scratch_bytes = 32 * rows * (spec.channels + hidden) + 2 * spec.state_bytes(context)

    def new_exact_state(self) -> Floats:
        return self.state_in(np.zeros(self._spec.state_bytes(0), np.uint8))

    def _convolve(self, history: Floats, x: Floats, weights: Floats) -> Floats:
        inputs = np.vstack([history, x])
        history[:] = inputs[len(x) :]
        terms = (taps * inputs[age : age + len(x)] for age, taps in enumerate(weights))
        total: Floats = sum(terms, np.zeros_like(x))
        return activate("silu", total)

    def _key_heads(self, x: Floats) -> Floats:
        """[tokens, value_heads, key_dim], each of length 1."""
        spec, ids = self._spec, np.arange(self._spec.value_heads)
        heads: Floats = x.reshape(len(x), spec.key_heads, -1)
        heads = heads / np.sqrt((heads**2).sum(axis=-1, keepdims=True) + _UNIT_LENGTH_EPS)
        group = spec.value_heads // spec.key_heads
        shared: Floats = heads[:, ids % spec.key_heads if spec.tiled_heads else ids // group]
        return shared

    def _scan(self, memories: Floats, x: Floats, strengths: Floats, decays: Floats) -> Floats:
        """[tokens, value_heads, value_dim], from the convolution's result."""
        spec, width = self._spec, self._spec.key_heads * self._spec.key_dim
        queries = self._key_heads(x[:, :width]) * np.float32(spec.key_dim**-0.5)
        keys = self._key_heads(x[:, width : 2 * width])
        values = x[:, 2 * width :].reshape(len(x), spec.value_heads, -1).copy()
        for query, key, value, strength, decay in zip(
            queries, keys, values, strengths, decays, strict=True
        ):
            memories *= decay[:, None, None]
            change = strength[:, None] * (value - (key[:, None] @ memories)[:, 0])
            memories += key[:, :, None] * change[:, None]
            value[:] = (query[:, None] @ memories)[:, 0]
        return values

    def run(self, blocks: Blocks, x: Floats, texts: Sequence[Text]) -> Floats:
        spec, rates = self._spec, blocks.required("linear_rates")
        projected = np.hstack([blocks.multiply(part, x) for part in spec.qkv_rows])
        strengths = sigmoid(blocks.multiply("linear_strength", x))
        decays = np.exp(rates * np.logaddexp(np.float32(0), blocks.linear("linear_decay", x)))
        weights = blocks.required("linear_convolution").reshape(spec.taps, -1)
        outputs = np.empty((len(x), spec.value_heads, spec.value_dim), np.float32)
        for state, _, rows in texts:
            memories, history = np.split(state, [outputs[0].size * spec.key_dim])
            convolved = self._convolve(history.reshape(-1, spec.channels), projected[rows], weights)
            memories = memories.reshape(spec.value_heads, spec.key_dim, -1)
            outputs[rows] = self._scan(memories, convolved, strengths[rows], decays[rows])
        gates = blocks.multiply("linear_gate", x)
        gates = sigmoid(gates) if spec.sigmoid_gate else activate("silu", gates)
        return blocks.multiply(
            "linear_out", gates * blocks.norm("linear_norm", outputs.reshape(len(x), -1))
        )
