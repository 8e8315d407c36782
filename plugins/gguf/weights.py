"""Finds each of the engine's tensors in a GGUF."""

from collections.abc import Callable, Container, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.gguf.header import Gguf
from pinfer_tune.plugins.gguf.keys import read_family

from pinfer_tune.hooks.family import GgufFormat
from pinfer_tune.model.places import Place, layer_shapes, match, stacked_experts
from pinfer_tune.model.spec import ModelSpec, identifying
from pinfer_tune.model.weight_types import Blocks, Floats, Quant
from pinfer_tune.system.memo import digest, file_digest

ROPE_FACTORS = "rope_freqs.weight"

_MODULES = {
    "attention_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "out": "attn_output",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output_norm": "post_attention_norm",
    "router": "ffn_gate_inp",
    "shared_gate": "ffn_gate_shexp",
    "shared_up": "ffn_up_shexp",
    "shared_down": "ffn_down_shexp",
    "shared_output_gate": "ffn_gate_inp_shexp",
    "ffn_output_norm": "post_ffw_norm",
}


def _layer(
    form: GgufFormat, model: ModelSpec, layer: int, stored: Container[str]
) -> Iterator[Place]:
    """On request, the converter fuses Q, K and V, and each expert's gate with its up."""
    rows, ffn = model.mixers[layer].qkv_rows, model.ffns[layer]
    starts = dict(zip(rows, accumulate(rows.values(), initial=0), strict=False))
    for part, shape in layer_shapes(model, layer).items():
        module, ending = part.removesuffix("_bias"), "bias" if "_bias" in part else "weight"
        if module in rows and (fused := f"blk.{layer}.attn_qkv.{ending}") in stored:
            yield Place(f"{layer}.{part}", fused, (sum(rows.values()), *shape[1:]), starts[module])
        else:
            name = form.modules.get(module) or _MODULES[module]
            yield Place(f"{layer}.{part}", f"blk.{layer}.{name}.{ending}", shape)

    if ffn.top_k and (fused := f"blk.{layer}.ffn_gate_up_exps.weight") in stored:
        yield from stacked_experts(model, layer, fused, f"blk.{layer}.ffn_down_exps.weight")
        return
    for part, shape in model.expert_matrices(layer).items():
        name = f"blk.{layer}.ffn_{part}{'_exps' if ffn.top_k else ''}.weight"
        whole = (ffn.experts, *shape) if ffn.top_k else shape
        for expert in range(ffn.experts):
            yield Place(f"{layer}.{expert}.{part}", name, whole, expert * shape[0])


def _places(form: GgufFormat, model: ModelSpec, stored: Container[str]) -> Iterator[Place]:
    assert model.transformer
    table = (model.transformer.vocab, model.hidden)
    yield Place("embedding", "token_embd.weight", table)
    if not model.transformer.tied_head:
        yield Place("head", "output.weight", table)
    yield Place("norm", "output_norm.weight", (model.hidden,))
    for layer in range(len(model.layers)):
        yield from _layer(form, model, layer, stored)


def _stored_rows(wanted: range, head_dim: int) -> NDArray[np.intp]:
    """In the engine, the two rows that RoPE turns together are half a head apart."""
    ids = np.array(wanted)
    half, pair = np.divmod(ids % head_dim, head_dim // 2)
    stored: NDArray[np.intp] = ids // head_dim * head_dim + 2 * pair + half
    return stored


class GgufWeights:
    def __init__(self, file: Gguf, model: ModelSpec, *, is_literal: bool = False) -> None:
        """`is_literal` says that the architecture adds nothing to what the files identify."""
        self._paths, self._model, self._is_literal = file.paths, model, is_literal
        self._form = read_family(file.values)[1]
        wanted = _places(self._form, model, file.tensors)
        self._tensors = match(str(file.paths[0]), "its header", wanted, file.tensors, ROPE_FACTORS)

    @cached_property
    def identity(self) -> str:
        contents = [file_digest(path) for path in self._paths]
        return digest(contents) if self._is_literal else digest(contents, identifying(self._model))

    def own_quants(self) -> dict[str, Quant]:
        own = {name: tensor.own_quant for name, (tensor, _) in self._tensors.items()}
        quants = {"embedding": own["embedding"], "head": own.get("head", own["embedding"])}
        for layer in range(len(self._model.layers)):
            for part in self._model.layer_matrices(layer):
                quants[f"{layer}.{part}"] = own[f"{layer}.{part}"]
            gate, up, down = (own[f"{layer}.0.{part}"] for part in ("gate", "up", "down"))
            quants |= {f"{layer}.up": up if gate == up else "q8_0", f"{layer}.down": down}
        return quants

    def _paired_head(self, name: str) -> int:
        """The head size if this tensor stores RoPE's pairs as neighbouring rows, or else 0."""
        layer, _, part = name.removesuffix("_bias").partition(".")
        paired = self._form.paired_rows and part in ("query", "key")
        return self._model.mixers[int(layer)].head_dim if paired else 0

    def _rows(self, name: str, rows: range, read: Callable[[range], NDArray[Any]]) -> NDArray[Any]:
        first = self._tensors[name][1].first_row
        if not (size := self._paired_head(name)):
            return read(range(first + rows.start, first + rows.stop))
        start, stop = rows.start // size * size, -(-rows.stop // size) * size  # whole heads
        return read(range(first + start, first + stop))[_stored_rows(rows, size) - start]

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, place = self._tensors[name]
        if len(tensor.shape) == 1:  # a vector, whose place in a fused one is a column
            size = self._paired_head(name)
            wanted = _stored_rows(cols, size) if size else np.array(cols)
            return tensor.read(rows, range(tensor.shape[0]))[:, place.first_row + wanted]
        return self._rows(name, rows, lambda stored: tensor.read(stored, cols))

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        tensor = self._tensors[name][0]
        if tensor.quant != quant:
            return None
        return self._rows(name, rows, lambda stored: tensor.blocks(stored, cols))
