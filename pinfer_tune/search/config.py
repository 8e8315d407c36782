"""What a search needs to know of a config."""

from collections.abc import Hashable
from typing import Any, Protocol, Self, TypeVar


class Config(Hashable, Protocol):
    """A frozen pydantic model, with a value for every knob."""

    @property
    def lossy_kind(self) -> str:
        """Empty unless it has a loss that is still to be verified."""

    @property
    def accelerator(self) -> str:
        """Empty without one. It is blamed for a wrong answer."""

    @property
    def cost_class(self) -> Hashable:
        """A cost model ranks configs only within one of these."""

    def model_dump(self, *, mode: str) -> Any: ...

    @classmethod
    def model_validate(cls, obj: Any) -> Self: ...


C = TypeVar("C", bound=Config)
