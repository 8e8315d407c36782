"""The one-off work before a lossy knob can run: fitting it, and turning it to the budget."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from pinfer_tune.deploy.prepare import Prepared, profiling_spec
from pinfer_tune.deploy.profiler import calibration_tokens
from pinfer_tune.deploy.texts import Texts
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.calibration import SCHEMA_VERSION, Calibration, Doubles
from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.selector import LossySelector, Threshold, stage_shapes
from pinfer_tune.measure.quality import QUALITY_TOKENS, Quality, judging, measure_quality
from pinfer_tune.sparsity.calibrate import Recording, write_calibrations
from pinfer_tune.sparsity.dials import Dial, RoutingDial, SparsityDial
from pinfer_tune.sparsity.settle import Loss, Setting, sensitivities, settle, slack_shares
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.archive import is_sound
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import digest, remembered
from pinfer_tune.system.progress import Reporter

# A neuron that a ReLU fires matters whatever the text, so a predictor must find nearly all.
_LEAST_RECALL = 0.96
_PROBE_TOKENS = 128
_MAX_BACK_OFFS = 3


def _calibrate(
    prepared: Prepared, paths: Mapping[Path, str], texts: Texts, reporter: Reporter
) -> None:
    store = prepared.store
    try:
        with TemporaryFile(dir=store.folder) as file:
            engine = open_engine(profiling_spec(prepared))
            tokens = calibration_tokens(engine, texts)
            recording = Recording(store, len(tokens), file)
            recording.fill(engine, tokens, reporter)
            del engine
            selectors = {path: registry.selectors()[name] for path, name in paths.items()}
            write_calibrations(recording, selectors, reporter)
    except OSError as error:
        raise InputError(f"cannot calibrate in {store.folder}: {error.strerror}") from error


def calibrated(
    prepared: Prepared, selectors: Sequence[LossySelector], texts: Texts, reporter: Reporter
) -> dict[str, Prepared]:
    """The model with each selector's calibration for this text, which is made if need be."""
    store, paths = prepared.store, {}
    for one in selectors:
        form = one if isinstance(one, Threshold) else stage_shapes(one, store.layout)
        name = digest(SCHEMA_VERSION, store.folder.name, texts.calibration, one.name, repr(form))
        paths[store.folder / f"calibration-{name}.npz"] = one.name
    if missing := {path: name for path, name in paths.items() if not is_sound(path)}:
        call_worker(partial(_calibrate, prepared, missing, texts, reporter))
    return {name: replace(prepared, calibration=path) for path, name in paths.items()}


@dataclass(frozen=True)
class LossMeter:
    """Measures the loss of lossy knobs, on the half of the text that confirmation does not use."""

    prepared: Prepared
    fixed: Mapping[str, Any]
    reporter: Reporter

    def params(self, knobs: Mapping[str, Any]) -> Params:
        return self.prepared.fitter().nearest({**self.fixed, **knobs})

    @contextmanager
    def losses(self, tokens: int) -> Iterator[Loss]:
        reference = self.prepared.reference(self.params({}))
        with judging(reference, self.prepared.evaluation()[1][:tokens]) as judge:

            def loss(knobs: Mapping[str, Any]) -> float:
                spec = self.prepared.spec(self.params(knobs))
                # Slack follows the cache from token to token. A selector sees one at a time.
                return judge.quality(spec, decode=any(spec.params.routing_slack)).loss

            yield loss

    def remembered(self, job: Callable[[], Any], *key: object) -> Any:
        """Runs a job that gives plain data in a worker, unless its answer is remembered."""
        prepared = self.prepared
        terms = (prepared.store.folder.name, prepared.calibration and prepared.calibration.name)
        key = (*key, *terms, prepared.backend, prepared.context, prepared.evaluation())
        return json.loads(remembered(key, lambda: json.dumps(call_worker(job))))


