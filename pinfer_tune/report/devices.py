"""The best config for each device, from the studies in a database or from tuned folders."""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pinfer_tune.engine.knobs import Params
from pinfer_tune.measure.paired import Ratio
from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.objective import Objective
from pinfer_tune.results.tuned import FILE_NAME, Setting, Tuned, find_any_tuned
from pinfer_tune.search.outcomes import Traits, best_safe_trial, faulty_components
from pinfer_tune.search.storage import Database
from pinfer_tune.search.study import Study
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.passwords import masked_model
from pinfer_tune.targets.engine.target import EngineTarget


@dataclass(frozen=True)
class Best:
    device: dict[str, Any]
    model: str
    label: str | None
    quant: str | None
    budget: dict[str, Any]
    objective: Objective
    study: str | None
    trials: int
    params: Params | Setting
    measured: Speed
    speedup: Ratio | None  # None for a single run that is not yet confirmed
    runtime: str | None

    @property
    def task(self) -> str:
        """Configs compete only where all of this is the same."""
        task = [self.device, self.model, self.quant, self.runtime, self.budget]
        return json.dumps([*task, asdict(self.objective)], sort_keys=True)

    @property
    def rank(self) -> tuple[bool, float]:
        """Higher is better. A confirmed config comes before any other."""
        if self.objective.name == "memory":
            return bool(self.speedup), -self.measured.peak_rss_bytes
        return bool(self.speedup), self.objective.rate(self.measured)


def _traits(params: Params | Setting) -> Traits:
    return EngineTarget.traits(params) if isinstance(params, Params) else Traits()


def _of_study(study: Study[Any]) -> Best | None:
    about, trials = study.about, study.trials()
    objective = Objective(**about["objective"])
    params: Params | Setting
    measured: Speed
    faulty = faulty_components(trials, _traits)
    sound = (trial for trial in trials if _traits(trial.params).component not in faulty)
    tuned, best = study.result(), best_safe_trial(sound, _traits, objective)
    if tuned and tuned.search.confirmed:
        params, measured, speedup = tuned.params, tuned.measured, tuned.speedup
    elif best and best.measured:
        params, measured, speedup = best.params, best.measured, None
    elif tuned:
        params, measured, speedup = tuned.params, tuned.measured, None
    else:
        return None
    return Best(
        about["device"], masked_model(about["model"]), about["label"], about.get("quant"),
        about["budget"], objective, study.name, sum(t.finished for t in trials), params, measured,
        speedup, about.get("runtime"),
    )  # fmt: skip


def _kind_of(about: Mapping[str, Any]) -> type[Params | Setting]:
    return Setting if "runtime" in about else Params


def _in_database(database: Database) -> list[Best]:
    if database.file and not database.file.is_file():
        raise InputError(f"there is no study in {database}")
    with database.open() as storage:
        return list(filter(None, map(_of_study, Study.every(storage, _kind_of))))


def _in_folder(folder: Path) -> Iterator[Best]:
    database, studied = Database.of(None, folder), list[Best]()
    if database.file and database.file.is_file():
        studied = _in_database(database)
    elif not (folder / FILE_NAME).is_file():
        raise InputError(
            f"{folder} is no folder that `run` wrote: it has no study and no {FILE_NAME}"
        )
    yield from studied
    tuned, _ = find_any_tuned(str(folder)) or (None, None)
    if tuned and tuned.search.study not in {best.study for best in studied}:
        search = tuned.search
        quant, runtime = (
            (tuned.store.quant, None) if isinstance(tuned, Tuned) else (None, tuned.backend)
        )
        yield Best(
            asdict(tuned.device), tuned.model, tuned.label, quant,
            tuned.budget.model_dump(), Objective(search.objective, search.min_tokens_per_s),
            search.study, search.trials, tuned.params, tuned.measured,
            tuned.speedup if search.confirmed else None, runtime,
        )  # fmt: skip


def best_by_device(folders: Iterable[Path], storage: str | None) -> list[Best]:
    """One for each device, model, budget and objective."""
    found = _in_database(Database.of(storage, Path())) if storage else []
    shared = {best.study for best in found}
    found += [best for folder in folders for best in _in_folder(folder) if best.study not in shared]
    by_task = {best.task: best for best in sorted(found, key=lambda best: best.rank)}
    return [by_task[task] for task in sorted(by_task)]
