"""What the server accepts, and the memory that those bounds add up to."""

import importlib
import sys
from dataclasses import dataclass
from importlib.metadata import version

from pinfer_tune.measure.probe import load_as_deployed
from pinfer_tune.model.prompts import LEAST_MEMORY_BYTES, TOKENISING_BYTES_PER_BYTE, PromptLimits
from pinfer_tune.system import worker
from pinfer_tune.system.memo import remembered
from pinfer_tune.system.process import rss_bytes
from pinfer_tune.system.units import KIB, MIB, round_up

_SPARE_CONNECTIONS = 32  # for health checks, refusals, and clients between two requests
_CONNECTION_BYTES = 64 * KIB  # headers, buffers in both directions, and tasks
_PARSING_BYTES_PER_BYTE = 32  # the worst case is JSON that holds only empty objects
_UNSENT_BYTES_PER_TOKEN = 96  # one string per token, until a slow client has read it
_RUNNING_BYTES = 2 * MIB  # the event loop, and two threads with their own heaps


@dataclass(frozen=True)
class Limits:
    context: int
    queue: int

    @property
    def places(self) -> int:
        """The number of requests that may arrive, wait or run at once."""
        return self.queue + 1

    @property
    def connections(self) -> int:
        return self.places + _SPARE_CONNECTIONS

    @property
    def prompt(self) -> PromptLimits:
        max_bytes = KIB + 12 * self.context  # English has about 4 bytes to a token
        memory_bytes = max(max_bytes * TOKENISING_BYTES_PER_BYTE, LEAST_MEMORY_BYTES)
        return PromptLimits(self.context, max_bytes, memory_bytes)

    @property
    def body_bytes(self) -> int:
        """JSON's escapes can take three times the bytes of the text."""
        return 16 * KIB + 36 * self.context

    @property
    def memory_bytes(self) -> int:
        """The worst case. Requests arrive together, but are parsed and tokenised one by one."""
        arriving = self.body_bytes * 5 // 4  # a growing buffer allocates ahead
        return (
            _RUNNING_BYTES
            + self.connections * _CONNECTION_BYTES
            + self.places * max(arriving, self.context * _UNSENT_BYTES_PER_TOKEN)
            + self.body_bytes * _PARSING_BYTES_PER_BYTE
            + self.prompt.memory_bytes
        )


def _measure_libraries() -> str:
    load_as_deployed(None)
    before = rss_bytes()
    importlib.import_module("pinfer_tune.serve.startup")
    return str(round_up(rss_bytes() - before, MIB))


def libraries_bytes() -> int:
    """The memory of the server's imports. It is cached, so a budget always gives the same plan."""
    versions = [
        version(name) for name in ("starlette", "uvicorn", "prometheus-client", "anyio", "pydantic")
    ]
    key = ("server libraries", sys.executable, sys.version, versions)
    return int(remembered(key, lambda: worker.call(_measure_libraries)))
