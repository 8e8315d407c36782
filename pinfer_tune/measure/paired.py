"""Compares contenders fairly on a machine whose speed drifts: in rounds, in a random order."""

import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import numpy as np

T = TypeVar("T")


@dataclass(frozen=True)
class Ratio:
    """A geometric mean of paired ratios, with its 95% interval."""

    ratio: float
    low: float
    high: float
    pairs: int


def rounds(
    contenders: Sequence[Callable[[], T]],
    *,
    least: int,
    most: int,
    deadline: float = math.inf,
    seed: int = 0,
) -> Iterator[list[T]]:
    """Runs each contender once a round, and yields their results in the order given.

    After `least` rounds, another starts only if it should end by `deadline` (time.monotonic).
    Every second round reverses the one before, so a steady drift favours nobody.
    """
    order, shuffler, started = list(range(len(contenders))), random.Random(seed), time.monotonic()
    for done in range(most):
        now = time.monotonic()
        if done >= least and now + (now - started) / max(done, 1) > deadline:
            return
        if done % 2:
            order.reverse()
        else:
            shuffler.shuffle(order)
        results = {index: contenders[index]() for index in order}
        yield [results[index] for index in range(len(contenders))]


def geometric_mean(values: Sequence[float]) -> float:
    return float(np.exp(np.log(values).mean()))


@lru_cache(maxsize=256)
def student_t(degrees: int, confidence: float = 0.95) -> float:
    """The two-sided critical value. With t = sqrt(n) tan(a), a has density cos(a)^(n - 1)."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    if len(numerators) != len(denominators) or len(numerators) < 2:
        raise ValueError("an interval needs at least two whole pairs")
    logs = np.log(numerators) - np.log(denominators)
    centre, margin = logs.mean(), student_t(len(logs) - 1) * logs.std(ddof=1) / math.sqrt(len(logs))
    return Ratio(math.exp(centre), math.exp(centre - margin), math.exp(centre + margin), len(logs))


def can_show_a_gain(pairs: int, lost: int) -> bool:
    """Whether the interval of so many pairs can lie above 1, when some of them showed no gain.

    At best those were ties, and all the others showed one and the same gain.
    """
    return not lost or (pairs - lost) * (pairs - 1) / lost > student_t(pairs - 1) ** 2
