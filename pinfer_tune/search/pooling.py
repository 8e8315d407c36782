"""Judges each noisy trial with the help of the trials of similar configs.

It is a Gaussian process, whose reach and noise are those that best predict a trial from the rest.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pinfer_tune.search.outcomes import C

_REACHES, _NOISES = (0.3, 0.6, 1.2), (0.05, 0.3, 1, 3)  # a knob's range is 1, and so is the signal
_LEAST_CONFIGS = 8
_FAR_BEHIND = 0.2  # a log value further below the median says no more about its neighbours


def _squared_distances(values: Sequence[Any]) -> NDArray[np.float64]:
    """Between the values of one knob: numbers by their order, and others by whether they differ."""
    if not all(isinstance(value, int | float) for value in values):
        return np.array([[a != b for a in values] for b in values], np.float64)
    levels, ranks = np.unique(values, return_inverse=True)
    places = ranks / max(len(levels) - 1, 1)
    squares: NDArray[np.float64] = np.subtract.outer(places, places) ** 2
    return squares


def pooled(logs: Mapping[C, float]) -> dict[C, float]:
    """A better estimate of each config's log value."""
    if len(logs) < _LEAST_CONFIGS:
        return dict(logs)
    knobs = [params.model_dump() for params in logs]
    distances = np.sum([_squared_distances([k[name] for k in knobs]) for name in knobs[0]], axis=0)
    found = np.array(list(logs.values()))
    usual = np.median(found)
    seen = np.maximum(found - usual, -_FAR_BEHIND)

    def fit(reach: float, noise: float) -> tuple[float, NDArray[np.float64]]:
        """The error of predicting each trial from the others, and the estimates from all."""
        inverse = np.linalg.inv(np.exp(-distances / (2 * reach**2)) + noise * np.eye(len(seen)))
        weights = inverse @ seen
        return float(np.sum((weights / inverse.diagonal()) ** 2)), seen - noise * weights

    _, estimates = min((fit(*one) for one in product(_REACHES, _NOISES)), key=lambda one: one[0])
    estimates = np.where(found - usual < -_FAR_BEHIND, found, usual + estimates)
    return dict(zip(logs, estimates.tolist(), strict=True))
