"""From the models that the user named to a search on our own engine."""

from collections.abc import Callable, Sequence
from functools import partial

from pinfer_tune.deploy.options import SearchOptions, Setup
from pinfer_tune.deploy.precisions import Offer, check_one_model, offers
from pinfer_tune.results.out_folder import Subject
from pinfer_tune.system import worker
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.engine.build import build_target
from pinfer_tune.targets.engine.precision_choice import choose_precision
from pinfer_tune.targets.engine.target import EngineTarget


def _offers(models: Sequence[str], setup: Setup, auto: bool, reporter: Reporter) -> list[Offer]:
    found = offers(models, reporter, convert=auto, at_hand=True)
    if len(found) == 1:  # only its loss is to be checked, at the precision that it would have
        found = [Offer(found[0].description, setup.quant or ("q8_0" if found[0].quant else None))]
    elif setup.quant:
        raise InputError("--quant would convert every one of the files; give one, or leave it out")
    if not all(one.description.architecture.transformer for one in found):
        raise InputError("a replay has no logits, so its precision cannot be chosen by its KL")
    check_one_model(found)
    return [Offer(one.description, one.quant) for one in found]


def precisions_to_try(
    models: Sequence[str], setup: Setup, options: SearchOptions, reporter: Reporter
) -> list[Offer]:
    """Empty where the user has made the choice."""
    if len(models) == 1 and not options.chooses_quant and options.max_source_kl is None:
        return []
    return worker.call(partial(_offers, models, setup, options.chooses_quant, reporter))


def engine_search(
    model: str, choices: Sequence[Offer], setup: Setup, options: SearchOptions, reporter: Reporter
) -> tuple[Subject, Callable[[], EngineTarget]]:
    """What `run_search` takes. `model` is used if there are no `choices`."""
    build = partial(
        build_target, objective=options.objective, reporter=reporter, workload=options.workload
    )
    if not choices:
        return Subject(model), partial(build, model, setup)

    def build_the_best() -> EngineTarget:
        chosen = choose_precision(choices, setup, options, reporter)
        return build(chosen.offer.model, chosen.offer.applied_to(setup), precision=chosen)

    names = tuple(offer.model for offer in choices)
    return Subject(names[0], other_names=names[1:]), build_the_best
