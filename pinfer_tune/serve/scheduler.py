"""Continuous batching: the thread that owns the engine, and runs all jobs on it together.

Each step decodes one token of every running answer, so that they share each read of an expert.
A new prompt is read in slices between the steps.
"""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from pinfer_tune.engine.decoder import AbandonedError, Engine
from pinfer_tune.engine.sequence import Sequence, common_length
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.serve.constraints import Constraints
from pinfer_tune.serve.conversations import Conversations
from pinfer_tune.serve.errors import ApiError, bad_request
from pinfer_tune.serve.jobs import Job
from pinfer_tune.serve.limits import Limits
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.system import native
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.units import round_up

_LOG = logging.getLogger(__name__)
_DECODING_PER_READING = 0.25  # of time, while there is both to do
_WORTH_WAITING_TOKENS = 32  # that another job is about to read, and this one could then copy


class Scheduler:
    def __init__(
        self,
        engine: Engine,
        conversations: Conversations,
        tokenizer: Tokenizer,
        limits: Limits,
        metrics: Metrics,
    ) -> None:
        self._engine, self._conversations, self._metrics = engine, conversations, metrics
        self.parallel = min(limits.parallel, conversations.most_running)
        self._constraints = Constraints(tokenizer, conversations.room_bytes, self.parallel)
        self._logits = native.allocate(
            np.float32, limits.logit_rows, round_up(tokenizer.vocab, PANEL)
        )
        self._changed = threading.Condition()  # guards the next two
        self._waiting: deque[Job] = deque()
        self._is_closing = False
        self._running: dict[Job, Sequence] = {}  # the oldest first
        self._constrained: set[Job] = set()
        self._next_slice_at, self._slices = 0.0, 0
        self._last_step_failed = False
        metrics.running.set_function(lambda: len(self._running))
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)
        self._thread.start()

    @property
    def is_healthy(self) -> bool:
        return self._thread.is_alive() and not self._last_step_failed

    def submit(self, job: Job) -> None:
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()

    def abandon(self, job: Job) -> None:
        """It leaves the engine within a token, or a layer of its prompt."""
        job.abandoned.set()
        with self._changed:
            if job in self._waiting:
                self._waiting.remove(job)

    def close(self) -> None:
        with self._changed:
            self._is_closing = True
            self._changed.notify()
        self._thread.join()
        self._conversations.save()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._running or self._is_closing)
                if self._is_closing:
                    return
            before = self._engine.counters().read_bytes
            with self._failing(None):
                self._retire()
                while len(self._running) < self.parallel and self._admit():
                    pass
                self._step()
                self._retire()
            self._metrics.read_bytes.inc(self._engine.counters().read_bytes - before)

    @contextmanager
    def _failing(self, jobs: list[Job] | None) -> Iterator[None]:
        """A failure ends these jobs, or with None all that run. The server goes on."""
        try:
            yield
        except AbandonedError:
            pass
        except BaseException as error:  # as which a library in Rust panics
            # Its message can name the server's files, so only the log has it.
            expected = isinstance(error, InputError | RunError)
            _LOG.error("A generation failed: %s", error, exc_info=not expected)
            self._last_step_failed = True
            for job in list(self._running) if jobs is None else jobs:
                _end_with(job, ApiError(500, "the generation failed; the server's log says why"))
                if job in self._running:
                    self._conversations.close(self._running.pop(job), keep=False)

    def _retire(self) -> None:
        for job in [job for job in self._running if job.has_ended or job.abandoned.is_set()]:
            self._conversations.close(self._running.pop(job), keep=not job.scores_prompt)
        if done := {job for job in self._constrained if job.has_ended or job.abandoned.is_set()}:
            self._constrained -= done
            for job in done:
                job.constraint = None
            native.lib.pt_os_trim()
        self._conversations.set_aside(self._constraints.size_bytes(len(self._constrained)))

    def _admit(self) -> bool:
        """Takes the first waiting job that is ready, unless there is no room for it."""
        with self._changed:
            if not (job := next(filter(self._is_ready, self._waiting), None)):
                return False
            self._waiting.remove(job)
        with self._failing([job]):
            if not self._start(job):
                self._put_back(job)
                return False
        return True

    def _put_back(self, job: Job) -> None:
        with self._changed:
            if not job.abandoned.is_set():
                self._waiting.appendleft(job)

    def _is_ready(self, job: Job) -> bool:
        """Unless it waits for a matcher, or for another to read a start that it can then copy."""
        if (
            job.plan.grammar
            and not job.constraint
            and 0 < self._constraints.most == len(self._constrained)
        ):
            return False
        return not job.may_reuse or not any(
            other.plan.owner == job.plan.owner
            and len(other.text) > sequence.position + _WORTH_WAITING_TOKENS
            and common_length(other.text, job.text) > sequence.position + _WORTH_WAITING_TOKENS
            for other, sequence in self._running.items()
        )

    def _start(self, job: Job) -> bool:
        try:
            if job.plan.grammar and not (job.constraint or self._constrain(job)):
                return False
        except InputError as error:
            _end_with(job, bad_request(error))
            return True
        prefix, owner = job.text[: job.first_needed_logits], job.plan.owner
        opened = self._conversations.open(owner, prefix, len(job.text), reuse=job.may_reuse)
        if not opened:
            return False
        self._running[job] = opened
        if not job.has_begun:
            job.begin(opened.position)
            self._metrics.prompt_tokens.inc(len(job.text))
            self._metrics.cached_tokens.inc(opened.position)
        return True

    def _constrain(self, job: Job) -> bool:
        constraints, count = self._constraints, len(self._constrained) + 1
        constraints.check_available()
        if not self._conversations.set_aside(constraints.size_bytes(count)):
            return False
        assert job.plan.grammar
        job.constraint = constraints.compile(job.plan.grammar)
        self._constrained.add(job)
        return True

    def _is_decoding(self, job: Job) -> bool:
        is_read = self._running[job].position == len(job.text) - 1
        return is_read and job.outcome.completion_tokens > 0

    def _step(self) -> None:
        reading = [job for job in self._running if not self._is_decoding(job)]
        is_due = len(reading) == len(self._running) or time.monotonic() >= self._next_slice_at
        if not (reading and is_due):
            self._decode()
            return
        started, self._slices = time.monotonic(), self._slices + 1
        with self._failing([job := reading[self._slices % len(reading)]]):
            self._read_slice(job)
        now = time.monotonic()
        self._next_slice_at = now + _DECODING_PER_READING * (now - started)

    def _read_slice(self, job: Job) -> None:
        sequence = self._running[job]
        start, alone = sequence.position, len(self._running) == 1
        end = start + self._engine.slice_size(len(job.text) - start, sequence, alone=alone)
        self._engine.prefill(job.text[start:end], sequence, job.abandoned)
        self._last_step_failed = False
        for logits in self._engine.all_logits(self._logits, job.first_needed_logits - start):
            if job.has_ended:
                break
            self._give(job, logits)

    def _decode(self) -> None:
        """Where memory runs out, the youngest jobs wait until older ones have ended."""
        while not self._conversations.grow(
            {own: len(job.text) for job, own in self._running.items()}
        ):
            job, sequence = self._running.popitem()
            self._conversations.close(sequence, keep=True)
            self._put_back(job)
            self._metrics.preemptions.inc()
        decoding, size = list(filter(self._is_decoding, self._running)), self._engine.chunk_size
        for jobs in (decoding[first : first + size] for first in range(0, len(decoding), size)):
            with self._failing(jobs):
                self._engine.decode_together({self._running[job]: job.text[-1] for job in jobs})
                self._last_step_failed = False
                self._metrics.steps.inc()
                for job, logits in zip(jobs, self._engine.all_logits(self._logits), strict=True):
                    self._give(job, logits)

    def _give(self, job: Job, logits: Floats) -> None:
        before = job.outcome.completion_tokens
        with self._failing([job]):
            try:
                job.take(logits)
            except InputError as error:
                _end_with(job, bad_request(error))
        self._metrics.generated_tokens.inc(job.outcome.completion_tokens - before)


def _end_with(job: Job, error: ApiError) -> None:
    if not job.has_ended:
        job.has_ended = True
        job.emit(error)
