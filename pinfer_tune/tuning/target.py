"""What is being tuned: it offers a search space, and measures one point of it."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Protocol

from optuna.trial import BaseTrial

from pinfer_tune.engine.params import Params
from pinfer_tune.errors import RunError
from pinfer_tune.measure.quality import Quality, measure_quality
from pinfer_tune.measure.speed import DEFAULT_TOKENS, Measured, Passage, measure
from pinfer_tune.tuning.calibrating import Option
from pinfer_tune.tuning.prepare import Prepared
from pinfer_tune.tuning.setup import Knobs
from pinfer_tune.tuning.space import Space, Spaces
from pinfer_tune.units import format_size

_RUNS_IN_THE_TIME = 120  # a run's timed part takes about this share of --time
_MIN_TOKENS = 6
_HOPELESS = 2.5  # a trial this much slower than the default is cut short
_HUNG, _HUNG_EXTRA_S = 10, 60


class Target(Protocol):
    @property
    def default(self) -> Params: ...

    def seeds(self) -> list[dict[str, Any]]:
        """Coordinates to try first."""

    def suggest(self, trial: BaseTrial) -> Params | None:
        """None for a point that cannot run."""

    def trial(self, params: Params) -> Measured:
        """A run that helps to choose. Raises RunError if it fails, or passes the budget."""

    def confirm(self, params: Params) -> Measured:
        """A run on text that had no part in choosing."""


class EngineTarget:
    """A whole model or a replay, on our own engine. Making one runs the default config once."""

    def __init__(
        self, prepared: Prepared, knobs: Knobs, options: Sequence[Option], time_s: float
    ) -> None:
        self._prepared, self._options = prepared, options
        lossy = {
            one.name: Space(
                one.prepared.fitter(), replace(knobs, fixed=knobs.fixed | one.setting.knobs)
            )
            for one in options
        }
        space = Spaces(Space(prepared.fitter(), knobs), lossy)
        self.default, self.seeds, self.suggest = space.default, space.seeds, space.suggest

        (confirming, choosing), run_s = prepared.evaluation(), time_s / _RUNS_IN_THE_TIME
        started = time.monotonic()
        pilot = measure(
            prepared.spec(self.default), Passage.of(choosing, DEFAULT_TOKENS // 4), limit_s=run_s
        )
        tokens = min(max(round(pilot.tokens_per_s * run_s), _MIN_TOKENS), DEFAULT_TOKENS)
        self._limit_s = _HOPELESS * tokens / pilot.tokens_per_s
        self._timeout_s = _HUNG * (time.monotonic() - started + self._limit_s) + _HUNG_EXTRA_S
        self._confirmation = Passage.of(confirming, tokens)
        self._search = Passage.of(choosing, tokens)

    def option(self, params: Params) -> Option | None:
        """The one that these params turn on."""
        for option in self._options if params.lossy else ():
            if option.setting.knobs.get("selector", "router") == params.selector:
                return option
        return None

    def prepared(self, params: Params) -> Prepared:
        option = self.option(params)
        return option.prepared if option else self._prepared

    def _within_budget(self, measured: Measured) -> Measured:
        if measured.peak_rss_bytes > self._prepared.memory_bytes:
            raise RunError(
                f"a run used {format_size(measured.peak_rss_bytes)}, more than the budget"
            )
        return measured

    def trial(self, params: Params) -> Measured:
        spec = self.prepared(params).spec(params)
        return self._within_budget(
            measure(spec, self._search, limit_s=self._limit_s, timeout_s=self._timeout_s)
        )

    def confirm(self, params: Params) -> Measured:
        spec = self.prepared(params).spec(params)
        return self._within_budget(measure(spec, self._confirmation, timeout_s=self._timeout_s))

    def quality(self, params: Params) -> Quality:
        prepared, decoded = self.prepared(params), len(self._confirmation.tokens)
        spec, reference = prepared.spec(params), prepared.reference(params)
        return measure_quality(spec, reference, prepared.evaluation()[0], decoded)
