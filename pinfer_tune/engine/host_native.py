"""Host operations in C."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from pinfer_tune import native
from pinfer_tune.engine.host import Buffers, Scoring, Selection
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.blocks import PANEL, Floats, Matrix
from pinfer_tune.model.store import Loaded
from pinfer_tune.native import ffi, lib, pointer
from pinfer_tune.units import round_up


def _matrix(matrix: Matrix) -> list[Any]:
    return [pointer(matrix.data), native.constant(matrix.quant), matrix.rows, matrix.cols]


def _config(model: Architecture, context: int, max_tokens: int) -> Any:
    shape = model.transformer
    assert shape
    sizes = [model.hidden, shape.heads, shape.kv_heads, shape.head_dim, context, max_tokens]
    return ffi.new(
        "pt_decoder_config *", [*sizes, shape.norm_eps, shape.attention_scale, shape.residual_scale]
    )


class _Decoder:
    def __init__(
        self, cpu: Any, model: Architecture, weights: Loaded, buffers: Buffers, context: int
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
            ffi.new(
                "pt_layer *",
                {
                    "qkv": _matrix(weights.matrix(f"{layer}.qkv")),
                    "out": _matrix(weights.matrix(f"{layer}.out")),
                    "attention_norm": pointer(weights.vector(f"{layer}.attention_norm")),
                    "ffn_norm": pointer(weights.vector(f"{layer}.ffn_norm")),
                    "kv_cache": pointer(kv_cache[layer]),
                },
            )
            for layer in range(model.layers)
        ]
        self._head = ffi.new("pt_matrix *", _matrix(weights.matrix("head")))
        self._scaled_norm = weights.vector("norm") * np.float32(model.transformer.logit_scale)
        self._norm = pointer(self._scaled_norm)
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
    def __init__(
        self, cpu: Any, scoring: Scoring, normed: Floats, selection: Selection, ranked: bool
    ) -> None:
        max_tokens, units = selection.scores.shape
        hidden = normed.shape[1]
        if any((m.rows, m.cols) != (units, hidden) for m in scoring.matrices):
            raise ValueError("a selector's matrix does not fit its selection")
        scratch = native.allocate(np.uint8, lib.pt_pick_bytes(units, hidden, max_tokens))
        self._keep = (scoring, normed, selection, scratch)
        self._cpu = cpu
        self._matrices = [ffi.new("pt_matrix *", _matrix(matrix)) for matrix in scoring.matrices]
        self._norms = [pointer(norm) for norm in scoring.norms]
        arrays = [pointer(array) for array in (normed, selection.scores, selection.mask)]
        self._picker = ffi.new(
            "pt_picker *", [scoring.top_k, ranked, *arrays, selection.units, pointer(scratch)]
        )

    def pick(self, layer: int, tokens: int) -> None:
        lib.pt_pick(self._cpu, self._picker, self._matrices[layer], self._norms[layer], tokens)


@dataclass(frozen=True)
class NativeHost:
    threads: int

    def decoder(
        self, model: Architecture, weights: Loaded, buffers: Buffers, context: int
    ) -> _Decoder:
        return _Decoder(native.cpu(self.threads), model, weights, buffers, context)

    def picker(
        self, scoring: Scoring, normed: Floats, selection: Selection, *, ranked: bool
    ) -> Callable[[int, int], None]:
        return _Picker(native.cpu(self.threads), scoring, normed, selection, ranked).pick

    def kv_bytes(self, model: Architecture, context: int) -> int:
        return int(model.layers * lib.pt_decoder_kv_bytes(_config(model, context, 1)))

    def scratch_bytes(self, model: Architecture, context: int, max_tokens: int) -> int:
        return int(lib.pt_decoder_bytes(_config(model, context, max_tokens), self.threads))

    def picker_bytes(self, units: int, hidden: int, max_tokens: int) -> int:
        return int(lib.pt_pick_bytes(units, hidden, max_tokens))