def _confirmed_quality(prepared: Prepared, params: Params) -> Quality:
    spec, reference = prepared.spec(params), prepared.reference(params)
    return measure_quality(spec, reference, prepared.evaluation()[0], 0)


def _sensitivities(meter: LossMeter, selector: str) -> list[float]:
    assert meter.prepared.calibration
    curves = Calibration(meter.prepared.calibration).curves()
    with meter.reporter.task("Weighing the layers") as update, meter.losses(_PROBE_TOKENS) as loss:
        return [float(one) for one in sensitivities(selector, curves, loss, update)]


def sparsity_dials(
    by_selector: Mapping[str, Prepared], fixed: Mapping[str, Any], reporter: Reporter
) -> dict[str, SparsityDial]:
    """How much a layer matters depends on the model, so one selector measures it for all."""
    first, prepared = next(iter(by_selector.items()))
    model = prepared.store.architecture
    weights: Doubles = np.full(model.layers, 1 / model.layers)
    if model.transformer:
        meter = LossMeter(prepared, {}, reporter)
        weights = np.array(meter.remembered(partial(_sensitivities, meter, first), "sensitivities"))
    exempt = LossMeter(prepared, fixed, reporter).params({}).exempt(model.layers)
    least_recall = _LEAST_RECALL if model.rectified else 0
    return {
        name: SparsityDial(name, Calibration(path).curves(), weights, exempt, least_recall)
        for name, one in by_selector.items()
        if (path := one.calibration)
    }


def _slack_shares(meter: LossMeter) -> list[float]:
    layers = meter.prepared.store.architecture.layers
    with meter.reporter.task("Weighing the layers") as update, meter.losses(_PROBE_TOKENS) as loss:
        return [float(one) for one in slack_shares(layers, loss, update)]


def routing_dial(meter: LossMeter) -> RoutingDial:
    shares = meter.remembered(partial(_slack_shares, meter), "slack shares", meter.fixed)
    exempt = meter.params({}).exempt(len(shares))
    return RoutingDial(tuple(share * (layer not in exempt) for layer, share in enumerate(shares)))


def _settle(meter: LossMeter, dial: Dial, budget: float) -> tuple[float, bool] | None:
    free = isinstance(dial, SparsityDial) and "mean_stand_in" not in meter.fixed
    with meter.reporter.task("Spending the quality budget") as update:
        with meter.losses(QUALITY_TOKENS) as loss:
            setting = settle(dial, loss, budget, update, try_stand_in=free)
        return (setting.spend, setting.stand_in) if setting else None


@dataclass(frozen=True)
class LossyOption:
    """A lossy knob, turned as far as the budget allows."""

    name: str
    prepared: Prepared
    setting: Setting
    budget: float

    def verified(
        self, params: Params, judge: Callable[[Params], Quality] | None = None
    ) -> Params | None:
        """Decodes the text that confirms, and turns the knob back until that is in budget too."""
        setting, judge = self.setting, judge or partial(_confirmed_quality, self.prepared)
        for _ in range(1 + _MAX_BACK_OFFS):
            if (quality := judge(params)).loss <= self.budget:
                return params
            setting = setting.corrected(quality.loss, self.budget)
            params = params.model_copy(update=setting.knobs)
            if not params.lossy:
                break
        return None


def fit_option(name: str, meter: LossMeter, dial: Dial, budget: float) -> LossyOption | None:
    """Turns the dial as far as the budget allows. None if that skips nothing."""
    start = meter.params(dial.knobs(budget))
    # Only routing slack depends on the memory, whose default changes with what is free.
    terms = start.model_dump() if any(start.routing_slack) else dial.knobs(budget)
    found = meter.remembered(
        partial(_settle, meter, dial, budget), "settle", budget, meter.fixed, terms
    )
    if not found or not meter.params((setting := Setting(dial, *found)).knobs).lossy:
        return None
    return LossyOption(name, meter.prepared, setting, budget)
