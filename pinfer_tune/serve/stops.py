"""Ends a text at its first stop string, however the tokens divide it."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""  # text that is held back, since it may be the start of a stop string
        self.found: str | None = None

    def feed(self, piece: str) -> str:
        """Returns the text that is now certain to belong to the answer."""
        text = self._held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)  # of the stop string that ends first
            self._held, self.found = "", text[start:end]
            return text[:start]
        possible_starts = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        certain = next(possible_starts, len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """What was held back, where the text ends."""
        held, self._held = self._held, ""
        return held
