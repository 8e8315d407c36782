"""A search's trials, kept in an Optuna study that any number of workers may share."""

import hashlib
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any, Generic

import optuna
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from pinfer_tune.measure.speed import Measured, RuntimeMeasured
from pinfer_tune.results.out_folder import outranks
from pinfer_tune.results.tuned import AnyTuned, parse_tuned
from pinfer_tune.search.outcomes import C, Fault, Outcome, Run, Trial
from pinfer_tune.system import _native
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.interrupts import holding_interrupts
from pinfer_tune.system.memo import digest

SCHEMA_VERSION = 1
PREFIX = "pinfer-tune-"

_EXPIRES_S = 3600  # after this, another machine's running trial is taken for lost


def _code_digest() -> str:
    """Of the files themselves, since a checkout changes while its version stays.

    Backends and plugins are left to the target, which knows the ones that it uses.
    """
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    sources = [path for path in sources if not {"backends", "plugins"} & set(path.parts[-3:-1])]
    files = (*sources, Path(_native.__file__))
    return digest([hashlib.sha256(path.read_bytes()).hexdigest() for path in files])


def read_trial(stored: FrozenTrial, kind: type[C]) -> Trial[C]:
    params = kind.model_validate(stored.user_attrs["knobs"])
    if stored.state not in (TrialState.COMPLETE, TrialState.PRUNED):
        outcome: Outcome = "running" if stored.state == TrialState.RUNNING else "lost"
        return Trial(stored.number, params, stored.params, outcome)
    found, measured = stored.user_attrs["result"], None
    if figures := found.get("measured"):
        measured = (RuntimeMeasured if "figures" in figures else Measured).model_validate(figures)
    return Trial(
        stored.number, params, stored.params, found["outcome"], stored.value or None, measured,
        found.get("deviation"), found.get("detail"),
    )  # fmt: skip


class Study(Generic[C]):
    """Ctrl-C waits for each use of the database, whose library would log it as a failure."""

    @holding_interrupts()
    def __init__(self, storage: BaseStorage, name: str, kind: type[C]) -> None:
        self.name, self._storage, self._kind = name, storage, kind
        self.last_read: list[Trial[C]] = []  # a search can end with these, without the database
        self._id = storage.get_study_id_from_name(name)
        self.about = storage.get_study_user_attrs(self._id)
        if (found := self.about.get("schema_version", SCHEMA_VERSION)) != SCHEMA_VERSION:
            raise InputError(
                f"the study {name} has schema_version {found}, and this release reads up to "
                f"{SCHEMA_VERSION}; upgrade pinfer-tune"
            )

    @classmethod
    @holding_interrupts()
    def open(
        cls, storage: BaseStorage, identity: object, about: Mapping[str, Any], kind: type[C]
    ) -> "Study[C]":
        """Joins the study with this identity, or starts it. `about` is for people."""
        name = PREFIX + digest(SCHEMA_VERSION, _code_digest(), identity)
        study = optuna.create_study(
            storage=storage, study_name=name, direction="maximize", load_if_exists=True
        )
        versions = {"version": version("pinfer-tune"), "schema_version": SCHEMA_VERSION}
        for key, value in {**about, **versions}.items():
            if key not in study.user_attrs:
                study.set_user_attr(key, value)
        return cls(storage, name, kind)

    @classmethod
    @holding_interrupts()
    def every(
        cls, storage: BaseStorage, kind_of: Callable[[Mapping[str, Any]], type[Any]]
    ) -> list["Study[Any]"]:
        """Ours, since a database may hold others too. `kind_of` is given each one's `about`."""
        return [
            cls(storage, study.study_name, kind_of(study.user_attrs))
            for study in storage.get_all_studies()
            if study.study_name.startswith(PREFIX) and "schema_version" in study.user_attrs
        ]

    @holding_interrupts()
    def stored(self) -> list[FrozenTrial]:
        trials = self._storage.get_all_trials(self._id, deepcopy=False)
        return [trial for trial in trials if "knobs" in trial.user_attrs]

    def trials(self) -> list[Trial[C]]:
        self.last_read = [read_trial(trial, self._kind) for trial in self.stored()]
        return self.last_read

    @holding_interrupts()
    def recall(self, key: str) -> Any:
        return self._storage.get_study_system_attrs(self._id).get(PREFIX + key)

    @holding_interrupts()
    def keep(self, key: str, value: Any) -> None:
        self._storage.set_study_system_attr(self._id, PREFIX + key, value)

    def result(self) -> AnyTuned | None:
        """The config that a worker left in the study."""
        result = self.recall("result")
        return parse_tuned(result, Path(self.name)) if result else None

    def offer_result(self, tuned: AnyTuned) -> None:
        """Keeps it, unless the study has a result with more evidence."""
        earlier = self.result()
        if not (earlier and outranks(earlier, tuned)):
            self.keep("result", tuned.model_dump(mode="json"))

    def abandon_transaction(self) -> None:
        """A second Ctrl-C may have come in the middle of one."""
        self._storage.remove_session()

    @holding_interrupts()
    def mark_abandoned_trials(self) -> None:
        """Call it only during a turn, when no other trial can be running on this machine."""
        for trial in self._storage.get_all_trials(self._id, False, [TrialState.RUNNING]):
            host, started = trial.user_attrs.get("host"), trial.user_attrs.get("started", 0)
            if host == socket.gethostname() or time.time() - started > _EXPIRES_S:
                self.end(trial._trial_id, None)

    @holding_interrupts()
    def begin(self, proposal: FrozenTrial, params: C) -> int:
        """Stores a running trial in one step, and returns its id."""
        attributes = {
            "knobs": params.model_dump(mode="json"),
            "host": socket.gethostname(),
            "started": time.time(),
        }
        running = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params=proposal.params,
            distributions=proposal.distributions,
            user_attrs=attributes,
        )
        running.datetime_start = datetime.now()
        return self._storage.create_new_trial(self._id, running)

    @holding_interrupts()
    def end(self, trial_id: int, result: Run | Fault | None, value: float = 0) -> None:
        """Without a result, the trial is lost."""
        with suppress(optuna.exceptions.UpdateFinishedTrialError):  # another worker marked it lost
            if result is None:
                self._storage.set_trial_state_values(trial_id, TrialState.FAIL)
                return
            state, found = TrialState.COMPLETE, dict[str, Any]()
            if isinstance(result, Fault):
                found |= {"outcome": result.kind, "detail": result.detail}
            else:
                state = TrialState.PRUNED if result.cut_short else state
                found["outcome"] = "pruned" if result.cut_short else "ok"
                found["measured"] = result.measured.model_dump(mode="json")
                found["deviation"] = result.deviation
            self._storage.set_trial_user_attr(trial_id, "result", found)
            self._storage.set_trial_state_values(trial_id, state, [value])
