"""The store's tensors outside the records: which there are, and where each lies."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.blocks import PANEL, Quant, matrix_bytes
from pinfer_tune.model.records import Layout
from pinfer_tune.native import PAGE
from pinfer_tune.units import round_up

Kind = Quant | Literal["floats", "halves"]  # panels of a precision, or a plain array


@dataclass(frozen=True)
class Tensor:
    kind: Kind
    rows: int
    cols: int
    offset: int

    @property
    def size_bytes(self) -> int:
        if self.kind == "floats" or self.kind == "halves":
            return self.rows * self.cols * (4 if self.kind == "floats" else 2)
        return matrix_bytes(self.kind, self.rows, self.cols)

    @property
    def paged_bytes(self) -> int:
        return round_up(self.size_bytes, PAGE)


def qkv_rows(model: Architecture) -> dict[str, int]:
    """The parts of a layer's `qkv` tensor, in order. Each starts a new panel."""
    assert model.transformer
    queries = model.transformer.heads * model.transformer.head_dim
    keys = model.transformer.kv_heads * model.transformer.head_dim
    return {"query": queries, "key": keys, "value": keys}


def _shapes(model: Architecture, layout: Layout) -> Iterator[tuple[str, Kind, int, int]]:
    hidden, transformer = model.hidden, model.transformer
    if transformer:
        # Every logit passes through the head, and four bits there cost much more than they save.
        fine: Quant = "f16" if layout.quant == "f16" else "q8_0"
        yield "head", fine, transformer.vocab, hidden
        if not transformer.tied_head:
            yield "embedding", fine, transformer.vocab, hidden
        yield "norm", "floats", 1, hidden
    else:
        yield "inputs", "halves", model.replay_tokens, model.layers * hidden
    for layer in range(model.layers):
        if transformer:
            rows = qkv_rows(model)
            yield f"{layer}.attention_norm", "floats", 1, hidden
            yield (
                f"{layer}.qkv",
                layout.quant,
                sum(round_up(n, PANEL) for n in rows.values()),
                hidden,
            )
            yield f"{layer}.out", layout.quant, hidden, rows["query"]
            yield f"{layer}.ffn_norm", "floats", 1, hidden
        if "router" in model.selectors:
            yield f"{layer}.router", "f16", model.experts, hidden
        if "gate_first" in model.selectors:
            yield f"{layer}.gate_first", layout.quant, layout.neurons, hidden
        yield f"{layer}.down_norms", "floats", 1, layout.neurons


def tensor_table(model: Architecture, layout: Layout) -> dict[str, Tensor]:
    table, offset = {}, 0
    for name, kind, rows, cols in _shapes(model, layout):
        table[name] = Tensor(kind, rows, cols, offset)
        offset += table[name].paged_bytes
    return table


def resident(table: dict[str, Tensor], selector: str) -> dict[str, Tensor]:
    """Those that an engine keeps in memory. An untied embedding is read a token at a time."""
    left_out = {"embedding", "down_norms", "router", "gate_first"} - {selector}
    return {name: t for name, t in table.items() if name.rpartition(".")[2] not in left_out}
