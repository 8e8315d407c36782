"""Predictors in PowerInfer's form: fc2(relu(fc1(x))), where x is the residual before the norm.

A gate sees x / r, where r is the size of x. Scaled by r, which keeps its sign, it is linear in x
but for a bias times r. So fc1 holds some directions z and their negatives, and after the ReLU:

    relu(z) - relu(-z) = z      gives a low-rank estimate of the linear part
    relu(z) + relu(-z) = |z|    gives, in a weighted mean, an estimate of r

The second stands in for the biases that the form lacks, and carries the layer's threshold.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.selectors import LowRank

from pinfer_tune.model.weight_types import BLOCK, Floats, Precision, dequantise, pad, quantise

_CERTAIN = 1000  # a logit that no useful LLAMA_SPARSE_PRED_THRESHOLD reaches
_LEAST_ERROR = 0.01  # of the gates' RMS, so that a perfect estimate still fits f16
_F16_MAX = 65504
_TINY = np.float32(1e-12)


@dataclass(frozen=True)
class Predictor:
    """A neuron's score is its estimated gate, in units of that estimate's error."""

    directions: Floats  # [rank, hidden]
    estimates: Floats  # [neurons, rank]
    biases: Floats  # [neurons]
    sizes: Floats  # [rank]: the weights of |z|, whose sum is about 1 for a usual token

    @classmethod
    def fit(cls, gate: Floats, biases: Floats, normalised: Floats, residuals: Floats) -> Self:
        """Before their ReLU, the gates are `normalised @ gate.T + biases`."""
        first, second = LowRank().fit(gate, normalised)
        lengths = np.linalg.norm(first, axis=1) + _TINY
        first, second = first / lengths[:, None], second * lengths
        gates, z = normalised @ gate.T, normalised @ first.T
        misses = gates - z @ second.T
        errors = misses.std(axis=0) + _LEAST_ERROR * np.sqrt((gates * gates).mean()) + _TINY
        # The steadier a direction's magnitude, the more it says about the token's size.
        means = np.abs(z).mean(axis=0)
        sizes = means / (np.abs(z).var(axis=0) + (_LEAST_ERROR * means.mean()) ** 2 + _TINY)
        sizes /= sizes @ means + _TINY
        # The usual size is divided out half in each matrix, which keeps both well inside f16.
        scale = (np.median(np.abs(residuals @ first.T) @ sizes) + _TINY) ** np.float32(-0.5)
        return cls(
            pad(first * scale, BLOCK),
            pad(second / errors[:, None] * scale, 1, BLOCK),
            (biases + misses.mean(axis=0)) / errors,
            pad(sizes * scale, BLOCK),
        )

    @classmethod
    def keeping_all(cls, hidden: int) -> Self:
        """PowerInfer needs a predictor in every layer. This one costs next to nothing."""
        return cls(
            np.eye(BLOCK, hidden, dtype=np.float32),
            np.zeros((1, BLOCK), np.float32),
            np.full(1, _CERTAIN, np.float32),
            np.ones(BLOCK, np.float32),
        )

    def scores(self, residuals: Floats) -> Floats:
        z = residuals @ self.directions.T
        sizes = np.abs(z) @ self.sizes + _TINY
        scores: Floats = z @ self.estimates.T / sizes[:, None] + self.biases
        return scores

    def matrices(self, cut: float, neurons: int, width: int) -> tuple[Floats, Floats]:
        """fc1 and fc2. A logit reaches 0 where the score reaches `cut`, and never in padding."""
        constant = np.outer(self.biases - np.float32(cut), self.sizes)
        fc2 = np.empty((width, 2 * len(self.sizes)), np.float32)
        fc2[:neurons] = np.hstack([constant + self.estimates, constant - self.estimates])
        fc2[neurons:] = np.tile(-_CERTAIN * self.sizes, 2)
        return np.vstack([self.directions, -self.directions]), fc2.clip(-_F16_MAX, _F16_MAX)


def _product(matrix: Floats, x: Floats, precision: Precision) -> Floats:
    """PowerInfer rounds the inputs too, to the matrix's type."""
    matrix, x = (dequantise(quantise(part, precision), precision) for part in (matrix, x))
    return x @ matrix.T


def kept(fc1: Floats, fc2: Floats, precision: Precision, residuals: Floats) -> NDArray[np.bool_]:
    """[tokens, width]: the neurons that PowerInfer computes."""
    hidden = np.maximum(_product(fc1, residuals, precision), 0)
    return np.greater_equal(_product(fc2, hidden, precision), 0)
