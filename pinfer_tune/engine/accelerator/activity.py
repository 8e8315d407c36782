"""What an accelerator has done beside the CPU, for the timeline."""

from dataclasses import dataclass
from functools import partial
from time import CLOCK_MONOTONIC, clock_gettime_ns

now_ns = partial(clock_gettime_ns, CLOCK_MONOTONIC)  # the timeline's clock


@dataclass
class Totals:
    device_neurons: int = 0
    neurons: int = 0
    waited_ns: int = 0  # by the CPU, for the accelerator


@dataclass(frozen=True)
class Overlap:
    """When each side started and ended its share of a layer."""

    device_ns: tuple[int, int]
    cpu_ns: tuple[int, int]
    device_clusters: int


class Activity:
    def __init__(self, backend: str) -> None:
        self.backend, self.totals = backend, Totals()
        self.spans: list[Overlap] | None = None
