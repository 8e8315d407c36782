"""The ways in which one model can run: lossless, or with one of its lossy options."""

from contextlib import suppress
from dataclasses import dataclass, replace

from pinfer_tune.deploy.calibrating import LossyOption
from pinfer_tune.deploy.options import RequestedKnobs
from pinfer_tune.deploy.prepare import Prepared
from pinfer_tune.engine.knobs import Params
from pinfer_tune.results.objective import Objective
from pinfer_tune.system.errors import InputError
from pinfer_tune.targets.engine.space import LOSSLESS, Space, Spaces


@dataclass(frozen=True)
class Variants:
    """It holds no engine and no profile, so it can be sent to a worker."""

    prepared: Prepared  # the lossless one
    knobs: RequestedKnobs
    objective: Objective
    options: tuple[LossyOption, ...] = ()

    def space(self, option: LossyOption | None = None, accelerator: str = "") -> Space:
        fixed = self.knobs.fixed | (option.setting.knobs if option else {})
        if accelerator:
            fixed["accelerator"] = accelerator
        fitter = (option.prepared if option else self.prepared).fitter()
        return Space(
            fitter, replace(self.knobs, fixed=fixed), prompts=self.objective.name == "ttft"
        )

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
            if option.setting.knobs.get("selector", "router") == params.selector:
                return option
        return None

    def prepared_for(self, params: Params) -> Prepared:
        option = self.option(params)
        return option.prepared if option else self.prepared
