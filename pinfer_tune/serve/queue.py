"""Jobs wait here for the engine, which works on a thread of its own."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pinfer_tune.serve.errors import ApiError, too_busy
from pinfer_tune.serve.generator import Generator, Outcome
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.requests import Job
from pinfer_tune.system.errors import InputError, RunError

_LOG = logging.getLogger(__name__)


class Queue:
    """Only the event loop's thread may call it."""

    def __init__(self, generator: Generator, places: int, metrics: Metrics) -> None:
        self._generator, self._places, self._metrics = generator, places, metrics
        self._places_taken = 0
        self._engine_lock = asyncio.Lock()  # first come, first served
        self._thread = ThreadPoolExecutor(1, "engine")
        self.stopping = asyncio.Event()
        self.last_job_failed = False  # an abandoned job does not count
        metrics.active.set_function(lambda: self._places_taken)

    @contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place for one request while it arrives, waits and runs."""
        if self._places_taken == self._places:
            raise too_busy(f"the queue is full, with {self._places} requests running or waiting")
        self._places_taken += 1
        try:
            yield
        finally:
            self._places_taken -= 1

    async def run(self, job: Job, on_text: Callable[[str], Awaitable[None]]) -> Outcome:
        """Cancelling it takes the job out of the queue, or off the engine."""
        loop, joined = asyncio.get_running_loop(), time.monotonic()
        pieces, abandoned = asyncio.Queue[str | None](), threading.Event()

        def emit(text: str) -> None:
            loop.call_soon_threadsafe(pieces.put_nowait, text)

        def release_engine(_: object) -> None:
            """Runs as soon as the job is done, even if its client is still reading."""
            self._engine_lock.release()
            pieces.put_nowait(None)

        await self._engine_lock.acquire()
        work = loop.run_in_executor(self._thread, self._generate, job, emit, abandoned)
        work.add_done_callback(release_engine)
        try:
            has_text = False
            while (text := await pieces.get()) is not None:
                if text and not has_text:
                    has_text = True
                    self._metrics.first_text.observe(time.monotonic() - joined)
                await on_text(text)
                await asyncio.sleep(0)  # with a backlog of pieces, nothing else would yield
        finally:
            abandoned.set()
            await asyncio.wait([work])  # the job keeps its place for as long as it has the engine
        if not (outcome := work.result()):
            raise ApiError(500, "the generation failed; the server's log says why")
        return outcome

    def _generate(
        self, job: Job, emit: Callable[[str], object], abandoned: threading.Event
    ) -> Outcome | None:
        """Returns None if the job was abandoned or failed."""
        try:
            outcome = self._generator.run(job, emit, abandoned)
        except Exception as error:
            # Its message can name the server's files, so only the log has it.
            expected = isinstance(error, InputError | RunError)
            _LOG.error("A generation failed: %s", error, exc_info=not expected)
            self.last_job_failed = True
            return None
        if outcome:
            self.last_job_failed = False
        return outcome
