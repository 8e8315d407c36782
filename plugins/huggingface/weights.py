"""A checkpoint's tensors, in safetensors or in torch's own files."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from pinfer_tune.plugins.huggingface import ngram_table
from pinfer_tune.plugins.huggingface.config import as_identified, text_config
from pinfer_tune.plugins.huggingface.places import EMBEDDING, HEAD, places
from pinfer_tune.plugins.huggingface.quantised import logical_tensors
from pinfer_tune.plugins.huggingface.safetensors_file import read_header
from pinfer_tune.plugins.huggingface.shards import first_files, is_index, local_shards, shard_names
from pinfer_tune.plugins.huggingface.source import Source
from pinfer_tune.plugins.huggingface.text import declared_text, tokenizer_files
from pinfer_tune.plugins.huggingface.torch_file import read_index

from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import Description
from pinfer_tune.model.places import FileTensor, Place, match
from pinfer_tune.model.spec import ModelSpec, identifying
from pinfer_tune.model.tensor_files import StoredTensor, equal_values, same_values
from pinfer_tune.model.weight_types import Blocks, Floats, Quant
from pinfer_tune.system.cores import usable_cores
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.files import read_json
from pinfer_tune.system.memo import digest, file_digest, recall, remembered

# A head is left over only where it is tied, and `has_own_head` decides that.
_HARMLESS_EXTRAS = r"lm_head\.weight|.*rotary_emb\.inv_freq|version"
# The towers for images and sound, and the heads that draft further tokens.
_UNUSED_PARTS = (
    r"(visual|vision_tower|vision_model|embed_vision|multi_modal_projector|mm_projector"
    r"|audio_tower|embed_audio|mtp)\..*"
)
_DRAFT_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")
_OUTER_MODULES = re.compile(r"^(model\.)?(language_model\.(model\.)?)?(decoder\.)?")


Matched = dict[str, tuple[FileTensor, Place]]


def find_shards(source: Source) -> list[str]:
    """The names of the files that hold the weights. Of those, it fetches only an index."""
    names = first_files(source.folder)
    for name in names:
        if not is_index(name) and source.surely_has(name):
            return [name]
        if first := source.find(name):
            return shard_names(first)
    source.refuse_adapter()
    wanted = " or ".join(name for name in names if not name.endswith(".json")) or names[0]
    raise InputError(f"{source.name} has no {wanted}, whole or in shards")


def by_short_name(source: Source, tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    """By their names without the modules around the layers."""
    stored: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if stored.setdefault(_OUTER_MODULES.sub("", tensor.name), tensor) is not tensor:
            raise InputError(f"{source.name} has the tensor {tensor.name} twice")
    return stored


def _tensors(source: Source, shards: list[Path]) -> dict[str, StoredTensor]:
    headers = ((read_header if one.suffix == ".safetensors" else read_index)(one) for one in shards)
    return by_short_name(source, (tensor for header in headers for tensor in header.values()))


def _own_head_key(source: Source) -> object:
    return "own head", str(source.folder)  # a folder in the hub's cache is of one commit


def has_own_head(source: Source) -> bool:
    """Whether the weights hold a head that differs from their embedding, as far as is known.

    transformers then keeps both, even where the config says that they are tied.
    """
    if not (shards := local_shards(source.folder)):
        return recall(_own_head_key(source)) == "yes"
    stored = _tensors(source, shards)
    if HEAD not in stored or EMBEDDING not in stored:
        return False
    return not same_values(stored[HEAD], stored[EMBEDDING])


def note_own_head(source: Source, model: ModelSpec, stored: dict[str, StoredTensor]) -> None:
    """Lets `has_own_head` know about weights that will never be on this machine."""
    if model.transformer and model.transformer.tied_head and {HEAD, EMBEDDING} <= set(stored):
        pair = stored[HEAD], stored[EMBEDDING]
        remembered(_own_head_key(source), lambda: "no" if equal_values(*pair) else "yes")


def _draft_layers(settings: dict[str, Any], layers: int) -> list[str]:
    """Patterns for the tensors of any that follow the model's own layers."""
    counts = (settings.get(key) for key in _DRAFT_LAYERS)
    most = max((count for count in counts if isinstance(count, int)), default=0)
    return [rf"layers\.{layers + index}\..*" for index in range(min(most, layers))]


def matched(source: Source, model: ModelSpec, tensors: dict[str, StoredTensor]) -> Matched:
    """Each of the engine's tensors, with its place. It refuses what does not fit the model."""
    family, config = registry.families()[model.name], text_config(read_json(source.config()))
    raw = ngram_table.without_hash_constants(model, tensors)
    raw = ngram_table.with_scale_for_each_shard(raw)
    stored = logical_tensors(raw, config.get("quantization_config"))
    stored = ngram_table.with_shards_joined(stored)
    drafts = _draft_layers({**family.defaults, **config}, len(model.layers))
    harmless = "|".join([_HARMLESS_EXTRAS, _UNUSED_PARTS, *drafts])
    return match(source.name, "config.json", places(family, model, stored), stored, harmless)


def identity_of(source: Source, model: ModelSpec, shard_digests: list[str]) -> str:
    tokenizer = tokenizer_files(source, registry.families()[model.name])
    contents = [*shard_digests, *map(file_digest, tokenizer)]
    identified = as_identified(model, read_json(source.config()))
    return digest(contents, identifying(identified), declared_text(source))


class Checkpoint:
    thread_safe = True

    def __init__(self, source: Source, description: Description) -> None:
        self._source, self._model = source, description.architecture
        self._paths = source.files(find_shards(source))
        self._states = [FileState.of(path) for path in self._paths]
        self._tensors = matched(source, self._model, _tensors(source, self._paths))

    @cached_property
    def identity(self) -> str:
        with ThreadPoolExecutor(usable_cores()) as pool:
            return identity_of(self._source, self._model, list(pool.map(file_digest, self._paths)))

    def file_states(self) -> list[FileState]:
        return list(self._states)

    def read(self, name: str, rows: range, cols: range) -> Floats:
        tensor, place = self._tensors[name]
        return place.read(tensor, rows, cols)

    def blocks(self, name: str, rows: range, cols: range, quant: Quant) -> Blocks | None:
        tensor, place = self._tensors[name]
        return place.blocks(tensor, rows, cols, quant)
