"""How many of a layer's misses are copied to the device, so that it and the CPU end together."""

from statistics import median

import numpy as np

from pinfer_tune.engine.clusters import Ints

_PROBE_EVERY = 64  # layers with misses
_KEPT_TIMINGS = 5
_DEVICE_CALL_S = 3e-5  # of a probe's time, to start copies and to wait for them
_CPU_CALL_S, _MIXER_S = 3e-5, 6e-5  # to start the CPU; and the least that a mixer takes the device
_HANDOVER_S = 3e-9  # for each value that goes to the CPU and comes back
_USES_PER_READ = 4  # so many tokens take the CPU as long as reading a cluster does


def cpu_work(uses: Ints) -> np.typing.NDArray[np.float64]:
    """Of clusters that so many tokens use, as a multiple of one token's."""
    return 1 + (uses - 1) / _USES_PER_READ


class MissShare:
    """For decoding, or for prompts. In a *probe*, the two sides take turns, and each is timed."""

    def __init__(self, split: float, hidden: int, *, adaptive: bool) -> None:
        self._split, self._hidden, self._adaptive = split, hidden, adaptive
        self._device_s, self._cpu_s = list[float](), list[float]()  # for a cluster
        self._chosen: dict[tuple[int, bool], int] = {}  # for one token
        self._layers = self._probes = 0

    @property
    def is_probe_due(self) -> bool:
        """They come often at first."""
        return self._adaptive and self._layers + 1 >= min(2 + self._probes**2, _PROBE_EVERY)

    def next_is_probe(self) -> bool:
        is_probe = self.is_probe_due
        self._layers, self._probes = (
            (0, self._probes + 1) if is_probe else (self._layers + 1, self._probes)
        )
        return is_probe

    def for_probe(self, usual: int, misses: int) -> int:
        """Both sides get work, or else they take turns."""
        if misses == 1:
            return self._probes % 2
        return min(max(usual, 1), misses - 1)

    def choose(self, uses: Ints, tokens: int, head_start_s: float = 0) -> int:
        """The device takes the first so many. The busiest come first."""
        if not (self._device_s and self._cpu_s):
            return round(self._split * len(uses))
        counts, left = np.arange(len(uses) + 1), np.append(cpu_work(uses)[::-1].cumsum()[::-1], 0)
        device = median(self._device_s) * counts - head_start_s
        handover_s = _CPU_CALL_S + _HANDOVER_S * tokens * self._hidden
        return int(
            np.maximum(device, median(self._cpu_s) * left + handover_s * (left > 0)).argmin()
        )

    def for_one_token(self, misses: int, *, is_early: bool = False) -> int:
        """An early copy starts while the device is running the layer's mixer."""
        if (key := (misses, is_early)) not in self._chosen:
            self._chosen[key] = self.choose(np.ones(misses, np.int64), 1, _MIXER_S * is_early)
        return self._chosen[key]

    def record(self, uses: Ints, count: int, device_s: float, cpu_s: float) -> None:
        """A probe, in which the device took the first `count`."""
        if count:
            self._device_s.append(max(device_s - _DEVICE_CALL_S, device_s / 4) / count)
        if count < len(uses):
            work = float(cpu_work(uses[count:]).sum())
            self._cpu_s.append(max(cpu_s - _CPU_CALL_S, cpu_s / 4) / work)
        del self._device_s[:-_KEPT_TIMINGS], self._cpu_s[:-_KEPT_TIMINGS]
        self._chosen.clear()
