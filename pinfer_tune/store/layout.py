"""How a model lies in a store: each layer's records, and the tensors outside them."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from pinfer_tune.model.blocks import PANEL, matrix_bytes
from pinfer_tune.model.records import Layout, Record
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import BLOCK, K_QUANTS, Precision, Quant, block_cols
from pinfer_tune.system.native import PAGE
from pinfer_tune.system.units import round_up

StoreQuant = Precision | Literal["own"]  # own: each tensor keeps the type that its file has
Order = Literal["original", "frequency"]
Plain = Literal["floats", "halves", "ints"]
Kind = Quant | Plain  # panels of a type, or a plain array

PLAIN_TYPES: dict[str, str] = {"floats": "<f4", "halves": "<f2", "ints": "<i4"}


@dataclass(frozen=True)
class Tensor:
    kind: Kind
    rows: int
    cols: int
    offset: int

    @property
    def size_bytes(self) -> int:
        if self.kind == "floats" or self.kind == "halves" or self.kind == "ints":
            return self.rows * self.cols * (2 if self.kind == "halves" else 4)
        return matrix_bytes(self.kind, self.rows, self.cols)

    @property
    def paged_bytes(self) -> int:
        return round_up(self.size_bytes, PAGE)


def qkv_rows(model: ModelSpec) -> dict[str, int]:
    """The parts of a layer's `qkv` tensor, in order. Each starts a new panel."""
    assert model.transformer
    queries = model.transformer.heads * model.transformer.head_dim
    keys = model.transformer.kv_heads * model.transformer.head_dim
    return {"query": queries, "key": keys, "value": keys}


def layer_vectors(model: ModelSpec) -> dict[str, int]:
    """The length of each norm and bias that a layer has."""
    vectors, shape = dict[str, int](), model.transformer
    if shape:
        rows = qkv_rows(model)
        for norm in ("attention_norm", "ffn_norm"):
            vectors |= dict.fromkeys([norm, f"{norm}_bias"][: 1 + shape.layer_norm], model.hidden)
        if shape.qkv_bias:
            vectors |= {f"{part}_bias": count for part, count in rows.items()}
        if shape.out_bias:
            vectors["out_bias"] = model.hidden
        for part in ("query", "key") if shape.qk_norm else ():
            vectors[f"{part}_norm"] = shape.head_dim if shape.qk_norm == "head" else rows[part]
    if model.biased:
        vectors |= {"gate_bias": model.neurons, "down_bias": model.hidden}
    return vectors


@dataclass(frozen=True)
class Packing:
    model: ModelSpec
    quant: StoreQuant
    record: Record
    order: Order = "original"
    own_quants: dict[str, Quant] = field(default_factory=dict)  # as in Description

    def quant_of(self, name: str) -> Quant:
        if self.quant == "own":
            return self.own_quants.get(name, "f16")
        # Every logit passes through the head, and four bits there cost much more than they save.
        return "q8_0" if self.quant == "q4_0" and name in ("head", "embedding") else self.quant

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """Each layer's. They differ in their types alone."""
        model = self.model
        pairs = [
            (self.quant_of(f"{layer}.up"), self.quant_of(f"{layer}.down"))
            for layer in range(model.layers)
        ]
        if self.record == "neuron":  # one type for all three rows, and no kernels for K-quants
            kept: list[Quant] = [u if u == d and u not in K_QUANTS else "q8_0" for u, d in pairs]
            pairs = [(quant, quant) for quant in kept]
        tile = max(block_cols(down) for _, down in pairs) if self.record == "tile" else BLOCK
        neurons = round_up(model.neurons, tile if self.record == "tile" else 1)
        shape = (self.record, model.activation, model.gated, model.hidden, model.experts, neurons)
        return tuple(Layout(up, *shape, None if down == up else down, tile) for up, down in pairs)

    @cached_property
    def layout(self) -> Layout:
        """That of the largest layer."""
        return max(self.layouts, key=lambda layout: layout.record_bytes)

    @property
    def record_bytes(self) -> int:
        return sum(layout.layer_bytes for layout in self.layouts)

    def _attention(self, layer: int) -> Iterator[tuple[str, Kind, int, int]]:
        hidden, rows = self.model.hidden, qkv_rows(self.model)
        quants = {part: self.quant_of(f"{layer}.{part}") for part in rows}
        yield "attention_norm", "floats", 1, hidden
        if len(set(quants.values())) == 1:
            yield "qkv", quants["key"], sum(round_up(n, PANEL) for n in rows.values()), hidden
        else:
            yield from ((part, quants[part], rows[part], hidden) for part in rows)
        yield "out", self.quant_of(f"{layer}.out"), hidden, rows["query"]
        yield "ffn_norm", "floats", 1, hidden

    def _layer(self, layer: int) -> Iterator[tuple[str, Kind, int, int]]:
        model, layout = self.model, self.layouts[layer]
        if model.transformer:
            yield from self._attention(layer)
        if "router" in model.selectors:
            yield "router", "f16", model.experts, model.hidden
        if "gate_first" in model.selectors:
            yield "gate_first", layout.quant, layout.neurons, model.hidden
        yield "down_norms", "floats", 1, layout.neurons
        for name, length in layer_vectors(model).items():
            if name not in ("attention_norm", "ffn_norm"):
                yield name, "floats", 1, length

    def _shapes(self) -> Iterator[tuple[str, Kind, int, int]]:
        model, hidden, shape = self.model, self.model.hidden, self.model.transformer
        if shape:
            yield "head", self.quant_of("head"), shape.vocab, hidden
            if not shape.tied_head:
                yield "embedding", self.quant_of("embedding"), shape.vocab, hidden
            yield "norm", "floats", 1, hidden
            if shape.layer_norm:
                yield "norm_bias", "floats", 1, hidden
            if shape.learned_positions:
                yield "positions", "halves", shape.trained_context, hidden
        else:
            yield "inputs", "halves", model.replay_tokens, model.layers * hidden
        for layer in range(model.layers):
            for name, kind, rows, cols in self._layer(layer):
                yield f"{layer}.{name}", kind, rows, cols
        if self.order != "original":  # last, so that reordering a store only appends it
            yield "order", "ints", model.layers, self.layout.neurons

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        table, offset = {}, 0
        for name, kind, rows, cols in self._shapes():
            table[name] = Tensor(kind, rows, cols, offset)
            offset += table[name].paged_bytes
        return table

    def resident(self, selector: str) -> dict[str, Tensor]:
        """Those that an engine keeps in memory. An untied embedding is read a token at a time."""
        left_out = {"embedding", "down_norms", "gate_first"} - {selector}
        return {n: t for n, t in self.tensors.items() if n.rpartition(".")[2] not in left_out}

    @cached_property
    def _resident_sizes(self) -> dict[bool, int]:
        return {
            gate: sum(t.paged_bytes for t in self.resident("gate_first" * gate).values())
            for gate in (False, True)
        }

    def resident_bytes(self, selector: str) -> int:
        return self._resident_sizes[selector == "gate_first"]
