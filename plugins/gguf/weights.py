"""Finds each of the engine's tensors in a GGUF."""

from collections.abc import Callable, Container, Iterator
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.gguf.header import Gguf

from pinfer_tune.model.places import Place, expert_shapes, layer_shapes, match, stacked_experts
from pinfer_tune.model.spec import ModelSpec, identifying
from pinfer_tune.model.weight_types import Blocks, Floats, Quant
from pinfer_tune.store.layout import qkv_rows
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
    "router": "ffn_gate_inp",
}
# In these, the two rows that RoPE turns together are neighbours. Here they are half a head apart.
_PAIRED = ("llama", "granite", "granitemoe")


def _layer(model: ModelSpec, layer: int, stored: Container[str]) -> Iterator[Place]:
    """On request, the converter fuses Q, K and V, and each expert's gate with its up."""
    rows = qkv_rows(model)
    starts = dict(zip(rows, accumulate(rows.values(), initial=0), strict=False))
    for part, shape in layer_shapes(model).items():
        module, ending = part.removesuffix("_bias"), "bias" if "_bias" in part else "weight"
        if module in rows and (fused := f"blk.{layer}.attn_qkv.{ending}") in stored:
            yield Place(f"{layer}.{part}", fused, (sum(rows.values()), *shape[1:]), starts[module])
        else:
            yield Place(f"{layer}.{part}", f"blk.{layer}.{_MODULES[module]}.{ending}", shape)

    if model.top_k and (fused := f"blk.{layer}.ffn_gate_up_exps.weight") in stored:
        yield from stacked_experts(model, layer, fused, f"blk.{layer}.ffn_down_exps.weight")
        return
    for part, shape in expert_shapes(model).items():
        name = f"blk.{layer}.ffn_{part}{'_exps' if model.top_k else ''}.weight"
        whole = (model.experts, *shape) if model.top_k else shape
        for expert in range(model.experts):
            yield Place(f"{layer}.{expert}.{part}", name, whole, expert * shape[0])


def _places(model: ModelSpec, stored: Container[str]) -> Iterator[Place]:
    assert model.transformer
    table = (model.transformer.vocab, model.hidden)
    yield Place("embedding", "token_embd.weight", table)
    if not model.transformer.tied_head:
        yield Place("head", "output.weight", table)
    yield Place("norm", "output_norm.weight", (model.hidden,))
    for layer in range(model.layers):
        yield from _layer(model, layer, stored)


class GgufWeights:
    def __init__(self, file: Gguf, model: ModelSpec, *, is_literal: bool = False) -> None:
        """`is_literal` says that the architecture adds nothing to what the files identify."""
        self._paths, self._model, self._is_literal = file.paths, model, is_literal
        wanted = _places(model, file.tensors)
        self._tensors = match(str(file.paths[0]), "its header", wanted, file.tensors, ROPE_FACTORS)

    @cached_property
    def identity(self) -> str:
        contents = [file_digest(path) for path in self._paths]
        return digest(contents) if self._is_literal else digest(contents, identifying(self._model))

    def own_quants(self) -> dict[str, Quant]:
        own = {name: tensor.own_quant for name, (tensor, _) in self._tensors.items()}
        quants = {"embedding": own["embedding"], "head": own.get("head", own["embedding"])}
        for layer in range(self._model.layers):
            for part in ("query", "key", "value", "out"):
                quants[f"{layer}.{part}"] = own[f"{layer}.{part}"]
            gate, up, down = (own[f"{layer}.0.{part}"] for part in ("gate", "up", "down"))
            quants |= {f"{layer}.up": up if gate == up else "q8_0", f"{layer}.down": down}
        return quants

    def _rows(self, name: str, rows: range, read: Callable[[range], NDArray[Any]]) -> NDArray[Any]:
        assert self._model.transformer
        first, size = self._tensors[name][1], self._model.transformer.head_dim
        if self._model.name not in _PAIRED or not name.endswith((".query", ".key")):
            return read(range(first + rows.start, first + rows.stop))
        start, stop = rows.start // size * size, -(-rows.stop // size) * size  # whole heads
        return read(range(first + start, first + stop))[self._unpaired(rows) - start]

    def _unpaired(self, wanted: range) -> NDArray[np.intp]:
        assert self._model.transformer
        size, ids = self._model.transformer.head_dim, np.array(wanted)
        half, pair = np.divmod(ids % size, size // 2)
        stored: NDArray[np.intp] = ids // size * size + 2 * pair + half
        return stored

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, first = self._tensors[name]
        if len(tensor.shape) == 1:  # a vector, whose place in a fused one is a column
            paired = self._model.name in _PAIRED and name.endswith((".query_bias", ".key_bias"))
            wanted = self._unpaired(cols) if paired else np.array(cols)
            return tensor.read(rows, range(tensor.shape[0]))[:, first + wanted]
        return self._rows(name, rows, lambda stored: tensor.read(stored, cols))

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        tensor = self._tensors[name][0]
        if tensor.quant != quant:
            return None
        return self._rows(name, rows, lambda stored: tensor.blocks(stored, cols))
