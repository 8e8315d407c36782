"""Cuts a workload's prompts from a text, to the lengths that a server itself counts."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from pinfer_tune.measure.workload import Workload
from pinfer_tune.system.errors import RunError
from pinfer_tune.targets.external.connection import RefusedError

CountTokens = Callable[[str], int]

_TOLERANCE, _TOLERANCE_TOKENS = 0.02, 3
_MOST_PROBES, _MOST_CHARS_A_TOKEN = 24, 32
_MOST_GROWTH = 2  # of a probe over the last that fitted, since the text may get denser
_STEP = 0.9  # of the way that is left, since a probe that is too long may not fit the context


def fresh_mark() -> str:
    """Starts a prompt's new part, so that no cache holds it, even one that outlives a server."""
    return f" {random.SystemRandom().randrange(10**5, 10**6)} "


def _stretch(text: str, start: int, chars: int) -> str:
    """The text repeats if it is too short."""
    return ((text + " ") * ((start + chars) // len(text) + 1))[start : start + chars]


def _fitted(text: str, start: int, tokens: int, count: CountTokens) -> str:
    """A stretch that has this many tokens after a mark, or slightly fewer."""
    mark = fresh_mark()  # one for all the probes, so each extends what the server has cached
    best, counted = "", count(mark)
    least, slack = counted, max(_TOLERANCE * tokens, _TOLERANCE_TOKENS)
    chars = (tokens - least) // 4  # no character has more tokens than its four bytes
    too_long = _MOST_CHARS_A_TOKEN * tokens  # a server may cut what it counts
    refusal: RefusedError | None = None  # of the shortest probe that was too long
    for _ in range(_MOST_PROBES):
        if counted >= tokens - slack or len(best) + 1 >= too_long:
            break
        if chars >= too_long:
            chars = (len(best) + too_long) // 2
        probe = _stretch(text, start, chars := max(chars, len(best) + 1))
        try:
            found = count(mark + probe)
        except RefusedError as error:
            too_long, refusal = chars, error
            continue
        if found > tokens:
            too_long, refusal = chars, None
            continue
        best, counted = probe, found
        chars += int(_STEP * (tokens - counted) * chars / max(counted - least, 1))
        chars = min(chars, _MOST_GROWTH * len(best))
    if refusal and counted < tokens - slack:
        raise refusal
    if counted < tokens / 2:
        raise RunError(f"it counts {counted} tokens at most, in a prompt that should have {tokens}")
    return best


@dataclass(frozen=True)
class Prompts:
    shared: str
    new_parts: tuple[str, ...]  # one for each request, from different places in the text

    @classmethod
    def cut(cls, text: str, workload: Workload, requests: int, count: CountTokens) -> "Prompts":
        shared, new_tokens = "", workload.prompt_tokens
        if workload.shared_tokens:
            # The mark is counted with the new part, and a chat template only once.
            mark = fresh_mark()
            marked = count(mark)
            mark_tokens = count(2 * mark) - marked
            shared = _fitted(text, 0, workload.shared_tokens + mark_tokens, count)
            new_tokens = workload.new_tokens + marked - mark_tokens
        starts = (len(shared) + index * len(text) // requests for index in range(requests))
        return cls(shared, tuple(_fitted(text, start, new_tokens, count) for start in starts))
