"""Starts `serve`: opens the port, loads the tuned config, and connects the server's parts."""

import asyncio
import ipaddress
import os
import signal
import socket
import sys
from pathlib import Path

from pinfer_tune.deploy.load import deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.results.tuned import Tuned, find_tuned
from pinfer_tune.serve.access import Access
from pinfer_tune.serve.app import make_app
from pinfer_tune.serve.completions import Service
from pinfer_tune.serve.generator import Generator
from pinfer_tune.serve.limits import Limits, libraries_bytes
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.queue import Queue
from pinfer_tune.serve.requests import RequestParser
from pinfer_tune.serve.server import serve
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter


def _find_servable(target: str) -> Tuned:
    if not (found := find_tuned(target)):
        raise InputError(
            f"{target} is not a tuned.json or its folder; `pinfer-tune run MODEL` makes one"
        )
    if not found[0].memory.kv_cache_bytes:
        raise InputError("a replay has FFN layers only, so it has no text to serve")
    return found[0]


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda one: one[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError) as error:
        raise InputError(f"cannot find the address of --host {host!r}: {error}") from error
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise InputError(f"cannot listen on {host}, port {port}: {cause}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # each token goes out at once
    return listener


def exposure_warning(address: str, key: str | None) -> str | None:
    if key or ipaddress.ip_address(address).is_loopback:
        return None
    return f"Warning: there is no --api-key, so anyone who can reach {address} can use the model."


def _compile_template(tokenizer: Tokenizer, memory_bytes: int, reporter: Reporter) -> None:
    """Call this before the engine opens, since a large template briefly needs its memory."""
    if tokenizer.config.chat_template is None:
        reporter.note("Warning: this model has no chat template, so only /v1/completions works.")
        return
    try:
        tokenizer.template(memory_bytes)
    except InputError as error:
        reporter.note(f"Warning: only /v1/completions works, because {error}.")


def _load(target: str, setup: Setup, limits: Limits, reporter: Reporter) -> Service:
    server_bytes = libraries_bytes() + limits.memory_bytes
    deployed = deployment(target, setup, reporter, server_bytes=server_bytes)
    prepared = deployed.prepared
    tokenizer = prepared.store.load_tokenizer()
    free_bytes = prepared.memory_bytes - prepared.process_bytes - libraries_bytes()
    _compile_template(tokenizer, free_bytes, reporter)
    engine = open_engine(deployed.spec)
    tokenizer.disable_word_cache()
    assert engine.store.architecture.transformer
    parser = RequestParser(tokenizer, engine.store.architecture.transformer.vocab, limits)
    metrics = Metrics(prepared.memory_bytes)
    queue = Queue(Generator(engine, tokenizer, metrics), limits.places, metrics)
    path = Path(prepared.model)
    name = path.name if path.is_absolute() else prepared.model  # clients must not see the folder
    return Service(name, parser, queue, metrics)


def run(
    target: str,
    setup: Setup,
    address: tuple[str, int],
    access: Access,
    queue: int,
    reporter: Reporter,
) -> None:
    # uvicorn first shuts down gracefully, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    tuned = _find_servable(target)
    limits = Limits(setup.context or tuned.budget.context, queue)
    with _listen(*address) as listener:  # a port in use is refused before the slow work
        host, port = listener.getsockname()[:2]
        service = _load(target, setup, limits, reporter)
        app = make_app(service, access.listening_at(address[0], host))
        if warning := exposure_warning(host, access.key):
            reporter.note(warning)
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        print(f"Serving at {url}", flush=True)
        asyncio.run(serve(app, listener, limits.connections, service.queue.stopping))
