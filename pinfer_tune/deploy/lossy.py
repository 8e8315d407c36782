"""Lossy options: calibrating them, fitting them to the budget, and choosing those to search."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from pinfer_tune.deploy.options import Setup, max_loss
from pinfer_tune.deploy.prepare import pack
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.profiler import calibration_tokens, open_with_tokens
from pinfer_tune.deploy.profiles import profiling_spec, with_trace
from pinfer_tune.deploy.texts import Texts
from pinfer_tune.engine.calibration import SCHEMA_VERSION, Calibration, Doubles
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.selector import LossySelector, Threshold, stage_shapes
from pinfer_tune.measure.quality import QUALITY_TOKENS, Quality, measure_quality, reference_run
from pinfer_tune.model.weight_types import FLOAT_TYPES
from pinfer_tune.sparsity.allocators import (
    KvAllocator,
    LossAllocator,
    RoutingAllocator,
    SparsityAllocator,
)
from pinfer_tune.sparsity.calibrate import Recording, write_calibrations
from pinfer_tune.sparsity.fitting import Loss, Setting, fit_to_budget, sensitivities, slack_shares
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.archive import is_sound
from pinfer_tune.system.errors import DamagedStoreError, InputError, RunError
from pinfer_tune.system.memo import digest, remembered
from pinfer_tune.system.progress import Reporter

ROUTING, SMALL_KV_CACHE = "cache-aware routing", "a q8_0 cache of keys and values"

_LEAST_SAVING = 0.04  # of a token's bytes; a smaller gain could not be told from noise
# Slack is first set on the cache that usually wins. The winner's is checked at the end.
_USUAL_CACHE = {"hot_neuron_threshold": 0, "cache_policy": "decay", "prefetch_depth": 0}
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
            engine, given, _ = open_with_tokens(profiling_spec(prepared), texts)
            tokens = calibration_tokens(engine, given)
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
        with reference_run(reference, self.prepared.evaluation()[1][:tokens]) as judge:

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


def sparsity_allocators(
    by_selector: Mapping[str, Prepared], fixed: Mapping[str, Any], reporter: Reporter
) -> dict[str, SparsityAllocator]:
    """How much a layer matters depends on the model, so one selector measures it for all."""
    first, prepared = next(iter(by_selector.items()))
    model = prepared.store.architecture
    weights: Doubles = np.full(len(model.layers), 1 / len(model.layers))
    if model.transformer:
        meter = LossMeter(prepared, {}, reporter)
        weights = np.array(meter.remembered(partial(_sensitivities, meter, first), "sensitivities"))
    exempt = LossMeter(prepared, fixed, reporter).params({}).exempt(len(model.layers))
    least_recall = _LEAST_RECALL if model.rectified else 0
    return {
        name: SparsityAllocator(name, Calibration(path).curves(), weights, exempt, least_recall)
        for name, one in by_selector.items()
        if (path := one.calibration)
    }


def _slack_shares(meter: LossMeter) -> list[float]:
    layers = len(meter.prepared.store.architecture.layers)
    with meter.reporter.task("Weighing the layers") as update, meter.losses(_PROBE_TOKENS) as loss:
        return [float(one) for one in slack_shares(layers, loss, update)]


def routing_allocator(meter: LossMeter) -> RoutingAllocator:
    shares = meter.remembered(partial(_slack_shares, meter), "slack shares", meter.fixed)
    exempt = meter.params({}).exempt(len(shares))
    return RoutingAllocator(
        tuple(share * (layer not in exempt) for layer, share in enumerate(shares))
    )


def _fit_to_budget(
    meter: LossMeter, allocator: LossAllocator, budget: float
) -> tuple[float, bool] | None:
    free = isinstance(allocator, SparsityAllocator) and "mean_stand_in" not in meter.fixed
    with meter.reporter.task("Spending the quality budget") as update:
        with meter.losses(QUALITY_TOKENS) as loss:
            setting = fit_to_budget(allocator, loss, budget, update, try_stand_in=free)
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


def fit_option(
    name: str, meter: LossMeter, allocator: LossAllocator, budget: float
) -> LossyOption | None:
    """Finds the most that the quality budget lets it skip. None if that is nothing."""
    start = meter.params(allocator.knobs(budget))
    # Only routing slack depends on the memory, whose default changes with what is free.
    terms = start.model_dump() if any(start.routing_slack) else allocator.knobs(budget)
    found = meter.remembered(
        partial(_fit_to_budget, meter, allocator, budget), "settle", budget, meter.fixed, terms
    )
    if not found or not meter.params((setting := Setting(allocator, *found)).knobs).lossy:
        return None
    return LossyOption(name, meter.prepared, setting, budget)


def _loss_of(meter: LossMeter, knobs: dict[str, Any]) -> float:
    with meter.losses(QUALITY_TOKENS) as loss:
        return loss(knobs)


def _ffn_share(packing: Packing) -> float:
    """Of the bytes that a dense token goes through."""
    ffn = packing.active_record_bytes
    others = [t.size_bytes for name, t in packing.resident("dense").items() if name != "inputs"]
    return ffn / (ffn + sum(others))


@dataclass
class LossyOptions:
    """Collects the lossy options that are worth searching, and a note on each that is not."""

    prepared: Prepared
    setup: Setup
    texts: Texts
    reporter: Reporter
    # Adds the accelerators to an option's model, given the option's knobs.
    add_accelerators: Callable[[Prepared, dict[str, Any]], Prepared] = lambda prepared, _: prepared
    options: list[LossyOption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def _fixed(self) -> dict[str, Any]:
        return self.setup.requested.fixed

    @property
    def _budget(self) -> float:
        return max_loss(self.setup, self.prepared.store.architecture)

    def collect(self, default: Params, *, decoding: bool, at_depth: bool = False) -> None:
        """`at_depth`: the runs fill the context, so the size of the KV cache shows in them."""
        model, fixed = self.prepared.store.architecture, self._fixed
        if not self._budget or default.lossy:
            return
        streams = default.hot_neuron_threshold < 1
        if model.main_ffn.top_k > 1 and streams and decoding and "routing_slack" not in fixed:
            self._unless_refused(ROUTING, self._routing)
        if at_depth and "kv_type" not in fixed:
            self._unless_refused(SMALL_KV_CACHE, self._small_kv_cache)
        if "selector" not in fixed and "sparsity" not in fixed:
            self._unless_refused("neuron sparsity", lambda: self._sparsity(streams))

    def _unless_refused(self, what: str, offer: Callable[[], None]) -> None:
        try:
            offer()
        except DamagedStoreError:
            raise
        except (InputError, RunError) as error:
            self.notes.append(f"{what.capitalize()} is left out: {error}.")
            self.reporter.note(self.notes[-1])

    def _add(self, option: LossyOption | None) -> None:
        if not option:
            raise InputError(f"no level of it stays within the budget of {self._budget:g}")
        params = option.prepared.fitter().default(self._fixed | option.setting.knobs)  # it must fit
        prepared = self.add_accelerators(with_trace(option.prepared, params), option.setting.knobs)
        self.options.append(replace(option, prepared=prepared))

    def _routing(self) -> None:
        meter = LossMeter(self.prepared, _USUAL_CACHE | self._fixed, self.reporter)
        self._add(fit_option(ROUTING, meter, routing_allocator(meter), self._budget))

    def _small_kv_cache(self) -> None:
        setting = Setting(KvAllocator(), self._budget)
        option = LossyOption(SMALL_KV_CACHE, self.prepared, setting, self._budget)
        meter = LossMeter(self.prepared, self._fixed, self.reporter)
        loss = meter.remembered(partial(_loss_of, meter, setting.knobs), SMALL_KV_CACHE)
        if loss > self._budget:
            raise InputError(f"it has a KL divergence of {loss:.2g}, over the budget")
        self._add(option)

    def _check_store(self, streams: bool) -> None:
        packing = self.prepared.store.packing
        if streams and not packing.model.rectified:
            raise InputError(
                f"under {packing.model.activation}, a neuron's weights must be read to learn that "
                "it can be skipped, so it would save no reads"
            )
        if self.setup.requested.record == "tile":
            raise InputError("record=tile computes whole tiles, so skipping saves nothing")
        is_quantised = packing.layout.quant not in FLOAT_TYPES
        if packing.record == "tile" and packing.quant == "own" and is_quantised:
            raise InputError(
                "it would have to quantise this file's weights again; to allow that, "
                "add --set record=neuron"
            )

    def _sparsity(self, streams: bool) -> None:
        """Predictors for a ReLU, whose kernel already skips exactly. Otherwise, thresholds."""
        self._check_store(streams)
        packing, budget = self.prepared.store.packing, self._budget
        rectified, installed = packing.model.rectified, registry.selectors().values()
        selectors = [one for one in installed if isinstance(one, Threshold) != rectified]
        by_selector = calibrated(self.prepared, selectors, self.texts, self.reporter)
        allocators = sparsity_allocators(by_selector, self._fixed, self.reporter)
        savings = {
            name: (1 - d.touched(budget)) * _ffn_share(packing) for name, d in allocators.items()
        }

        def offer(name: str) -> None:
            if savings[name] < _LEAST_SAVING:
                raise InputError(
                    f"within the budget of {budget:g}, it would save only "
                    f"{savings[name]:.1%} of a token's bytes"
                )
            meter = LossMeter(self._by_neuron(by_selector[name]), self._fixed, self.reporter)
            self._add(fit_option(name, meter, allocators[name], budget))

        # Thresholds all run the same code, so only the one that saves most is worth a race.
        for name in sorted(savings, key=lambda name: -savings[name])[: None if rectified else 1]:
            self._unless_refused(f"the selector {name}", partial(offer, name))

    def _by_neuron(self, prepared: Prepared) -> Prepared:
        if prepared.store.manifest.record == "neuron":
            return prepared
        setup = replace(
            self.setup,
            memory_bytes=prepared.memory_bytes,
            backend=prepared.backend,
            knobs={**self.setup.knobs, "record": "neuron"},
        )
        return replace(prepared, store=pack(prepared.model, setup, self.reporter).store)


def with_selector(
    prepared: Prepared, fixed: Mapping[str, Any], setup: Setup, texts: Texts, reporter: Reporter
) -> tuple[Prepared, dict[str, Any]]:
    """Prepares a lossy selector that the user named. Without a sparsity, it spends the budget."""
    selector = lossy_selector(fixed.get("selector", "dense"))
    if not selector:
        return prepared, dict(fixed)
    budget, nothing = max_loss(setup, prepared.store.architecture), {"sparsity": (0.0,)}
    if not (any(fixed["sparsity"]) if "sparsity" in fixed else budget):
        if "sparsity" not in fixed:
            reporter.note(
                f"The quality budget is 0, so {selector.name} skips nothing; see --max-kl."
            )
        return prepared, {**nothing, **fixed}
    by_selector = calibrated(prepared, [selector], texts, reporter)
    prepared = by_selector[selector.name]
    if "sparsity" in fixed:
        return prepared, dict(fixed)
    meter = LossMeter(prepared, fixed, reporter)
    allocator = sparsity_allocators(by_selector, fixed, reporter)[selector.name]
    option = fit_option(selector.name, meter, allocator, budget)
    if found := option and meter.remembered(
        partial(_verified, meter, option), "verified", budget, fixed
    ):
        return prepared, {**fixed, **found, "sparsity": tuple(found["sparsity"])}
    reporter.note(f"No level of {selector.name} stays within {budget:g}, so nothing is skipped.")
    return prepared, {**fixed, **nothing}


def _verified(meter: LossMeter, option: LossyOption) -> dict[str, Any] | None:
    found = option.verified(meter.params(option.setting.knobs))
    return found.model_dump(include={"sparsity", "mean_stand_in"}) if found else None
