"""Finds each of the engine's tensors in a GGUF."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pinfer_tune.plugins.gguf.header import Gguf

from pinfer_tune.memo import digest, file_digest
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.places import Place, expert_shapes, layer_shapes, match
from pinfer_tune.model.quants import Blocks, Floats, Quant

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


def _places(model: Architecture) -> Iterator[Place]:
    assert model.transformer
    table = (model.transformer.vocab, model.hidden)
    yield Place("embedding", "token_embd.weight", table)
    if not model.transformer.tied_head:
        yield Place("head", "output.weight", table)
    yield Place("norm", "output_norm.weight", (model.hidden,))
    for layer in range(model.layers):
        for part, shape in layer_shapes(model).items():
            module, ending = part.removesuffix("_bias"), "bias" if "_bias" in part else "weight"
            yield Place(f"{layer}.{part}", f"blk.{layer}.{_MODULES[module]}.{ending}", shape)
        for part, shape in expert_shapes(model).items():
            stored = f"blk.{layer}.ffn_{part}{'_exps' if model.top_k else ''}.weight"
            whole = (model.experts, *shape) if model.top_k else shape
            for expert in range(model.experts):
                yield Place(f"{layer}.{expert}.{part}", stored, whole, expert * shape[0])


class GgufWeights:
    def __init__(self, file: Gguf, model: Architecture) -> None:
        self._paths, self._model = file.paths, model
        self._tensors = match(
            str(file.paths[0]), "its header", _places(model), file.tensors, ROPE_FACTORS
        )

    @cached_property
    def identity(self) -> str:
        return digest([file_digest(path) for path in self._paths])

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
        heads = range(rows.start // size * size, -(-rows.stop // size) * size)
        return read(heads)[self._unpaired(rows) - heads.start]

    def _unpaired(self, wanted: range) -> NDArray[np.intp]:
        assert self._model.transformer
        size, ids = self._model.transformer.head_dim, np.array(wanted)
        half, pair = np.divmod(ids % size, size // 2)
        stored: NDArray[np.intp] = ids // size * size + 2 * pair + half
        return stored

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor = self._tensors[name][0]
        if self._model.name in _PAIRED and name.endswith((".query_bias", ".key_bias")):
            return tensor.read(rows, range(tensor.shape[0]))[:, self._unpaired(cols)]
        return self._rows(name, rows, lambda stored: tensor.read(stored, cols))

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        tensor = self._tensors[name][0]
        if tensor.quant != quant:
            return None
        return self._rows(name, rows, lambda stored: tensor.blocks(stored, cols))
