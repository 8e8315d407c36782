"""Compares two engines that stay open and take short turns, so that both see the same noise.

The first opening of the engines decodes the whole passage, which gives the exact counters. Rounds
go on from there, in new processes now and then, until each benchmark has a verdict or time is up.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial

from pinfer_tune.engine.residency import Counters
from pinfer_tune.gate import live
from pinfer_tune.gate.checks import check_all, timing_check
from pinfer_tune.gate.engine_pair import EnginePair
from pinfer_tune.gate.measurements import Benchmark, Facts, Measurement, Timing
from pinfer_tune.gate.result import Findings
from pinfer_tune.gate.rounds import LEAST_ROUNDS, Rounds
from pinfer_tune.measure.speed import Passage
from pinfer_tune.measure.turn_taker import TurnTaker, WarmUp
from pinfer_tune.system import pauses
from pinfer_tune.system.progress import Update

DECODE, PROMPT = "decode", "prompt"
METRICS = {DECODE: "tokens_per_s", PROMPT: "time_s"}

_TURN_S = 0.05  # or one token, if that takes longer
_TURNS_IN_ROUND = 2  # for each side
# Prompts take turns if half of the time holds the least rounds, at the baseline's speed.
# If not, the user is told the time for ample ones.
_LEAST_PROMPT_ROUNDS, _AMPLE_PROMPT_ROUNDS = 2, 8
_MAX_PAUSED_ROUNDS = 4  # in a row; a tool that throttles a process stops it in every round
_LONGEST_OPENING = 4  # in multiples of the time that it took to open and warm the engines


class NeverIdleError(Exception):
    """An engine's threads keep working between its turns."""


@dataclass(frozen=True)
class Sides:
    passage: Passage
    new_prompt_tokens: int  # of each of a workload's prompts; 0 without a workload
    # Is given the position in the text to start from, and a timeout.
    open: Callable[[int, float], AbstractContextManager[EnginePair]]
    # For each side. Is given the passage's counters, if it was decoded, and the peak memory.
    facts: Sequence[Callable[[Counters | None, int], Facts]]


