"""Runs the pytest-benchmark suites of two built revisions."""

import json
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from pinfer_tune.gate.alternating import LeftError, Player, alternate
from pinfer_tune.gate.commands import failure_of
from pinfer_tune.gate.live import ROLES, blaming
from pinfer_tune.gate.observed import Run
from pinfer_tune.gate.pytest_results import benchmarks_of
from pinfer_tune.results.launch import Launch
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json
from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.watching import Bounds, watched

HELPER = "_pinfer_tune_gate"  # in_suite.py, as a revision's pytest imports it
# Short runs leave time for many pairs, and it is the pairs that show the noise.
_PYTEST = (
    "-m", "pytest", "-q", "-x", "--assert=plain", "-p", HELPER,
    "--benchmark-only", "--benchmark-enable", "--benchmark-max-time=0.15",
    "--benchmark-min-rounds=3",
)  # fmt: skip
# With this from a test that calls the gate, pytest-benchmark would turn itself off.
_HIDDEN = ("PYTEST_XDIST_WORKER=",)


@dataclass(frozen=True)
class Suite:
    root: Path  # of all that this side has
    project: Path
    checkout: str  # the user's own
    environment: dict[str, str]
    arguments: Sequence[str]
    installed: Sequence[str]  # the modules that our own environment has from that checkout
    skipped: set[str] = field(default_factory=set)  # the benchmarks that gave no result

    @property
    def _results(self) -> Path:
        return self.root / "results.json"

    @contextmanager
    def started(self, wanted: Collection[str] | None, timeout_s: float) -> Iterator[Player]:
        self._results.unlink(missing_ok=True)
        orders, python = self.root / "orders.json", self.root / "env" / "bin" / "python"
        outputs = f"--benchmark-json={self._results}", "-o", f"cache_dir={self.root / 'cache'}"
        launch = Launch(
            (str(python), *_PYTEST, *self.arguments, *outputs),
            self.environment | {"PINFER_TUNE_GATE_ORDERS": str(orders)},
        )
        with ExitStack() as stack:
            ours, theirs = map(stack.enter_context, socket.socketpair())
            told = {"only": None if wanted is None else sorted(wanted), "checkout": self.checkout}
            orders.write_text(
                json.dumps(told | {"installed": self.installed, "channel": theirs.fileno()})
            )
            with theirs, chdir(self.project):
                bounds = Bounds(timeout_s, hidden=_HIDDEN, descriptors=(theirs.fileno(),))
                child = stack.enter_context(watched(launch, bounds, "pytest"))
            yield Player(child, ours)

    def results(self, player: Player) -> Run:
        if not self._results.exists() or not self._results.stat().st_size:
            return {}
        content = read_json(self._results)
        if strays := content.get("strays"):
            raise InputError(
                f"its suite imported {strays[0]}, which is not of that revision; "
                "have --build install or compile the project"
            )
        return {
            name: replace(one, timing=replace(one.timing, turns=(*player.turns.get(name, ()),)))
            for name, one in benchmarks_of(content, Path("its results")).items()
        }


def _run(
    suites: dict[str, Suite], wanted: Collection[str] | None, timeout_s: float, reporter: Reporter
) -> dict[str, Run]:
    """By role."""
    with ExitStack() as stack:
        players, left, runs = {}, None, {}
        for role, suite in suites.items():
            with blaming(role):
                players[role] = stack.enter_context(suite.started(wanted, timeout_s))
        try:
            alternate(list(players.values()), reporter)
        except LeftError as error:
            left = error.player
        for role, player in players.items():
            with blaming(role):
                if left not in (None, player):
                    continue
                if player.child.process.wait() or left:
                    # A breach ends both, and either one's watcher may have seen it first.
                    breaches = (one.child.breach for one in players.values())
                    raise next(filter(None, breaches), None) or failure_of(player.child, reporter)
                runs[role] = suites[role].results(player)
                suites[role].skipped.update(set(player.offered) - runs[role].keys())
        return runs


def run_pair(
    suites: Sequence[Suite],
    serial: bool,
    reporter: Reporter,
    wanted: Collection[str] | None,
    timeout_s: float,
    order: Sequence[int],
) -> tuple[Run, Run]:
    runs: dict[str, Run] = {}
    for together in [[index] for index in order] if serial else [order]:
        runs |= _run({ROLES[i]: suites[i] for i in together}, wanted, timeout_s, reporter)
    return runs[ROLES[0]], runs[ROLES[1]]
