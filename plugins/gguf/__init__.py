"""Reads GGUF files, whole or split, by their paths or by the names that people give them."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pinfer_tune.hooks.registry import hookimpl
from pinfer_tune.model.checkpoint import Description, Weights
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter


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

    def resolve(self, model: str, reporter: Reporter) -> str | None:
        from pinfer_tune.plugins.gguf.names import resolve

        return resolve(model, reporter)

    def collection(self, model: str) -> list[str]:
        from pinfer_tune.plugins.gguf.collection import collection

        return collection(model)

    def precision_name(self, model: str) -> str:
        from pinfer_tune.plugins.gguf.tags import type_of

        return type_of(Path(model).name)

    def local_path(self, model: str) -> Path | None:
        """For a resolved name. None if it is of a file on the hub that is not downloaded."""
        from pinfer_tune.plugins.gguf.downloaded import local_copy, pinned_name

        pinned = pinned_name(model)
        return local_copy(pinned) if pinned else user_path(model).absolute()

    def fetch(self, model: str) -> Path:
        """As `local_path`, after a download if one is needed."""
        if path := self.local_path(model):
            return path
        from pinfer_tune.plugins.gguf.remote import RemoteGguf

        return RemoteGguf(model).download()

    def local_files(self, model: str) -> list[Path]:
        from pinfer_tune.plugins.gguf.downloaded import pinned_name
        from pinfer_tune.plugins.gguf.hub_config import config_for
        from pinfer_tune.plugins.gguf.paths import is_whole, part_paths

        if not (path := self.local_path(model)) or not is_whole(path):
            return []
        files = (*part_paths(path), config_for(pinned_name(model), path))
        return [file for file in files if file.is_file()]

    def describe(self, model: str) -> Description:
        from pinfer_tune.plugins.gguf.describe import describe, describe_headers
        from pinfer_tune.plugins.gguf.downloaded import pinned_name
        from pinfer_tune.plugins.gguf.hub_config import config_for
        from pinfer_tune.plugins.gguf.remote import RemoteGguf

        pinned = pinned_name(model)
        if path := self.local_path(model):
            found = describe(path, config_for(pinned, path))
        else:
            found = describe_headers(RemoteGguf(model).headers(), model)
        return replace(found, name=model) if pinned else found

    def weights(self, description: Description) -> Weights:
        from pinfer_tune.plugins.gguf.describe import open_weights

        return open_weights(self.fetch(description.name), description.architecture)


@hookimpl
def pinfer_tune_readers() -> list[GgufReader]:
    return [GgufReader()]
