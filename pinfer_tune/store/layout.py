"""How a model lies in a store: each layer's records, and the tensors outside them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from pinfer_tune.model.blocks import PANEL, matrix_bytes, panel_bytes
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.records import Layout, Record
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.weight_types import (
    BLOCK,
    FLOAT_TYPES,
    K_BLOCK,
    WEIGHT_TYPES,
    Precision,
    Quant,
)
from pinfer_tune.system.native import PAGE, ffi, lib
from pinfer_tune.system.units import round_up

StoreQuant = Precision | Literal["own"]  # own: each tensor keeps the type that its file has
Order = Literal["original", "frequency"]
StoreLayout = Literal["in_place", "packed"]
Plain = Literal["floats", "halves", "ints"]
Kind = Quant | Plain  # panels of a type (but see store/table.py), or a plain array

_Entry = tuple[str, Kind, int, int]  # a tensor's name, kind, rows and columns

PLAIN_TYPES: dict[str, str] = {"floats": "<f4", "halves": "<f2", "ints": "<i4"}
_COMMON_TYPES = ("f16", "q8_0", "q4_0", "q4_k", "q5_k", "q6_k", "mxfp4")


def widened_type(quant: Quant) -> Quant:
    return quant if quant in _COMMON_TYPES else "f16" if quant in FLOAT_TYPES else "q8_0"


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


def end_to_end(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """With the offsets that they have in a file of just these."""
    table, offset = {}, 0
    for name, tensor in tensors.items():
        table[name] = replace(tensor, offset=offset)
        offset += tensor.paged_bytes
    return table


@dataclass(frozen=True)
class Packing:
    model: ModelSpec
    quant: StoreQuant
    record: Record
    order: Order = "original"
    own_quants: dict[str, Quant] = field(default_factory=dict)  # as in Description
    in_place: bool = False  # the records and most matrices are read from the model's own files

    @property
    def widened(self) -> "Packing":
        """The same in the common types alone, as older stores are, and as some backends need."""
        quants = {name: widened_type(quant) for name, quant in self.own_quants.items()}
        for layer in range(len(self.model.layers)):
            if quants.pop(f"{layer}.gate", None) not in (None, quants.get(f"{layer}.up")):
                quants[f"{layer}.up"] = "q8_0"
        return replace(self, own_quants=quants)

    @cached_property
    def needs_codebook(self) -> bool:
        return any(WEIGHT_TYPES[quant].has_codebook for quant in self.own_quants.values())

    def quant_of(self, name: str) -> Quant:
        if self.quant == "own":
            return self.own_quants.get(name, "f16")
        layer, _, part = name.partition(".")
        if part and self.model.mixers and part in self.model.mixers[int(layer)].f16_matrices:
            return "f16"
        if part.endswith("streams_strength"):  # a few rows, which scale all that a block adds
            return "f16"
        # Every logit passes through the head, and four bits there cost much more than they save.
        # In a table that stays on disk, they save neither memory nor reads.
        needs_more_bits = name.startswith("head") or name == "embedding" or part == TABLE
        return "q8_0" if self.quant == "q4_0" and needs_more_bits else self.quant

    def _record_quants(self, layer: int) -> tuple[Quant, Quant, Quant]:
        """The types of the gate, up and down. A neuron record has one type for all three."""
        up, down = self.quant_of(f"{layer}.up"), self.quant_of(f"{layer}.down")
        gate = self.own_quants.get(f"{layer}.gate", up) if self.quant == "own" else up
        if self.record == "tile" or (gate == up == down and "neuron" in WEIGHT_TYPES[up].records):
            return gate, up, down
        shared: Quant = "f16" if {gate, up, down} <= FLOAT_TYPES else "q8_0"
        return shared, shared, shared

    @cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """Each layer's layout. All have the same number of neurons in a record."""
        model, tiled = self.model, self.record == "tile"
        quants = [self._record_quants(layer) for layer in range(len(model.layers))]
        has_long_blocks = any(WEIGHT_TYPES[down].block_cols > BLOCK for *_, down in quants)
        tile = K_BLOCK if tiled and has_long_blocks else BLOCK
        return tuple(
            Layout(
                quant=up,
                record=self.record,
                activation=model.activation,
                gated=model.gated,
                hidden=model.hidden,
                experts=ffn.experts,
                expert_neurons=round_up(ffn.neurons, tile if tiled else 1),
                other_down=None if down == up else down,
                tile_neurons=tile,
                other_gate=None if gate == up else gate,
            )
            for ffn, (gate, up, down) in zip(model.ffns, quants, strict=True)
        )

    @cached_property
    def layout(self) -> Layout:
        """The layout that stands for the model: the largest of those of its main FFN."""
        pairs = zip(self.layouts, self.model.ffns, strict=True)
        main = (layout for layout, ffn in pairs if ffn == self.model.main_ffn)
        return max(main, key=lambda layout: layout.record_bytes)

    @property
    def record_bytes(self) -> int:
        return sum(layout.layer_bytes for layout in self.layouts)

    @property
    def weight_bytes(self) -> int:
        """Of the whole model, wherever it lies."""
        return self.record_bytes + sum(tensor.paged_bytes for tensor in self.tensors.values())

    @property
    def packed_bytes(self) -> int:
        return self.record_bytes + sum(tensor.paged_bytes for tensor in self.tensors.values())

    @property
    def bits(self) -> float:
        """For each weight of the FFNs, which are nearly all of a large model."""
        weights = sum(one.neurons * one.hidden * (2 + one.gated) for one in self.layouts)
        return 8 * self.record_bytes / weights

    @property
    def computed_types(self) -> set[Quant]:
        """The weight types that its kernels go through."""
        kinds = {tensor.kind for tensor in self.resident("dense").values()}
        of_records = {quant for layout in self.layouts for quant in layout.quants}
        return of_records | {quant for quant in WEIGHT_TYPES if quant in kinds}

    @property
    def active_record_bytes(self) -> float:
        """The bytes of the experts that one token uses."""
        pairs = zip(self.layouts, self.model.ffns, strict=True)
        return sum(layout.layer_bytes * ffn.active_share for layout, ffn in pairs)

    def expert_shapes(self, layer: int) -> dict[str, tuple[int, int]]:
        """The matrices of one of the layer's experts, in a record's order."""
        shapes = self.model.expert_matrices(layer)
        return {part: shapes[part] for part in ("gate", "up", "down") if part in shapes}

    def read_factor(self, cluster_size: int) -> float:
        """Bytes read for each byte of a cluster. In place, it reads all of its expert's down."""
        layout = self.layout
        if not self.in_place or cluster_size >= layout.expert_neurons:
            return 1
        down_share = layout.part_bytes[-1] / layout.record_bytes
        return 1 + down_share * (math.ceil(layout.expert_neurons / cluster_size) - 1)

    @cached_property
    def staging_bytes(self) -> int:
        """What each thread that reads experts in place needs."""
        most = 0
        for layer, layout in enumerate(self.layouts):
            matrices = zip(self.expert_shapes(layer).values(), layout.quants, strict=True)
            sizes = [
                {"rows": rows, "row_bytes": panel_bytes(quant, cols) // PANEL}
                for (rows, cols), quant in matrices
            ]
            stored = ffi.new("pt_stored_layer *", {"matrix_count": len(sizes), "matrices": sizes})
            most = max(most, int(lib.pt_in_place_staging_bytes(stored)))
        return most

    def sources(self, name: str) -> dict[str, int]:
        """The reader's matrices that a tensor is made of, with their rows. Each starts a panel."""
        layer, _, part = name.rpartition(".")
        if part == "gate_first":
            first = "gate" if self.model.gated else "up"
            return {f"{layer}.0.{first}": self.model.ffns[int(layer)].neurons}
        if part == "head" and self.model.transformer and self.model.transformer.tied_head:
            return {"embedding": self.tensors[name].rows}
        return self.fused.get(name, {name: self.tensors[name].rows})

    @cached_property
    def fused(self) -> dict[str, dict[str, int]]:
        """Each tensor that holds several matrices, with their rows. Each starts a new panel."""
        fused = {}
        for layer, mixer in enumerate(self.model.mixers):
            shapes = mixer.matrices(self.model.hidden)
            for name, parts in mixer.fused.items():
                rows = {f"{layer}.{part}": shapes[part][0] for part in parts}
                if len({self.quant_of(part) for part in rows}) == 1:
                    fused[f"{layer}.{name}"] = rows
        return fused

    @cached_property
    def fused_parts(self) -> dict[str, tuple[str, int, int]]:
        """For each of those matrices: the tensor that holds it, its first row there, its rows."""
        places = {}
        for name, parts in self.fused.items():
            first_row = 0
            for part, rows in parts.items():
                places[part] = name, first_row, rows
                first_row += round_up(rows, PANEL)
        return places

    def _matrices(self, layer: int) -> Iterator[_Entry]:
        for part, (rows, cols) in self.model.layer_matrices(layer).items():
            name = f"{layer}.{part}"
            if name not in self.fused_parts:
                yield name, self.quant_of(name), rows, cols
            elif self.fused_parts[name][1] == 0:
                whole = self.fused_parts[name][0]
                total = sum(round_up(count, PANEL) for count in self.fused[whole].values())
                yield whole, self.quant_of(name), total, cols

    def _layer(self, layer: int) -> Iterator[_Entry]:
        """A layer's tensors, in an order that is part of the format."""
        model, layout, vectors = self.model, self.layouts[layer], self.model.layer_vectors(layer)
        if model.transformer:
            yield f"{layer}.attention_norm", "floats", 1, vectors.pop("attention_norm")
            yield from self._matrices(layer)
            yield f"{layer}.ffn_norm", "floats", 1, vectors.pop("ffn_norm")
        if model.ffns[layer].top_k:
            yield f"{layer}.router", "f16", layout.experts, model.hidden
        if "gate_first" in model.selectors:
            yield f"{layer}.gate_first", layout.gate_quant, layout.neurons, model.hidden
        if not self.in_place:  # they would take a pass over all the weights
            yield f"{layer}.down_norms", "floats", 1, layout.neurons
        for name, length in vectors.items():
            yield f"{layer}.{name}", "floats", 1, length
        if ngrams := model.ngrams.get(layer):
            name = f"{layer}.{TABLE}"
            yield name, self.quant_of(name), ngrams.rows, ngrams.row_length

    def _shapes(self) -> Iterator[_Entry]:
        model, hidden, shape = self.model, self.model.hidden, self.model.transformer
        if shape:
            yield "head", self.quant_of("head"), shape.vocab, hidden
            if not shape.tied_head:
                yield "embedding", self.quant_of("embedding"), shape.vocab, hidden
            for name, length in model.head_vectors().items():
                yield name, "floats", 1, length
            for name, (rows, cols) in model.head_matrices().items():
                yield name, self.quant_of(name), rows, cols
            if shape.learned_positions:
                yield "positions", "halves", shape.trained_context, hidden
        else:
            yield "inputs", "halves", model.replay_tokens, len(model.layers) * hidden
        for layer in range(len(model.layers)):
            yield from self._layer(layer)
        if self.order != "original":  # last, so that reordering a store only appends it
            widths = [layout.neurons for layout in self.layouts]
            rows = len(widths) if len(set(widths)) == 1 else 1
            yield "order", "ints", rows, sum(widths) // rows

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        shapes = self._shapes()
        return end_to_end({name: Tensor(kind, rows, cols, 0) for name, kind, rows, cols in shapes})

    def resident(self, selector: str) -> dict[str, Tensor]:
        """The tensors that an engine keeps in memory. Tables of embeddings are read row by row."""
        left_out = {"embedding", TABLE, "down_norms", "gate_first"} - {selector}
        return {n: t for n, t in self.tensors.items() if n.rpartition(".")[2] not in left_out}

    @cached_property
    def _resident_bytes(self) -> dict[str, int]:
        return {}

    def resident_bytes(self, selector: str) -> int:
        if selector not in self._resident_bytes:  # fitting a budget asks thousands of times
            tensors = self.resident(selector).values()
            self._resident_bytes[selector] = sum(tensor.paged_bytes for tensor in tensors)
        return self._resident_bytes[selector]
