"""The time that a search has. A pause, or a wait for another's turn, takes none of it."""

import time
from contextlib import AbstractContextManager

from pinfer_tune.system import pauses
from pinfer_tune.system.turns import Turns

_MOST_START_UP_SHARE, _MOST_START_UP_S = 0.1, 3


class Clock:
    def __init__(self, time_s: float, turns: Turns) -> None:
        self.time_s, self._turns = time_s, turns
        self._origin = self._now()

    def _now(self) -> float:
        return pauses.awake_s() - self._turns.waited_s

    @property
    def elapsed_s(self) -> float:
        return self._now() - self._origin

    @property
    def left_s(self) -> float:
        return self.time_s - self.elapsed_s

    def charge(self, seconds: float) -> None:
        """For time that was spent before the clock started."""
        self._origin -= seconds

    def charge_start_up(self, started: float) -> None:
        """For the time since the user asked, up to a limit that leaves one-off work uncharged."""
        spent_s = time.monotonic() - started - self._turns.waited_s
        self.charge(min(spent_s, _MOST_START_UP_SHARE * self.time_s, _MOST_START_UP_S))

    def turn(self) -> AbstractContextManager[None]:
        """Has the machine to itself, among the processes that take turns."""
        return self._turns.take()
