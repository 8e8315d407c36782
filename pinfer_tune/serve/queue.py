"""The event loop's side of the engine: places for requests, and their jobs' updates."""

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice

from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.errors import too_busy
from pinfer_tune.serve.jobs import Job, Outcome, Update
from pinfer_tune.serve.limits import Limits
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.planning import Plan
from pinfer_tune.serve.scheduler import Scheduler

_STALLED_AFTER_S = 1  # an upload that has taken longer loses its place, if another needs it


@dataclass(eq=False)
class Place:
    uploading_since: float | None = field(default_factory=time.monotonic)
    lost: asyncio.Event = field(default_factory=asyncio.Event)


class Queue:
    """Only the event loop's thread may call it."""

    def __init__(
        self, scheduler: Scheduler, tokenizer: Tokenizer, limits: Limits, metrics: Metrics
    ) -> None:
        self.scheduler, self.stopping = scheduler, asyncio.Event()
        self._tokenizer, self._limits, self._metrics = tokenizer, limits, metrics
        self._places: list[Place] = []
        self._free_bytes = limits.answers_bytes
        self._in_line, self._freed = asyncio.Lock(), asyncio.Event()  # first come, first served
        metrics.active.set_function(lambda: len(self._places))

    @contextmanager
    def place(self) -> Iterator[Place]:
        """Holds a place for one request while it arrives, waits and runs."""
        if len(self._places) == self._limits.places:
            late = time.monotonic() - _STALLED_AFTER_S
            stalled = [one for one in self._places if (one.uploading_since or late) < late]
            if not stalled:
                count = len(self._places)
                raise too_busy(f"the queue is full, with {count} requests running or waiting")
            stalled[0].lost.set()
            self._places.remove(stalled[0])
        self._places.append(place := Place())
        try:
            yield place
        finally:
            with suppress(ValueError):
                self._places.remove(place)

    @asynccontextmanager
    async def room_for_answers(self, plan: Plan) -> AsyncIterator[None]:
        limits = self._limits
        size = plan.answer_tokens(limits.context) * limits.token_bytes(plan.top_logprobs)
        async with self._in_line:
            while size > self._free_bytes:
                self._freed.clear()
                await self._freed.wait()
            self._free_bytes -= size
        try:
            yield
        finally:
            self._free_bytes += size
            self._freed.set()

    async def updates(
        self, plan: Plan, on_start: Callable[[Outcome], object]
    ) -> AsyncGenerator[Update, None]:
        """Closing it takes the jobs out of the queue, or off the engine.

        No more of them are submitted than can run, so other requests get their turn in between.
        """
        loop, joined = asyncio.get_running_loop(), time.monotonic()
        arrived, jobs = asyncio.Queue[Update | Exception](), dict[int, Job]()
        choices, has_text = iter(range(plan.count)), False

        def emit(update: Update | Exception) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.put_nowait, update)

        try:
            while True:
                for choice in islice(choices, self.scheduler.parallel - len(jobs)):
                    jobs[choice] = Job(plan, choice, self._tokenizer, self._limits.context, emit)
                    on_start(jobs[choice].outcome)
                    self.scheduler.submit(jobs[choice])
                if not jobs:
                    return
                if isinstance(update := await arrived.get(), Exception):
                    raise update
                if update.kind == "end":
                    del jobs[update.choice]
                if update.text and not has_text:
                    has_text = True
                    self._metrics.first_text.observe(time.monotonic() - joined)
                yield update
                await asyncio.sleep(0)  # with a backlog of updates, nothing else would yield
        finally:
            for job in jobs.values():
                self.scheduler.abandon(job)
