"""Reads a figure from what a program printed."""

import json
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, model_validator

from pinfer_tune.measure.printed_numbers import captured_number, printed_number
from pinfer_tune.system.errors import RunError


def _documents(text: str) -> Iterator[Any]:
    """The whole text, and then each line from the last."""
    for part in (text, *reversed(text.splitlines())):
        with suppress(ValueError, RecursionError):
            yield json.loads(part)


def _at(document: Any, key: str) -> Any:
    with suppress(LookupError, TypeError, ValueError):
        for step in key.split("."):
            document = document[int(step) if isinstance(document, list) else step]
        return document
    return None


class Reading(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    pattern: str | None = None  # its last match, on standard error or else on standard output
    key: str | None = None  # a path with dots, into JSON on standard output

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.pattern is None) == (self.key is None):
            raise ValueError("give either a pattern or a key")
        try:
            if self.pattern is not None and re.compile(self.pattern).groups != 1:
                raise ValueError("the pattern needs one group in parentheses, around the number")
        except re.error as error:
            raise ValueError(f"the pattern is no regular expression: {error}") from error
        return self

    def read(self, stdout: str, stderr: str) -> float:
        """Standard error comes first, since standard output may hold a model's own words."""
        if self.pattern is not None:
            matches = re.finditer(self.pattern, f"{stdout}\n{stderr}", re.MULTILINE)
            if last := deque(matches, maxlen=1):
                return captured_number(last[0])
        else:
            for document in _documents(stdout):
                if (value := _at(document, self.key or "")) is not None:
                    return printed_number(str(int(value) if isinstance(value, bool) else value))
        raise RunError(f"its output has nothing for {self.pattern or self.key!r}")
