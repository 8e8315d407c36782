"""The context and the memory of a process that holds conversations, as `serve` and `chat` do."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from pinfer_tune.deploy.load import reopened_store
from pinfer_tune.deploy.offloading import usual_vram
from pinfer_tune.deploy.options import Setup
from pinfer_tune.deploy.prepare import plan_memory
from pinfer_tune.engine.knobs import BYTES_LIMIT
from pinfer_tune.hooks import registry
from pinfer_tune.results.tuned import find_tuned
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.repair import call_worker
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.progress import Reporter

Reserved = Callable[[int, int], int]  # its own bytes, for a context and a vocabulary

_LONGER_CONTEXTS = (32768, 16384, 8192, 4096)
_CONTEXT_PART = 4  # a longer context may take one such part of what the least setup leaves
_NO_TEXT = "a replay has FFN layers only, so it has no text to answer with"


def _device_room(setup: Setup, packing: Packing) -> int:
    """What the dense part leaves, where the KV cache may be on a GPU."""
    name = setup.accelerator
    if not (name and registry.device_host(name)) or registry.installed(name).unavailable():
        return BYTES_LIMIT
    vram_bytes = setup.vram_bytes or usual_vram(registry.accelerator(name).processor())
    return vram_bytes - packing.resident_bytes("dense")


def _from_headers(name: str, setup: Setup, reserved: Reserved, *, may_grow: bool) -> Setup:
    quiet = Reporter()
    name = registry.resolve(name, quiet)
    description = registry.reader(name).describe(name)
    if not (shape := description.architecture.transformer):
        raise InputError(_NO_TEXT)
    fitter, least_bytes = plan_memory(name, description, setup, quiet)
    context = fitter.memory.context
    model = description.architecture.with_kv_type(setup.requested.fixed.get("kv_type", "f16"))

    def size(context: int) -> int:
        return model.state_bytes(context) + reserved(context, shape.vocab)

    if may_grow or not setup.context:
        room = (fitter.budget_bytes - least_bytes) // _CONTEXT_PART
        room = min(room, _device_room(setup, fitter.memory.packing) // _CONTEXT_PART)
        most = min(shape.trained_context, shape.context_limit or shape.trained_context)
        longer = (n for n in _LONGER_CONTEXTS if context < n <= most)
        context = next((n for n in longer if size(n) - size(context) <= room), context)
    return replace(setup, context=context, reserved_bytes=reserved(context, shape.vocab))


def for_conversations(
    target: str, setup: Setup, reserved: Reserved, reporter: Reporter, *, may_grow: bool = False
) -> Setup:
    """A model that is not tuned gets the longest context that its budget holds with ease.

    A context that `setup` has is kept, unless it `may_grow`.
    """
    if not (found := find_tuned(target)):
        chosen: Setup = call_worker(
            partial(_from_headers, target, setup, reserved, may_grow=may_grow)
        )
        return chosen
    tuned = found[0]
    if tuned.is_replay:
        raise InputError(_NO_TEXT)
    shape = reopened_store(tuned, setup, reporter).architecture.transformer
    assert shape
    context = setup.context or tuned.budget.context
    return replace(setup, reserved_bytes=reserved(context, shape.vocab))
