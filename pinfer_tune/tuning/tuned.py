"""The tuned config: tuned.json, and the profile that lies beside it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from pinfer_tune.engine.memory import MemoryPlan
from pinfer_tune.engine.params import Params
from pinfer_tune.errors import InputError
from pinfer_tune.files import atomic_file, check_version, read_json, validate
from pinfer_tune.measure.device import Device
from pinfer_tune.measure.paired import Ratio
from pinfer_tune.measure.speed import Measured
from pinfer_tune.model.blocks import Quant
from pinfer_tune.model.records import Record
from pinfer_tune.tuning.setup import MAX_CONTEXT

SCHEMA_VERSION: Literal[1] = 1
FILE_NAME = "tuned.json"


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class StoreKey(_Section):
    weights: str = Field(pattern=r"^[0-9a-f]{16}$", description="A digest of the checkpoint")
    quant: Quant
    record: Record
    folder: str = Field(description="The folder of stores that was tuned on")


class Budget(_Section):
    memory_bytes: int = Field(gt=0)
    max_kl: float = Field(ge=0)
    max_error: float = Field(ge=0)
    context: int = Field(ge=2, le=MAX_CONTEXT)


class Default(Measured):
    params: Params


class Search(_Section):
    trials: int
    failed_trials: int
    elapsed_s: float
    seed: int
    unproven: Ratio | None = Field(
        description="Where the default was kept: the best rival's speed over the default's"
    )


class Tuned(_Section):
    """A config that `pinfer-tune run` found, with the measurements behind it."""

    schema_version: Literal[1]
    model: str
    label: str | None = Field(
        description="What qualifies the speeds, such as 'synthetic, FFN-only'"
    )
    device: Device
    backend: str
    store: StoreKey
    profile: str = Field(pattern=r"^profile-[\w.-]+\.npz$", description="A file beside this one")
    budget: Budget
    params: Params
    memory: MemoryPlan
    measured: Measured
    default: Default
    speedup: Ratio = Field(description="Over the default, from fresh paired runs; 1 if it was kept")
    search: Search

    @classmethod
    def _read(cls, path: Path) -> Self:
        content = read_json(path)
        check_version(content.get("schema_version"), SCHEMA_VERSION, path)
        return validate(cls, content, path)


def find_tuned(target: str) -> tuple[Tuned, Path] | None:
    """The config that `target` names, with its profile; None if it names a model instead."""
    path = Path(target)
    with suppress(OSError):  # a name too long for a path is no tuned config
        if target and (path / FILE_NAME).is_file():
            path /= FILE_NAME
    if path.suffix.lower() != ".json":
        return None
    tuned = Tuned._read(path)
    return tuned, (path.parent / tuned.profile).absolute()


def check_writable(folder: Path) -> None:
    """Fails now, not after the search."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write to {folder}: it is a file, and --out needs a folder")
    probe = folder / ".pinfer-tune-probe"
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with atomic_file(probe) as file:
        file.write(b"\n")
    probe.unlink()
    for path in created:
        with suppress(OSError):
            path.rmdir()


def save_tuned(tuned: Tuned, profile: Path, folder: Path) -> None:
    """The profile comes first and the old one goes last, so the folder is always deployable."""
    earlier = None
    with suppress(InputError):
        earlier = Tuned._read(folder / FILE_NAME).profile
    with atomic_file(folder / tuned.profile) as copy, profile.open("rb") as original:
        shutil.copyfileobj(original, copy)
    with atomic_file(folder / FILE_NAME) as file:
        file.write(tuned.model_dump_json(indent=2).encode() + b"\n")
    if earlier and earlier != tuned.profile:
        (folder / earlier).unlink(missing_ok=True)
