"""A layer's arithmetic in NumPy, for the reference host and for running the user's own file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.model.activations import activate
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Floats


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(np.float32(0), -x))


def unit_rms(x: Floats, eps: float) -> Floats:
    rms: Floats = np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    return x / rms


def rotate(
    a: Floats, b: Floats, positions: NDArray[np.intp], frequencies: Sequence[float], scale: float
) -> None:
    """RoPE, in place, on the two members of each pair: [tokens, heads, pairs]."""
    angles = positions.astype(np.float32)[:, None, None] * np.array(frequencies, np.float32)
    cos, sin = np.cos(angles) * np.float32(scale), np.sin(angles) * np.float32(scale)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


@dataclass(frozen=True)
class Blocks:
    """The weights of one layer, or of the model's ends, and what is computed with them."""

    model: ModelSpec
    # [tokens, cols] by the matrix of that name, or by some rows of it that start a panel.
    multiply_rows: Callable[[str, range | None, Floats], Floats]
    vector: Callable[[str], Floats | None]  # None where the model has no such norm or bias

    def multiply(self, name: str, x: Floats) -> Floats:
        return self.multiply_rows(name, None, x)

    def required(self, name: str) -> Floats:
        vector = self.vector(name)
        assert vector is not None
        return vector

    def biased(self, name: str, x: Floats) -> Floats:
        bias = self.vector(f"{name}_bias")
        return x if bias is None else x + bias

    def linear(self, name: str, x: Floats) -> Floats:
        return self.biased(name, self.multiply(name, x))

    def normalise(self, x: Floats) -> Floats:
        assert self.model.transformer
        if self.model.transformer.layer_norm:
            x = x - x.mean(axis=-1, keepdims=True)
        return unit_rms(x, self.model.transformer.norm_eps)

    def norm(self, name: str, x: Floats) -> Floats:
        """Of each run of values as long as the norm's weights. Without any, x stays as it is."""
        if (weights := self.vector(name)) is None:
            return x
        normed = self.normalise(x.reshape(-1, len(weights))) * weights
        return self.biased(name, normed).reshape(x.shape)

    def weigh(self, name: str, normed: Floats) -> Floats:
        """The rest of a norm, after `normalise`."""
        weights = self.vector(name)
        return normed if weights is None else self.biased(name, normed * weights)

    def residual_part(self, block: str, output: Floats) -> Floats:
        """What the output of the `attention` or `ffn` block adds to the residual stream."""
        assert self.model.transformer
        scale = np.float32(self.model.transformer.residual_scale)
        return scale * self.norm(f"{block}_output_norm", output)

    def shared_expert(self, normed: Floats) -> Floats:
        x = self.weigh("ffn_norm" if self.vector("shared_norm") is None else "shared_norm", normed)
        gates = activate(self.model.activation, self.multiply("shared_gate", x))
        output = self.multiply("shared_down", gates * self.multiply("shared_up", x))
        if (output_gate := self.vector("shared_output_gate")) is not None:
            output *= sigmoid(x @ output_gate)[:, None]
        return output

    def finish_logits(self, products: Floats) -> Floats:
        """From the head's result."""
        shape = self.model.transformer
        assert shape
        logits, cap = products * np.float32(shape.logit_scale), np.float32(shape.logit_cap)
        return cap * np.tanh(logits / cap) if cap else logits
