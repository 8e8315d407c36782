"""The host in C."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from pinfer_tune.engine import native_streams
from pinfer_tune.engine.mixers import NATIVE_MIXERS
from pinfer_tune.engine.mixers.states import ArrayStates
from pinfer_tune.engine.native_structs import c_matrix, c_norm
from pinfer_tune.engine.workspace import mixer_tokens
from pinfer_tune.hooks.host import (
    Buffers,
    Norm,
    Prediction,
    ResidentWeights,
    Routing,
    Segment,
    Selection,
)
from pinfer_tune.model.blocks import PANEL
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.streams import LAYER_BLOCKS
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.system import native
from pinfer_tune.system.native import ffi, lib, pointer
from pinfer_tune.system.units import round_up


def _scratch_bytes(model: ModelSpec, max_tokens: int) -> int:
    widest = max(ffn.shared_neurons for ffn in model.ffns)
    return int(lib.pt_decoder_bytes(model.hidden, widest, max_tokens))


def _layer_norms(weights: ResidentWeights, layer: int) -> Any:
    outputs = {"mixer": "attention", "ffn": "ffn", "shared": "shared", "routed": "routed"}
    fields = {
        f"{field}_output": pointer(weights.optional(f"{layer}.{name}_output_norm"))
        for field, name in outputs.items()
    }
    scale = weights.optional(f"{layer}.layer_scale")
    fields["layer_scale"] = 1 if scale is None else scale.item()
    fields["ffn_input"] = c_norm(Norm.of(weights, f"{layer}.ffn_norm"))
    return ffi.new("pt_layer_norms *", fields)


def _shared_expert(model: ModelSpec, weights: ResidentWeights, layer: int) -> Any:
    if not model.ffns[layer].shared_neurons:
        return None
    fields: dict[str, Any] = {
        part: c_matrix(weights.matrix(f"{layer}.shared_{part}")) for part in ("gate", "up", "down")
    }
    norm = "shared_norm" if model.ffns[layer].separate_norms else "ffn_norm"
    fields["norm"] = c_norm(Norm.of(weights, f"{layer}.{norm}"))
    fields["activation"] = native.constant(model.activation)
    fields["output_gate"] = pointer(weights.optional(f"{layer}.shared_output_gate"))
    return ffi.new("pt_shared_expert *", fields)


def _c_decoder(cpu: Any, model: ModelSpec, buffers: Buffers) -> Any:
    assert model.transformer
    max_tokens = len(buffers.residual)
    arrays: dict[str, Any] = vars(buffers) | {
        "block_output": native.allocate(np.float32, max_tokens, round_up(model.hidden, PANEL)),
        "scratch": native.allocate(np.uint8, _scratch_bytes(model, max_tokens)),
    }
    fields = {name: pointer(array) for name, array in arrays.items()} | {
        "cpu": cpu,
        "hidden": model.hidden,
        "norm_eps": model.transformer.norm_eps,
        "residual_scale": model.transformer.residual_scale,
        "centred": model.transformer.layer_norm,
    }
    return native.own(ffi.new("pt_decoder *", fields), lambda _: None, cpu, arrays)


class _Decoder:
    def __init__(
        self, cpu: Any, model: ModelSpec, weights: ResidentWeights, buffers: Buffers, context: int
    ) -> None:
        assert model.transformer
        self._weights = weights  # C points into them
        self._model, self._context, self._cap = model, context, model.transformer.logit_cap
        self._decoder, layers = _c_decoder(cpu, model, buffers), range(len(model.layers))
        shape = (model.hidden, context, mixer_tokens(len(buffers.residual)))
        opened = {spec: NATIVE_MIXERS[spec.kind](spec, *shape) for spec in model.distinct_mixers}
        for mixer in opened.values():
            mixer.open(self._decoder)
        self._mixers = [opened[spec] for spec in model.mixers]
        self._run_mixer = [self._mixers[layer].bind(weights, layer) for layer in layers]
        self._norms = [_layer_norms(weights, layer) for layer in layers]
        self._shared = [_shared_expert(model, weights, layer) for layer in layers]

        self._head = ffi.new("pt_matrix *", c_matrix(weights.matrix("head")))
        scale, bias = np.float32(model.transformer.logit_scale), weights.optional("norm_bias")
        self._scaled = Norm(weights.vector("norm") * scale, None if bias is None else bias * scale)
        self._norm = ffi.new("pt_norm *", c_norm(self._scaled))

    def new_states(self) -> ArrayStates:
        return ArrayStates(self._mixers, self._model, self._context)

    def begin(self, tokens: int) -> None:
        lib.pt_decoder_begin(self._decoder, tokens)

    def add_ngrams(self, layer: int, segment: Segment, embeddings: Floats) -> None:
        raise TypeError("only a residual of several streams has n-grams")

    def mix(self, layer: int, segments: Sequence[Segment]) -> None:
        parts = [(one.states.pointers[layer], one.position, len(one.rows)) for one in segments]
        self._run_mixer[layer](segments[0].rows.start, parts, len(parts))

    def add_mixer(self, layer: int, tokens: int) -> None:
        lib.pt_decoder_add_mixer(self._decoder, self._norms[layer], tokens)

    def run_shared(self, layer: int, tokens: int) -> None:
        lib.pt_decoder_run_shared(self._decoder, self._shared[layer], tokens)

    def add_ffn(self, layer: int, tokens: int) -> None:
        lib.pt_decoder_add_ffn(self._decoder, self._norms[layer], tokens)

    def logits(self, rows: range, out: Floats) -> None:
        lib.pt_decoder_logits(
            self._decoder, self._head, self._norm, self._cap, rows.start, len(rows), pointer(out)
        )


class _StreamsDecoder(_Decoder):
    """For a residual of several streams."""

    def __init__(
        self, cpu: Any, model: ModelSpec, weights: ResidentWeights, buffers: Buffers, context: int
    ) -> None:
        super().__init__(cpu, model, weights, buffers, context)
        self._streams = native_streams.c_streams(self._decoder, model, len(buffers.residual))
        of_block = partial(native_streams.c_stream_weights, weights)
        self._before_mixer, self._before_ffn = (
            [of_block(f"{layer}.", block) for layer in range(len(model.layers))]
            for block in LAYER_BLOCKS
        )
        self._before_head = of_block("", "head")
        self._ngrams = {
            layer: native_streams.c_ngram_weights(weights, layer, spec)
            for layer, spec in model.ngrams.items()
        }

    def begin(self, tokens: int) -> None:
        lib.pt_streams_begin(self._streams, tokens)

    def add_ngrams(self, layer: int, segment: Segment, embeddings: Floats) -> None:
        states, position, rows = segment
        arrays = pointer(embeddings), pointer(states.histories[layer])
        lib.pt_ngrams_add(
            self._streams, self._ngrams[layer], *arrays, rows.start, position, len(rows)
        )

    def mix(self, layer: int, segments: Sequence[Segment]) -> None:
        start, stop = segments[0].rows.start, segments[-1].rows.stop
        lib.pt_streams_read(self._streams, self._before_mixer[layer], start, stop - start)
        super().mix(layer, segments)

    def add_mixer(self, layer: int, tokens: int) -> None:
        lib.pt_streams_write(self._streams, tokens)
        lib.pt_streams_read(self._streams, self._before_ffn[layer], 0, tokens)

    def add_ffn(self, layer: int, tokens: int) -> None:
        lib.pt_streams_write(self._streams, tokens)

    def logits(self, rows: range, out: Floats) -> None:
        lib.pt_streams_read(self._streams, self._before_head, rows.start, len(rows))
        super().logits(rows, out)


class _Picker:
    def __init__(self, cpu: Any, normed: Floats, selection: Selection, ranked: bool) -> None:
        (max_tokens, self._units), self._hidden = selection.scores.shape, normed.shape[1]
        scratch = native.allocate(
            np.uint8, lib.pt_select_bytes(self._units, self._hidden, max_tokens)
        )
        self._cpu, self._keep = cpu, (normed, selection, scratch)
        fields = {
            "hidden": self._hidden,
            "unit_count": self._units,
            "ranked": ranked,
            "normed": pointer(normed),
            "scores": pointer(selection.scores),
            "mask": pointer(selection.mask),
            "units": selection.units,
            "scratch": pointer(scratch),
        }
        self._selection = ffi.new("pt_selection *", fields)

    def _call(self, function: Any, rule: Any, *needs: object) -> Callable[[int], None]:
        kept = native.own(rule, lambda _: None, self, *needs)
        return partial(function, self._cpu, self._selection, kept)

    def route(self, routing: Routing) -> Callable[[int], None]:
        shape = (routing.matrix.rows, len(routing.resident), routing.matrix.cols)
        if shape != (self._units, self._units, self._hidden):
            raise ValueError("a router does not fit its selection")
        fields = {
            "matrix": c_matrix(routing.matrix),
            "norm": c_norm(routing.norm),
            **{name: pointer(vector) for name, vector in vars(routing.vectors).items()},
            "top_k": routing.ffn.top_k,
            "groups": routing.ffn.groups,
            "chosen_groups": routing.ffn.chosen_groups,
            "renormalise": routing.ffn.renormalise,
            "scale": routing.ffn.routed_scale,
            "assured": routing.assured,
            "slack": routing.slack,
            "resident": pointer(routing.resident),
        }
        return self._call(lib.pt_route, ffi.new("pt_router *", fields), routing)

    def predict(self, prediction: Prediction, scales: Floats) -> Callable[[int], None]:
        stages, experts = prediction.stages, scales.shape[1]
        rows = prediction.stage_rows(experts)
        vectors = {name: getattr(prediction, name) for name in ("biases", "floors", "order")}
        if (
            any(v is not None and v.shape != (self._units,) for v in vectors.values())
            or not stages[-1].cols <= stages[0].cols == self._hidden
            or [round_up(s.rows, PANEL) for s in stages]
            != [experts * round_up(count, PANEL) for count in rows]
        ):
            raise ValueError("a predictor does not fit its selection")
        parts = {name: pointer(array) for name, array in (vectors | {"scales": scales}).items()}
        parts |= zip(("first", "second")[-len(stages) :], map(c_matrix, stages, rows), strict=True)
        parts |= {
            "norm": c_norm(prediction.norm),
            "activation": native.constant(prediction.activation),
        }
        return self._call(lib.pt_predict, ffi.new("pt_predictor *", parts), prediction, scales)


class NativeHost:
    name = "native"

    def decoder(
        self,
        model: ModelSpec,
        weights: ResidentWeights,
        buffers: Buffers,
        context: int,
        threads: int,
    ) -> _Decoder:
        kind = _StreamsDecoder if model.streams else _Decoder
        return kind(native.cpu(threads), model, weights, buffers, context)

    def decoder_bytes(self, model: ModelSpec, context: int, max_tokens: int, threads: int) -> int:
        shape = (model.hidden, context, mixer_tokens(max_tokens))
        mixers = sum(
            NATIVE_MIXERS[spec.kind](spec, *shape).scratch_bytes(threads)
            for spec in model.distinct_mixers
        )
        block_output = 4 * max_tokens * round_up(model.hidden, PANEL)
        streams = sum(native_streams.array_bytes(model, max_tokens).values())
        return mixers + streams + block_output + _scratch_bytes(model, max_tokens)

    def picker(
        self, normed: Floats, selection: Selection, threads: int, *, ranked: bool
    ) -> _Picker:
        return _Picker(native.cpu(threads), normed, selection, ranked)

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int:
        return int(lib.pt_select_bytes(units, hidden, max_tokens))
