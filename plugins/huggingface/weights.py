"""Finds each of the engine's tensors in a checkpoint's safetensors files."""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

from pinfer_tune.plugins.huggingface.safetensors_file import StoredTensor, read_header
from pinfer_tune.plugins.huggingface.source import Source
from pydantic import BaseModel

from pinfer_tune.errors import InputError
from pinfer_tune.files import read_json, validate
from pinfer_tune.memo import digest, file_digest
from pinfer_tune.model.architecture import Architecture
from pinfer_tune.model.blocks import Floats
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.tensors import qkv_rows

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_HARMLESS_EXTRAS = re.compile(r"lm_head\.weight|.*rotary_emb\.inv_freq")


class _Index(BaseModel):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class _Place:
    """Where one of the engine's tensors is: experts may be stacked in a single stored one."""

    name: str
    stored: str
    shape: tuple[int, ...]
    first_row: int = 0


def _ffn_places(model: Architecture, layer: int) -> Iterator[_Place]:
    hidden, neurons, experts = model.hidden, model.neurons, model.experts
    block = f"model.layers.{layer}.{'block_sparse_moe' if model.top_k else 'mlp'}"
    if model.name == "granitemoe":
        yield _Place(f"{layer}.router", f"{block}.router.layer.weight", (experts, hidden))
        inward = f"{block}.input_linear.weight", (experts, 2 * neurons, hidden)
        outward = f"{block}.output_linear.weight", (experts, hidden, neurons)
        for expert in range(experts):
            yield _Place(f"{layer}.{expert}.gate", *inward, 2 * expert * neurons)
            yield _Place(f"{layer}.{expert}.up", *inward, (2 * expert + 1) * neurons)
            yield _Place(f"{layer}.{expert}.down", *outward, expert * hidden)
        return
    if model.top_k:
        yield _Place(f"{layer}.router", f"{block}.gate.weight", (experts, hidden))
    for expert in range(experts):
        for part, number in (("gate", 1), ("up", 3), ("down", 2)):
            stored = f"experts.{expert}.w{number}" if model.top_k else f"{part}_proj"
            shape = (hidden, neurons) if part == "down" else (neurons, hidden)
            yield _Place(f"{layer}.{expert}.{part}", f"{block}.{stored}.weight", shape)


def _places(model: Architecture) -> Iterator[_Place]:
    assert model.transformer
    hidden, rows = model.hidden, qkv_rows(model)
    yield _Place("embedding", "model.embed_tokens.weight", (model.transformer.vocab, hidden))
    if not model.transformer.tied_head:
        yield _Place("head", "lm_head.weight", (model.transformer.vocab, hidden))
    yield _Place("norm", "model.norm.weight", (hidden,))
    for layer in range(model.layers):
        for name, stored, shape in (
            ("attention_norm", "input_layernorm", (hidden,)),
            ("ffn_norm", "post_attention_layernorm", (hidden,)),
            ("out", "self_attn.o_proj", (hidden, rows["query"])),
            *((part, f"self_attn.{part[0]}_proj", (rows[part], hidden)) for part in rows),
        ):
            yield _Place(f"{layer}.{name}", f"model.layers.{layer}.{stored}.weight", shape)
        yield from _ffn_places(model, layer)


def _shards(source: Source) -> list[Path]:
    if single := source.find(_SINGLE):
        return [single]
    index = source.find(_INDEX)
    if not index:
        raise InputError(f"{source.name} has neither {_SINGLE} nor {_INDEX}")
    names = sorted(set(validate(_Index, read_json(index), index).weight_map.values()))
    if outside := [name for name in names if Path(name).name != name]:
        raise InputError(f"{index} names a file outside the checkpoint: {outside[0]}")
    return [source.file(name) for name in names]


class Checkpoint:
    def __init__(self, source: Source, description: Description) -> None:
        self._description = description
        self._shards = _shards(source)
        stored: dict[str, StoredTensor] = {}
        for shard in self._shards:
            header = read_header(shard)
            if repeated := header.keys() & stored.keys():
                raise InputError(f"{source.name} has the tensor {min(repeated)} in two shards")
            stored |= header

        self._tensors: dict[str, tuple[StoredTensor, int]] = {}
        for place in _places(description.architecture):
            if place.stored not in stored:
                raise InputError(f"{source.name} lacks the tensor {place.stored}")
            stored[place.stored].check(place.shape)
            self._tensors[place.name] = (stored[place.stored], place.first_row)
        # Leaving out a layer or a bias would give wrong text without any other sign.
        unused = stored.keys() - {tensor.name for tensor, _ in self._tensors.values()}
        if extra := sorted(name for name in unused if not _HARMLESS_EXTRAS.fullmatch(name)):
            raise InputError(
                f"{source.name} has a tensor that its config.json does not explain: {extra[0]}"
            )

    @cached_property
    def identity(self) -> str:
        described = self._description
        assert described.tokenizer
        contents = [file_digest(path) for path in (*self._shards, described.tokenizer)]
        # The frequencies are computed, so their last bit may differ between machines.
        shape = asdict(described.architecture)
        shape["transformer"]["frequencies"] = [
            f"{x:.3e}" for x in shape["transformer"]["frequencies"]
        ]
        return digest(contents, shape, asdict(described.text))

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, first_row = self._tensors[name]
        return tensor.read(range(first_row + rows.start, first_row + rows.stop), cols)
