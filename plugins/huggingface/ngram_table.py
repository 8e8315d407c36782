"""An n-gram table in a checkpoint: its shards, their one scale, and the constants of its hashes."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile

import numpy as np

from pinfer_tune.model.places import FileTensor, Shape
from pinfer_tune.model.spec import ModelSpec
from pinfer_tune.model.tensor_files import StoredTensor, check_shape
from pinfer_tune.model.weight_types import Blocks, Floats
from pinfer_tune.system.errors import InputError

_SHARD = re.compile(r"(.*\.ngram_embedding)\.shard_\d+\.weight")


@dataclass(frozen=True)
class _Shards:
    """Matrices whose rows follow each other."""

    parts: list[FileTensor]
    quant: None = None

    @property
    def name(self) -> str:
        return self.parts[0].name.replace(".shard_0.", ".shard_*.")

    @property
    def shape(self) -> Shape:
        rows = sum(part.shape[0] for part in self.parts if part.shape)
        return rows, *self.parts[0].shape[1:]

    def check(self, shape: Shape, implied_by: str) -> None:
        check_shape(self.name, self.shape, shape, implied_by)
        for part in self.parts:
            part.check((*part.shape[:1], *shape[1:]), implied_by)

    def read(self, rows: range, cols: range) -> Floats:
        found, first = [], 0
        for part in self.parts:
            if own := range(max(rows.start - first, 0), min(rows.stop - first, part.shape[0])):
                found.append(part.read(own, cols))
            first += part.shape[0]
        return np.vstack(found)

    def blocks(self, rows: range, cols: range) -> Blocks:
        raise TypeError(f"{self.name} is read as floats")


def with_scale_for_each_shard(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """An FP8 table has one scale, which is stored under the name of the whole table."""
    tensors = dict(stored)
    for key, shard in stored.items():
        found = _SHARD.fullmatch(key)
        if found and shard.dtype == "F8_E4M3" and (scale := f"{found[1]}.weight_scale") in stored:
            tensors.setdefault(f"{key}_scale", stored[scale])
            tensors.pop(scale, None)
    return tensors


def with_shards_joined(stored: Mapping[str, FileTensor]) -> dict[str, FileTensor]:
    tensors = dict(stored)
    for table in {found[1] for key in stored if (found := _SHARD.fullmatch(key))}:
        keys = [*takewhile(stored.__contains__, (f"{table}.shard_{i}.weight" for i in count()))]
        if keys and f"{table}.weight" not in stored:
            tensors[f"{table}.weight"] = _Shards([tensors.pop(key) for key in keys])
    return tensors


def without_hash_constants(
    model: ModelSpec, stored: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """The config implies them, so any that the checkpoint holds too are only compared."""
    tensors = dict(stored)
    for layer, spec in model.ngrams.items():
        for name, implied in (
            ("layer_multipliers", spec.multipliers),
            ("ngram_heads_offsets", spec.first_rows),
            ("ngram_heads_vocab_sizes", spec.row_counts),
        ):
            tensor = tensors.pop(f"layers.{layer}.ple.ple_embedding.{name}", None)
            if tensor and not _holds(tensor, np.array(implied, "<i8").tobytes()):
                raise InputError(
                    f"{tensor.where} does not hold the values that config.json implies"
                )
    return tensors


def _holds(tensor: StoredTensor, data: bytes) -> bool:
    if (tensor.dtype, tensor.size_bytes) != ("I64", len(data)):
        return False
    found = tensor.window(len(data), range(1), range(len(data)))
    return found.tobytes() == data
