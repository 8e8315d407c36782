"""One worker's part in a study, whatever is tuned: resuming, searching, and keeping the result."""

import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.out_folder import check_writable, confirmed_in, outranks
from pinfer_tune.results.tuned import (
    FILE_NAME,
    AnyTuned,
    Search,
    parse_tuned,
)
from pinfer_tune.search.baseline import Control
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.config import C
from pinfer_tune.search.coordinates import Coordinates
from pinfer_tune.search.request import Request
from pinfer_tune.search.runner import Runner
from pinfer_tune.search.stages import Stages
from pinfer_tune.search.storage import Database, DatabaseError
from pinfer_tune.search.study import Study
from pinfer_tune.search.verdict import Verdict
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import RunError
from pinfer_tune.system.memo import digest
from pinfer_tune.system.turns import Turns

T = TypeVar("T", bound=AnyTuned)

_STARTING, _MOST_STARTING_S = 0.1, 3  # what finding the one-off work already done may take of it


def checked_database(request: Request, turns: Turns) -> Database:
    """Fails now, and not after a long download."""
    database = Database.of(request.storage, request.out)
    check_writable(request.out)
    if not database.file or database.file.exists():
        with turns.take(), database.open():
            pass
    return database


def started_clock(request: Request, turns: Turns, started: float) -> Clock:
    """`started` is when the user asked, by time.monotonic."""
    clock = Clock(request.time_s, turns)
    starting_s = time.monotonic() - started - turns.waited_s
    clock.charge(min(starting_s, _STARTING * clock.time_s, _MOST_STARTING_S))
    return clock


def result_of(study: Study[Any]) -> AnyTuned | None:
    """The config that a worker left in the study."""
    result = study.recall("result")
    return parse_tuned(result, Path(study.name)) if result else None


class Tuning(ABC, Generic[C, T]):
    def __init__(self, request: Request, study: Study[C], runner: Runner[C], pilot: Speed) -> None:
        self._request, self._study = request, study
        self._clock, self._reporter = runner.clock, runner.reporter
        self._stages = Stages(runner, study, Control(runner, pilot))
        self._spent = "spent " + digest(socket.gethostname(), str(request.out.absolute()))
        self._earlier_s = 0.0

    @abstractmethod
    def _seeds(self) -> Sequence[Coordinates]: ...

    @abstractmethod
    def _config(self, verdict: Verdict[C], search: Search) -> T: ...

    @abstractmethod
    def _write(self, tuned: T) -> None: ...

    @contextmanager
    def _despite_the_database(self) -> Iterator[None]:
        try:
            with Database.of(self._request.storage, self._request.out).errors():
                yield
        except DatabaseError as error:
            self._reporter.note(f"Going on with the trials so far: {error}.")

    def _resume(self) -> None:
        """A run that was cut off has spent part of its time, but still needs its later stages."""
        if done := sum(trial.finished for trial in self._study.trials()):
            self._reporter.note(f"Resuming a study that has {done} finished trials.")
        unused_s = max(self._stages.exploring_ends_s() - self._clock.elapsed_s, 0)
        self._earlier_s = min(self._study.recall(self._spent) or 0, unused_s)
        self._clock.charge(self._earlier_s)

    def _search(self) -> Verdict[C]:
        request, study = self._request, self._study
        self._resume()
        self._stages.warm_up()
        with self._despite_the_database():
            self._stages.explore(
                self._seeds(),
                request.seed,
                request.trials,
                lambda: study.keep(self._spent, self._clock.elapsed_s),
            )
        return self._stages.conclude()

    def _result(self, verdict: Verdict[C], *, interrupted: bool) -> T:
        trials, objective = self._study.last_read, self._request.objective
        search = Search(
            trials=sum(trial.finished for trial in trials),
            failed_trials=sum(trial.failed for trial in trials),
            elapsed_s=round(self._clock.elapsed_s - self._earlier_s, 1),
            seed=self._request.seed,
            unproven=verdict.unproven,
            objective=objective.name,
            min_tokens_per_s=objective.min_tokens_per_s,
            over_min_speed=verdict.over_min_speed,
            confirmed=verdict.confirmed,
            interrupted=interrupted,
            study=self._study.name,
        )
        return self._config(verdict, search)

    def _fall_back(self, verdict: Verdict[C], *, interrupted: bool) -> None:
        """For a run that fails, which replaces no confirmed config."""
        path = self._request.out / FILE_NAME
        if confirmed_in(self._request.out):
            self._reporter.note(
                f"{path} is confirmed, so it stays. The new trials are in the study."
            )
        else:
            self._write(self._result(verdict, interrupted=interrupted))
            self._reporter.note(f"Wrote the best config so far, unconfirmed, to {path}.")

    def _keep_best(self) -> None:
        with self._despite_the_database():
            self._study.trials()
        self._fall_back(self._stages.best_so_far(), interrupted=True)
        self._reporter.note("The same command resumes the search.")

    def _share(self, tuned: T) -> None:
        self._study.keep(self._spent, 0)
        earlier = result_of(self._study)
        if not (earlier and outranks(earlier, tuned)):
            self._study.keep("result", tuned.model_dump(mode="json"))

    def _finish(self, verdict: Verdict[C]) -> T:
        tuned = self._result(verdict, interrupted=False)
        earlier, goal = confirmed_in(self._request.out), tuned.search.min_tokens_per_s
        with self._despite_the_database():
            self._share(tuned)
        if earlier and outranks(earlier, tuned):
            self._reporter.note("This run proved less than the last one, whose result stays.")
            return cast(T, earlier)  # it is of the same study
        if goal and not verdict.confirmed:
            self._fall_back(verdict, interrupted=False)
            raise RunError(f"no config was shown to reach {goal:g} tokens/s. {verdict.notes[0]}")
        self._write(tuned)
        return tuned

    def run(self) -> T:
        try:
            with pauses.watching():
                verdict = self._search()
        except KeyboardInterrupt:
            self._study.abandon_transaction()
            self._keep_best()
            raise
        with self._clock.turn():
            return self._finish(verdict)
