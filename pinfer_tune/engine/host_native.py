"""Host operations in C."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from pinfer_tune.engine.host import Buffers, Norm, Prediction, Routing, Selection
from pinfer_tune.model.blocks import PANEL, Matrix
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.store.store import Loaded
from pinfer_tune.system import native
from pinfer_tune.system.native import ffi, lib, pointer
from pinfer_tune.system.units import round_up


def _matrix(matrix: Matrix, rows: int | None = None) -> list[Any]:
    return [pointer(matrix.data), native.constant(matrix.quant), rows or matrix.rows, matrix.cols]


def _norm(norm: Norm) -> list[Any]:
    return [pointer(norm.weights), pointer(norm.bias)]


def _config(model: ModelSpec, context: int, max_tokens: int) -> Any:
    shape = model.transformer
    assert shape
    sizes = [model.hidden, shape.heads, shape.kv_heads, shape.head_dim, context, max_tokens]
    scales = [shape.norm_eps, shape.attention_scale, shape.residual_scale]
    norms = [shape.layer_norm, shape.qk_norm == "head"]
    return ffi.new("pt_decoder_config *", [*sizes, *scales, *norms])


def _layer(weights: Loaded, layer: int) -> dict[str, Any]:
    def projection(part: str) -> dict[str, Any]:
        name = f"{layer}.{part}"
        found = {kind: pointer(weights.optional(f"{name}_{kind}")) for kind in ("bias", "norm")}
        name = f"{layer}.qkv" if part == "query" and name not in weights else name
        return found | ({"matrix": _matrix(weights.matrix(name))} if name in weights else {})

    return {
        "qkv": [projection(part) for part in ("query", "key", "value")],
        "out": projection("out"),
        "attention_norm": _norm(Norm.of(weights, f"{layer}.attention_norm")),
        "ffn_norm": _norm(Norm.of(weights, f"{layer}.ffn_norm")),
    }


class _Decoder:
    def __init__(
        self, cpu: Any, model: ModelSpec, weights: Loaded, buffers: Buffers, context: int
    ) -> None:
        assert model.transformer
        frequencies = np.array(model.transformer.frequencies, np.float32)
        config = _config(model, context, len(buffers.state))
        config.frequencies = pointer(frequencies)
        for name in ("state", "normed", "ffn_inputs", "ffn_outputs"):
            setattr(config, name, pointer(getattr(buffers, name)))
        kv_cache = native.allocate(np.uint16, model.layers, lib.pt_decoder_kv_bytes(config) // 2)
        self._handle = native.own(
            lib.pt_decoder_create(cpu, config), lib.pt_decoder_destroy,
            cpu, weights, buffers, frequencies, kv_cache,
        )  # fmt: skip
        self._layers = [
            ffi.new("pt_layer *", _layer(weights, layer) | {"kv_cache": pointer(kv_cache[layer])})
            for layer in range(model.layers)
        ]
        self._head = ffi.new("pt_matrix *", _matrix(weights.matrix("head")))
        scale, bias = np.float32(model.transformer.logit_scale), weights.optional("norm_bias")
        self._scaled = Norm(weights.vector("norm") * scale, None if bias is None else bias * scale)
        self._norm = ffi.new("pt_norm *", _norm(self._scaled))
        vocab = model.transformer.vocab
        self._logits = native.allocate(np.float32, round_up(vocab, PANEL))[:vocab]
        self._logits_pointer = pointer(self._logits)

    def attend(self, layer: int, position: int, tokens: int) -> None:
        lib.pt_decoder_attend(self._handle, self._layers[layer], position, tokens)

    def merge(self, tokens: int) -> None:
        lib.pt_decoder_merge(self._handle, tokens)

    def logits(self, token: int) -> Floats:
        lib.pt_decoder_logits(self._handle, self._head, self._norm, token, self._logits_pointer)
        return self._logits


class _Picker:
    def __init__(self, cpu: Any, normed: Floats, selection: Selection, ranked: bool) -> None:
        (max_tokens, self._units), self._hidden = selection.scores.shape, normed.shape[1]
        scratch = native.allocate(
            np.uint8, lib.pt_select_bytes(self._units, self._hidden, max_tokens)
        )
        arrays = [pointer(array) for array in (normed, selection.scores, selection.mask)]
        self._cpu, self._keep = cpu, (normed, selection, scratch)
        self._selection = ffi.new(
            "pt_selection *",
            [self._hidden, self._units, ranked, *arrays, selection.units, pointer(scratch)],
        )

    def _call(self, function: Any, rule: Any, *needs: object) -> Callable[[int], None]:
        kept = native.own(rule, lambda _: None, self, *needs)
        return partial(function, self._cpu, self._selection, kept)

    def route(self, routing: Routing) -> Callable[[int], None]:
        shape = (routing.matrix.rows, len(routing.resident), routing.matrix.cols)
        if shape != (self._units, self._units, self._hidden):
            raise ValueError("a router does not fit its selection")
        rule = [routing.top_k, routing.renormalise, routing.assured, routing.slack]
        router = ffi.new(
            "pt_router *",
            [_matrix(routing.matrix), _norm(routing.norm), *rule, pointer(routing.resident)],
        )
        return self._call(lib.pt_route, router, routing)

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
        parts |= zip(("first", "second")[-len(stages) :], map(_matrix, stages, rows), strict=True)
        parts |= {
            "norm": _norm(prediction.norm),
            "activation": native.constant(prediction.activation),
        }
        return self._call(lib.pt_predict, ffi.new("pt_predictor *", parts), prediction, scales)


@dataclass(frozen=True)
class NativeHost:
    threads: int

    def decoder(
        self, model: ModelSpec, weights: Loaded, buffers: Buffers, context: int
    ) -> _Decoder:
        return _Decoder(native.cpu(self.threads), model, weights, buffers, context)

    def picker(self, normed: Floats, selection: Selection, *, ranked: bool) -> _Picker:
        return _Picker(native.cpu(self.threads), normed, selection, ranked)

    def kv_bytes(self, model: ModelSpec, context: int) -> int:
        return int(model.layers * lib.pt_decoder_kv_bytes(_config(model, context, 1)))

    def scratch_bytes(self, model: ModelSpec, context: int, max_tokens: int) -> int:
        return int(lib.pt_decoder_bytes(_config(model, context, max_tokens), self.threads))

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int:
        return int(lib.pt_select_bytes(units, hidden, max_tokens))
