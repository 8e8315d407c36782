"""Points of a search space, for use without an Optuna trial."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

Coordinates = dict[str, Any]

MEMORY_SHARE = "memory_share"  # 0 is the least budget that works, and 1 the most that is of use


class Chooser(Protocol):
    """The part of an Optuna trial that a space uses."""

    def suggest_int(self, name: str, low: int, high: int, *, log: bool = False) -> int: ...

    def suggest_float(self, name: str, low: float, high: float, *, log: bool = False) -> float: ...

    def suggest_categorical(self, name: str, choices: Sequence[str]) -> Any: ...


class Point:
    """Chooses the given coordinates, kept in range, and any others at random."""

    def __init__(self, given: Mapping[str, Any], generator: random.Random | None = None) -> None:
        self._given, self._random = given, generator or random.Random(0)
        self.chosen: Coordinates = {}

    def _number(
        self, name: str, low: float, high: float, log: bool, kind: Callable[[float], Any]
    ) -> Any:
        value = self._given.get(name)
        if value is None:
            share = self._random.random()
            value = low * (high / low) ** share if log else low + share * (high - low)
        self.chosen[name] = kind(min(max(value, low), high))
        return self.chosen[name]

    def suggest_int(self, name: str, low: int, high: int, *, log: bool = False) -> int:
        return int(self._number(name, low, high + 0.999, log, math.floor))

    def suggest_float(self, name: str, low: float, high: float, *, log: bool = False) -> float:
        return float(self._number(name, low, high, log, float))

    def suggest_categorical(self, name: str, choices: Sequence[str]) -> str:
        value = self._given.get(name)
        self.chosen[name] = value if value in choices else self._random.choice(choices)
        return str(self.chosen[name])
