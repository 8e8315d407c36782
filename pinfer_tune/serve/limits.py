"""What the server accepts, and the memory that those bounds add up to."""

import importlib
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version

from pinfer_tune.engine.knobs import USUAL_PARALLEL
from pinfer_tune.engine.workspace import HEAD_TOKENS
from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.model.prompts import LEAST_MEMORY_BYTES, TOKENISING_BYTES_PER_BYTE, PromptLimits
from pinfer_tune.system import worker
from pinfer_tune.system.json_objects import JsonObject
from pinfer_tune.system.memo import remembered
from pinfer_tune.system.native import lib
from pinfer_tune.system.process import rss_bytes
from pinfer_tune.system.units import KIB, MIB, round_up

_SPARE_CONNECTIONS = 32  # for health checks, refusals, and clients between two requests
_CONNECTION_BYTES = 64 * KIB  # headers, buffers in both directions, and tasks
_PARSING_BYTES_PER_BYTE = 32  # the worst case is JSON that holds only empty objects
_BYTES_PER_TOKEN, _BYTES_PER_SCORE = 176, 12  # of an answer, until a slow client has read it
_RUNNING_BYTES = 4 * MIB  # the event loop, two threads with their own heaps, and a tool's schema
_CONVERSATION_BYTES = 96 * KIB  # the objects of one that is in memory, beside its tokens

DEFAULT_QUEUE = 16
MAX_IDLE_CONVERSATIONS = 12  # in memory
MAX_SCHEMA_BYTES = 64 * KIB


@dataclass(frozen=True)
class Limits:
    context: int
    queue: int = DEFAULT_QUEUE
    parallel: int = USUAL_PARALLEL

    @property
    def places(self) -> int:
        """The number of requests that may arrive, wait or run at once."""
        return self.queue + self.parallel

    @property
    def connections(self) -> int:
        return self.places + _SPARE_CONNECTIONS

    @property
    def prompt(self) -> PromptLimits:
        max_bytes = KIB + 12 * self.context  # English has about 4 bytes to a token
        memory_bytes = max(max_bytes * TOKENISING_BYTES_PER_BYTE, LEAST_MEMORY_BYTES)
        return PromptLimits(self.context, max_bytes, memory_bytes)

    @property
    def counted(self) -> PromptLimits:
        """For a text that is only tokenised, and so may be longer than the context."""
        return replace(self.prompt, context=2 * self.prompt.max_bytes)

    @property
    def body_bytes(self) -> int:
        """JSON's escapes can take three times the bytes of the text."""
        return 16 * KIB + 36 * self.context

    @property
    def place_bytes(self) -> int:
        """What a request may hold: first its body, in a growing buffer, and then its plan."""
        return self.body_bytes * 3 // 2 + 64 * KIB

    @staticmethod
    def token_bytes(top_logprobs: int | None) -> int:
        return _BYTES_PER_TOKEN + (
            0 if top_logprobs is None else _BYTES_PER_SCORE * (2 + top_logprobs)
        )

    @property
    def answers_bytes(self) -> int:
        """For all that is being generated or sent: a full context more than can run at once."""
        return MIB + (self.parallel + 1) * self.context * _BYTES_PER_TOKEN

    @property
    def memory_bytes(self) -> int:
        """The worst case. Requests arrive together, but are parsed and tokenised one by one."""
        conversations = MAX_IDLE_CONVERSATIONS + self.parallel + 1
        return (
            _RUNNING_BYTES
            + self.connections * _CONNECTION_BYTES
            + self.places * self.place_bytes
            + self.answers_bytes
            + conversations * (_CONVERSATION_BYTES + 8 * self.context)
            + self.body_bytes * _PARSING_BYTES_PER_BYTE
            + self.prompt.memory_bytes
        )

    @property
    def logit_rows(self) -> int:
        """Those that are computed together."""
        return min(self.parallel, HEAD_TOKENS)


def _measure_libraries() -> str:
    load_as_deployed(None)
    before = rss_bytes()
    importlib.import_module("pinfer_tune.serve.startup")
    JsonObject.build_validators()
    lib.pt_os_trim()
    return str(round_up(rss_bytes() - before, MIB))


def _libraries_bytes() -> int:
    """The memory of the server's imports. It is cached, so a budget always gives the same plan."""
    versions = [
        version(name) for name in ("starlette", "uvicorn", "prometheus-client", "anyio", "pydantic")
    ]
    key = ("server libraries and validators", sys.executable, sys.version, versions)
    return int(remembered(key, lambda: worker.call(_measure_libraries)))


def reserved_bytes(queue: int, parallel: int, context: int, vocab: int) -> int:
    """All that serving takes beside an engine."""
    limits = Limits(context, queue, parallel)
    return _libraries_bytes() + limits.memory_bytes + 4 * vocab * (limits.logit_rows + 1)
