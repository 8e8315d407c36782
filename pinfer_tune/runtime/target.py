"""A runtime as the target of a search."""

import time
from collections.abc import Sequence

from pinfer_tune.errors import HangError, OutOfMemoryError, RunError, WrongAnswerError
from pinfer_tune.measure.speed import Speed
from pinfer_tune.runtime.knobs import Setting, Space, Value
from pinfer_tune.runtime.program import Program, Quality
from pinfer_tune.runtime.watching import Bounds
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Chooser, Point
from pinfer_tune.search.runner import Fault, TimeIsUp
from pinfer_tune.search.target import Run
from pinfer_tune.units import format_size

_STAND_INS = 8
_SLOW_CHECK, _SLOW_CHECK_EXTRA_S = 5, 3  # times the default's, before one has hung


class RuntimeTarget:
    """Making one runs and checks the default."""

    def __init__(
        self, program: Program, space: Space, memory_bytes: int | None, clock: Clock
    ) -> None:
        self._program, self._space, self._memory_bytes = program, space, memory_bytes
        self._clock, self.notes = clock, list[str]()
        # Quality is checked once for each setting of the lossy knobs: None, or what was wrong.
        self._checked: dict[tuple[Value, ...], str | None] = {}
        self.default, self.pilot, self.run_s = self._first_run()
        started = time.monotonic()
        try:
            quality = program.check(self.default.root, Bounds(program.first_run_s))
        except RunError as error:
            raise RunError(f"the default config fails its check: {error}") from error
        self.qualities, self._check_s = {self.default: quality}, time.monotonic() - started
        self._checked[self._lossy(self.default)] = None

    def _stand_ins(self) -> list[Setting]:
        """For a default that takes too much memory, the most frugal first."""
        space = self._space
        frugal = {
            knob.name: value
            for knob in space.knobs
            if (value := self._program.frugal.get(knob.name)) in knob.choices
        }
        seeds = (space.suggest(Point(seed)) for seed in space.seeds())
        found = [Setting(space.default.root | frugal), *filter(None, seeds)]
        lossless = self._lossy(space.default)
        others = (one for one in found if one != space.default and self._lossy(one) == lossless)
        return list(dict.fromkeys(others))[:_STAND_INS]

    def _first_run(self) -> tuple[Setting, Speed, float]:
        program, faults = self._program, list[Fault]()
        for params in (self._space.default, *self._stand_ins()):
            started = time.monotonic()
            try:
                speed = self._run(params, program.first_run_s, confirming=False)
            except OutOfMemoryError as error:
                faults.append(Fault.of(error))
                continue
            except RunError as error:
                raise RunError(f"the first run of {program.name} failed: {error}") from error
            if faults:
                self.notes.append(f"The usual default fails ({faults[0]}), so another stands in.")
            return params, speed, time.monotonic() - started
        raise RunError(
            f"none of {len(faults)} configs of {program.name} fits in memory ({faults[0].detail}). "
            "Raise --memory, or have the system enforce it, so that mapped weights are paged"
        )

    def _run(self, params: Setting, timeout_s: float, *, confirming: bool) -> Speed:
        budget = self._memory_bytes
        speed = self._program.run(params.root, Bounds(timeout_s, budget), confirming=confirming)
        if budget and speed.peak_rss_bytes > budget:
            used = format_size(speed.peak_rss_bytes)
            raise OutOfMemoryError(f"a run used {used}, more than the budget")
        return speed

    def _lossy(self, params: Setting) -> tuple[Value, ...]:
        return tuple(params.root[knob.name] for knob in self._space.knobs if knob.lossy)

    def _check(self, params: Setting, timeout_s: float) -> Quality:
        if params not in self.qualities:
            self.qualities[params] = self._program.check(params.root, Bounds(timeout_s))
        return self.qualities[params]

    def suggest(self, chooser: Chooser) -> Setting | None:
        params = self._space.suggest(chooser)
        if params and self.default != self._space.default:  # keep what made the stand-in fit
            idle = {k.name: self.default.root[k.name] for k in self._space.knobs if k.idle}
            params = Setting(params.root | idle)
        return None if not params or self._checked.get(self._lossy(params)) else params

    def trial(self, params: Setting, timeout_s: float, least_tokens_per_s: float) -> Run:
        speed, key = self._run(params, timeout_s, confirming=False), self._lossy(params)
        if key not in self._checked:
            hung_s, left_s = _SLOW_CHECK * self._check_s + _SLOW_CHECK_EXTRA_S, self._clock.left_s
            try:
                self._check(params, min(hung_s, left_s))
                self._checked[key] = None
            except WrongAnswerError as error:
                self._checked[key] = str(error)
            except HangError:
                if left_s < hung_s:
                    raise TimeIsUp from None
                raise
        if excess := self._checked[key]:
            raise WrongAnswerError(excess)
        return Run(speed)

    def confirm(self, params: Setting, timeout_s: float) -> Run:
        return Run(self._run(params, timeout_s, confirming=True))

    def predict(self, configs: Sequence[Setting], timeout_s: float) -> None:
        return None

    def verifying_runs(self, params: Setting) -> float:
        return 0 if params in self.qualities else self._check_s / self.run_s

    def verify(self, params: Setting, timeout_s: float) -> Setting:
        self._check(params, timeout_s)
        return params
