"""Starts `serve`: opens the port, loads the model, and connects the server's parts."""

import asyncio
import ipaddress
import os
import signal
import socket
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pinfer_tune.deploy.conversing import for_conversations
from pinfer_tune.deploy.load import Deployment, deployment
from pinfer_tune.deploy.options import Setup
from pinfer_tune.engine.assembly import open_engine
from pinfer_tune.engine.knobs import LOSSY_KNOBS, USUAL_PARALLEL
from pinfer_tune.hooks import registry
from pinfer_tune.model.tokenizer import Tokenizer
from pinfer_tune.results.tuned import find_tuned
from pinfer_tune.serve.access import Access
from pinfer_tune.serve.app import make_app
from pinfer_tune.serve.conversations import Conversations
from pinfer_tune.serve.endpoints import Service
from pinfer_tune.serve.limits import Limits, reserved_bytes
from pinfer_tune.serve.metrics import Metrics
from pinfer_tune.serve.parking import Parking
from pinfer_tune.serve.planning import Planner
from pinfer_tune.serve.queue import Queue
from pinfer_tune.serve.scheduler import Scheduler
from pinfer_tune.serve.server import serve
from pinfer_tune.store import catalog
from pinfer_tune.store.store import MANIFEST
from pinfer_tune.system import _native, native
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.json_objects import JsonObject
from pinfer_tune.system.memo import digest, file_digest
from pinfer_tune.system.progress import Reporter

# The engine's thread takes Python's lock after each of a token's hundreds of calls into C. At the
# usual 5 ms, one slow template on the parser's thread would stall every answer.
_SWITCH_INTERVAL_S = 1e-4
_PARKING_VERSION = 1  # of its files


@dataclass(frozen=True)
class ServeOptions:
    host: str
    port: int
    access: Access
    queue: int
    parallel: int | None  # None is the usual number, or as many as the memory holds
    conversation_cache_bytes: int
    keep_conversations: Path | None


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


def exposure_warning(address: str, access: Access) -> str | None:
    if access.keys or ipaddress.ip_address(address).is_loopback:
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


def _parking(deployed: Deployment, options: ServeOptions, setup: Setup) -> Parking:
    """Its files are tied to all that decides what a state holds."""
    spec, kept = deployed.spec, options.keep_conversations
    knobs = spec.params.model_dump(include={*LOSSY_KNOBS, "selector", "kv_type", "accelerator"})
    if spec.params.whole_token:
        knobs["device"] = [*spec.params.state_layout, registry.code_digest(spec.params.accelerator)]
    engine = digest(
        _PARKING_VERSION,
        file_digest(spec.store / MANIFEST),
        file_digest(Path(_native.__file__)),
        [spec.backend, registry.code_digest(spec.backend), native.isa(), spec.context, knobs],
        spec.calibration and file_digest(spec.calibration),
    )
    folder = kept or catalog.root_of(setup.store_dir)
    return Parking(folder, options.conversation_cache_bytes, engine, spec.context, keep=bool(kept))


def _load(target: str, setup: Setup, options: ServeOptions, reporter: Reporter) -> Service:
    tuned = find_tuned(target)
    knob = setup.requested.fixed.get("parallel", tuned[0].params.parallel if tuned else 0)
    parallel = options.parallel or knob or USUAL_PARALLEL
    setup = for_conversations(
        target, setup, partial(reserved_bytes, options.queue, parallel), reporter
    )
    deployed = deployment(target, setup, reporter)
    prepared, limits = deployed.prepared, Limits(deployed.spec.context, options.queue, parallel)
    parking, tokenizer = _parking(deployed, options, setup), prepared.store.load_tokenizer()
    JsonObject.build_validators()
    free_bytes = prepared.memory_bytes - prepared.process_bytes + limits.memory_bytes
    _compile_template(tokenizer, free_bytes, reporter)
    spare_bytes = prepared.spare_bytes(deployed.spec.params)
    engine = open_engine(deployed.spec)
    tokenizer.disable_word_cache()
    conversations = Conversations(engine, parking, spare_bytes)
    if (most := conversations.most_running) < (options.parallel or 0):
        room = "--vram and --memory hold" if engine.lending.device else "--memory holds"
        raise InputError(f"this {room} the state of {most} answers; lower --parallel to that")
    metrics = Metrics(prepared.memory_bytes)
    scheduler = Scheduler(engine, conversations, tokenizer, limits, metrics)
    reporter.note(
        f"The context is {limits.context} tokens, and --parallel is {scheduler.parallel}."
    )
    path = Path(prepared.model)
    name = path.name if path.is_absolute() else prepared.model  # clients must not see the folder
    queue = Queue(scheduler, tokenizer, limits, metrics)
    return Service(name, Planner(tokenizer, limits), queue, metrics)


def run(target: str, setup: Setup, options: ServeOptions, reporter: Reporter) -> None:
    # uvicorn first shuts down gracefully, and then passes the signal on to this handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    with _listen(options.host, options.port) as listener:  # refused before the slow work
        host, port = listener.getsockname()[:2]
        service = _load(target, setup, options, reporter)
        app = make_app(service, options.access.listening_at(options.host, host))
        if warning := exposure_warning(host, options.access):
            reporter.note(warning)
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        print(f"Serving at {url}", flush=True)
        connections, queue = service.planner.limits.connections, service.queue
        try:
            asyncio.run(serve(app, listener, connections, queue.stopping))
        finally:
            queue.scheduler.close()