class _Comparison:
    def __init__(self, sides: Sides, settings: live.RunSettings, update: Update) -> None:
        self._sides, self._settings, self._update = sides, settings, update
        self._started = pauses.awake_s()
        self._timeout_s = max(settings.time_s, live.FIRST_RUN_TIMEOUT_S)
        self._rounds: dict[str, Rounds] = {}
        self._turn_tokens: dict[str, int] = {}
        self._facts: tuple[list[Facts], list[Facts]] = [], []
        self._advice: dict[str, str] = {}  # for each benchmark that has no time for turns
        self._position = self._paused_rounds = 0
        self._round_s = {DECODE: 0.0, PROMPT: 0.0}  # of the last round, with its overheads

    @property
    def _left_s(self) -> float:
        return self._settings.time_s - (pauses.awake_s() - self._started)

    @property
    def _unfinished(self) -> list[str]:
        """The benchmarks that need another round, and have the time for it or have had none."""
        return [
            name
            for name, rounds in self._rounds.items()
            if not (rounds.is_settled or name in self._advice)
            and (self._round_s[name] < self._left_s or not rounds.count)
        ]

    def _plan(self, warm_ups: Sequence[WarmUp]) -> None:
        """Chooses the benchmarks and the lengths of their turns."""
        passage, new_tokens = self._sides.passage, self._sides.new_prompt_tokens
        limit_of = self._settings.thresholds.for_timing
        longest = passage.timed // (_TURNS_IN_ROUND * LEAST_ROUNDS)
        wanted = round(_TURN_S / max(one.token_s for one in warm_ups))
        self._turn_tokens[DECODE] = max(min(wanted, longest), 1)
        # A deep context may take longer to fill than --time.
        self._started += sum(one.prompt_s for one in warm_ups)
        if new_tokens and limit_of(PROMPT, METRICS[PROMPT]) is not None:
            self._turn_tokens[PROMPT] = new_tokens
        for name in self._turn_tokens:
            threshold = limit_of(name, METRICS[name])
            assert threshold is not None
            self._rounds[name] = Rounds(threshold, len(self._turn_tokens))
        if PROMPT in self._rounds:
            self._plan_prompts(
                *(one.prompt_s * new_tokens / len(passage.prompt) for one in warm_ups)
            )

    def _plan_prompts(self, baseline_s: float, candidate_s: float) -> None:
        """Without time for turns, the warm-up is their one round, which is inconclusive."""
        round_s = 2 * _TURNS_IN_ROUND * baseline_s
        if 2 * _LEAST_PROMPT_ROUNDS * round_s > self._settings.time_s:
            rounds, needed_s = self._rounds[PROMPT], 2 * _AMPLE_PROMPT_ROUNDS * round_s
            rounds.openings.append([])
            rounds.add((baseline_s, candidate_s), self._turn_tokens[PROMPT])
            self._advice[PROMPT] = f"each side read one prompt; give --time {needed_s + 1:.0f}s"

    def _round(self, pair: EnginePair, name: str, tokens: int) -> None:
        turn = TurnTaker.decode if name == DECODE else TurnTaker.read_prompt
        started, pauses_before = pauses.awake_s(), pauses.count()
        seconds = pair.round(partial(turn, count=tokens))
        self._round_s[name] = pauses.awake_s() - started
        self._position += _TURNS_IN_ROUND * tokens
        self._paused_rounds = self._paused_rounds + 1 if pauses.count() > pauses_before else 0
        if not 0 < self._paused_rounds <= _MAX_PAUSED_ROUNDS:
            self._rounds[name].add(seconds, _TURNS_IN_ROUND * tokens)
        done = sum(rounds.count for rounds in self._rounds.values())
        self._update(1 - self._left_s / self._settings.time_s, f"round {done}")

    def _decode_passage(self, pair: EnginePair) -> list[Counters]:
        before, left = pair.each(TurnTaker.counters), self._sides.passage.timed
        while tokens := min(self._turn_tokens[DECODE], left // _TURNS_IN_ROUND):
            self._round(pair, DECODE, tokens)
            left -= _TURNS_IN_ROUND * tokens
        if left:
            pair.each(partial(TurnTaker.decode, count=left))
            self._position += left
        self._rounds[DECODE].look_if_due()
        return [new - old for old, new in zip(before, pair.each(TurnTaker.counters), strict=True)]

    def _should_reopen(self, open_s: float, opening_s: float) -> bool:
        """Opening costs time too, so the engines are used for at least as long as that took."""
        if min(open_s, self._left_s / 2) < opening_s:
            return False
        unfinished = [self._rounds[name] for name in self._unfinished]
        if any(len(rounds.openings[-1]) < LEAST_ROUNDS for rounds in unfinished):
            return False
        is_old = open_s > _LONGEST_OPENING * opening_s
        return is_old or any(rounds.needs_other_processes for rounds in unfinished)

    def _run_opening(self, *, with_counters: bool) -> None:
        started = pauses.awake_s()
        self._position = 0 if with_counters else self._position
        with self._sides.open(self._position, self._timeout_s) as pair:
            warm_ups = pair.each(TurnTaker.warm_up)
            if not all(one.goes_idle for one in warm_ups):
                raise NeverIdleError
            opened = pauses.awake_s()
            self._position += self._sides.passage.warm_up
            self._timeout_s = pair.timeout_s = live.timeout_after(opened - started)
            if not self._rounds:
                self._plan(warm_ups)
            for rounds in self._rounds.values():
                rounds.openings.append([])
            counters = self._decode_passage(pair) if with_counters else (None, None)
            spent_s = dict.fromkeys(self._rounds, 0.0) | {DECODE: pauses.awake_s() - opened}
            while (names := self._unfinished) and not self._should_reopen(
                pauses.awake_s() - opened, opened - started
            ):
                name = min(names, key=spent_s.__getitem__)
                self._round(pair, name, self._turn_tokens[name])
                self._rounds[name].look_if_due()
                spent_s[name] += self._round_s[name]
            for side, peak in enumerate(pair.each(TurnTaker.peak_rss_bytes)):
                self._facts[side].append(self._sides.facts[side](counters[side], peak))

    def _measurements(self, name: str, side: int) -> list[Measurement]:
        rounds = self._rounds[name]
        tokens_per_s = rounds.tokens / rounds.seconds(side)
        if name == PROMPT:
            return [Measurement(Timing(METRICS[name], self._turn_tokens[name] / tokens_per_s))]
        timing = Timing(METRICS[name], tokens_per_s, higher_is_better=True)
        return [Measurement(timing, facts) for facts in self._facts[side]]

    def run(self) -> Findings:
        self._run_opening(with_counters=True)
        # If the counters differ, new processes must confirm that, however long it takes.
        if self._facts[0][0].counters != self._facts[1][0].counters:
            self._run_opening(with_counters=True)
        while self._unfinished:
            self._run_opening(with_counters=False)

        benchmarks, timings = [], {}
        for name, rounds in self._rounds.items():
            benchmark = Benchmark(name, self._measurements(name, 0), self._measurements(name, 1))
            interval = rounds.estimate(last=not rounds.is_settled).interval
            pairs = _TURNS_IN_ROUND * rounds.count
            advice = f"time was up after {pairs} pairs of turns; raise --time"
            if name in self._advice:
                pairs, advice = 1, self._advice[name]
            timings[name] = timing_check(benchmark, interval, rounds.threshold, advice, pairs)
            benchmarks.append(benchmark)
        found = check_all(benchmarks, timings, self._settings.thresholds)
        found.elapsed_s = self._settings.time_s - self._left_s
        return found


def compare_in_turns(sides: Sides, settings: live.RunSettings) -> Findings:
    """The timing of decode must not be turned off."""
    with pauses.watching(), settings.reporter.task("Comparing") as update:
        return _Comparison(sides, settings, update).run()
