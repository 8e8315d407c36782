"""The ways in which one model can run: lossless, or with one of its lossy options."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from pinfer_tune.deploy.lossy import LossyOption
from pinfer_tune.deploy.options import RequestedKnobs
from pinfer_tune.deploy.prepared import Prepared
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.workload import Workload
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.outcomes import Trial
from pinfer_tune.system.errors import InputError
from pinfer_tune.targets.engine.space import LOSSLESS, Space, Spaces, TimedWork


@dataclass(frozen=True)
class Variants:
    """It holds no engine and no profile, so it can be sent to a worker."""

    prepared: Prepared  # the lossless one
    knobs: RequestedKnobs
    objective: Objective
    options: tuple[LossyOption, ...] = ()
    workload: Workload | None = None

    def space(self, option: LossyOption | None = None, accelerator: str = "") -> Space:
        fixed = self.knobs.fixed | (option.setting.knobs if option else {})
        if accelerator:
            fixed["accelerator"] = accelerator
        fitter = (option.prepared if option else self.prepared).fitter()
        work = TimedWork.of(self.objective, self.workload)
        return Space(fitter, replace(self.knobs, fixed=fixed), work)

    def space_of(self, params: Params) -> Space:
        return self.space(self.option(params), params.accelerator)

    def spaces(self) -> Spaces:
        """Each variant on the CPU alone, and with each accelerator that was found and not named."""
        others = {option.name: self.space(option) for option in self.options}
        for option in () if "accelerator" in self.knobs.fixed else (None, *self.options):
            for found in (option.prepared if option else self.prepared).offloads:
                with suppress(InputError):  # it cannot meet a range that the user gave
                    name = f"{option.name if option else LOSSLESS} with {found}"
                    others[name] = self.space(option, found)
        return Spaces(self.space(), others, shrinks=self.objective.name == "memory")

    def option(self, params: Params) -> LossyOption | None:
        """The lossy option that these params turn on."""
        for option in self.options if params.lossy else ():
            knobs = option.setting.knobs
            name = "kv_type" if params.kv_type != "f16" else "selector"
            if knobs.get(name, "routing_slack" in knobs and "router") == getattr(params, name):
                return option
        return None

    def prepared_for(self, params: Params) -> Prepared:
        option = self.option(params)
        return option.prepared if option else self.prepared


def unused_options(variants: Variants, trials: Sequence[Trial[Params]]) -> Iterator[str]:
    """Why a lossless config was chosen over each lossy option that ran."""
    best: dict[str | None, float] = {}
    for trial in trials:
        name = option.name if (option := variants.option(trial.params)) else None
        best[name] = max(best.get(name, 0), trial.measured.tokens_per_s if trial.measured else 0)
    lossless = best.pop(None, 0)
    for name, speed in best.items():
        against = f", against {lossless:.1f} without it" if lossless else ""
        yield (
            f"Nothing is skipped, since {name} gave no proven gain: "
            f"its best single run made {speed:.1f} tokens/s{against}."
        )


def unused_accelerators(
    variants: Variants, trials: Sequence[Trial[Params]], chosen: Params
) -> Iterator[str]:
    """What became of each accelerator that was found, and is not in the chosen config."""

    def best(name: str) -> float:
        ran = (trial.measured for trial in trials if trial.params.accelerator == name)
        return max((measured.tokens_per_s for measured in ran if measured), default=0)

    for name in sorted(variants.prepared.offloads.keys() - {chosen.accelerator}):
        own = [trial for trial in trials if trial.params.accelerator == name]
        faults = [trial.detail for trial in own if trial.failed]
        wrong = [trial.detail for trial in own if trial.outcome == "wrong_answer"]
        why = f"its trials failed ({faults[-1]})" if faults else "the search ended before its turn"
        if wrong:
            why = f"it gave a wrong answer ({wrong[0]})"
        elif best(name):
            why = f"it gave no proven gain: its best single run made {best(name):.1f} tokens/s"
            why += f", against {rival:.1f}" if (rival := best(chosen.accelerator)) else ""
        yield f"The backend {name} is not used, since {why}."
