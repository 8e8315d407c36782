"""How much of each layer the accelerator takes, so that it and the CPU finish together."""

import numpy as np

from pinfer_tune.engine.clusters import Ints

_HALF_LIFE = 2  # passes through the layers
_IDLE = 4  # passes that a side may sit out before it is timed again
_OUTLIER = 4  # a layer that takes more than so many times as long counts as only that
_LEAST_TIMINGS = 3


class _Pace:
    """The seconds for a unit of work, in recent layers."""

    def __init__(self) -> None:
        self._seconds = self._work = 0.0
        self._timings = -1  # the first pays for cold caches, and is passed over
        self.idle = 0

    @property
    def known(self) -> bool:
        return self._timings >= _LEAST_TIMINGS

    @property
    def unit_s(self) -> float:
        return self._seconds / self._work if self._work else 0

    def add(self, work: float, seconds: float, decay: float) -> None:
        if not work:
            self.idle += 1
            return
        if self.known:
            seconds = min(seconds, _OUTLIER * self.unit_s * max(work, self._work * (1 - decay)))
        kept = decay ** (self.idle + 1) if self._timings > 0 else 0
        self._seconds, self._work = kept * self._seconds + seconds, kept * self._work + work
        self._timings, self.idle = self._timings + 1, 0


class Balance:
    """For decoding, or for prompts. Work counts in neurons.

    A side's fixed cost for each call is part of its pace. So the share of an accelerator that is
    not worth a call falls to nothing, and only a cluster now and then shows whether that holds.
    """

    def __init__(self, split: float, layers: int, *, adaptive: bool) -> None:
        self._split, self._adaptive = split, adaptive
        self._decay, self._most_idle = 0.5 ** (1 / (_HALF_LIFE * layers)), _IDLE * layers
        self._device, self._cpu, self._late = _Pace(), _Pace(), _Pace()

    def _costs(self) -> tuple[float, float, float]:
        """Of a neuron: on the accelerator, on the CPU, and on the CPU once it has been read."""
        if not (self._device.known and self._cpu.known):
            return 1 - self._split, self._split, self._split
        return self._device.unit_s, self._cpu.unit_s, self._late.unit_s

    def choose(self, choices: Ints, resident: int, late: int) -> int:
        """The index of the best of the accelerator's possible shares of the resident work."""
        if (last := len(choices) - 1) == 0:
            return 0
        device_s, cpu_s, late_s = self._costs()
        ends = np.maximum(choices * device_s, (resident - choices) * cpu_s + late * late_s)
        best = int(ends.argmin())
        if self._adaptive and not choices[best] and self._stale(self._device):
            return 1
        if self._adaptive and choices[best] == resident and self._stale(self._cpu):
            return last - 1
        return best

    def _stale(self, pace: _Pace) -> bool:
        return not pace.known or pace.idle >= self._most_idle

    def record(self, work: tuple[int, int, int], seconds: tuple[float, float, float]) -> None:
        """Each is in the order of `_costs`."""
        if self._adaptive:
            for pace, *timing in zip(
                (self._device, self._cpu, self._late), work, seconds, strict=True
            ):
                pace.add(timing[0], timing[1], self._decay)
