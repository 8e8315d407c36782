"""The layout of the hub's cache, read without the hub's client, which is slow to import."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from pinfer_tune.plugins.huggingface.names import is_commit

from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError

_VARIABLES = (
    ("HF_HUB_CACHE", ""),
    ("HUGGINGFACE_HUB_CACHE", ""),
    ("HF_HOME", "hub"),
    ("XDG_CACHE_HOME", "huggingface/hub"),
)


def cache_root() -> Path:
    if constants := sys.modules.get("huggingface_hub.constants"):  # a program may have changed it
        return Path(constants.HF_HUB_CACHE).absolute()
    found = (f"{os.environ[name]}/{rest}" for name, rest in _VARIABLES if os.environ.get(name))
    folder = os.path.expandvars(next(found, "~/.cache/huggingface/hub"))
    return Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111 (Path's raises for ~nobody)


def folder_name(repository: str) -> str:
    return f"models--{repository.replace('/', '--')}"


def repository_folder(repository: str) -> Path:
    return cache_root() / folder_name(repository)


def snapshot_of(folder: Path, revision: str | None) -> Path | None:
    """Where a repository's folder has the files of a revision, or would have them."""
    if revision and is_commit(revision):
        return folder / "snapshots" / revision
    with suppress(OSError, ValueError):
        if is_commit(commit := (folder / "refs" / (revision or "main")).read_text().strip()):
            return folder / "snapshots" / commit
    return None


def note_main(repository: str, commit: str) -> None:
    """Lets other programs find a download. An earlier note stays, since models may rest on it."""
    if not snapshot_of(folder := repository_folder(repository), None):
        with suppress(InputError), atomic_file(folder / "refs" / "main") as file:
            file.write(commit.encode())
