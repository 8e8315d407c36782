"""A checkpoint's tensors, in safetensors or in torch's own files."""

from collections.abc import Callable
from dataclasses import asdict
from functools import cached_property
from pathlib import Path

from pinfer_tune.plugins.huggingface.places import places
from pinfer_tune.plugins.huggingface.safetensors_file import read_header
from pinfer_tune.plugins.huggingface.source import Source
from pinfer_tune.plugins.huggingface.text import tokenizer_files
from pinfer_tune.plugins.huggingface.torch_file import read_index
from pydantic import BaseModel

from pinfer_tune.errors import InputError
from pinfer_tune.files import read_json, validate
from pinfer_tune.memo import digest, file_digest
from pinfer_tune.model.architecture import identifying
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.places import match
from pinfer_tune.model.quants import Floats
from pinfer_tune.model.stored import StoredTensor

ShardReader = Callable[[Path], dict[str, StoredTensor]]

_FORMATS: dict[str, ShardReader] = {
    "model.safetensors": read_header,
    "pytorch_model.bin": read_index,
}
_HARMLESS_EXTRAS = r"lm_head\.weight|.*rotary_emb\.inv_freq|version"


class _Index(BaseModel):
    weight_map: dict[str, str]


def _shards(source: Source) -> tuple[list[Path], ShardReader]:
    for name, reader in _FORMATS.items():
        if single := source.find(name):
            return [single], reader
        if index := source.find(f"{name}.index.json"):
            names = sorted(set(validate(_Index, read_json(index), index).weight_map.values()))
            if outside := [name for name in names if Path(name).name != name]:
                raise InputError(f"{index} names a file outside the checkpoint: {outside[0]}")
            return [source.file(name) for name in names], reader
    source.refuse_adapter()
    raise InputError(f"{source.name} has no {' or '.join(_FORMATS)}, whole or in shards")


class Checkpoint:
    def __init__(self, source: Source, description: Description) -> None:
        self._description, model = description, description.architecture
        shards, reader = _shards(source)
        self._files = [*shards, *tokenizer_files(source, model.name)]
        stored: dict[str, StoredTensor] = {}
        for name, tensor in (item for shard in shards for item in reader(shard).items()):
            short = name.removeprefix("model.").removeprefix("decoder.")
            if stored.setdefault(short, tensor) is not tensor:
                raise InputError(f"{source.name} has the tensor {name} twice")
        self._tensors = match(source.name, "config.json", places(model), stored, _HARMLESS_EXTRAS)

    @cached_property
    def identity(self) -> str:
        described, contents = self._description, [file_digest(path) for path in self._files]
        return digest(contents, identifying(described.architecture), asdict(described.text))

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, first_row = self._tensors[name]
        return tensor.read(range(first_row + rows.start, first_row + rows.stop), cols)
