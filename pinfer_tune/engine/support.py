"""Refuses a config that the model or the backend cannot run, by name."""

from collections.abc import Sequence

from pinfer_tune.engine.knobs import Params
from pinfer_tune.hooks import registry
from pinfer_tune.hooks.backend import Backend
from pinfer_tune.hooks.selector import LOSSLESS_SELECTORS, LossySelector, Threshold
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.store.layout import Packing, widened_type
from pinfer_tune.system.errors import InputError, unknown


def lossy_selector(name: str) -> LossySelector | None:
    """None for a lossless one."""
    if name in LOSSLESS_SELECTORS:
        return None
    if name not in registry.selectors():
        raise unknown("selector", name, [*LOSSLESS_SELECTORS, *registry.selectors()])
    return registry.selectors()[name]


def lacking(backend: Backend, packing: Packing) -> str | None:
    """Something that this store needs, and that the backend does not have."""
    able, model = backend.capabilities, packing.model
    quants = {quant for layout in packing.layouts for quant in layout.quants}
    needs = (
        *((quant not in able.quants, quant) for quant in sorted(quants)),
        (packing.record not in able.records, f"{packing.record} records"),
        (model.activation not in able.activations, f"the activation {model.activation}"),
        (any(one.other_down for one in packing.layouts) and not able.mixed_types, "mixed types"),
        (
            any(one.other_gate for one in packing.layouts) and not able.mixed_gate,
            "a gate of another type than up",
        ),
        ((model.biased or model.main_ffn.expert_biases) and not able.biases, "biases"),
    )
    return next((what for lacks, what in needs if lacks), None)


def runnable_on(backends: Sequence[Backend], packing: Packing) -> Packing:
    """Widens the types only if that lets all of these backends run the model."""
    for candidate in (packing, packing.widened):
        if not any(lacking(backend, candidate) for backend in backends):
            return candidate
    return packing


def _check_knobs(model: ModelSpec, params: Params) -> None:
    lossy = lossy_selector(params.selector)
    if not lossy and params.selector not in model.selectors:
        raise InputError(
            f"the selector {params.selector} does not apply to this model; "
            f"use {' or '.join(model.selectors)}"
        )
    if any(params.by_layer("sparsity", len(model.layers))) and not lossy:
        raise InputError(
            f"sparsity needs a lossy selector: add --set selector= one of "
            f"{', '.join(registry.selectors())}"
        )
    if any(params.by_layer("routing_slack", len(model.layers))) and model.main_ffn.top_k < 2:
        raise InputError("routing_slack needs a model that routes a token to 2 experts or more")
    if params.kv_type != "f16" and not model.attentions:
        raise InputError("kv_type is for attention's keys and values, and this model caches none")


def _check_backend(backend: Backend, packing: Packing, params: Params, *, streams: bool) -> None:
    able, lossy = backend.capabilities, lossy_selector(params.selector)
    in_kernel = isinstance(lossy, Threshold)
    masked = params.selector == "gate_first" or (lossy and not in_kernel)
    for lacks, what in (
        (True, lacking(backend, packing)),
        (masked and not able.masks, "neuron masks"),
        (in_kernel and not able.floors, "thresholds for each neuron"),
        (streams and able.pinned_only, "clusters that are not pinned"),
    ):
        if lacks and what:
            raise InputError(f"the backend {backend.name} does not support {what}")


def token_obstacle(backend: Backend, packing: Packing, params: Params) -> str | None:
    """What keeps the accelerator from running a whole token. `backend` is the CPU's."""
    model, able = packing.model, registry.accelerator(params.accelerator).capabilities
    quants = set(map(widened_type, packing.computed_types))
    obstacles = (
        (not registry.device_host(params.accelerator), "it computes only clusters"),
        (not model.transformer, "a replay has only FFN layers"),
        (model.streams, "this model's residual has several streams"),
        (packing.record != "tile", "this store has neuron records"),
        (params.selector not in ("dense", "router"), f"the selector is {params.selector}"),
        (any(params.routing_slack), "routing_slack is set"),
        (backend.name not in ("native", "reference"), f"the CPU's backend is {backend.name}"),
        *((one not in able.quants, f"it lacks {one}") for one in sorted(quants)),
    )
    return next((what for is_there, what in obstacles if is_there), None)


def check_offload(backend: Backend, packing: Packing, params: Params) -> None:
    if params.whole_token and (obstacle := token_obstacle(backend, packing, params)):
        raise InputError(
            f"{params.accelerator} cannot run a whole token, since {obstacle}; "
            "add --set offload=ffn"
        )


def check_support(backend: Backend, packing: Packing, params: Params) -> None:
    """`backend` is the CPU's."""
    _check_knobs(packing.model, params)
    _check_backend(backend, packing, params, streams=params.hot_neuron_threshold < 1)
    if params.accelerator:
        accelerator = registry.accelerator(params.accelerator)
        _check_backend(accelerator, packing, params, streams=False)
        params.layers_in("cpu_layers", len(packing.layouts))
        check_offload(backend, packing, params)
        if params.whole_token and params.vram_cache_size > params.vram_size:
            raise InputError("vram_cache_size is a part of vram_size, and cannot be larger")
        sizes = (0, *accelerator.capabilities.work_group_sizes)
        if params.work_group_size not in sizes:
            raise InputError(
                f"the backend {accelerator.name} takes a work_group_size of "
                f"{' or '.join(map(str, sizes))}, not {params.work_group_size}"
            )
