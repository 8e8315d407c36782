"""One answer in the making: it turns logits into tokens, and tokens into updates for its client."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from threading import Event
from typing import Literal, NamedTuple

from pinfer_tune.engine.sampler import Sampler, check_finite
from pinfer_tune.model.chat.answer import AnswerReader
from pinfer_tune.model.chat.scanner import Kind, Part
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.serve.constraints import Constraint
from pinfer_tune.serve.planning import Plan
from pinfer_tune.serve.scores import Scores
from pinfer_tune.serve.stops import StopScanner


class Update(NamedTuple):
    choice: int
    kind: Kind | Literal["end"]
    text: str  # may be empty for a first token, which is always reported
    tokens: int  # generated so far


@dataclass
class Outcome:
    """The engine's thread fills it in, before it sends the updates that need it."""

    prompt_tokens: int
    scores: Scores | None
    cached_tokens: int = 0
    completion_tokens: int = 0
    finish_reason: Literal["stop", "length", "tool_calls"] = "length"
    stop_string: str | None = None


Emit = Callable[[Update | Exception], object]


class Job:
    """After it is submitted, only the engine's thread may use more of it than `abandoned`."""

    def __init__(
        self, plan: Plan, choice: int, tokenizer: Tokenizer, context: int, emit: Emit
    ) -> None:
        self.plan, self.emit, self.abandoned = plan, emit, Event()
        self._choice, self._tokenizer, self._context = choice, tokenizer, context
        prompt = plan.prompts[choice // plan.choices]
        self.text = array("i", prompt)  # and all that is generated
        top = plan.top_logprobs
        self.outcome = Outcome(
            len(prompt), None if top is None else Scores(min(top, tokenizer.vocab))
        )
        self.constraint: Constraint | None = None
        self.has_begun = self.has_ended = False
        self.scores_prompt = plan.echo and top is not None

    def begin(self, cached_tokens: int) -> None:
        plan, tokenizer = self.plan, self._tokenizer
        self.has_begun, self.outcome.cached_tokens = True, cached_tokens
        seed = None if plan.seed is None else plan.seed + self._choice % plan.choices
        self._sampler = Sampler(plan.sampling, seed, plan.penalties)
        self._stops, self._calls = StopScanner(plan.stops), 0
        self._characters, self._echo = 0, list[str]()
        self._forced: list[int] | None = None  # what is left of a marker that ends its thinking
        self._reader: AnswerReader | None = None
        if plan.expected:
            self._reader = AnswerReader(tokenizer.chat_format, plan.expected)
        shown = tokenizer.chat_format.markers if plan.expected and plan.expected.tools else ""
        self._text_of = tokenizer.streamer(self.text if plan.continues else [], shown)
        if self.scores_prompt:
            self._echo_token(self.text[0], None)

    @property
    def may_reuse(self) -> bool:
        """What was computed before it began, or by itself before it had to wait."""
        return self.has_begun or (self.plan.reuse and not self.scores_prompt)

    @property
    def first_needed_logits(self) -> int:
        """The position of the earliest token that is still to give logits."""
        scores = self.outcome.scores
        return len(scores) - 1 if self.scores_prompt and scores else len(self.text) - 1

    def take(self, logits: Floats) -> None:
        """Those at `first_needed_logits`. It changes them."""
        check_finite(logits)
        if (position := self.first_needed_logits + 1) < len(self.text):
            self._echo_token(self.text[position], logits)
            return
        if self.plan.echo and not self.outcome.completion_tokens:
            for token in () if self.scores_prompt else self.text:
                self._echo_token(token, None)
            self._send("text", "".join(self._echo))
            self._echo.clear()
        if self.plan.max_tokens:
            self._generate(logits)
        else:
            self._end("length")

    def _echo_token(self, token: int, logits: Floats | None) -> None:
        self._echo.append(self._score_and_spell(token, logits))

    def _score_and_spell(self, token: int, logits: Floats | None) -> str:
        if self.outcome.scores is not None:
            self.outcome.scores.add(token, logits, self._characters)
        text = self._text_of(token)
        self._characters += len(text)
        return text

    def _choose(self, logits: Floats) -> int:
        if self._forced:
            return self._forced.pop(0)
        if self.constraint:
            self.constraint.restrict(logits)
        return self._sampler(logits, self.text)

    def _generate(self, logits: Floats) -> None:
        plan, outcome = self.plan, self.outcome
        token = self._choose(logits if outcome.scores is None else logits.copy())
        self.text.append(token)
        outcome.completion_tokens += 1
        is_stop = token in self._tokenizer.config.stop_tokens
        is_whole = self.constraint and self.constraint.advance(token)
        text = self._score_and_spell(token, logits)
        text = "" if is_stop else text
        parts = self._reader.feed(text) if self._reader else [Part("text", text)]
        is_cut, has_sent = self._send_parts(parts)
        if outcome.completion_tokens == 1 and not has_sent:
            self._send("text", "")
        if is_cut or is_whole or (is_stop and not plan.ignore_eos):
            self._end("stop", is_cut=is_cut)
        elif outcome.completion_tokens == plan.max_tokens or len(self.text) > self._context:
            self._end("length")
        elif parts and parts[-1].kind == "thinking":
            self._limit_thinking()

    def _limit_thinking(self) -> None:
        most, expected = self.plan.thinking_tokens, self.plan.expected
        if expected and most and self.outcome.completion_tokens >= most and self._forced is None:
            closer = self._tokenizer.chat_format.thinking_closer(expected)
            self._forced = self._tokenizer.encode(closer, special=False)

    def _send_parts(self, parts: Iterable[Part]) -> tuple[bool, bool]:
        """Returns whether the answer ends here, and whether anything was sent."""
        has_sent, expected = False, self.plan.expected
        for kind, text in parts:
            if kind == "call" and self._calls and expected and not expected.several_calls:
                return True, has_sent
            self._calls += kind == "call"
            if kind == "text":
                text = self._stops.feed(text)
            elif held := self._stops.flush():
                self._send("text", held)
            if text:
                self._send(kind, text)
                has_sent = True
            if self._stops.found is not None:
                return True, has_sent
        return False, has_sent

    def _end(self, reason: Literal["stop", "length"], *, is_cut: bool = False) -> None:
        if self._reader and not is_cut:
            is_cut, _ = self._send_parts(self._reader.finish())
        if held := self._stops.flush():
            self._send("text", held)
        outcome, self.has_ended = self.outcome, True
        outcome.stop_string, outcome.finish_reason = self._stops.found, "stop" if is_cut else reason
        if outcome.finish_reason == "stop" and self._calls:
            outcome.finish_reason = "tool_calls"
        self._send("end", "")

    def _send(self, kind: Kind | Literal["end"], text: str) -> None:
        self.emit(Update(self._choice, kind, text, self.outcome.completion_tokens))
