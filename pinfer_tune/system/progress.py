"""Progress on standard error. A reporter can be sent to a worker, which then draws for itself."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Protocol

from pinfer_tune.system import pauses

_QUIET_S = 1  # a shorter task leaves no line
_LOG_EVERY_S = 10


class Update(Protocol):
    def __call__(self, share_done: float, detail: str = "") -> None: ...


def printable(text: str) -> str:
    """One line, without the control characters that a name from a file could hold."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass(frozen=True)
class Reporter:
    enabled: bool = False

    def note(self, text: str) -> None:
        if self.enabled:
            print(printable(text), file=sys.stderr, flush=True)

    @contextmanager
    def task(self, label: str) -> Iterator[Update]:
        """Shows a bar on a terminal, and a line now and then in a log."""
        started = pauses.awake_s()
        drawing = self.enabled and sys.stderr.isatty()
        with _bar(label) if drawing else self._log(label) as show:

            def update(share_done: float, detail: str = "") -> None:
                share = min(max(share_done, 1e-6), 1)
                left_s = (pauses.awake_s() - started) * (1 - share) / share
                eta = f"ETA {timedelta(seconds=round(left_s))}"
                show(share, f"{eta}  {detail}".rstrip())

            yield update
        if (elapsed_s := pauses.awake_s() - started) >= _QUIET_S:
            self.note(f"{label}: done in {elapsed_s:.0f} s")

    @contextmanager
    def _log(self, label: str) -> Iterator[Callable[[float, str], None]]:
        due = time.monotonic() + _QUIET_S

        def show(share: float, text: str) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LOG_EVERY_S
                self.note(f"{label}: {share:.0%}  {text}")

        yield show


@contextmanager
def _bar(label: str) -> Iterator[Callable[[float, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TaskProgressColumn(),
        TextColumn("{task.fields[text]}", markup=False),
    )
    # No refresh thread: it would take time from the trial that is being measured.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
        task = bar.add_task(printable(label), total=1, text="")
        yield lambda share, text: bar.update(task, completed=share, text=text, refresh=True)
