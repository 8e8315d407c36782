"""Ends a text at its first stop string, however the tokens divide it."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""  # text that is held back, since it may be the start of a stop string
        self.stopped = False

    def feed(self, piece: str) -> str:
        """Returns the text that is now certain to belong to the answer."""
        text = self.held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.held, self.stopped = "", True
            return text[: min(found)[1]]  # the stop string that ends first
        possible_starts = (
            start
            for start in range(len(text))
            if any(stop.startswith(text[start:]) for stop in self._stops)
        )
        certain = next(possible_starts, len(text))
        self.held = text[certain:]
        return text[:certain]
