"""The baseline's and the candidate's engine, open at the same time, each in its own worker."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.gate.live import ROLES, errors_of
from pinfer_tune.measure.speed import Passage
from pinfer_tune.measure.turn_taker import TurnTaker
from pinfer_tune.system.errors import DamagedStoreError, InputError, RunError
from pinfer_tune.system.worker import Resident

T = TypeVar("T")


@dataclass
class EnginePair:
    workers: Sequence[Resident[TurnTaker]]
    timeout_s: float  # of each call

    def _call(self, side: int, job: Callable[[TurnTaker], T]) -> T:
        try:
            return self.workers[side].call(job, self.timeout_s)
        except DamagedStoreError:
            raise  # as it is, so that the store gets repaired
        except (InputError, RunError):
            with errors_of(ROLES[side]):
                raise

    def each(self, job: Callable[[TurnTaker], T]) -> list[T]:
        """The baseline's result, and the candidate's."""
        return [self._call(side, job) for side in (0, 1)]

    def round(self, turn: Callable[[TurnTaker], float]) -> tuple[float, float]:
        """Each side's seconds for two turns.

        Whoever goes second finds the same bytes in the drive's cache, so each goes first once.
        That also cancels a steady drift.
        """
        seconds, order = [0.0, 0.0], random.sample((0, 1), 2)
        for side in (*order, *reversed(order)):
            seconds[side] += self._call(side, turn)
        return seconds[0], seconds[1]


@contextmanager
def open_pair(
    specs: Sequence[EngineSpec], passage: Passage, start: int, timeout_s: float
) -> Iterator[EnginePair]:
    """Both open at once, so that neither has the first pick of the machine's huge pages."""
    with ExitStack() as stack:
        makers = (partial(TurnTaker, spec, passage, start) for spec in specs)
        pair = EnginePair([stack.enter_context(closing(Resident(m))) for m in makers], timeout_s)
        pair.each(TurnTaker.counters)  # waits until both are open
        yield pair
