"""The errors that end a command: bad input, or one of the kinds of failed work."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class InputError(Exception):
    """What the user asked for cannot be done. The message names the cause."""


class RunError(Exception):
    """The input was valid, but the work failed."""


class HangError(RunError):
    """No answer came in time."""


class OutOfMemoryError(RunError):
    """The system refused memory, or the budget was exceeded."""


class SlowPromptsError(RunError):
    """A config that was chosen for its decoding reads prompts much more slowly than the default."""


class WrongAnswerError(RunError):
    """The work ended, with outputs that cannot be right."""


class DamagedStoreError(InputError, RunError):
    """A store does not hold what was written to it, which is no fault of the config that ran.

    It is bad input when the store is opened, and failed work in the middle of a run.
    """

    def __init__(self, folder: Path, cause: str, obstacle: str | None = None) -> None:
        super().__init__(folder, cause, obstacle)
        self.folder, self.cause = folder, cause
        self.obstacle = obstacle  # what stopped a repair; None until one has been tried

    def __str__(self) -> str:
        damaged = f"the store {self.folder} is damaged ({self.cause})"
        return f"{damaged}, and cannot be repaired: {self.obstacle}" if self.obstacle else damaged


class ModelFileError(DamagedStoreError):
    """The user's own file, which is read in place, has changed or is faulty. Nothing repairs it."""

    def __init__(self, folder: Path, cause: str, obstacle: str | None = None) -> None:
        """In place of a store's folder, it takes that file."""
        super().__init__(folder, cause, obstacle or "start again once it is whole and in its place")

    def __str__(self) -> str:
        return f"the model's file {self.folder} {self.cause}; {self.obstacle}"


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest as a hint."""
    names = list(known)
    by_lower = {known_name.lower(): known_name for known_name in names}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    hint = f"did you mean {by_lower[close[0]]}?" if close else f"choose from {', '.join(names)}"
    hint = hint if names else "none is installed"
    return InputError(f"unknown {kind} {name!r}; {hint}")
