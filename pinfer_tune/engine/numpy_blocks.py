"""A layer's arithmetic in NumPy, for the reference host and for running the user's own file."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pinfer_tune.model.activations import activate
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Floats


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def expert_weights(logits: Floats, top_k: int, *, renormalise: bool) -> Floats:
    """[tokens, experts], from a router's logits: 0 for an expert that a token does not use."""
    unchosen = np.argsort(-logits, axis=1, kind="stable")[:, top_k:]
    np.put_along_axis(weights := softmax(logits), unchosen, 0, axis=1)
    return weights / weights.sum(axis=1, keepdims=True) if renormalise else weights


@dataclass(frozen=True)
class Blocks:
    """The weights of one layer, or of the model's ends, and what is computed with them."""

    model: ModelSpec
    multiply: Callable[[str, Floats], Floats]  # [tokens, cols] by the matrix of that name
    vector: Callable[[str], Floats | None]  # None where the model has no such norm or bias

    def biased(self, name: str, x: Floats) -> Floats:
        bias = self.vector(f"{name}_bias")
        return x if bias is None else x + bias

    def linear(self, name: str, x: Floats) -> Floats:
        return self.biased(name, self.multiply(name, x))

    def normalise(self, x: Floats) -> Floats:
        assert self.model.transformer
        if self.model.transformer.layer_norm:
            x = x - x.mean(axis=-1, keepdims=True)
        rms: Floats = np.sqrt(
            (x * x).mean(axis=-1, keepdims=True) + self.model.transformer.norm_eps
        )
        return x / rms

    def norm(self, name: str, x: Floats) -> Floats:
        """Of each run of values as long as the norm's weights. Without any, x stays as it is."""
        if (weights := self.vector(name)) is None:
            return x
        normed = self.normalise(x.reshape(-1, len(weights))) * weights
        return self.biased(name, normed).reshape(x.shape)

    def residual_part(self, block: str, output: Floats) -> Floats:
        """What the output of the `attention` or `ffn` block adds to the residual stream."""
        assert self.model.transformer
        scale = np.float32(self.model.transformer.residual_scale)
        return scale * self.norm(f"{block}_output_norm", output)

    def shared_expert(self, x: Floats) -> Floats:
        gates = activate(self.model.activation, self.multiply("shared_gate", x))
        output = self.multiply("shared_down", gates * self.multiply("shared_up", x))
        if (output_gate := self.vector("shared_output_gate")) is not None:
            output *= (1 + np.tanh(x @ output_gate / 2))[:, None] / 2  # a sigmoid
        return output
