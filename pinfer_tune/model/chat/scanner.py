"""Reads an answer as its text arrives, however the tokens divide it.

A reader is a generator that yields whenever it needs more text, so it can be written as if the
whole answer were there.
"""

import re
from collections.abc import Callable, Generator
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Write = Callable[[str], object]
Kind = Literal["text", "thinking", "call", "arguments"]

_IN_JSON = re.compile(r'[\\"{}\[\]]')


class Part(NamedTuple):
    """A call's text is its tool's name. The parts that follow it add up to its JSON arguments."""

    kind: Kind
    text: str


class MalformedError(Exception):
    """The model did not keep to its format."""


class Scanner:
    def __init__(self) -> None:
        self.unread, self.has_ended, self.last_marker = "", False, ""
        self.parts: list[Part] = []  # found so far, and not yet passed on
        self.unclaimed: list[str] | None = None  # if a list: all that was read, until a part is

    def emit(self, kind: Kind, text: str) -> None:
        if text:
            self.parts.append(Part(kind, text))
            self.unclaimed = None

    def call(self, name: str) -> None:
        """Emits a call, if its name is one word."""
        if len(name.split()) != 1:
            raise MalformedError
        self.emit("call", name)

    def arguments(self, text: str) -> None:
        self.emit("arguments", text)

    def _read(self, length: int) -> str:
        text, self.unread = self.unread[:length], self.unread[length:]
        if self.unclaimed is not None:
            self.unclaimed.append(text)
        return text

    def peek(self, *markers: str) -> Reading[str]:
        """The marker that comes next, or else nothing."""
        while not self.has_ended and any(
            len(one) > len(self.unread) and one.startswith(self.unread) for one in markers
        ):
            yield
        return max(filter(self.unread.startswith, markers), key=len, default="")

    def space(self) -> Reading[str]:
        found = [self._read(len(self.unread) - len(self.unread.lstrip()))]
        while not (self.unread or self.has_ended):
            yield
            found.append(self._read(len(self.unread) - len(self.unread.lstrip())))
        return "".join(found)

    def take(self, *markers: str) -> Reading[str]:
        """Reads a marker, if one comes next."""
        self.last_marker = self._read(len((yield from self.peek(*markers))))
        return self.last_marker

    def accept(self, *markers: str) -> Reading[str]:
        """The same, after any white space."""
        yield from self.space()
        return (yield from self.take(*markers))

    def expect(self, *markers: str) -> Reading[str]:
        if not (found := (yield from self.accept(*markers))):
            raise MalformedError
        return found

    def until(self, write: Write, *markers: str) -> Reading[str]:
        """Writes all before the first marker, and returns that marker, or nothing at the end."""
        longest = max(map(len, markers), default=0)
        while True:
            text = self.unread
            starts = [at for one in markers if (at := text.find(one)) >= 0]
            starts += [
                at
                for at in range(max(len(text) - longest, 0), len(text))
                if not self.has_ended and any(one.startswith(text[at:]) for one in markers)
            ]
            write(self._read(min(starts, default=len(text))))
            if self.unread:
                if found := (yield from self.take(*markers)):
                    return found
                write(self._read(1))
            elif self.has_ended:
                return ""
            else:
                yield

    def word(self, *markers: str) -> Reading[tuple[str, str]]:
        """What stands before one of the markers, without white space; and that marker."""
        pieces: list[str] = []
        if not (found := (yield from self.until(pieces.append, *markers))):
            raise MalformedError
        return "".join(pieces).strip(), found

    def json_value(self, write: Write) -> Reading[None]:
        """Writes one value as it stands. A marker inside one of its strings is only text."""
        yield from self.space()
        if not self.unread.startswith(('"', "{", "[")):
            yield from self._json_scalar(write)
            return
        depth, in_string, start = 0, False, 0
        while True:
            if not (found := _IN_JSON.search(self.unread, start)):
                start = max(start - len(self.unread), 0)  # an escape may span two pieces
                write(self._read(len(self.unread)))
                if self.has_ended:
                    raise MalformedError
                yield
                continue
            start = found.end() + (found[0] == "\\")
            if found[0] == '"':
                in_string = not in_string
            elif not in_string:
                depth += (found[0] in "{[") - (found[0] in "}]")
            if not (depth or in_string):
                write(self._read(start))
                return

    def _json_scalar(self, write: Write) -> Reading[None]:
        while not (end := re.search(r"[^\w.+-]", self.unread)) and not self.has_ended:
            yield
        if not (length := end.start() if end else len(self.unread)):
            raise MalformedError
        write(self._read(length))


class Trimmed:
    """Holds back white space until text follows it, so that none stands before a marker."""

    def __init__(self, write: Write) -> None:
        self._write, self.held = write, ""

    def __call__(self, text: str) -> None:
        if solid := text.rstrip():
            self._write(self.held + solid)
            self.held = ""
        self.held += text[len(solid) :]
