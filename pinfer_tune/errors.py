"""The two ways in which a job ends early, and the kinds of failure that a search tells apart."""

import difflib
from collections.abc import Iterable


class InputError(Exception):
    """What the user asked for cannot be done. The message names the cause."""


class RunError(Exception):
    """The input was sound, but the work failed."""


class HangError(RunError):
    """No answer came in time."""


class OutOfMemoryError(RunError):
    """The system refused memory, or the budget was passed."""


class WrongAnswerError(RunError):
    """The work ended, with outputs that cannot be right."""


def unknown(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a name that is not among the known ones, with the nearest as a hint."""
    names = list(known)
    by_lower = {known_name.lower(): known_name for known_name in names}
    close = difflib.get_close_matches(name.lower(), by_lower, n=1)
    hint = f"did you mean {by_lower[close[0]]}?" if close else f"choose from {', '.join(names)}"
    hint = hint if names else "none is installed"
    return InputError(f"unknown {kind} {name!r}; {hint}")
