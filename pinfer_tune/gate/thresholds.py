"""How much worse each figure may get, and how long to spend finding out."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import parse_number

DEFAULT_THRESHOLD, DEFAULT_TIME_S = 0.05, 60
OFF = "off"


def parse_percentage(text: str) -> float:
    """The sign is needed, since 0.5 could be half of one percent, or half."""
    number, sign, rest = text.replace("\uff05", "%").partition("%")
    if rest.strip() or not (sign or number.strip() == "0"):
        raise InputError(f"{text!r} is not a percentage; write it like 5%")
    return parse_number(number) / 100


def parse_thresholds(settings: Iterable[str]) -> tuple[float, dict[str, float | None]]:
    """From `5%`, `NAME=10%` and `NAME=off`: the usual threshold, and the named ones."""
    usual, named = DEFAULT_THRESHOLD, dict[str, float | None]()
    for setting in settings:
        name, _, value = (part.strip() for part in setting.rpartition("="))
        if not name:
            usual = parse_percentage(value)
        else:
            named.pop(name, None)
            named[name] = None if value.lower() == OFF else parse_percentage(value)
    return usual, named


def _matches(pattern: str, benchmark: str) -> bool:
    """Only * is special, since pytest's names hold brackets. A test's file may be left out."""
    wanted = ".*".join(map(re.escape, pattern.split("*")))
    return bool(re.fullmatch(rf"(?:.*::)?{wanted}(?:\[.*\])?", benchmark, re.DOTALL))


def _names_metric(key: str, benchmark: str, metric: str) -> bool:
    pattern = key.removesuffix(f":{metric}")
    return key == metric or (pattern != key and _matches(pattern, benchmark))


@dataclass(frozen=True)
class Thresholds:
    """None leaves a figure out. Of the named ones that apply, the last counts."""

    usual: float = DEFAULT_THRESHOLD
    named: Mapping[str, float | None] = field(default_factory=dict)
    timings: bool = True

    def __post_init__(self) -> None:
        for value in (self.usual, *self.named.values()):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"a threshold must be 0 or more, not {value:.1%}")

    def of_timing(self, benchmark: str, metric: str) -> float | None:
        found: float | None = self.usual
        for key, value in self.named.items():
            if _matches(key, benchmark) or _names_metric(key, benchmark, metric):
                found = value
        return found if self.timings else None

    def of_exact(self, benchmark: str, metric: str) -> float | None:
        """For a counter or a budget. It gets slack only where the metric is named."""
        level: float | None = 0
        off = False
        for key, value in self.named.items():
            if _names_metric(key, benchmark, metric):
                level, off = value, False
            elif _matches(key, benchmark):
                off = value is None
        return None if off else level

    def unused(self, figures: Iterable[tuple[str, str]]) -> list[str]:
        """The names that fit no benchmark and metric."""
        known = list(figures)
        return [
            key
            for key in self.named
            if not any(_matches(key, name) or _names_metric(key, name, of) for name, of in known)
        ]
