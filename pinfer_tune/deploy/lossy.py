"""Which lossy knobs join a search, and why the others do not."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from pinfer_tune.deploy.calibrating import (
    LossMeter,
    LossyOption,
    calibrated,
    fit_option,
    routing_dial,
    sparsity_dials,
)
from pinfer_tune.deploy.options import Setup, max_loss
from pinfer_tune.deploy.prepare import Prepared, pack, with_trace
from pinfer_tune.deploy.texts import Texts
from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.support import lossy_selector
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.selector import Threshold
from pinfer_tune.store.layout import Packing
from pinfer_tune.system.errors import DamagedStoreError, InputError, RunError
from pinfer_tune.system.progress import Reporter

ROUTING = "cache-aware routing"

_LEAST_SAVING = 0.04  # of a token's bytes; a smaller gain could not be told from noise
# Slack is first set on the cache that usually wins. The winner's is checked at the end.
_USUAL_CACHE = {"hot_neuron_threshold": 0, "cache_policy": "decay", "prefetch_depth": 0}


def _ffn_share(packing: Packing) -> float:
    """Of the bytes that a dense token goes through."""
    model = packing.model
    ffn = packing.record_bytes * (model.top_k or 1) / model.experts
    others = [t.size_bytes for name, t in packing.resident("dense").items() if name != "inputs"]
    return ffn / (ffn + sum(others))


@dataclass
class LossyOptions:
    """Collects the lossy options that are worth searching, and a note on each that is not."""

    prepared: Prepared
    setup: Setup
    texts: Texts
    reporter: Reporter
    options: list[LossyOption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def _fixed(self) -> dict[str, Any]:
        return self.setup.requested.fixed

    @property
    def _budget(self) -> float:
        return max_loss(self.setup, self.prepared.store.architecture)

    def collect(self, default: Params, *, decoding: bool) -> None:
        model, fixed = self.prepared.store.architecture, self._fixed
        if not self._budget or default.lossy:
            return
        streams = default.hot_neuron_threshold < 1
        if model.top_k > 1 and streams and decoding and "routing_slack" not in fixed:
            self._unless_refused(ROUTING, self._routing)
        if "selector" not in fixed and "sparsity" not in fixed:
            self._unless_refused("neuron sparsity", lambda: self._sparsity(streams))

    def adapt(self, ready: Callable[[LossyOption], Prepared]) -> None:
        """Leaves out any option that `ready` refuses."""

        def keep(option: LossyOption) -> None:
            self.options.append(replace(option, prepared=ready(option)))

        collected, self.options = self.options, []
        for option in collected:
            self._unless_refused(f"the option {option.name}", partial(keep, option))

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
        self.options.append(replace(option, prepared=with_trace(option.prepared, params)))

    def _routing(self) -> None:
        meter = LossMeter(self.prepared, _USUAL_CACHE | self._fixed, self.reporter)
        self._add(fit_option(ROUTING, meter, routing_dial(meter), self._budget))

    def _check_store(self, streams: bool) -> None:
        packing = self.prepared.store.packing
        if streams and not packing.model.rectified:
            raise InputError(
                f"under {packing.model.activation}, a neuron's weights must be read to learn that "
                "it can be skipped, so it would save no reads"
            )
        if self.setup.requested.record == "tile":
            raise InputError("record=tile computes whole tiles, so skipping saves nothing")
        if packing.record == "tile" and packing.quant == "own" and packing.layout.quant != "f16":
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
        dials = sparsity_dials(by_selector, self._fixed, self.reporter)
        savings = {name: (1 - d.touched(budget)) * _ffn_share(packing) for name, d in dials.items()}

        def offer(name: str) -> None:
            if savings[name] < _LEAST_SAVING:
                raise InputError(
                    f"within the budget of {budget:g}, it would save only "
                    f"{savings[name]:.1%} of a token's bytes"
                )
            meter = LossMeter(self._by_neuron(by_selector[name]), self._fixed, self.reporter)
            self._add(fit_option(name, meter, dials[name], budget))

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
    dial = sparsity_dials(by_selector, fixed, reporter)[selector.name]
    option = fit_option(selector.name, meter, dial, budget)
    if found := option and meter.remembered(
        partial(_verified, meter, option), "verified", budget, fixed
    ):
        return prepared, {**fixed, **found, "sparsity": tuple(found["sparsity"])}
    reporter.note(f"No level of {selector.name} stays within {budget:g}, so nothing is skipped.")
    return prepared, {**fixed, **nothing}


def _verified(meter: LossMeter, option: LossyOption) -> dict[str, Any] | None:
    found = option.verified(meter.params(option.setting.knobs))
    return found.model_dump(include={"sparsity", "mean_stand_in"}) if found else None
