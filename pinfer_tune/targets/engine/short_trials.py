"""Trials of the live knobs, in one worker whose engine stays open."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import partial

import numpy as np

from pinfer_tune.engine.assembly import EngineSpec
from pinfer_tune.engine.knobs import Params, can_retune
from pinfer_tune.engine.residency import Counters
from pinfer_tune.measure.alternating import (
    AnswerDecoder,
    Comparison,
    TextDecoder,
    TimedToken,
    TimeModel,
)
from pinfer_tune.measure.requests import Requests
from pinfer_tune.measure.speed import Measured
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.search.coordinates import Chooser, Coordinates
from pinfer_tune.search.outcomes import Run
from pinfer_tune.store.repair import with_repairs
from pinfer_tune.system import worker
from pinfer_tune.targets.engine.checks import RunChecks
from pinfer_tune.targets.engine.live_space import LiveSpace


@dataclass(frozen=True)
class Work:
    """What the open engine decodes."""

    spec: Callable[[Params], EngineSpec]
    text: Sequence[int] | Requests
    rounds: int  # in each trial
    usual: Measured  # of any run, for the figures that no knob changes
    decoding_share: float = 1  # of the time that the objective counts


class EngineShortTrials:
    """Each trial takes turns with the space's base config, which is its control."""

    def __init__(self, space: LiveSpace, work: Work, checks: RunChecks, missing: float) -> None:
        """`missing` is the base's misses over those of the config that speeds are relative to."""
        self._space, self._work, self._checks, self._missing = space, work, checks, missing
        self._opened_with, self._model = space.largest(), TimeModel()
        self._worker: worker.Resident[TextDecoder] | None = None
        self._answers: dict[int, Floats] = {}  # the control's, by their place in the text

    def seeds(self) -> list[Coordinates]:
        return self._space.seeds()

    def suggest(self, chooser: Chooser) -> Params | None:
        params = self._space.suggest(chooser)
        return params if params and self.covers(params) else None

    def covers(self, params: Params) -> bool:
        return params in self._space and can_retune(self._opened_with, self._as_run(params))

    def _as_run(self, params: Params) -> Params:
        """Room for the most reads in flight can cost the open engine a slot or two."""
        return params.model_copy(update={"cache_size": self._opened_with.cache_size})

    def trial(self, params: Params, timeout_s: float) -> Run:
        found = with_repairs(partial(self._compare, params, timeout_s))
        self._model.learn(found)
        speedup = self._model.speedup(found) * self._model.speedup_of_missing(self._missing)
        speedup = 1 / (1 - self._work.decoding_share * (1 - 1 / speedup))
        return Run(self._figures(found), deviation=self._deviation(params, found), speedup=speedup)

    def _compare(self, params: Params, timeout_s: float) -> Comparison:
        """After any fault, the next trial gets a new worker."""
        control, work = self._as_run(self._space.base), self._work
        limits = timeout_s, self._checks.runaway_bytes
        job = partial(
            TextDecoder.compare, control=control, candidate=self._as_run(params), rounds=work.rounds
        )
        try:
            if not self._worker:
                spec = work.spec(self._opened_with)
                self._worker = worker.Resident(
                    partial(AnswerDecoder, spec, work.text, control)
                    if isinstance(work.text, Requests)
                    else partial(TextDecoder, spec, work.text, control)
                )
            found = self._worker.call(job, *limits)
            self._checks.check_peak(found.peak_rss_bytes)
        except BaseException:
            self.close()
            raise
        return found

    def _deviation(self, params: Params, found: Comparison) -> float | None:
        """From the control's outputs, where it decoded the same tokens on an earlier lap."""
        known = [token for token in found.candidate if token.position in self._answers]
        self._answers |= {token.position: token.answer for token in found.control}
        if not known or params.lossy:  # a lossy control says nothing of the default's outputs
            return None
        expected = np.array([self._answers[token.position] for token in known])
        return self._checks.check_answer(params, expected, np.array([t.answer for t in known]))

    def _figures(self, found: Comparison) -> Measured:
        tokens = found.candidate
        counters = _total(tokens)
        return Measured(
            tokens_per_s=len(tokens) / sum(token.seconds for token in tokens),
            peak_rss_bytes=found.peak_rss_bytes,
            hit_rate=counters.hit_rate,
            read_bytes_per_token=counters.read_bytes / len(tokens),
            kernel_read_bytes_per_token=None,
            direct_io=self._work.usual.direct_io,
            tokens=len(tokens),
        )

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None


def _total(tokens: Sequence[TimedToken]) -> Counters:
    names = [field.name for field in fields(Counters)]
    return Counters(*(sum(getattr(token.counters, name) for token in tokens) for name in names))
