"""The refusal of an architecture that no family has."""

from collections.abc import Iterable, Mapping
from difflib import SequenceMatcher


def lacking_family(kind: str, keys: Iterable[str], known: Mapping[str, Iterable[str]]) -> str:
    """Names the nearest known one, by its name and by the keys that it would read."""
    stated = set(keys)

    def likeness(name: str) -> float:
        shared_keys = len(stated.intersection(known[name])) / max(len(stated), 1)
        return SequenceMatcher(None, kind[:100].lower(), name).ratio() + 2 * shared_keys

    if not known:
        return f"the architecture {kind!r} is not supported, since no family is installed"
    return (
        f"the architecture {kind!r} is not supported; the nearest is {max(known, key=likeness)}, "
        f"and these are all: {', '.join(known)}"
    )
