"""A runtime as the target of a search."""

from collections.abc import Sequence
from functools import partial

from pinfer_tune.measure.speed import Speed
from pinfer_tune.search.clock import Clock
from pinfer_tune.search.coordinates import Chooser, Point
from pinfer_tune.search.runner import Fault, TimeIsUp
from pinfer_tune.search.target import Run
from pinfer_tune.system import pauses
from pinfer_tune.system.errors import HangError, OutOfMemoryError, RunError, WrongAnswerError
from pinfer_tune.system.units import format_size
from pinfer_tune.targets.external.knobs import Setting, Space, Value
from pinfer_tune.targets.external.private_text import PrivateText
from pinfer_tune.targets.external.program import Program, Quality
from pinfer_tune.targets.external.watching import Bounds

_STAND_INS = 8
_CHECK_RUNS = 4  # a check may take this many runs' time, though the default needed none
_HUNG = 5  # times a check's usual time


class RuntimeTarget:
    """Making one runs and checks the default."""

    def __init__(
        self,
        program: Program,
        space: Space,
        memory_bytes: int | None,
        clock: Clock,
        text: PrivateText,
    ) -> None:
        self._program, self._space, self._memory_bytes = program, space, memory_bytes
        self._clock, self._text, self.notes = clock, text, list[str]()
        self._lossless = tuple(knob.default for knob in program.knobs if knob.lossy)
        self.default, self.pilot, self.run_s = self._first_run()
        started = pauses.awake_s()
        try:
            quality = program.check(self.default.root, Bounds(program.first_run_s))
        except RunError as error:
            raise RunError(f"the default config fails its check: {text.masked(error)}") from None
        self._check_s = max(pauses.awake_s() - started, _CHECK_RUNS * self.run_s)
        # For each setting of the knobs that change the outputs: its quality, or what is wrong.
        self._checked: dict[tuple[Value, ...], Quality | str] = {self._key(self.default): quality}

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
            started = pauses.awake_s()
            try:
                speed = pauses.unpaused(
                    partial(self._run, params, program.first_run_s, confirming=False)
                )
            except OutOfMemoryError as error:
                faults.append(Fault("out_of_memory", self._text.stored(error)))
                continue
            except RunError as error:
                cause = self._text.masked(error)
                raise RunError(f"the first run of {program.name} failed: {cause}") from None
            if faults:
                self.notes.append(f"The usual default fails ({faults[0]}), so another stands in.")
            return params, speed, pauses.awake_s() - started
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

    def _key(self, params: Setting) -> tuple[Value, ...]:
        knobs = (knob for knob in self._space.knobs if knob.lossy or knob.rounds)
        return tuple(params.root[knob.name] for knob in knobs)

    def quality(self, params: Setting) -> Quality:
        found = self._checked.get(self._key(params))
        return found if isinstance(found, Quality) else Quality()

    def suggest(self, chooser: Chooser) -> Setting | None:
        params = self._space.suggest(chooser)
        if params and self.default != self._space.default:  # keep what made the stand-in fit
            idle = {k.name: self.default.root[k.name] for k in self._space.knobs if k.idle}
            params = Setting(params.root | idle)
        return None if params and isinstance(self._checked.get(self._key(params)), str) else params

    def trial(self, params: Setting, timeout_s: float, least_tokens_per_s: float) -> Run:
        with self._text.kept_out_of_faults():
            speed = self._run(params, timeout_s, confirming=False)
        if self._lossy(params) == self._lossy(self.default) == self._lossless:
            return Run(speed)  # a change of rounding is checked only if it becomes a finalist
        try:
            self.verify(params, self._clock.left_s)
        except HangError:
            if self._clock.left_s <= 0:
                raise TimeIsUp from None
            raise
        return Run(speed)

    def confirm(self, params: Setting, timeout_s: float) -> Run:
        with self._text.kept_out_of_faults():
            return Run(self._run(params, timeout_s, confirming=True))

    def predict(self, configs: Sequence[Setting], timeout_s: float) -> None:
        return None

    def verifying_runs(self, params: Setting) -> float:
        """None, where a trial of this run has checked the same outputs."""
        return 0 if self._key(params) in self._checked else self._check_s / self.run_s

    def verify(self, params: Setting, timeout_s: float) -> Setting:
        if (key := self._key(params)) not in self._checked:
            bounds = Bounds(min(timeout_s, _HUNG * self._check_s))
            try:
                with self._text.kept_out_of_faults():
                    self._checked[key] = self._program.check(params.root, bounds)
            except WrongAnswerError as error:
                self._checked[key] = str(error)
        if isinstance(excess := self._checked[key], str):
            raise WrongAnswerError(excess)
        return params
