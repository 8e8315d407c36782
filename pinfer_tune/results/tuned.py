"""The tuned config: tuned.json, and the profile and any calibration that lie beside it."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, RootModel

from pinfer_tune.engine.knobs import Params
from pinfer_tune.engine.memory import MemoryPlan
from pinfer_tune.hooks.backend import Processor
from pinfer_tune.measure.device import Device
from pinfer_tune.measure.paired import Ratio
from pinfer_tune.measure.speed import Measured, RuntimeMeasured, Speed
from pinfer_tune.measure.workload import Workload
from pinfer_tune.model.records import Record
from pinfer_tune.results.bundle import bundled_model, home_of
from pinfer_tune.results.launch import Launch
from pinfer_tune.results.objective import ObjectiveName
from pinfer_tune.results.withholding import withheld_launch
from pinfer_tune.sparsity.layers import SelectorLayer
from pinfer_tune.store.layout import Order, StoreLayout, StoreQuant
from pinfer_tune.store.store import Conversion, in_place_name, store_name
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version, read_settings, validate
from pinfer_tune.system.passwords import masked_model

SCHEMA_VERSION: Literal[2] = 2
FILE_NAME = "tuned.json"
MAX_CONTEXT = 1 << 20

# In version 1, this kind of note quoted the program's own output.
_QUOTING_NOTE = re.compile(r"^(A finalist is out \(crash): .*", re.DOTALL)


class _Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class StoreKey(_Section):
    weights: str = Field(pattern=r"^[0-9a-f]{16}$", description="A digest of the checkpoint")
    quant: StoreQuant = Field(description="With own, each tensor has the type that its file had")
    record: Record
    folder: str = Field(description="The folder of stores that was tuned on")
    order: Order = "original"
    conversion: Conversion | None = None
    layout: StoreLayout = Field(
        default="packed", description="In place, `weights` covers only a sample of each tensor"
    )


class Budget(_Section):
    memory_bytes: int = Field(gt=0)
    max_kl: float = Field(ge=0)
    max_error: float = Field(ge=0)
    context: int = Field(ge=2, le=MAX_CONTEXT)
    max_source_kl: float | None = Field(default=None, ge=0, description="For the precision")
    vram_bytes: int | None = Field(default=None, gt=0, description="Where an accelerator is used")


class Default(Measured):
    params: Params


class LongPrompt(_Section):
    """One run of the config on a long prompt, where there was no workload."""

    tokens: int
    time_to_first_token_s: float
    tokens_per_s: float = Field(description="After it")


class Candidate(_Section):
    """One of the precisions that the search chose among."""

    model: str
    quant: str = Field(description="As its file is called, or our own conversion")
    source_kl: float | None = Field(description="From the most precise one at hand")
    source_top1_agreement: float | None
    measured: Speed | None = Field(description="Of its default config, unless that cannot run")
    runs: int
    outcome: Literal["chosen", "slower", "over_budget", "does_not_fit"]


class Search(_Section):
    trials: int
    failed_trials: int
    elapsed_s: float
    seed: int
    unproven: Ratio | None = Field(
        description="Where the default was kept: the best rival's speed over the default's"
    )
    objective: ObjectiveName = Field(default="speed", description="What `speedup` is a ratio of")
    min_tokens_per_s: float | None = Field(default=None, description="For the objective memory")
    over_min_speed: Ratio | None = Field(default=None, description="The config's speed over that")
    confirmed: bool = Field(default=True, description="False if it ended without its proof")
    interrupted: bool = Field(default=False, description="If so, the config is the best single run")
    configs: int | None = Field(default=None, description="Those that trials measured")
    timed_tokens: int | None = Field(
        default=None, description="In all of the runs that the stated speed is the mean of"
    )
    study: str | None = Field(default=None, description="The name of its Optuna study")
    workload: Workload | None = Field(default=None, description="The requests that were timed")


class Tuned(_Section):
    """A config that `pinfer-tune run` found, with the measurements behind it."""

    schema_version: Literal[1, 2]
    model: str
    label: str | None = Field(
        description="What qualifies the speeds, such as 'synthetic, FFN-only'"
    )
    device: Device
    backend: str = Field(description="The accelerator, or without one the CPU's backend")
    cpu_backend: str | None = Field(default=None, description="What works beside an accelerator")
    processor: Processor | None = Field(default=None, description="What that really ran on")
    store: StoreKey
    profile: str = Field(pattern=r"^profile-[\w.-]+\.npz$", description="A file beside this one")
    budget: Budget
    params: Params
    memory: MemoryPlan
    measured: Measured
    default: Default
    speedup: Ratio = Field(description="Over the default, from fresh paired runs; 1 if it was kept")
    search: Search
    calibration: str | None = Field(
        default=None, pattern=r"^calibration-[\w.-]+\.npz$", description="A file beside this one"
    )
    loss_digest: str | None = Field(
        default=None, description="Of a lossy config's measured loss, and all that it depends on"
    )
    selector_layers: list[SelectorLayer] = Field(default=[], description="Of a lossy selector")
    long_prompt: LongPrompt | None = None
    precisions: list[Candidate] = Field(default=[], description="Where there was a choice")
    notes: list[str] = Field(default=[], description="What was left out of the search, and why")

    @property
    def is_replay(self) -> bool:
        """Any other model has a KV cache or a recurrent state, on the host or on the device."""
        return not (self.memory.kv_cache_bytes or self.params.whole_token)

    @property
    def store_name(self) -> str:
        key = self.store
        if key.layout == "in_place":
            return in_place_name(self.model, key.weights)
        return store_name(key.weights, key.quant, key.record, key.order)


class Setting(RootModel[dict[str, int | float | str]]):
    """A value for every knob of a runtime."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def __hash__(self) -> int:
        return hash(frozenset(self.root.items()))


