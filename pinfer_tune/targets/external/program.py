"""What a runtime plugin provides."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Literal, Protocol

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

if TYPE_CHECKING:
    from pinfer_tune.deploy.texts import Texts
    from pinfer_tune.measure.speed import RuntimeMeasured
    from pinfer_tune.measure.workload import Workload
    from pinfer_tune.results.launch import Launch
    from pinfer_tune.targets.external.knobs import Knob, Values
    from pinfer_tune.targets.external.watching import Bounds

Phase = Literal["decoding", "prompts", "clients"]  # what alone a knob may affect


class TakesNoWorkloadError(InputError):
    """The program times requests of its own, and cannot be sent ours."""


@dataclass(frozen=True)
class Job:
    model: str | None  # absolute, where it is a path
    folder: Path | None  # --runtime-path
    texts: "Texts"  # trials run on the calibration text, and confirmation on the other
    objective: str
    context: int
    memory_bytes: int | None
    max_kl: float | None  # None leaves a description to its own limits, and is 0 for a plugin
    time_s: float
    reporter: Reporter = field(default_factory=Reporter)
    workload: "Workload | None" = None

    @property
    def clients(self) -> int:
        return self.workload.concurrency if self.workload else 1

    def why_idle(self, affects: Phase | None) -> str:
        """Why a knob that affects only this is not worth a search. Empty if it is."""
        if affects == "decoding" and self.objective == "ttft" and self.clients == 1:
            return "since they change only decoding"
        if affects == "prompts" and self.objective == "speed" and not self.workload:
            return "since they change only prompts (see --workload, or --objective ttft)"
        if affects == "clients" and self.clients == 1:
            return "since they matter only with several clients (see --objective throughput)"
        return ""


@dataclass(frozen=True)
class Quality:
    kl: float | None = None
    figures: dict[str, float] = field(default_factory=dict)


class Program(Protocol):
    """A runtime, opened for one job. The first setting that it runs and checks is the default."""

    name: str
    path: str
    version: str  # changes whenever its speed could
    knobs: Sequence["Knob"]
    notes: Sequence[str] = ()
    first_run_s: float  # the longest that it may take, before any run has shown its speed
    frugal: "Values" = MappingProxyType({})  # the knobs that take the least memory
    model_file: str | None = None  # where the job's model is a name: the file that it stands for
    client_knobs: Sequence[str] = ()  # that it has only with several clients, but always takes

    @property
    def timed_workload(self) -> "Workload | None":
        """What a run sends, once fitted to the context. None if it times requests of its own."""
        return None

    def fetch_model(self) -> None:
        """Downloads `model_file` if it is not here. A dry run does not call it."""
        return

    def allows(self, values: "Values") -> bool: ...

    def run(self, values: "Values", bounds: "Bounds", *, confirming: bool) -> "RuntimeMeasured":
        """Raises RunError, or one of its kinds."""

    def check(self, values: "Values", bounds: "Bounds") -> Quality:
        """Once for each setting of the knobs that are lossy or round.

        Raises WrongAnswerError if its quality is poor.
        """

    def launch(self, values: "Values") -> "Launch":
        """The command to deploy."""


class Runtime(Protocol):
    @property
    def name(self) -> str: ...

    def open(self, job: Job) -> Program: ...
