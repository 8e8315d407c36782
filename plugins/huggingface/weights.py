"""A checkpoint's tensors, in safetensors or in torch's own files."""

import re
from functools import cached_property
from pathlib import Path
from typing import Any

from pinfer_tune.plugins.huggingface import ngram_table
from pinfer_tune.plugins.huggingface.config import as_identified, text_config
from pinfer_tune.plugins.huggingface.places import EMBEDDING, HEAD, places
from pinfer_tune.plugins.huggingface.quantised import logical_tensors
from pinfer_tune.plugins.huggingface.safetensors_file import read_header
from pinfer_tune.plugins.huggingface.shards import first_files, local_shards, shard_names
from pinfer_tune.plugins.huggingface.source import Source
from pinfer_tune.plugins.huggingface.text import declared_text, tokenizer_files
from pinfer_tune.plugins.huggingface.torch_file import read_index

from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.places import match
from pinfer_tune.model.spec import identifying
from pinfer_tune.model.tensor_files import StoredTensor, same_values
from pinfer_tune.model.weight_types import Blocks, Floats, Quant
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json
from pinfer_tune.system.memo import digest, file_digest

# A head is left over only where it is tied, and `has_own_head` decides that.
_HARMLESS_EXTRAS = r"lm_head\.weight|.*rotary_emb\.inv_freq|version"
# The towers for images and sound, and the heads that draft further tokens.
_UNUSED_PARTS = (
    r"(visual|vision_tower|vision_model|embed_vision|multi_modal_projector|mm_projector"
    r"|audio_tower|embed_audio|mtp)\..*"
)
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_OUTER_MODULES = re.compile(r"^(model\.)?(language_model\.(model\.)?)?(decoder\.)?")


def _fetch_shards(source: Source) -> list[Path]:
    names = first_files(source.folder)
    for name in names:
        if first := source.find(name):
            return [source.file(shard) for shard in shard_names(first)]
    source.refuse_adapter()
    wanted = " or ".join(name for name in names if not name.endswith(".json")) or names[0]
    raise InputError(f"{source.name} has no {wanted}, whole or in shards")


def _tensors(source: Source, shards: list[Path]) -> dict[str, StoredTensor]:
    """The checkpoint's tensors, by their names without the modules around the layers."""
    stored: dict[str, StoredTensor] = {}
    for shard in shards:
        read = read_header if shard.suffix == ".safetensors" else read_index
        for name, tensor in read(shard).items():
            short = _OUTER_MODULES.sub("", name)
            if stored.setdefault(short, tensor) is not tensor:
                raise InputError(f"{source.name} has the tensor {name} twice")
    return stored


def has_own_head(source: Source) -> bool:
    """Whether the weights on this machine hold a head that differs from their embedding.

    transformers then keeps both, even where the config says that they are tied.
    """
    stored = _tensors(source, local_shards(source.folder))
    if HEAD not in stored or EMBEDDING not in stored:
        return False
    return not same_values(stored[HEAD], stored[EMBEDDING])


def _draft_layers(settings: dict[str, Any], layers: int) -> list[str]:
    """Patterns for the tensors of any that follow the model's own layers."""
    counts = (settings.get(key) for key in _DRAFT_LAYERS)
    most = max((count for count in counts if isinstance(count, int)), default=0)
    return [rf"layers\.{layers + index}\..*" for index in range(min(most, layers))]


class Checkpoint:
    thread_safe = True

    def __init__(self, source: Source, description: Description) -> None:
        self._source, self._model = source, description.architecture
        family = registry.families()[self._model.name]
        shards = _fetch_shards(source)
        self.files = [*shards, *tokenizer_files(source, family)]
        config = text_config(read_json(source.config()))
        raw = ngram_table.without_hash_constants(self._model, _tensors(source, shards))
        raw = ngram_table.with_scale_for_each_shard(raw)
        stored = logical_tensors(raw, config.get("quantization_config"))
        stored = ngram_table.with_shards_joined(stored)
        wanted = places(family, self._model, stored)
        drafts = _draft_layers({**family.defaults, **config}, len(self._model.layers))
        harmless = "|".join([_HARMLESS_EXTRAS, _UNUSED_PARTS, *drafts])
        self._tensors = match(source.name, "config.json", wanted, stored, harmless)

    @cached_property
    def identity(self) -> str:
        contents = [file_digest(path) for path in self.files]
        model = as_identified(self._model, read_json(self._source.config()))
        return digest(contents, identifying(model), declared_text(self._source))

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, place = self._tensors[name]
        return place.read(tensor, rows, cols)

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        tensor, place = self._tensors[name]
        return place.blocks(tensor, rows, cols, quant)
