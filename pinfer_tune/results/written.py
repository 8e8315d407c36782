"""The record of what `run` wrote in a folder, which tells those files from the user's own."""

import hashlib
import os
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.files import check_version, read_settings, validate

SCHEMA_VERSION: Literal[1] = 1
FILE_NAME = "pinfer-tune-files.json"


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)

    schema_version: Literal[1]
    sha256: dict[str, list[str]]  # by file name: each content that may be replaced


def sha256_of(path: Path) -> str | None:
    """None unless it is a plain file, since we write no links and no folders."""
    if path.is_symlink() or not path.is_file():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class WrittenFiles:
    def __init__(self, folder: Path) -> None:
        self._folder, path = folder, folder / FILE_NAME
        self._record = _Record(schema_version=SCHEMA_VERSION, sha256={})
        if os.path.lexists(path):
            content = read_settings(path, "JSON")
            check_version(content.get("schema_version"), SCHEMA_VERSION, path)
            self._record = validate(_Record, content, path)

    def lists(self, name: str) -> bool:
        return name in self._record.sha256

    def is_unchanged(self, name: str) -> bool:
        return sha256_of(self._folder / name) in self._record.sha256.get(name, ())

    def write(self, name: str, content: bytes) -> None:
        """The record comes first and keeps the old content too, so a kill leaves it true."""
        digests = [sha256_of(self._folder / name), hashlib.sha256(content).hexdigest()]
        self._record.sha256[name] = [digest for digest in digests if digest]
        with atomic_file(self._folder / FILE_NAME) as file:
            file.write(self._record.model_dump_json(indent=2).encode() + b"\n")
        with atomic_file(self._folder / name) as file:
            file.write(content)
