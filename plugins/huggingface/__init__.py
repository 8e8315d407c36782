"""Reads Hugging Face checkpoints in safetensors, by name or from a folder."""

import os

from pinfer_tune.model.checkpoint import Description, Weights
from pinfer_tune.registry import hookimpl


class HuggingFaceReader:
    """Imports its parts when they are used, since every process loads every plugin."""

    name = "huggingface"

    def accepts(self, model: str) -> bool:
        return not os.path.isfile(model)  # noqa: PTH113 (Path's raises for long names)

    def describe(self, model: str) -> Description:
        from pinfer_tune.plugins.huggingface.config import describe
        from pinfer_tune.plugins.huggingface.source import Source

        return describe(Source(model))

    def weights(self, description: Description) -> Weights:
        from pinfer_tune.plugins.huggingface.source import Source
        from pinfer_tune.plugins.huggingface.weights import Checkpoint

        return Checkpoint(Source(description.name), description)


@hookimpl
def pinfer_tune_readers() -> list[HuggingFaceReader]:
    return [HuggingFaceReader()]
