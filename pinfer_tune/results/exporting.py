"""The exporter interface: from a tuned config to the files that another runtime takes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from pinfer_tune.results.tuned import RuntimeTuned, Tuned


@dataclass(frozen=True)
class ExportJob:
    tuned: "Tuned"
    out: Path  # where the files will lie, for the command that names them
    vram_bytes: int | None
    # Gives [layers, experts, neurons], by the model's own neuron ids: whether each is hot.
    hot_set: Callable[[], NDArray[np.bool_]]
    folder: Path  # the one that holds tuned.json, and the files that it names
    store_dir: Path | None = None
    text: Path | None = None  # to fit and measure on
    runtime_path: Path | None = None  # the folder of the runtime's programs


@dataclass(frozen=True)
class Export:
    # By their names in the output folder, which the core writes. A large one comes in pieces.
    files: Mapping[str, bytes | Iterator[bytes]]
    command: Sequence[str] = ()  # the arguments that launch the runtime
    carried: Sequence[str] = ()  # the knobs that the files and the command hold
    dropped: Mapping[str, str] = field(default_factory=dict)  # why each of some others was not
    notes: Sequence[str] = ()  # sentences for the user
    measured: Mapping[str, float] = field(default_factory=dict)  # the notes' figures, for --json


class Exporter(Protocol):
    @property
    def name(self) -> str: ...

    def export(self, job: ExportJob) -> Export:
        """Raises InputError for a config that its runtime cannot take."""


@runtime_checkable
class RuntimeExporter(Protocol):
    """An exporter that also takes a config from `run --runtime`. This is not public."""

    def export_runtime(self, tuned: "RuntimeTuned", out: Path, folder: Path | None) -> Export: ...


@runtime_checkable
class SlowExporter(Protocol):
    """An exporter whose files are checked before its long work. This is not public."""

    def slow_files(self, tuned: "Tuned") -> Sequence[str]: ...
