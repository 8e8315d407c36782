"""An open engine that works in short timed turns, and leaves the machine idle between them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from pinfer_tune.engine.assembly import EngineSpec, open_engine
from pinfer_tune.engine.residency import Counters
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.measure.speed import DecodeLimit, Passage, decode, sample_of
from pinfer_tune.store.store import Store
from pinfer_tune.system.process import peak_rss_bytes

# Other threads' processor time is counted at each tick of the kernel, which may take 10 ms.
_WATCH_S, _BUSY_SHARE = 0.02, 0.2
_LONGEST_SPIN_S = 1


@dataclass(frozen=True)
class WarmUp:
    prompt_s: float
    token_s: float
    goes_idle: bool  # if not, its threads would slow whatever runs between its turns


def _is_busy() -> bool:
    """Whether other threads of this process work while this one sleeps."""
    before = time.process_time()
    time.sleep(_WATCH_S)
    return time.process_time() - before > _BUSY_SHARE * _WATCH_S


def wait_until_idle() -> bool:
    """False if the other threads do not stop."""
    deadline = time.monotonic() + _LONGEST_SPIN_S
    while _is_busy():
        if time.monotonic() > deadline:
            return False
    return True


class TurnTaker:
    """Keep it in a worker. From `start` 0, it does exactly what `bench` does with the passage.

    It goes on through the text, since tokens that it decoded lately would hit the cache too often.
    But the context grows no longer than the passage makes it.
    """

    def __init__(self, spec: EngineSpec, passage: Passage, start: int) -> None:
        self._held = load_as_deployed(Store.open(spec.store).tokenizer)
        self._engine, self._passage, self._position = open_engine(spec), passage, start
        self._prompt: Sequence[int] = passage.prompt
        self._spins = False

    def _next_tokens(self, count: int) -> list[int]:
        text, first = self._passage.text, self._position
        self._position += count
        return [text[index % len(text)] for index in range(first, self._position)]

    def _go_back_to(self, prompt: Sequence[int]) -> None:
        kept = self._engine.sequence.keep_prefix_of(prompt)
        self._engine.prefill(prompt[kept:])
        self._engine.counters()  # waits for the reads in flight

    def _end_turn(self, started: float) -> float:
        self._engine.counters()  # it waits for wrong guesses, or the other engine would pay
        seconds = time.perf_counter() - started
        if self._spins:
            wait_until_idle()
        return seconds

    def warm_up(self) -> WarmUp:
        started = time.perf_counter()
        self._go_back_to(self._prompt)
        prompt_s = time.perf_counter() - started
        tokens = self._next_tokens(self._passage.warm_up)
        times = decode(self._engine, tokens, DecodeLimit(), [])[len(tokens) // 2 :]
        self._engine.counters()
        self._spins = _is_busy()  # our own threads sleep within microseconds; a plugin's may not
        return WarmUp(prompt_s, sum(times) / len(times), not self._spins or wait_until_idle())

    def decode(self, count: int) -> float:
        """The seconds that the text's next tokens take."""
        longest = len(self._prompt) + len(self._passage.tokens)
        if self._engine.sequence.position + count > longest:
            self._go_back_to(self._prompt)
        tokens, started = self._next_tokens(count), time.perf_counter()
        decode(self._engine, tokens, DecodeLimit(), [])
        return self._end_turn(started)

    def read_prompt(self, count: int) -> float:
        """The seconds to the first token, of a prompt whose last `count` tokens are new."""
        shared, new = self._prompt[:-count], self._next_tokens(count)
        self._go_back_to(shared)
        self._prompt, started = [*shared, *new], time.perf_counter()
        self._engine.prefill(new)
        sample_of(self._engine.output())
        return self._end_turn(started)

    def counters(self) -> Counters:
        return self._engine.counters()

    def peak_rss_bytes(self) -> int:
        """With a full context. That shrinks the cache, so ask for it last."""
        self._engine.make_room(self._engine.context)
        return peak_rss_bytes()
