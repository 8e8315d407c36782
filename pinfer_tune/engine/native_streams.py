"""A residual of several streams: the calls to the files in csrc/streams."""

from typing import Any

import numpy as np

from pinfer_tune.engine.native_structs import c_matrix
from pinfer_tune.hooks.host import ResidentWeights
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.ngrams import Ngrams
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.streams import BLOCK_NORMS
from pinfer_tune.system import native
from pinfer_tune.system.native import ffi, lib, pointer
from pinfer_tune.system.units import round_up


def array_bytes(model: ModelSpec, max_tokens: int) -> dict[str, int]:
    """The size of each array of pt_streams."""
    if not model.streams:
        return {}
    shape = (model.hidden, model.streams.count)
    scratch = [lib.pt_streams_bytes(*shape, model.streams.rank, max_tokens)]
    scratch += [lib.pt_ngrams_bytes(*shape, one.width, max_tokens) for one in model.ngrams.values()]
    return {
        "values": 4 * max_tokens * model.streams.count * model.hidden,
        "strengths": 4 * max_tokens * round_up(model.streams.count, PANEL),
        "scratch": max(scratch),
    }


def c_streams(decoder: Any, model: ModelSpec, max_tokens: int) -> Any:
    assert model.streams
    sizes = array_bytes(model, max_tokens)
    arrays = {name: native.allocate(np.float32, size // 4) for name, size in sizes.items()}
    fields = {name: pointer(array) for name, array in arrays.items()}
    fields |= {"decoder": decoder, "count": model.streams.count}
    return native.own(ffi.new("pt_streams *", fields), lambda _: None, decoder, arrays)


def c_stream_weights(weights: ResidentWeights, prefix: str, block: str) -> Any:
    names = {part: f"{prefix}{block}_streams_{part}" for part in ("down", "up", "strength")}
    fields = {part: c_matrix(weights.matrix(n)) for part, n in names.items() if n in weights}
    fields["norm"] = pointer(weights.vector(f"{prefix}{block}_streams_norm"))
    fields["common"] = pointer(weights.vector(prefix + BLOCK_NORMS[block]))
    return ffi.new("pt_stream_weights *", fields)


def c_ngram_weights(weights: ResidentWeights, layer: int, spec: Ngrams) -> Any:
    fields: dict[str, Any] = {"taps": spec.taps, "spacing": spec.longest}
    for part in ("key", "value"):
        fields[part] = c_matrix(weights.matrix(f"{layer}.ngram_{part}"))
    for part in ("key_norm", "query_norm", "convolution_norm", "convolution"):
        fields[part] = pointer(weights.vector(f"{layer}.ngram_{part}"))
    return ffi.new("pt_ngram_weights *", fields)
