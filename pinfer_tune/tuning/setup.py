"""What the user asks for: the budgets, the precision, and any knobs that they fix or bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast, get_args

from pinfer_tune.engine.params import Params
from pinfer_tune.errors import InputError, unknown
from pinfer_tune.files import user_path, validate
from pinfer_tune.model.blocks import Quant
from pinfer_tune.model.records import Record
from pinfer_tune.units import parse_number, parse_size

MAX_CONTEXT = 1 << 20

_SIZE_KNOBS = ("cache_size", "prefetch_quota", "merge_size")
_ANY_PARAMS = {"cluster_size": 1, "cache_size": 0, "hot_neuron_threshold": 0, "prefetch_depth": 0,
               "threads": 1, "selector": "dense"}  # fmt: skip


@dataclass(frozen=True, kw_only=True)
class Setup:
    """The command line's setup options. None means the default, or a tuned config's own value."""

    memory_bytes: int | None = None
    context: int | None = None
    quant: Quant | None = None
    max_kl: float | None = None
    max_error: float | None = None
    text: Path | None = None
    backend: str | None = None
    knobs: Mapping[str, str | float] = field(default_factory=dict)  # as --set takes them
    store_dir: Path | None = None
    profile: Path | None = None

    def __post_init__(self) -> None:
        if self.context is not None and not 2 <= self.context <= MAX_CONTEXT:
            raise InputError(
                f"the context must be from 2 to {MAX_CONTEXT} tokens, not {self.context}"
            )
        if self.quant is not None and self.quant not in get_args(Quant):
            raise unknown("precision", self.quant, get_args(Quant))
        for name, value in (("max_kl", self.max_kl), ("max_error", self.max_error)):
            if value is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}")
        if self.text and self.profile:
            raise InputError("give --text to make a profile, or --profile to reuse one, not both")
        for name in ("text", "store_dir", "profile"):
            if (path := getattr(self, name)) is not None:
                object.__setattr__(self, name, user_path(path).absolute())
        Knobs.parse(self.knobs)


@dataclass(frozen=True)
class Knobs:
    """`Setup.knobs`, understood."""

    fixed: dict[str, Any] = field(default_factory=dict)
    bounds: dict[str, tuple[float, float]] = field(default_factory=dict)
    record: Record | None = None  # it chooses the store, so it is never searched

    @classmethod
    def parse(cls, settings: Mapping[str, str | float]) -> "Knobs":
        fixed, bounds, record = {}, {}, None
        for given, value in settings.items():
            name, text = given.strip().lower().replace("-", "_"), str(value).strip().lower()
            if name == "record":
                if text not in get_args(Record):
                    raise unknown("record", text, get_args(Record))
                record = cast(Record, text)
            elif name not in Params.model_fields:
                raise unknown("knob", given, [*Params.model_fields, "record"])
            elif ".." in text:
                low, high = (_value(name, end) for end in text.split("..", 1))
                if isinstance(low, str) or low > high:
                    raise InputError(f"{name}={text} is not a range of numbers from low to high")
                bounds[name] = (low, high)
            else:
                fixed[name] = _value(name, text)
        return cls(fixed, bounds, record)


def _value(name: str, text: str) -> Any:
    value: object = text
    try:
        if name in _SIZE_KNOBS:
            value = parse_size(text)
        elif Params.model_fields[name].annotation in (int, float):
            value = parse_number(text)
    except InputError as error:
        raise InputError(f"{name}: {error}") from error
    return getattr(validate(Params, _ANY_PARAMS | {name: value}), name)
