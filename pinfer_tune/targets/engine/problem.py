"""All that decides a search on our own engine. It can be sent to a worker."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from pinfer_tune.deploy.calibrating import Option
from pinfer_tune.deploy.options import Knobs
from pinfer_tune.deploy.prepare import Prepared
from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.quality import SourceLoss
from pinfer_tune.results.tuned import Budget
from pinfer_tune.search.objective import Objective
from pinfer_tune.system.errors import InputError
from pinfer_tune.targets.engine.space import LOSSLESS, Space, Spaces


@dataclass(frozen=True)
class Problem:
    prepared: Prepared
    knobs: Knobs
    budget: Budget
    objective: Objective
    shared_profile: Path | None = None  # for the tuned folder, where the profile has a user's text
    options: tuple[Option, ...] = ()
    source_losses: Mapping[Path, SourceLoss] = field(default_factory=dict)  # by store

    def space(self, option: Option | None = None, accelerator: str = "") -> Space:
        fixed = self.knobs.fixed | (option.setting.knobs if option else {})
        if accelerator:
            fixed["accelerator"] = accelerator
        fitter = (option.prepared if option else self.prepared).fitter()
        return Space(
            fitter, replace(self.knobs, fixed=fixed), prompts=self.objective.name == "ttft"
        )

    def spaces(self) -> Spaces:
        """An accelerator that was found, and not named, races the CPU alone."""
        others = {option.name: self.space(option) for option in self.options}
        for option in () if "accelerator" in self.knobs.fixed else (None, *self.options):
            for found in (option.prepared if option else self.prepared).offloads:
                with suppress(InputError):  # it cannot meet a range that the user gave
                    name = f"{option.name if option else LOSSLESS} with {found}"
                    others[name] = self.space(option, found)
        return Spaces(self.space(), others, shrinks=self.objective.name == "memory")

    def option(self, params: Params) -> Option | None:
        """The one that these params turn on."""
        for option in self.options if params.lossy else ():
            if option.setting.knobs.get("selector", "router") == params.selector:
                return option
        return None

    def prepared_for(self, params: Params) -> Prepared:
        option = self.option(params)
        return option.prepared if option else self.prepared

    def deployed_for(self, params: Params) -> Prepared:
        """The same, with the profile that the tuned folder gets."""
        prepared = self.prepared_for(params)
        return replace(prepared, profile=self.shared_profile or prepared.profile)

    def source_loss(self, params: Params) -> SourceLoss:
        return self.source_losses[self.prepared_for(params).store.folder]
