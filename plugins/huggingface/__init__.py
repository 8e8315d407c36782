"""Reads Hugging Face checkpoints, by name or from a folder."""

import os

from pinfer_tune.errors import InputError
from pinfer_tune.files import read_json, user_path
from pinfer_tune.model.checkpoint import REPLAY_FILE, Description, Weights
from pinfer_tune.registry import hookimpl


class HuggingFaceReader:
    """Imports its parts when they are used, since every process loads every plugin."""

    name = "huggingface"

    def accepts(self, model: str) -> bool:
        path = user_path(model)
        if os.path.isdir(path):  # noqa: PTH112 (Path's raises for long names)
            return not (path / REPLAY_FILE).exists()
        return not os.path.exists(path) and not model.lower().endswith(".gguf")  # noqa: PTH110

    def describe(self, model: str) -> Description:
        from pinfer_tune.plugins.huggingface.config import architecture
        from pinfer_tune.plugins.huggingface.source import Source
        from pinfer_tune.plugins.huggingface.text import text_config, tokenizer_json

        source = Source(model)
        config = read_json(source.config())
        try:
            shape = architecture(config)
        except InputError as error:
            raise InputError(f"{source.name}: {error}") from error
        text = text_config(source, config)
        return Description(source.name, shape, tokenizer_json(source, shape.name, text), text)

    def weights(self, description: Description) -> Weights:
        from pinfer_tune.plugins.huggingface.source import Source
        from pinfer_tune.plugins.huggingface.weights import Checkpoint

        return Checkpoint(Source(description.name), description)


@hookimpl
def pinfer_tune_readers() -> list[HuggingFaceReader]:
    return [HuggingFaceReader()]
