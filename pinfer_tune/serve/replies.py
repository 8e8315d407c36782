"""What every protocol's reply has: it gathers updates into answers, and words them as JSON."""

import io
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pinfer_tune.model.chat.conversation import Json
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.errors import ApiError
from pinfer_tune.serve.jobs import Outcome, Update
from pinfer_tune.serve.scores import Scored, token_name

Events = Iterable[Json]
BlockKind = Literal["text", "thinking", "call"]


def json_pieces(value: object) -> Iterator[str]:
    """An iterator in it is written as an array, item by item, so it need not fit in memory."""
    try:
        yield json.dumps(value)
        return
    except TypeError:
        pass
    if isinstance(value, dict):
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from json_pieces(item)
        yield "}"
        return
    assert isinstance(value, Iterable)
    yield "["
    for index, item in enumerate(value):
        yield ", " if index else ""
        yield from json_pieces(item)
    yield "]"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


@dataclass
class Block:
    """A stretch of text or of thinking, or one call. A call's text is its arguments."""

    kind: BlockKind
    index: int
    name: str = ""
    id: str = field(default_factory=lambda: new_id(""))
    written: io.StringIO = field(default_factory=lambda: io.StringIO(newline=""))

    @property
    def text(self) -> str:
        return self.written.getvalue()


@dataclass
class Answer:
    index: int
    outcome: Outcome
    blocks: list[Block] = field(default_factory=list)
    tokens: int = 0  # that updates have told of
    thinking_tokens: int = 0
    has_ended: bool = False

    def of_kind(self, kind: BlockKind) -> list[Block]:
        return [block for block in self.blocks if block.kind == kind]

    def text(self, kind: BlockKind) -> str:
        return "".join(block.text for block in self.of_kind(kind))


class Reply(ABC):
    """Its hooks give a stream's events. They are not called for a reply that is sent whole."""

    names_events = False  # each has a line `event: TYPE`
    last_line = ""

    def __init__(self, model: str, tokenizer: Tokenizer, *, stream: bool) -> None:
        self.model, self._tokenizer, self.stream = model, tokenizer, stream
        self.answers: list[Answer] = []
        self.created, self._has_begun = int(time.time()), False

    def add_answer(self, outcome: Outcome) -> None:
        self.answers.append(Answer(len(self.answers), outcome))

    def take(self, update: Update) -> Iterator[str]:
        """Must be read to its end, even if nothing is streamed."""
        for events in self._apply(update):
            yield from self._encode(events if self.stream else ())

    def _apply(self, update: Update) -> Iterator[Events]:
        answer = self.answers[update.choice]
        answer.thinking_tokens += (update.tokens - answer.tokens) * (update.kind == "thinking")
        answer.tokens, answer.has_ended, blocks = update.tokens, update.kind == "end", answer.blocks
        if not self._has_begun:
            self._has_begun = True
            yield self.began()
        if update.kind == "end":
            yield self.closed(answer, blocks[-1]) if blocks else ()
            yield self.ended(answer)
            return
        if not update.text:
            yield self.has_token(answer)
            return
        kind: BlockKind = "call" if update.kind == "arguments" else update.kind
        if update.kind == "call" or not blocks or blocks[-1].kind != kind:
            yield self.closed(answer, blocks[-1]) if blocks else ()
            blocks.append(Block(kind, len(blocks), update.text if kind == "call" else ""))
            yield self.opened(answer, blocks[-1])
        if update.kind != "call":
            blocks[-1].written.write(update.text)
            yield self.grew(answer, blocks[-1], update.text)

    def _encode(self, events: Events) -> Iterator[str]:
        for event in events:
            yield f"event: {event['type']}\ndata: " if self.names_events else "data: "
            yield from json_pieces(event)
            yield "\n\n"

    def ending(self) -> Iterator[str]:
        if self.stream:
            yield from self._encode(self.finished())
            yield self.last_line
        else:
            yield from json_pieces(self.whole())

    def failure(self, error: ApiError) -> str:
        """The last event of a stream that fails."""
        return "".join(self._encode([self.error_event(error)]))

    def error_event(self, error: ApiError) -> Json:
        return error.body

    def named(self, scored: Scored) -> tuple[str, bytes]:
        spelling = self._tokenizer.token_bytes(scored.token)
        return token_name(spelling), spelling

    # Each of these is a generator, so that it costs nothing unless its events are read.

    def began(self) -> Events:
        yield from ()

    def has_token(self, answer: Answer) -> Events:
        """Its first, which has no text yet."""
        yield from ()

    def opened(self, answer: Answer, block: Block) -> Events:
        yield from ()

    @abstractmethod
    def grew(self, answer: Answer, block: Block, text: str) -> Events: ...

    def closed(self, answer: Answer, block: Block) -> Events:
        yield from ()

    def ended(self, answer: Answer) -> Events:
        yield from ()

    @abstractmethod
    def finished(self) -> Events: ...

    @abstractmethod
    def whole(self) -> Json: ...
