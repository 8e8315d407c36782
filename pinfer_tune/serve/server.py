"""Puts an engine, its queue and the routes behind uvicorn."""

import asyncio
import socket
from functools import partial
from typing import Any, cast

import uvicorn

from pinfer_tune.engine.decoder import Engine
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.serve.access import Access
from pinfer_tune.serve.app import make_app
from pinfer_tune.serve.connections import BUFFER_BYTES, Connection
from pinfer_tune.serve.exchange import Service
from pinfer_tune.serve.generator import Generator
from pinfer_tune.serve.limits import Limits
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.prompts import Prompts
from pinfer_tune.serve.queue import Queue

_KEEP_ALIVE_S = 15  # longer than clients keep theirs, so that they never reuse one as it closes
_FAREWELL_S = 5


class Server(uvicorn.Server):
    def __init__(
        self,
        model: str,
        engine: Engine,
        tokenizer: Tokenizer,
        limits: Limits,
        budget_bytes: int,
        access: Access,
    ) -> None:
        assert engine.store.architecture.transformer
        tokenizer.keep_no_words()
        metrics = Metrics(budget_bytes)
        prompts = Prompts(tokenizer, engine.store.architecture.transformer.vocab, limits)
        self._queue = Queue(Generator(engine, tokenizer, metrics), limits.places, metrics)
        # Nothing is left to "auto": what happens to be installed must not change the memory.
        config = uvicorn.Config(
            make_app(Service(model, prompts, self._queue), metrics, access),
            loop="asyncio",
            http=cast(Any, partial(Connection, limits.connections)),
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            h11_max_incomplete_event_size=BUFFER_BYTES,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """A queue can take minutes to drain, so its requests are told that the server stops."""
        self._queue.closing.set()
        asyncio.get_running_loop().call_later(_FAREWELL_S, self._drop_connections)
        await super().shutdown(sockets)

    def _drop_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
