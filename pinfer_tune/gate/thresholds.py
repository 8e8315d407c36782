"""How much worse each metric may get, as `--threshold` sets it."""

import math
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.units import parse_number

DEFAULT_THRESHOLD, DEFAULT_TIME_S = 0.05, 60


def parse_percentage(text: str) -> float:
    """The % sign is required, since 0.5 could mean either 0.5% or 50%."""
    number, sign, rest = text.replace("\uff05", "%").partition("%")
    if rest.strip() or not (sign or number.strip() == "0"):
        raise InputError(f"{text!r} is not a percentage; write it like 5%")
    return parse_number(number) / 100


def parse_thresholds(settings: Iterable[str]) -> tuple[float, dict[str, float | None]]:
    """From `5%`, `NAME=10%` and `NAME=off`: the default threshold, and the named ones."""
    default, named = DEFAULT_THRESHOLD, dict[str, float | None]()
    for setting in settings:
        name, _, value = (part.strip() for part in setting.rpartition("="))
        if not name:
            default = parse_percentage(value)
        else:
            named.pop(name, None)
            named[name] = None if value.lower() == "off" else parse_percentage(value)
    return default, named


def _matches_benchmark(pattern: str, benchmark: str) -> bool:
    """Only * is special, since pytest's names hold brackets. A test's file may be left out."""
    wanted = ".*".join(map(re.escape, pattern.split("*")))
    return bool(re.fullmatch(rf"(?:.*::)?{wanted}(?:\[.*\])?", benchmark, re.DOTALL))


def _matches_metric(key: str, benchmark: str, metric: str) -> bool:
    pattern = key.removesuffix(f":{metric}")
    return key == metric or (pattern != key and _matches_benchmark(pattern, benchmark))


def _matches(key: str, benchmark: str, metric: str) -> bool:
    return _matches_benchmark(key, benchmark) or _matches_metric(key, benchmark, metric)


@dataclass(frozen=True)
class Thresholds:
    """A named threshold of None turns a check off. If several names match, the last wins."""

    default: float = DEFAULT_THRESHOLD
    named: Mapping[str, float | None] = field(default_factory=dict)
    timings: bool = True

    def __post_init__(self) -> None:
        for value in (self.default, *self.named.values()):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"a threshold must be 0 or more, not {value:.1%}")

    def for_timing(self, benchmark: str, metric: str) -> float | None:
        named = [value for key, value in self.named.items() if _matches(key, benchmark, metric)]
        return [self.default, *named][-1] if self.timings else None

    def for_exact(self, benchmark: str, metric: str) -> float | None:
        """For a counter or a budget: 0, unless a threshold names the metric itself."""
        level: float | None = 0
        off = False
        for key, value in self.named.items():
            if _matches_metric(key, benchmark, metric):
                level, off = value, False
            elif _matches_benchmark(key, benchmark):
                off = value is None
        return None if off else level

    def unused_keys(self, figures: Collection[tuple[str, str]]) -> Iterator[str]:
        """The names that match none of these pairs of a benchmark and a metric."""
        for key in self.named:
            if not any(_matches(key, *figure) for figure in figures):
                yield key
