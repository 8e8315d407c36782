"""Reads the engine's tensors from a GGUF."""

import hashlib
import os
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from pinfer_tune.plugins.gguf.header import Gguf
from pinfer_tune.plugins.gguf.keys import draft_layers, read_family
from pinfer_tune.plugins.gguf.places import places

from pinfer_tune.model.file_matrix import FileMatrix
from pinfer_tune.model.ngrams import TABLE
from pinfer_tune.model.places import match
from pinfer_tune.model.spec import ModelSpec, identifying
from pinfer_tune.model.weight_types import FLOAT_TYPES, Blocks, Floats, Quant
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.memo import digest, file_digest

# Divisors of RoPE's frequencies. LongRoPE has two sets in place of the first.
ROPE_FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"
# Ollama keeps a model's vision and audio towers, and its draft head, in the same file.
_UNUSED_PARTS = r"(v|a|mm|mtp|model\.vision_tower)\..*"
_SAMPLE_BYTES = 4096


class GgufWeights:
    thread_safe = True

    def __init__(
        self,
        file: Gguf,
        model: ModelSpec,
        *,
        is_literal: bool = False,
        states: Sequence[FileState] = (),
    ) -> None:
        """`is_literal` says that the architecture adds nothing to what the files identify."""
        self._states, self._stored = {Path(state.path): state for state in states}, file.tensors
        self._paths, self._model, self._is_literal = file.paths, model, is_literal
        wanted = places(read_family(file.values)[1], model, file.tensors)
        drafts = [rf"blk\.{len(model.layers) + i}\..*" for i in range(draft_layers(file.values))]
        harmless = "|".join([ROPE_FACTORS, SHORT_FACTORS, LONG_FACTORS, _UNUSED_PARTS, *drafts])
        self._tensors = match(str(file.paths[0]), "its header", wanted, file.tensors, harmless)

    @cached_property
    def identity(self) -> str:
        contents = [file_digest(path) for path in self._paths]
        return digest(contents) if self._is_literal else digest(contents, identifying(self._model))

    def file_states(self) -> list[FileState]:
        return [self._states[path] for path in self._paths]

    def _sample_digest(self, path: Path) -> str:
        """Of the file's size, its header, and both ends of each tensor."""
        tensors = [tensor for tensor in self._stored.values() if tensor.path == path]
        size = self._states[path].size_bytes
        windows = [(0, min((tensor.offset for tensor in tensors), default=size))]
        for tensor in tensors:
            length = min(tensor.size_bytes, _SAMPLE_BYTES)
            windows += [
                (tensor.offset, length),
                (tensor.offset + tensor.size_bytes - length, length),
            ]
        sample = hashlib.sha256(str(size).encode())
        with path.open("rb", buffering=0) as file:
            for offset, length in windows:
                sample.update(os.pread(file.fileno(), length, offset))
        return sample.hexdigest()

    def fingerprint(self) -> str:
        samples = [self._sample_digest(path) for path in self._paths]
        return digest("in place", samples, identifying(self._model))

    def locate(self, name: str, quant: Quant) -> FileMatrix | None:
        tensor, place = self._tensors[name]
        if tensor.kind.name.lower() != quant or place.transposed_rows:
            return None
        row_bytes = tensor.shape[-1] // tensor.block_cols * tensor.block_bytes
        offset, order = tensor.offset + place.first_row * row_bytes, (place.run, place.stride)
        file = self._paths.index(tensor.path)
        return FileMatrix(file, offset, row_bytes, *order, place.paired_head)

    def can_stay_in_place(self) -> bool:
        """Not where the experts need converting, as F32 does."""
        layers = range(len(self._model.layers))
        names = (f"{i}.0.{part}" for i in layers for part in self._model.expert_matrices(i))
        return all(self.locate(name, self._own_quant(name)) for name in names)

    def _own_quant(self, name: str) -> Quant:
        tensor, place = self._tensors[name]
        breaks_blocks = place.transposed_rows and tensor.own_quant not in FLOAT_TYPES
        return "q8_0" if breaks_blocks else tensor.own_quant

    def own_quants(self) -> dict[str, Quant]:
        head = "head" if "head" in self._tensors else "embedding"
        quants = {"embedding": self._own_quant("embedding"), "head": self._own_quant(head)}
        tables = (f"{layer}.{TABLE}" for layer in self._model.ngrams)
        quants |= {name: self._own_quant(name) for name in (*self._model.head_matrices(), *tables)}
        for layer in range(len(self._model.layers)):
            for part in self._model.layer_matrices(layer):
                quants[f"{layer}.{part}"] = self._own_quant(f"{layer}.{part}")
            gate, up, down = (self._own_quant(f"{layer}.0.{p}") for p in ("gate", "up", "down"))
            quants |= {f"{layer}.up": up, f"{layer}.down": down}
            if gate != up:
                quants[f"{layer}.gate"] = gate
        return quants

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, place = self._tensors[name]
        return place.read(tensor, rows, cols)

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        tensor, place = self._tensors[name]
        return place.blocks(tensor, rows, cols, quant)
