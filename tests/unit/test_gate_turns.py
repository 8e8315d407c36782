"""Engines that take turns, on simulated timings."""

import math
import threading
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest

from pinfer_tune.engine.residency import Counters
from pinfer_tune.gate import engine_pair, intervals, turn_taking
from pinfer_tune.gate.engine_pair import EnginePair
from pinfer_tune.gate.live import RunSettings
from pinfer_tune.gate.measurements import BudgetUse, Facts
from pinfer_tune.gate.result import worst_verdict
from pinfer_tune.gate.thresholds import Thresholds
from pinfer_tune.measure import turn_taker
from pinfer_tune.measure.speed import LEAST_TOKENS, Passage
from pinfer_tune.measure.turn_taker import WarmUp
from pinfer_tune.system.progress import Reporter

TIMED = 108


@dataclass
class Config:
    slowdown: float = 1
    prompt_slowdown: float = 1
    stall_tokens: float = 0  # that every 50th token takes in addition
    read_bytes: int = 1000  # a token


@dataclass
class Machine:
    """It stands in for the clock. Its speed drifts, and each process has a speed of its own."""

    token_s: float = 0.02
    noise: float = 0.1  # of a turn
    process_spread: float = 0.01  # of one process, so 1.4 times that between two
    timed_tokens: int = TIMED
    pause_at: float = math.inf
    now: float = 0
    pauses: int = 0
    engines: list = field(default_factory=list)
    chance: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def awake_s(self):
        return self.now

    def count(self):
        return self.pauses

    def watching(self):
        return nullcontext()

    def sample(self, population, _):
        return self.chance.permutation(population).tolist()

    def spend(self, tokens):
        drift = 1.2 + 0.2 * math.sin(self.now / 3)
        seconds = tokens * self.token_s * drift * math.exp(self.chance.normal(0, self.noise))
        self.now += seconds
        if self.now < self.pause_at:
            return seconds
        self.pause_at, self.pauses = math.inf, self.pauses + 1
        return seconds + 100

    @contextmanager
    def open(self, configs, passage, start, timeout_s):
        self.now += 1
        self.engines += [Engine(self, config, passage, start) for config in configs]
        yield EnginePair(self.engines[-2:], timeout_s)


class Engine:
    """Both a worker and the TurnTaker in it."""

    def __init__(self, machine, config, passage, start):
        self.machine, self.config, self.passage = machine, config, passage
        self.start = self.position = start
        self.luck = math.exp(machine.chance.normal(0, machine.process_spread))

    def call(self, job, timeout_s):
        return job(self)

    def warm_up(self):
        prompt_s = self.machine.spend(len(self.passage.prompt) / 10 * self.config.prompt_slowdown)
        return WarmUp(prompt_s, self.decode(self.passage.warm_up) / self.passage.warm_up, True)

    def decode(self, count):
        stalls = (self.position + count) // 50 - self.position // 50
        self.position += count
        work = count * self.config.slowdown + stalls * self.config.stall_tokens
        return self.machine.spend(work * self.luck)

    def read_prompt(self, count):
        self.position += count
        return self.machine.spend(count / 10 * self.config.prompt_slowdown * self.luck)

    def counters(self):
        return Counters(0, 0, 0, 0, 0, 0, (self.position - self.start) * self.config.read_bytes)

    def peak_rss_bytes(self):
        return len(self.machine.engines)


def facts(counters, peak):
    counted = {"read_bytes": counters.read_bytes} if counters else {}
    return Facts(counters=counted, budgets={"peak": BudgetUse(value=peak, budget=1e9)})


@pytest.fixture
def machine(monkeypatch):
    machine = Machine()
    monkeypatch.setattr(turn_taking, "pauses", machine)
    monkeypatch.setattr(turn_taking, "TurnTaker", Engine)
    monkeypatch.setattr(engine_pair, "random", machine)
    return machine


def compare(machine, candidate, time_s=60, prompt_tokens=0, new_tokens=0):
    passage = Passage.of(range(1000), machine.timed_tokens, prompt_tokens)
    opener = partial(machine.open, (Config(), candidate), passage)
    sides = turn_taking.Sides(passage, new_tokens, opener, [facts, facts])
    return turn_taking.compare_in_turns(sides, RunSettings(Thresholds(), time_s, Reporter()))


def verdicts(machine, candidate, runs):
    return Counter(worst_verdict(compare(machine, candidate).checks) for _ in range(runs))


@pytest.mark.parametrize(("noise", "process_spread"), [(0.15, 0.01), (0.03, 0.02)])
def test_the_same_passes_and_a_tenth_slower_is_caught(machine, noise, process_spread):
    machine.noise, machine.process_spread = noise, process_spread
    same = verdicts(machine, Config(), 100)
    assert same["regression"] <= 1
    assert same["inconclusive"] <= 20
    assert verdicts(machine, Config(1.1), 40)["regression"] >= 36


