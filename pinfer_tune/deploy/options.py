"""What the user asks for: the budgets, the precision, and any knobs that they fix or bound."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from pinfer_tune.engine.knobs import LossyKnob, Params
from pinfer_tune.model.records import Record
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Precision
from pinfer_tune.store.layout import Order
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.files import user_path, validate
from pinfer_tune.system.units import parse_number, parse_size

DEFAULT_CONTEXT, MAX_CONTEXT = 2048, 1 << 20
DEFAULT_MAX_ERROR = 0.05

Setting = str | float | Sequence[float]  # text is as --set takes it

_STORE_KNOBS = {"record": get_args(Record), "order": get_args(Order)}
_LIST_KNOBS = ("sparsity", "routing_slack", "force_full_precision_layers", "cpu_layers")
_SIZE_KNOBS = ("cache_size", "prefetch_quota", "merge_size", "vram_size", "shared_size")
_ANY_PARAMS = {"cluster_size": 1, "cache_size": 0, "hot_neuron_threshold": 0, "prefetch_depth": 0,
               "threads": 1, "selector": "dense"}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The command line's setup options. None means the default, or a tuned config's own value."""

    memory_bytes: int | None = None
    vram_bytes: int | None = None
    context: int | None = None
    quant: Precision | None = None
    max_kl: float | None = None
    max_error: float | None = None
    text: Path | None = None
    backend: str | None = None
    knobs: Mapping[str, Setting] = field(default_factory=dict)
    store_dir: Path | None = None
    profile: Path | None = None

    def __post_init__(self) -> None:
        if self.context is not None and not 2 <= self.context <= MAX_CONTEXT:
            raise InputError(
                f"the context must be from 2 to {MAX_CONTEXT} tokens, not {self.context}"
            )
        if self.quant is not None and self.quant not in get_args(Precision):
            raise unknown("precision", self.quant, get_args(Precision))
        for name, value in (("max_kl", self.max_kl), ("max_error", self.max_error)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}")
        for name, other in (("max_kl", self.max_error), ("max_error", self.max_kl)):
            if other == 0 and getattr(self, name) is None:  # lossless, for either kind of model
                object.__setattr__(self, name, 0.0)
        if self.text and self.profile:
            raise InputError("give --text to make a profile, or --profile to reuse one, not both")
        for name in ("text", "store_dir", "profile"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, user_path(path).absolute())
        Knobs.parse(self.knobs)


def max_loss(setup: Setup, model: ModelSpec) -> float:
    """The quality budget that applies to this model."""
    if model.transformer:
        return setup.max_kl or 0
    return DEFAULT_MAX_ERROR if setup.max_error is None else setup.max_error


def knob_name(given: str) -> str:
    return given.strip().lower().replace("-", "_")


@dataclass(frozen=True)
class Knobs:
    """`Setup.knobs`, understood."""

    fixed: dict[str, Any] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    # These two choose the store, so they are never searched.
    record: Record | None = None
    order: Order | None = None

    @classmethod
    def parse(cls, settings: Mapping[str, Setting]) -> "Knobs":
        fixed, bounds, store = {}, {}, dict[str, Any]()
        for given, value in settings.items():
            name, text = knob_name(given), str(value).strip().lower()
            if name in _STORE_KNOBS:
                if text not in _STORE_KNOBS[name]:
                    raise unknown(name, text, _STORE_KNOBS[name])
                store[name] = text
            elif name not in Params.model_fields:
                raise unknown("knob", given, [*Params.model_fields, *_STORE_KNOBS])
            elif ".." not in text:
                fixed[name] = _value(name, text)
            elif name in _LIST_KNOBS:
                raise InputError(f"{name} takes values with commas between them, not a range")
            else:
                low, high = (_value(name, end) for end in text.split("..", 1))
                if isinstance(low, str | bool) or low > high:
                    raise InputError(f"{name}={text} is not a range of numbers from low to high")
                bounds[name] = (low, high)
        if store == {"record": "tile", "order": "frequency"}:
            raise InputError("order=frequency needs record=neuron, since a tile is never split")
        return cls(fixed, bounds, **store)


def _numbers(text: str, *, shares: bool) -> list[float]:
    """A comma separates them, unless a semicolon does, or it is the point of a single share."""
    separator = ";" if ";" in text or (shares and re.fullmatch(r"0,\d+", text)) else r"[,\s]"
    return [parse_number(part) for part in re.split(separator, text.strip("[]()")) if part.strip()]


def _value(name: str, text: str) -> Any:
    value: object = text
    try:
        if name in _SIZE_KNOBS:
            value = parse_size(text)
        elif name in _LIST_KNOBS:
            value = _numbers(text, shares=name in get_args(LossyKnob))
        elif name == "accelerator" and text == "none":
            value = ""
        elif Params.model_fields[name].annotation in (int, float):
            value = parse_number(text)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return getattr(validate(Params, _ANY_PARAMS | {name: value}), name)
