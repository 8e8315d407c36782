"""The last stage: one rival against the default, in fresh pairs of runs that choose nothing."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from pinfer_tune.measure.paired import Ratio, can_show_a_gain, geometric_mean, paired_ratio, rounds
from pinfer_tune.measure.speed import Speed
from pinfer_tune.results.objective import Objective
from pinfer_tune.search.baseline import Baseline
from pinfer_tune.search.outcomes import C, Fault, TimeIsUp, Verdict
from pinfer_tune.search.runner import Runner
from pinfer_tune.system.progress import Update

LEAST_PAIRS = 3
_RUNS_WITHOUT_RIVAL = 4
# A winner stops by its interval's width, and never by its place, so that adds few false claims.
_NARROW, _NARROW_PAIRS = 1.04, 8
_MOST_FAULTS, _MOST_RIVALS = 1, 3
_TIMINGS = (
    "tokens_per_s", "latency_p99_s", "time_to_first_token_s", "request_latency_s",
    "total_tokens_per_s",
)  # fmt: skip
_COUNTERS = {"hit_rate", "read_bytes_per_token", "kernel_read_bytes_per_token"}


@dataclass
class Pairs:
    default: list[Speed] = field(default_factory=list)
    rival: list[Speed] = field(default_factory=list)  # beside the default's first so many
    fault: Fault | None = None  # that disqualified the rival
    is_beaten: bool = False  # the rival could no longer win, so the default went on alone

    def speedup(self, objective: Objective) -> Ratio | None:
        if self.fault or (len(self.rival) < LEAST_PAIRS and not self.is_beaten):
            return None
        sides = self.rival, self.default[: len(self.rival)]
        return paired_ratio(*([objective.rate(run) for run in side] for side in sides))

    def rival_can_win(self, objective: Objective, pairs_in_all: int) -> bool:
        """It always gets two pairs, so that its result has an interval."""
        both = zip(self.rival, self.default, strict=True)
        lost = sum(objective.rate(rival) <= objective.rate(default) for rival, default in both)
        return len(self.rival) < 2 or can_show_a_gain(pairs_in_all, lost)


def confirm_best(
    runner: Runner[C],
    baseline: Baseline[C],
    ranked: Sequence[C],
    until_s: float,
    most_pairs: int,
    *,
    untried: bool,
) -> Verdict[C]:
    """Keeps the default unless a rival is proved faster. `untried`: no trial fitted in the time."""
    rival, pairs, notes = _first_sound_rival(runner, ranked, until_s, most_pairs)
    default, speedup = summary(pairs.default or [baseline.latest]), pairs.speedup(runner.objective)
    runs = max(len(pairs.default), 1)
    if rival and speedup and speedup.low > 1:
        return Verdict(rival, summary(pairs.rival), default, speedup, notes=tuple(notes), runs=runs)

    passed_over = not notes and any(map(runner.trusts, ranked))  # for lack of time, not for a fault
    too_short = not speedup and bool(rival or passed_over or untried)
    if too_short:
        notes.append("The time was too short to confirm a rival; raise --time.")
    confirmed = bool(pairs.default) and not too_short
    kept = runner.target.default
    return Verdict(
        kept, default, default, unproven=speedup, notes=(*notes,), confirmed=confirmed, runs=runs
    )


def _first_sound_rival(
    runner: Runner[C], ranked: Sequence[C], until_s: float, most_pairs: int
) -> tuple[C | None, Pairs, list[str]]:
    """The first config that passes verification and runs without faults, with a note for others."""
    target, clock = runner.target, runner.clock
    notes, failed_risks = list[str](), set[str]()
    for params in filter(runner.trusts, ranked):
        risk, pairs_s = target.traits(params).risk, 2 * LEAST_PAIRS * runner.run_s
        needed_s = pairs_s + target.verifying_runs(params) * runner.run_s
        if (risk and risk in failed_risks) or clock.left_s < needed_s:
            continue
        rival = runner.verify(params, clock.left_s - pairs_s)
        if isinstance(rival, Fault):
            fault = rival
        else:
            pairs = run_pairs(runner, rival, until_s, most_pairs)
            if not pairs.fault:
                return rival, pairs, notes
            fault = pairs.fault
        failed_risks.add(risk)
        notes.append(f"A finalist is out ({fault}).")
        if len(notes) == _MOST_RIVALS:
            break
    return None, run_pairs(runner, None, until_s, most_pairs), notes


def _finish_alone(
    runner: Runner[C], pairs: Pairs, passages: range, run_s: float, update: Update
) -> None:
    """The time that a beaten rival would take goes to the default, whose speed will be stated."""
    runner.clock.allow_overtime()
    for passage in passages:
        if runner.clock.left_s < run_s:
            return
        if not isinstance(run := runner.confirm(runner.target.default, passage), Fault):
            pairs.default.append(run.measured)
        update((passage + 1) / passages.stop, "the default alone")


def run_pairs(runner: Runner[C], rival: C | None, until_s: float, most_pairs: int) -> Pairs:
    clock, pairs, faults = runner.clock, Pairs(), 0
    sides = [runner.target.default, rival] if rival else [runner.target.default]
    wanted = runner.target.wanted_pairs
    most = max(most_pairs if rival else _RUNS_WITHOUT_RIVAL, wanted)
    each = [partial(next, map(partial(runner.confirm, side), range(most))) for side in sides]
    results = rounds(each, least=most, most=most)
    started = clock.elapsed_s
    with runner.reporter.task("Confirming") as update, suppress(TimeIsUp):
        for done in range(most):
            pair_s = (clock.elapsed_s - started) / max(done, 1)
            if rival and done and clock.elapsed_s + (wanted - done) * pair_s > until_s:
                at_most = len(pairs.rival) + int(clock.left_with_overtime_s / pair_s)
                is_hopeless = not pairs.rival_can_win(runner.objective, at_most)
                if is_hopeless and done < wanted and at_most >= LEAST_PAIRS:
                    pairs.is_beaten = True
                    _finish_alone(runner, pairs, range(done, wanted), pair_s / 2, update)
                    break
            if done and clock.elapsed_s + pair_s > until_s:
                if len(pairs.default) >= wanted:
                    break
                clock.allow_overtime()
                if pair_s > clock.left_s:
                    break
            with clock.turn():
                default, *others = next(results)
            if others and isinstance(others[0], Fault):
                faults += 1
                if faults > _MOST_FAULTS or others[0].kind == "wrong_answer":
                    pairs.fault = others[0]
                    break
            if failed := [run for run in (default, *others) if isinstance(run, Fault)]:
                runner.reporter.note(f"A confirming run failed ({failed[0]}).")
                continue
            for side, run in zip((pairs.default, pairs.rival), (default, *others), strict=False):
                assert not isinstance(run, Fault)
                side.append(run.measured)
            by_time = (clock.elapsed_s - started) / max(until_s - started, 1e-3)
            update(max(by_time, (done + 1) / most), f"round {done + 1}")
            ratio = pairs.speedup(runner.objective)
            if ratio and ratio.pairs >= _NARROW_PAIRS and ratio.high / ratio.low < _NARROW:
                break
    return pairs


def summary(runs: Sequence[Speed]) -> Speed:
    """Several runs as one: mean times and the highest peak.

    The counters are the first run's, whose work `bench` repeats.
    """
    middle = sorted(runs, key=lambda run: run.tokens_per_s)[len(runs) // 2]
    means = {
        name: geometric_mean([getattr(run, name) for run in runs])
        for name in _TIMINGS
        if getattr(middle, name)
    }
    peak = max(run.peak_rss_bytes for run in runs)
    counters = runs[0].model_dump(include=_COUNTERS)
    return middle.model_copy(update={**means, **counters, "peak_rss_bytes": peak})
