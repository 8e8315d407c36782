"""Before the knobs are searched: the fastest precision whose loss is inside the budget."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Literal

from pydantic import TypeAdapter

from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.deploy.options import SearchOptions, Setup
from pinfer_tune.deploy.precision_loss import losses_against
from pinfer_tune.deploy.precisions import Offer
from pinfer_tune.deploy.prepare import pack, plan_memory
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.deploy.source_loss import source_loss
from pinfer_tune.hooks import registry
from pinfer_tune.measure.device import this_device
from pinfer_tune.measure.paired import geometric_mean, paired_ratio, rounds
from pinfer_tune.measure.quality import SourceLoss
from pinfer_tune.measure.requests import Requests, time_requests
from pinfer_tune.measure.speed import LEAST_TOKENS_FOR_P99, Passage, Speed, measure, measure_fully
from pinfer_tune.results.tuned import Candidate
from pinfer_tune.search.confirming import summary
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import remembered
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size

DEFAULT_MAX_SOURCE_KL = 0.05
_TIMED_TOKENS = 48
_RACE_SHARE, _LEAST_ROUNDS, _MOST_ROUNDS = 0.2, 3, 12  # the share is of --time
_TIE = 0.98  # a more precise one wins if it has this share of the best speed


@dataclass(frozen=True)
class ChosenPrecision:
    """The one that was chosen, and the evidence for it."""

    offer: Offer
    max_source_kl: float
    candidates: list[Candidate]

    @property
    def loss(self) -> SourceLoss | None:
        """The one that was held to the budget. None for the most precise, which has its own."""
        chosen = next(one for one in self.candidates if one.outcome == "chosen")
        if chosen is self.candidates[0]:
            return None
        return SourceLoss(chosen.source_kl, chosen.source_top1_agreement)


@dataclass(eq=False)
class _Entry:
    offer: Offer
    loss: SourceLoss
    deployed: Deployment | None  # None if it does not fit the memory
    runs: list[Speed] = field(default_factory=list)

    def is_within(self, max_source_kl: float) -> bool:
        return self.loss.source_kl is not None and self.loss.source_kl <= max_source_kl


def _memory_refusal(offer: Offer, setup: Setup) -> InputError | None:
    fitter, least_bytes = plan_memory(offer.model, offer.description, setup, Reporter())
    fixed = setup.on_cpu.requested.fixed
    return fitter.too_small(least_bytes, fixed) if least_bytes > fitter.budget_bytes else None


def _packed(offer: Offer, setup: Setup, reporter: Reporter) -> Prepared:
    """One that does not fit the budget may still be the one to compare with."""
    setup = offer.applied_to(setup.on_cpu)
    fitter, least_bytes = plan_memory(offer.model, offer.description, setup, Reporter())
    if least_bytes > fitter.budget_bytes:
        setup = replace(setup, memory_bytes=least_bytes)
        size = format_size(least_bytes)
        reporter.note(f"{offer.name} does not fit --memory. Measuring its loss takes {size}.")
    return pack(offer.model, setup, reporter)


def _losses(
    offers: Sequence[Offer], setup: Setup, budget: float, reporter: Reporter
) -> list[tuple[Offer, SourceLoss]]:
    """`offers` have the most precise first."""
    best, *others = offers
    if all(offer.model == best.model and offer.quant for offer in offers):  # of one checkpoint
        found = list[tuple[Offer, SourceLoss]]()
        for offer in reversed(offers):
            kls = [loss.source_kl for _, loss in found]
            if offer.quant == "f16" and any(kl is None or kl <= budget for kl in kls):
                continue  # it is twice the size of q8_0, so it would not be faster
            found.insert(0, (offer, source_loss(_packed(offer, setup, reporter), reporter)))
        if all(loss.source_kl is not None for _, loss in found):
            return found
        if not found[1:]:
            raise InputError(
                f"--max-source-kl needs the weights of {best.model} on this machine, "
                "to measure the loss against; download them, such as with `hf download`"
            )
        best, *others = (offer for offer, _ in found)
    stores = [_packed(offer, setup, reporter) for offer in (best, *others)]
    losses = [SourceLoss(0, 1), *losses_against(stores[0], stores[1:], reporter)]
    return list(zip((best, *others), losses, strict=True))


def _time(deployed: Deployment, options: SearchOptions) -> Speed:
    prepared, spec, objective = deployed.prepared, deployed.spec, options.objective.name
    timed = LEAST_TOKENS_FOR_P99 if objective == "p99" else _TIMED_TOKENS
    passage = Passage.of(prepared.evaluation()[1], timed)
    if workload := options.workload:
        requests = Requests(workload, passage.text, timed, prepared.spare_bytes(spec.params))
        return time_requests(spec, requests).measured
    return measure_fully(spec, passage)[0] if objective == "ttft" else measure(spec, passage)


def _race(entries: Sequence[_Entry], budget: float, options: SearchOptions) -> _Entry:
    """In interleaved rounds, until one leads or the time is up. The report plots the others too."""

    def rates(entry: _Entry) -> list[float]:
        return [options.objective.rate(run) for run in entry.runs]

    def run(entry: _Entry) -> None:
        if entry.deployed and (entry in racing or not entry.runs):
            entry.runs.append(_time(entry.deployed, options))

    racing = [entry for entry in entries if entry.deployed and entry.is_within(budget)]
    smallest = racing[-1]
    deadline = time.monotonic() + _RACE_SHARE * options.time_s
    each = [partial(run, entry) for entry in entries]
    for done, _ in enumerate(
        rounds(each, least=_LEAST_ROUNDS, most=_MOST_ROUNDS, deadline=deadline), 1
    ):
        leader = max(map(rates, racing), key=geometric_mean)
        if done >= _LEAST_ROUNDS:
            racing = [one for one in racing if paired_ratio(rates(one), leader).high >= _TIE]
        if len(racing) == 1 or options.objective.name == "memory":
            break
    if options.objective.name == "memory":  # which also gives the most speed for each byte
        return smallest
    best = max(geometric_mean(rates(entry)) for entry in racing)
    return next(entry for entry in racing if geometric_mean(rates(entry)) >= _TIE * best)


def _why_not(entry: _Entry, budget: float) -> Literal["over_budget", "slower", "does_not_fit"]:
    if not entry.is_within(budget):
        return "over_budget"
    return "slower" if entry.deployed else "does_not_fit"


def _candidate(entry: _Entry, winner: _Entry, budget: float) -> Candidate:
    speed = summary(entry.runs).model_dump(include=set(Speed.model_fields)) if entry.runs else None
    return Candidate(
        model=entry.offer.model,
        quant=entry.offer.name,
        source_kl=entry.loss.source_kl,
        source_top1_agreement=entry.loss.source_top1_agreement,
        measured=Speed(**speed) if speed else None,
        runs=len(entry.runs),
        outcome="chosen" if entry is winner else _why_not(entry, budget),
    )


def _why_none(entries: Sequence[_Entry], setup: Setup, budget: float) -> InputError:
    losses = ", ".join(f"{one.offer.name} {one.loss.source_kl or 0:.2g}" for one in entries)
    if not (within := [entry.offer for entry in entries if entry.is_within(budget)]):
        return InputError(f"no precision is within a --max-source-kl of {budget:g}: {losses}")
    cause = _memory_refusal(within[-1], within[-1].applied_to(setup))
    return InputError(
        f"for {within[-1].name}, the smallest within a --max-source-kl of {budget:g}, {cause}. "
        f"The losses are: {losses}"
    )


def choose_precision(
    offers: Sequence[Offer], setup: Setup, options: SearchOptions, reporter: Reporter
) -> ChosenPrecision:
    """Each runs in its default config. The choice is remembered, so that a search can resume."""
    budget = DEFAULT_MAX_SOURCE_KL if options.max_source_kl is None else options.max_source_kl
    if refusal := _memory_refusal(offers[-1], offers[-1].applied_to(setup)):
        raise refusal
    entries = []
    for offer, loss in _losses(offers, setup, budget, reporter):
        own = offer.applied_to(setup.without_ranges)
        deployed = (
            None
            if _memory_refusal(offer, own)
            else deployment(offer.model, own, reporter, measured=True)
        )
        entries.append(_Entry(offer, loss, deployed))
    if not any(entry.deployed and entry.is_within(budget) for entry in entries):
        raise _why_none(entries, setup, budget)

    adapter = TypeAdapter(list[Candidate])

    def race() -> str:
        with reporter.task("Timing the precisions"):
            winner = _race(entries, budget, options)
        return adapter.dump_json([_candidate(one, winner, budget) for one in entries]).decode()

    specs = [(one.offer.model, one.deployed and repr(one.deployed.spec)) for one in entries]
    terms = budget, repr(options.objective), repr(options.workload), asdict(this_device())
    key = "precision", specs, *terms, registry.code_digest("native")
    candidates = adapter.validate_json(remembered(key, race))
    index = [one.outcome for one in candidates].index("chosen")
    return ChosenPrecision(entries[index].offer, budget, candidates)