class RuntimeKey(_Section):
    version: str = Field(description="A digest of its program, and of any description")
    program: str = Field(description="The file that was run")
    weights: str | None = Field(description="A digest of the model, where that is a file")
    memory: Literal["enforced", "observed"] = Field(description="How the budget was kept")
    launch: Launch
    own_description: bool = Field(default=False, description="It is from a file, and no plugin")


class RuntimeBudget(_Section):
    memory_bytes: int | None = Field(gt=0)
    max_kl: float | None = Field(ge=0)
    context: int = Field(ge=2, le=MAX_CONTEXT)


class RuntimeDefault(RuntimeMeasured):
    params: Setting


class RuntimeTuned(_Section):
    """A config that `pinfer-tune run --runtime` found, with the measurements behind it."""

    schema_version: Literal[1, 2]
    model: str
    label: str | None = Field(description="What qualifies the speeds")
    device: Device
    backend: str = Field(description="The runtime's name")
    runtime: RuntimeKey
    budget: RuntimeBudget
    params: Setting
    measured: RuntimeMeasured
    default: RuntimeDefault
    speedup: Ratio = Field(description="Over the default, from fresh paired runs; 1 if it was kept")
    search: Search
    notes: list[str] = Field(default=[], description="What was left out of the search, and why")


AnyTuned = Tuned | RuntimeTuned


def _without_secrets(tuned: RuntimeTuned) -> RuntimeTuned:
    """Version 1 stored the launch with all its values. The file itself is left as it is."""
    model = masked_model(tuned.model)
    results = [*tuned.params.root.values(), tuned.budget.context, tuned.device.cores, model]
    launch, advice = withheld_launch(tuned.runtime.launch, results)
    notes = [*(_QUOTING_NOTE.sub(r"\1).", note) for note in tuned.notes), *advice]
    runtime = tuned.runtime.model_copy(update={"launch": launch})
    return tuned.model_copy(update={"model": model, "runtime": runtime, "notes": notes})


def parse_tuned(content: Mapping[str, object], source: Path) -> AnyTuned:
    """One missing key never decides the kind of config, so a misspelt key is named as such."""
    if "schema_version" in content or "speedup" not in content:
        check_version(content.get("schema_version"), SCHEMA_VERSION, source)
    if "runtime" in content or not content.keys() & {"store", "profile"}:
        tuned = validate(RuntimeTuned, content, source)
        return _without_secrets(tuned) if tuned.schema_version == 1 else tuned
    return validate(Tuned, content, source)


def read_tuned(path: Path) -> AnyTuned:
    """In a bundle, the model and any store are wherever the bundle now is."""
    tuned, home = parse_tuned(read_settings(path, "JSON"), path), home_of(path.parent)
    if not (isinstance(tuned, Tuned) and (model := bundled_model(home))):
        return tuned
    stores = model.parent if model.is_dir() else home / tuned.store.folder
    store = tuned.store.model_copy(update={"folder": str(stores)})
    return tuned.model_copy(update={"model": str(model), "store": store})


def find_any_tuned(target: str) -> tuple[AnyTuned, Path] | None:
    """The config that `target` names, with its folder; None if it names a model instead."""
    path = Path(target)
    with suppress(OSError):  # a name too long for a path is no tuned config
        if target and (path / FILE_NAME).is_file():
            path /= FILE_NAME
    if path.suffix.lower() != ".json":
        return None
    return read_tuned(path), path.parent.absolute()


def find_tuned(target: str) -> tuple[Tuned, Path] | None:
    """The same, for our own engine."""
    if not (found := find_any_tuned(target)):
        return None
    tuned, folder = found
    if isinstance(tuned, RuntimeTuned):
        raise InputError(
            f"{target} was tuned for {tuned.backend}; launch it with: {tuned.runtime.launch}"
        )
    return tuned, folder
