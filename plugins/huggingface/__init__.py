"""Reads Hugging Face checkpoints, by name or from a folder."""

import os
from dataclasses import replace
from pathlib import Path

from pinfer_tune.hooks.registry import hookimpl
from pinfer_tune.model.checkpoint import REPLAY_FILE, Description, StreamedWeights, Weights
from pinfer_tune.model.missing_tokenizer import MissingTokenizerError
from pinfer_tune.store.store import is_packed_store
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, user_path
from pinfer_tune.system.progress import Reporter


class HuggingFaceReader:
    """Imports its parts when they are used, since every process loads every plugin."""

    name = "huggingface"

    def accepts(self, model: str) -> bool:
        path = user_path(model)
        if os.path.isdir(path):  # noqa: PTH112 (Path's raises for long names)
            return not ((path / REPLAY_FILE).exists() or is_packed_store(path))
        return not os.path.exists(path) and not model.lower().endswith(".gguf")  # noqa: PTH110

    def resolve(self, model: str, reporter: Reporter) -> str | None:
        """Until its weights are here, a name may also be that of a repository of GGUF files."""
        return model if self.local_files(model) else None

    def local_files(self, model: str) -> list[Path]:
        from pinfer_tune.plugins.huggingface.shards import local_shards
        from pinfer_tune.plugins.huggingface.source import local_folder

        folder = local_folder(model)
        if not folder or not local_shards(folder):
            return []
        return sorted(path for path in folder.iterdir() if path.is_file())

    def describe(self, model: str) -> Description:
        from pinfer_tune.plugins.huggingface.config import architecture, family_of
        from pinfer_tune.plugins.huggingface.own_quants import own_quants
        from pinfer_tune.plugins.huggingface.source import Source
        from pinfer_tune.plugins.huggingface.text import read_text_parts, tokenizer_files
        from pinfer_tune.plugins.huggingface.weights import has_own_head

        source = Source(model)
        config = read_json(source.config())
        try:
            shape = architecture(config)
        except InputError as error:
            raise InputError(f"{source.name}: {error}") from error
        source.refuse_changes_to_weights()
        if shape.transformer and shape.transformer.tied_head and has_own_head(source):
            shape = shape.with_transformer(tied_head=False)
        described = Description(source.name, shape, own_quants=own_quants(config, shape))
        try:
            tokenizer_files(source, family_of(config))
        except InputError as error:
            raise MissingTokenizerError(str(error), described) from error
        tokenizer, text = read_text_parts(source, config, shape)
        return replace(described, tokenizer=tokenizer, text=text)

    def weights(self, description: Description) -> Weights:
        from pinfer_tune.plugins.huggingface.source import Source
        from pinfer_tune.plugins.huggingface.weights import Checkpoint

        return Checkpoint(Source(description.name), description)

    def is_on_hub(self, model: str) -> bool:
        """Whether its download was begun on this machine, so that `describe` needs no network."""
        from pinfer_tune.plugins.huggingface.source import local_folder

        return not os.path.isdir(user_path(model)) and bool(local_folder(model))  # noqa: PTH112

    def streamed(self, description: Description, scratch_folder: Path) -> StreamedWeights | None:
        from pinfer_tune.plugins.huggingface.streaming import streamed

        return streamed(description, scratch_folder)


@hookimpl
def pinfer_tune_readers() -> list[HuggingFaceReader]:
    return [HuggingFaceReader()]
