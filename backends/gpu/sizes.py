"""The memory that a decoder takes, known without a device."""

from collections.abc import Iterator
from functools import cache, partial

from pinfer_tune.backends.gpu.device import ALIGNMENT, POOL_BUFFERS, aligned
from pinfer_tune.backends.gpu.experts import ExpertBuffers
from pinfer_tune.backends.gpu.mixers import GpuMixer, gpu_mixer
from pinfer_tune.backends.gpu.products import FEW_TOKENS, input_bytes

from pinfer_tune.hooks.device_host import CHOICE, DeviceJob, DeviceNeeds
from pinfer_tune.model.blocks import PANEL, matrix_bytes
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.units import MIB, round_up

_DRIVER_PAGE = 2 * MIB  # a driver rounds an allocation up to these, unless it is under half of one
_POOL_ROUNDING_PART = 512  # of a small model, whose pieces are too small to be rounded
_HOST_BYTES_PER_PAIR = 48  # its choice, and sorting that


def mixers_of(job: DeviceJob) -> dict[int, GpuMixer]:
    """By the layers that have theirs on the device."""
    assert job.model.transformer
    of_spec = cache(
        partial(gpu_mixer, context=job.context, norm_eps=job.model.transformer.norm_eps)
    )
    specs = enumerate(job.model.mixers)
    return {layer: of_spec(spec) for layer, spec in specs if layer not in job.cpu_mixers}


def logit_rows(job: DeviceJob) -> tuple[int, int]:
    assert job.model.transformer
    return min(job.max_tokens, FEW_TOKENS), round_up(job.model.transformer.vocab, PANEL)


def _wanted(job: DeviceJob) -> Iterator[dict[str, int]]:
    tokens, hidden = job.max_tokens, job.model.hidden
    yield dict.fromkeys(("residual", "normed", "block_outputs", "cpu_outputs"), 4 * tokens * hidden)
    yield {"positions": 4 * tokens, "other_inputs": input_bytes(tokens, hidden)}
    rows, vocab = logit_rows(job)
    yield {"products": 4 * rows * vocab, "dense_choices": CHOICE.itemsize * tokens}
    for mixer in set(mixers_of(job).values()):
        yield mixer.sizes(tokens)
    for ffn, layout in set(zip(job.model.ffns, job.layouts, strict=True)):
        yield ExpertBuffers.sizes(layout, tokens, ffn.top_k or 1)
        yield {"guesses": CHOICE.itemsize * ffn.top_k}
        products = 4 * tokens * max(ffn.experts, 2 * ffn.shared_neurons)
        yield {"products": products, "inner_inputs": input_bytes(tokens, ffn.shared_neurons)}


def scratch_sizes(job: DeviceJob) -> dict[str, int]:
    """The bytes of each buffer. All the layers share them."""
    sizes = dict[str, int]()
    for wanted in _wanted(job):
        sizes |= {name: max(size, sizes.get(name, 0)) for name, size in wanted.items()}
    return sizes


def weights_bytes(job: DeviceJob) -> int:
    """With room for the biases that any matrix may have."""
    model, mixers = job.model, mixers_of(job)
    assert model.transformer
    matrices = {"head": (model.transformer.vocab, model.hidden)}
    lengths = list(model.head_vectors().values())
    for layer, (ffn, layout) in enumerate(zip(model.ffns, job.layouts, strict=True)):
        own = ffn.shared_matrices(model.hidden)
        own |= {"router": (ffn.experts, model.hidden)} if ffn.top_k else {}
        vectors = model.layer_vectors(layer)
        vectors |= dict.fromkeys(vectors.keys() & {"gate_bias", "up_bias"}, layout.neurons)
        if layer in mixers:
            own |= model.mixers[layer].matrices(model.hidden)
            lengths += map(len, mixers[layer].constants().values())
        matrices |= {f"{layer}.{name}": shape for name, shape in own.items()}
        lengths += vectors.values()
    lengths += (rows for name, (rows, _) in matrices.items() if name != "head")
    sizes = [matrix_bytes(job.quants[name], *shape) for name, shape in matrices.items()]
    return sum(map(aligned, sizes)) + sum(aligned(4 * length) for length in lengths)


def _allocated(size: int) -> int:
    return round_up(size, _DRIVER_PAGE if size > _DRIVER_PAGE // 2 else ALIGNMENT)


def needs_of(job: DeviceJob) -> DeviceNeeds:
    model, mixers = job.model, mixers_of(job)
    saved = [mixers[layer] for layer in model.checkpointed_layers(job.context) if layer in mixers]
    held = [*mixers.values(), *saved]
    largest_state = max((mixer.state_bytes(job.context) for mixer in held), default=0)

    @cache
    def state_bytes(positions: int) -> int:
        return sum(_allocated(mixer.state_bytes(positions)) for mixer in held)

    # A state that grows is copied, and one that is saved passes through the host.
    scratch = _allocated(sum(map(aligned, scratch_sizes(job).values()))) + _allocated(largest_state)
    records = sum(layout.layer_bytes for layout in job.layouts)
    scratch += POOL_BUFFERS * min(_DRIVER_PAGE, records // _POOL_ROUNDING_PART)
    (rows, vocab), pairs = logit_rows(job), job.max_tokens * max(model.main_ffn.top_k, 1)
    tables = sum(8 * layout.neurons // layout.record_neurons for layout in job.layouts)
    host = 4 * rows * vocab + _HOST_BYTES_PER_PAIR * pairs + tables + 2 * largest_state + 12 * PAGE
    return DeviceNeeds(_allocated(weights_bytes(job)), scratch, state_bytes, host)