def test_a_slow_model_is_judged_in_the_same_minute(machine):
    machine.token_s, machine.noise, machine.timed_tokens = 0.2, 0.05, LEAST_TOKENS
    assert verdicts(machine, Config(), 20)["pass"] >= 16
    assert verdicts(machine, Config(1.1), 20)["regression"] >= 18


def test_at_the_threshold_the_risk_covers_the_difference_between_processes(machine):
    machine.noise, most = 0.03, intervals.RISK / 2 * 100
    assert verdicts(machine, Config(1.05), 100)["regression"] <= most + 2 * most**0.5


def test_a_slowdown_of_one_token_in_fifty_counts_in_full(machine):
    machine.noise, machine.timed_tokens = 0.03, LEAST_TOKENS  # the passage itself has none
    found = [compare(machine, Config(stall_tokens=10)).checks[0] for _ in range(10)]
    assert {check.verdict for check in found} == {"regression"}
    assert np.mean([check.change for check in found]) == pytest.approx(0.2, abs=0.03)


def test_it_stops_when_the_verdict_is_clear_but_confirms_a_regression_in_new_processes(machine):
    machine.noise, machine.process_spread = 0.01, 0
    assert compare(machine, Config()).elapsed_s < 10
    assert len(machine.engines) == 2
    found = compare(machine, Config(1.5))
    assert (worst_verdict(found.checks), len(machine.engines)) == ("regression", 6)
    assert found.elapsed_s < 20


def test_both_sides_go_on_through_the_text_until_time_is_up(machine):
    machine.noise, machine.process_spread = 0.01, 0
    found = compare(machine, Config(1.05))
    timing, counter, peak = found.checks
    assert (timing.verdict, counter.candidate) == ("inconclusive", 1000 * TIMED)
    assert 59 < found.elapsed_s < 61
    spans = [(engine.start, engine.position) for engine in machine.engines]
    assert spans[::2] == spans[1::2]
    assert [start for start, _ in spans[2::2]] == [end for _, end in spans[:-2:2]]
    assert peak.candidate == len(spans) > 6  # every process's peak counts


def test_counters_that_differ_are_measured_twice_however_short_the_time(machine):
    counter = compare(machine, Config(read_bytes=1001), time_s=0.1).checks[1]
    assert (counter.verdict, counter.candidate) == ("regression", 1001 * TIMED)
    assert [engine.start for engine in machine.engines] == [0] * 4


def test_a_round_with_a_pause_is_left_out(machine):
    machine.noise, machine.process_spread, machine.pause_at = 0.01, 0, 4
    timing = compare(machine, Config()).checks[0]
    assert (machine.pauses, timing.verdict) == (1, "pass")
    assert abs(timing.change) < 0.02


def test_prompts_are_a_second_benchmark_where_the_time_allows(machine):
    machine.noise = 0.02
    slow = Config(prompt_slowdown=1.3)
    checks = compare(machine, slow, prompt_tokens=1024, new_tokens=128).checks
    timings = {check.benchmark: check.verdict for check in checks if check.kind == "timing"}
    assert timings == {"decode": "pass", "prompt": "regression"}


@pytest.mark.parametrize(
    ("tokens", "slowdown", "verdict"),
    [
        (500, 5, "regression"),
        (500, 1, "pass"),
        (2000, 5, "inconclusive"),
        (2000, 1, "inconclusive"),
    ],
)
def test_long_prompts_never_pass_without_being_timed(machine, tokens, slowdown, verdict):
    machine.noise, machine.process_spread = 0.005, 0
    found = compare(machine, Config(prompt_slowdown=slowdown), 60, tokens, tokens)
    decode, prompt = (check for check in found.checks if check.kind == "timing")
    assert (decode.verdict, prompt.verdict) == ("pass", verdict)
    assert prompt.change == pytest.approx(slowdown - 1, rel=0.3, abs=0.3)
    assert ("give --time" in (prompt.reason or "")) == (verdict == "inconclusive")


@pytest.mark.parametrize(("spin_s", "goes_idle"), [(0.1, True), (60, False)])
def test_a_spinning_thread_is_waited_for_but_not_for_ever(spin_s, goes_idle, monkeypatch):
    monkeypatch.setattr(turn_taker, "_WATCH_S", 0.2)  # a busy machine may starve the thread
    monkeypatch.setattr(turn_taker, "_BUSY_SHARE", 0.02)
    deadline, stop = time.monotonic() + spin_s, threading.Event()

    def spin():
        while time.monotonic() < deadline and not stop.is_set():
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        assert turn_taker.wait_until_idle() == goes_idle
        assert thread.is_alive() != goes_idle
    finally:
        stop.set()
        thread.join()
