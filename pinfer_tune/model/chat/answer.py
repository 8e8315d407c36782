"""Splits an answer into its thinking, its text and its tool calls, as it arrives."""

from pinfer_tune.model.chat.formats.base import Expected, Format
from pinfer_tune.model.chat.scanner import Part, Scanner


class AnswerReader:
    def __init__(self, chat_format: Format, expected: Expected) -> None:
        self._scanner = Scanner()
        self._reading = chat_format.read_answer(self._scanner, expected)

    def feed(self, text: str) -> list[Part]:
        """The parts that are now certain."""
        self._scanner.unread += text
        next(self._reading, None)
        parts, self._scanner.parts = self._scanner.parts, []
        return parts

    def finish(self) -> list[Part]:
        self._scanner.has_ended = True
        return self.feed("")
