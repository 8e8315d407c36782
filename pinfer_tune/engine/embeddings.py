"""The rows that tokens look up: their embeddings, and those of their n-grams."""

from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from pinfer_tune.engine.sequence import Step
from pinfer_tune.model.blocks import PANEL, panel_bytes, unpack_panels
from pinfer_tune.model.ngrams import TABLE, Ngrams
from pinfer_tune.model.weight_types import Bytes, Floats, Quant
from pinfer_tune.store.checksums import CheckedReader
from pinfer_tune.store.direct import DirectReader
from pinfer_tune.store.in_place_tensors import RowReader
from pinfer_tune.store.layout import Tensor
from pinfer_tune.store.model_files import ModelFile
from pinfer_tune.store.store import TENSORS, Loaded, Store
from pinfer_tune.store.table import Table
from pinfer_tune.system import native
from pinfer_tune.system.errors import InputError

_BATCH_TOKENS = 8  # whose rows are decoded together
_REPEATING_TOKENS = 128  # so long a chunk repeats many tokens, whose rows are then read once


class Embedding:
    """A tied embedding is the head. An untied one stays on disk, since a token needs one row."""

    def __init__(self, store: Store, weights: Loaded) -> None:
        assert store.architecture.transformer
        self._scale = store.architecture.transformer.embedding_scale
        self._positions = weights.array("positions") if "positions" in weights else None
        self._head = weights.matrix("head") if "head" in weights else None
        self._vocab, self._hidden = store.architecture.transformer.vocab, store.architecture.hidden
        self._stored = store.manifest.stored_tensors.get("embedding")
        self._quant = cast(Quant, (self._stored or store.manifest.tensors["head"]).kind)
        self._panel_bytes = panel_bytes(self._quant, self._hidden)
        self._pages = native.allocate(np.uint8, self._panel_bytes + 2 * native.PAGE)
        self.file: DirectReader = store.file(TENSORS)
        self._in_place: RowReader | None = None
        if (untied := store.manifest.tensors.get("embedding")) and not self._stored:
            found = store.in_model_file("embedding")
            assert found
            self._in_place, self.file = RowReader(*found, cast(Quant, untied.kind)), found[0]

    def fill(self, residual: Floats, tokens: Sequence[int], position: int) -> None:
        """[tokens, hidden]"""
        if outside := [token for token in tokens if not 0 <= token < self._vocab]:
            raise InputError(f"token {outside[0]} is outside the vocabulary of {self._vocab}")
        first_rows, sources = dict[int, int](), list(range(len(tokens)))
        if len(tokens) >= _REPEATING_TOKENS:
            sources = [first_rows.setdefault(token, row) for row, token in enumerate(tokens)]
        read = [row for row, source in enumerate(sources) if source == row]
        for rows in (read[at : at + _BATCH_TOKENS] for at in range(0, len(read), _BATCH_TOKENS)):
            residual[rows] = (
                self._rows([tokens[row] for row in rows])[:, : self._hidden] * self._scale
            )
        for row, source in enumerate(sources):
            if source != row:
                residual[row] = residual[source]
        if self._positions is not None:
            residual += self._positions[position : position + len(tokens)]

    def _rows(self, tokens: Sequence[int]) -> Floats:
        if self._in_place:
            return np.stack([self._in_place.row(token) for token in tokens])
        panels = np.empty((len(tokens), self._panel_bytes), np.uint8)
        for panel, token in zip(panels, tokens, strict=True):
            panel[:] = self._panel(token // PANEL * self._panel_bytes)
        rows = [index * PANEL + token % PANEL for index, token in enumerate(tokens)]
        return unpack_panels(panels, self._quant, self._hidden, rows)

    def _panel(self, offset: int) -> Bytes:
        if self._stored:
            return self.file.read(self._stored.offset + offset, self._panel_bytes, self._pages)
        assert self._head
        return self._head.data[offset : offset + self._panel_bytes]


TableFile = tuple[CheckedReader | ModelFile, Tensor]


def ngram_table(store: Store, layer: int) -> TableFile:
    name = f"{layer}.{TABLE}"
    if found := store.in_model_file(name):
        return found[0], replace(store.manifest.tensors[name], offset=found[1].offset)
    return store.file(TENSORS), store.manifest.stored_tensors[name]


class NgramEmbeddings:
    """One layer's. Their rows are read while the layers before it run."""

    def __init__(self, spec: Ngrams, table: TableFile, max_tokens: int) -> None:
        self._spec, self.table = spec, Table(*table, max_tokens * spec.heads)

    def request(self, step: Step) -> None:
        spec = self._spec
        rows = [spec.rows_of(one.last_tokens(spec.longest), new) for one, new in step.parts.items()]
        self.table.request(np.concatenate(rows))

    def collect(self) -> Floats:
        """[tokens, width]"""
        return self.table.collect().reshape(-1, self._spec.width)
