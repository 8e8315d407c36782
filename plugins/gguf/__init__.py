"""Reads GGUF files, whole or split."""

import os
from contextlib import suppress
from pathlib import Path

from pinfer_tune.hooks.registry import hookimpl
from pinfer_tune.model.checkpoint import Description, Weights
from pinfer_tune.system.files import user_path


class GgufReader:
    """Imports its parts when they are used, since every process loads every plugin."""

    name = "gguf"

    def accepts(self, model: str) -> bool:
        """Also checks the content, since Ollama and the hub's cache name files by a digest."""
        path = user_path(model)
        if not os.path.isfile(path):  # noqa: PTH113 (Path's raises for long names)
            return model.lower().endswith(".gguf") and not os.path.isdir(path)  # noqa: PTH112
        with suppress(OSError), path.open("rb") as file:
            return path.suffix.lower() == ".gguf" or file.read(4) == b"GGUF"
        return True  # describing it says why it cannot be read

    def local_files(self, model: str) -> list[Path]:
        from pinfer_tune.plugins.gguf.paths import config_path, part_paths

        parts = part_paths(path := user_path(model).absolute())
        if not all(map(os.path.isfile, (path, *parts))):  # Path's raises for long names
            return []
        return [file for file in (*parts, config_path(path)) if file.is_file()]

    def describe(self, model: str) -> Description:
        from pinfer_tune.plugins.gguf.describe import describe

        return describe(user_path(model).absolute())

    def weights(self, description: Description) -> Weights:
        from pinfer_tune.plugins.gguf.describe import open_weights

        return open_weights(user_path(description.name), description.architecture)


@hookimpl
def pinfer_tune_readers() -> list[GgufReader]:
    return [GgufReader()]
