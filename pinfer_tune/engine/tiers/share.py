"""How many of a layer's misses are copied to the device, so that it and the CPU end together."""

import numpy as np

from pinfer_tune.engine.clusters import Ints

_PROBE_EVERY = 64  # layers with misses
_KEPT_TIMINGS = 5
_DEVICE_CALL_S = 4e-5  # for one more launch of a layer's experts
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
        self._chosen: dict[int, int] = {}  # for one token, by the number of misses
        self._layers = self._probes = 0

    def next_is_probe(self) -> bool:
        """They come often at first."""
        self._layers += 1
        is_probe = self._adaptive and self._layers >= min(2 + self._probes**2, _PROBE_EVERY)
        if is_probe:
            self._layers, self._probes = 0, self._probes + 1
        return is_probe

    def for_probe(self, usual: int, misses: int) -> int:
        """Both sides get work, or else they take turns."""
        if misses == 1:
            return self._probes % 2
        return min(max(usual, 1), misses - 1)

    def choose(self, uses: Ints, tokens: int) -> int:
        """The device takes the first so many. The busiest come first."""
        if not (self._device_s and self._cpu_s):
            return round(self._split * len(uses))
        if tokens > 1:
            return self._best(uses, tokens)
        if len(uses) not in self._chosen:
            self._chosen[len(uses)] = self._best(uses, 1)
        return self._chosen[len(uses)]

    def _best(self, uses: Ints, tokens: int) -> int:
        counts, left = np.arange(len(uses) + 1), np.append(cpu_work(uses)[::-1].cumsum()[::-1], 0)
        device = np.median(self._device_s) * counts + _DEVICE_CALL_S * (counts > 0)
        cpu = np.median(self._cpu_s) * left + _HANDOVER_S * tokens * self._hidden * (left > 0)
        return int(np.maximum(device, cpu + _DEVICE_CALL_S * (counts > 0)).argmin())

    def record(self, uses: Ints, count: int, device_s: float, cpu_s: float) -> None:
        """A probe, in which the device took the first `count`."""
        if count:
            self._device_s.append(max(device_s - _DEVICE_CALL_S, device_s / 4) / count)
        if count < len(uses):
            self._cpu_s.append(cpu_s / float(cpu_work(uses[count:]).sum()))
        del self._device_s[:-_KEPT_TIMINGS], self._cpu_s[:-_KEPT_TIMINGS]
        self._chosen.clear()
