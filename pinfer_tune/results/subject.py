"""Which model a job tunes, and for which runtime. An output folder belongs to one such pair."""

import os
from dataclasses import dataclass
from functools import partial

from pinfer_tune.hooks import registry
from pinfer_tune.results.tuned import AnyTuned, Tuned
from pinfer_tune.system import worker
from pinfer_tune.system.files import user_path
from pinfer_tune.system.memo import weights_digest


@dataclass(frozen=True)
class Subject:
    model: str
    runtime: str | None = None  # None for our own engine
    weights: str | None = None  # a digest

    @classmethod
    def of(cls, tuned: AnyTuned) -> "Subject":
        if isinstance(tuned, Tuned):
            return cls(tuned.model, None, tuned.store.weights)
        return cls(tuned.model, tuned.backend, tuned.runtime.weights)

    def matches(self, other: "Subject") -> bool:
        """A model stays the same when it is moved, and when its weights are replaced in place."""
        same_weights = self.weights is not None and self.weights == other.weights
        return self.runtime == other.runtime and (self.model == other.model or same_weights)

    def may_follow(self, earlier: "Subject") -> bool:
        """Like `matches`, for a model as the user typed it. No weights are downloaded."""
        if self.runtime != earlier.runtime or self.matches(earlier):
            return self.matches(earlier)
        if self.runtime:
            return Subject(self.model, self.runtime, weights_digest(self.model)).matches(earlier)
        return worker.call(partial(_is_same_model, self.model, earlier))

    def __str__(self) -> str:
        return f"{self.model} with {self.runtime}" if self.runtime else self.model


def _is_same_model(model: str, earlier: Subject) -> bool:
    """For a worker, which keeps the readers' libraries out of the search's process."""
    reader = registry.reader(model)
    description = reader.describe(model)
    if description.name == earlier.model:
        return True
    is_local = os.path.exists(user_path(model))  # noqa: PTH110 (Path's raises for long names)
    return is_local and reader.weights(description).identity == earlier.weights
