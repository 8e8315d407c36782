"""`pinfer-tune chat`"""

import io
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import click

from pinfer_tune.api import Model
from pinfer_tune.cli import output
from pinfer_tune.cli.options import sampling_options, setup_options
from pinfer_tune.deploy.conversing import for_conversations
from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.model.chat.answer import AnswerReader
from pinfer_tune.model.chat.scanner import Part
from pinfer_tune.model.prompts import LEAST_MEMORY_BYTES, Prompt, TooLongError
from pinfer_tune.model.sampling import GREEDY, SETTINGS
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import KIB, MIB

_HELP = """\
Ctrl-C stops an answer. /clear starts a new conversation, and /exit or Ctrl-D leaves.
For several lines, put \"\"\" before the first and after the last."""
_QUOTES = '"""'
_ANSWER_PART = 4  # old turns make way until one such part of the context is free for the answer
_EDITING_BYTES = 4 * MIB  # readline, and the modules that check messages and read answers
_REPORTER = Reporter(enabled=True)


def _reserved_bytes(context: int, vocab: int) -> int:
    """With room to tokenise a full conversation, so that the engine need not close for that."""
    return _EDITING_BYTES + LEAST_MEMORY_BYTES + KIB * context


def _read_message() -> str:
    is_typed = sys.stdin.isatty()
    line = input(">>> " if is_typed else "")
    if not line.startswith(_QUOTES):
        return line.strip()
    lines = [line.removeprefix(_QUOTES)]
    with suppress(EOFError):
        while not lines[-1].rstrip().endswith(_QUOTES):
            lines.append(input("... " if is_typed else ""))
    return "\n".join(lines).rstrip().removesuffix(_QUOTES).strip("\n")


@dataclass
class _Chat:
    model: Model
    system: list[dict[str, str]]
    options: dict[str, Any]
    turns: list[dict[str, str]] = field(default_factory=list)

    def _fitted(self, question: dict[str, str]) -> tuple[list[dict[str, str]], list[int]]:
        """The last turns that fit, and their tokens. A cut means reading anew, so it is deep."""
        context, turns = self.model.context, [*self.turns, question]
        most = context - context // _ANSWER_PART
        while True:
            try:
                ids = self.model.tokenize([*self.system, *turns])
                if len(ids) <= most or len(turns) == 1:
                    return turns, ids
            except TooLongError:
                if len(turns) == 1:
                    raise
            turns, most = turns[2:], context // 2

    def answer(self, text: str) -> None:
        turns, ids = self._fitted({"role": "user", "content": text})
        if dropped := len(self.turns) + 1 - len(turns):
            _REPORTER.note(
                f"The context is nearly full, so the first {dropped} messages are left out."
            )
        tokenizer = self.model.tokenizer
        reader, parts = (
            AnswerReader(tokenizer.chat_format, tokenizer.expected_after(ids)),
            list[Part](),
        )
        times, ending = [time.perf_counter()], ""
        try:
            for token in self.model.generate([*self.system, *turns], **self.options):
                times.append(time.perf_counter())
                _show(reader.feed(token.text), parts)
                ending = ", cut off" if token.finish_reason in ("length", "context") else ""
        except KeyboardInterrupt:
            ending = ", stopped"
        _show(reader.finish(), parts)
        click.echo()
        if said := "".join(part.text for part in parts if part.kind == "text"):
            self.turns = [*turns, {"role": "assistant", "content": said}]
        used = min(len(ids) + len(times) - 1, self.model.context)
        _REPORTER.note(f"[{_speeds(times)}{ending}; context {used} of {self.model.context}]")


def _show(new: list[Part], shown: list[Part]) -> None:
    for part in new:
        gap = "\n\n" if shown and shown[-1].kind != part.kind else ""
        output.print_piece(gap + part.text, dim=part.kind == "thinking")
        shown.append(part)


def _speeds(times: list[float]) -> str:
    """From the time of asking, and then that of each token."""
    facts = [f"{len(times) - 1} tokens"]
    if len(times) > 1:
        facts.append(f"the first after {times[1] - times[0]:.1f} s")
    if len(times) > 2:
        facts.append(f"{(len(times) - 2) / (times[-1] - times[1]):.1f} tokens/s")
    return ", ".join(facts)


@click.command()
@click.argument("target", metavar="MODEL|TUNED")
@click.option("--system", metavar="TEXT", help="Instructions that begin the conversation.")
@click.option("--max-tokens", type=click.IntRange(1), metavar="N", help="The most in an answer.")
@sampling_options
@setup_options
def chat(
    target: str, system: str | None, max_tokens: int | None, setup: Setup, **sampling: Any
) -> None:
    """Talk with a model or a tuned config. It samples as the model's files advise."""
    GREEDY.changed(**{name: sampling[name] for name in SETTINGS})  # refused before packing
    setup = for_conversations(target, setup, _reserved_bytes, _REPORTER)
    model = Model(
        deployment(target, setup, _REPORTER, prompt=Prompt("Hi", chat=True)),
        setup.reserved_bytes - _EDITING_BYTES,
    )
    opening = [{"role": "system", "content": system}] if system else []
    model.tokenize([*opening, {"role": "user", "content": "Hi"}])  # a faulty template shows now
    options = sampling | {"max_tokens": max_tokens or model.context, "recommended_sampling": True}
    conversation = _Chat(model, opening, options)
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives `input` line editing and a history)
        click.echo(_HELP, err=True)
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    while True:
        try:
            match text := _read_message():
                case "/exit" | "/quit" | "/bye":
                    return
                case "/clear":
                    conversation.turns = []
                case "/help":
                    click.echo(_HELP, err=True)
                case _ if text:
                    conversation.answer(text)
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            click.echo("\nTo leave, type /exit or press Ctrl-D.", err=True)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            _REPORTER.note(f"Error: {error}")
