"""Two pytest processes take turns, a few milliseconds at a time. in_suite.py is their half.

A shared machine can halve its speed and recover within a second, and each core does so alone.
Turns this short, on one core, meet the same speed. Whole runs, one after the other, do not.
"""

import json
import os
import random
import select
import signal
import socket
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from pinfer_tune.system.progress import Reporter
from pinfer_tune.targets.external.watching import Child

_TURN_S, _LONG_TURN_S = 0.004, 60
_ALL = 0  # rounds, once there is nobody to take turns with


class LeftError(Exception):
    """A process ended before its last turn."""

    def __init__(self, player: "Player") -> None:
        self.player = player


class Player:
    """One process. While it waits it is stopped, so that none of its threads can spin."""

    def __init__(self, child: Child, channel: socket.socket) -> None:
        self.child, self._channel, self._lines = child, channel, channel.makefile("rb")
        self.offered: list[str] = []  # its benchmarks
        self.turns: dict[str, list[float]] = {}  # each one's median round, in seconds

    def hear(self, slow: Callable[[], None] = lambda: None) -> Any:
        """What it has forked may hold the channel open after it has died."""
        waited_s = 0
        while not select.select([self._channel], [], [], 1)[0]:
            if self.child.process.poll() is not None:
                raise LeftError(self)
            if (waited_s := waited_s + 1) == _LONG_TURN_S:
                slow()
        with suppress(ConnectionError):
            if line := self._lines.readline():
                self.child.process.send_signal(signal.SIGSTOP)
                return json.loads(line)
        raise LeftError(self)

    def tell(self, message: object) -> None:
        with suppress(ConnectionError):
            self._channel.sendall(json.dumps(message).encode() + b"\n")
        self.resume()

    def resume(self) -> None:
        self.child.process.send_signal(signal.SIGCONT)


def _benchmark(
    name: str, players: Sequence[Player], core: int | None, slow: Callable[[str], None]
) -> None:
    """Both do as many rounds in a turn, so that a cold cache costs each the same share."""
    playing, rounds = list(players), 1
    while playing:
        paired, longest_s = len(playing) > 1, 0.0
        for player in list(playing):
            player.tell({"rounds": rounds if paired else _ALL, "core": core})
            answer = player.hear(lambda: slow(name))
            if paired and len(answer["times"]) == rounds:
                player.turns.setdefault(name, []).append(statistics.median(answer["times"]))
            longest_s = max(longest_s, answer["round_s"])
            if answer["done"]:
                playing.remove(player)
        if rounds == 1 and longest_s:
            rounds = max(round(_TURN_S / longest_s), 1)


def alternate(players: Sequence[Player], reporter: Reporter) -> None:
    """Runs the benchmarks of one or two processes to their end, in the order of the first."""

    def slow(name: str) -> None:
        if len(players) > 1:
            reporter.note(
                f"{name} has taken a minute. If it waits for a lock or a port that the other "
                "revision's suite holds, use --serial."
            )

    for player in players:
        player.offered = player.hear(lambda: slow("Starting pytest"))
    order = list(dict.fromkeys(name for player in players for name in player.offered))
    for player in players:
        player.tell(order)
    cores = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    core = random.choice(cores) if cores and len(players) > 1 else None
    for name in order:
        _benchmark(name, [player for player in players if name in player.offered], core, slow)
    for player in players:
        player.resume()
