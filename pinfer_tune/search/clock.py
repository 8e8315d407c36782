"""The time that a search has. A pause, or a wait for another's turn, takes none of it."""

from contextlib import AbstractContextManager

from pinfer_tune.system import pauses
from pinfer_tune.system.turns import Turns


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

    def turn(self) -> AbstractContextManager[None]:
        return self._turns.take()
