"""The time that a search has. A pause, or a wait for another's turn, takes none of it."""

import time
from contextlib import AbstractContextManager

from pinfer_tune.system import pauses
from pinfer_tune.system.turns import Turns

_MOST_START_UP_SHARE, _OVERTIME_SHARE = 0.15, 0.08


class Clock:
    def __init__(self, time_s: float, turns: Turns, *, is_fixed: bool = True) -> None:
        """Unless the time `is_fixed`, the target may set it once it knows its own speed."""
        self.time_s, self._turns, self.is_fixed = time_s, turns, is_fixed
        self._start_up_s = self._overtime_s = 0.0
        self._origin = self._now()

    def _now(self) -> float:
        return pauses.awake_s() - self._turns.waited_s

    @property
    def elapsed_s(self) -> float:
        start_up_s = min(self._start_up_s, _MOST_START_UP_SHARE * self.time_s)
        return self._now() - self._origin + start_up_s

    @property
    def left_s(self) -> float:
        return self.time_s + self._overtime_s - self.elapsed_s

    @property
    def left_with_overtime_s(self) -> float:
        return (1 + _OVERTIME_SHARE) * self.time_s - self.elapsed_s

    def allow_overtime(self) -> None:
        """For work that was planned from runs that turned out to be faster than the later ones."""
        self._overtime_s = _OVERTIME_SHARE * self.time_s

    def charge(self, seconds: float) -> None:
        """For time that was spent before the clock started."""
        self._origin -= seconds

    def charge_start_up(self, started: float) -> None:
        """For the time since the user asked, up to a share that leaves a download uncharged."""
        self._start_up_s = time.monotonic() - started - self._turns.waited_s

    def turn(self) -> AbstractContextManager[None]:
        """Has the machine to itself, among the processes that take turns."""
        return self._turns.take()
