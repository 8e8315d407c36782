"""Finds a repository's GGUF files in the caches of the hub's client and of llama.cpp.

llama.cpp now shares the hub's cache, or lays LLAMA_CACHE out in the same way. Its older builds put
every file into one folder, as OWNER_REPOSITORY_PATH, beside a manifest for each tag.
"""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from pinfer_tune.plugins.gguf import ollama
from pinfer_tune.plugins.gguf.paths import entries_called, is_whole
from pinfer_tune.plugins.gguf.tags import parts_of
from pinfer_tune.plugins.huggingface.cache import cache_root, folder_name, snapshot_of
from pinfer_tune.plugins.huggingface.listing import Listing, known_listing
from pinfer_tune.plugins.huggingface.names import HubName, is_commit, parse_name

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, user_path


@dataclass(frozen=True)
class Snapshot:
    """A commit's folder, with as many of its files as were downloaded."""

    folder: Path

    @property
    def repository(self) -> str:
        return self.folder.parent.parent.name.removeprefix("models--").replace("--", "/")

    @property
    def commit(self) -> str:
        return self.folder.name

    def whole_files(self) -> list[str]:
        """The GGUF files of which no part is missing."""
        found = filter(is_whole, self.folder.rglob("*.[gG][gG][uU][fF]"))
        return [path.relative_to(self.folder).as_posix() for path in found]


def _llama_cache() -> list[Path]:
    chosen = os.environ.get("LLAMA_CACHE")
    return [user_path(chosen).absolute()] if chosen else []


def _repository_folders(repository: str) -> list[Path]:
    roots = [cache_root(), *_llama_cache()]
    return [folder for root in roots for folder in entries_called(root, folder_name(repository))]


def snapshots(name: HubName) -> list[Snapshot]:
    """Those that the caches have for the name's revision."""
    found = (snapshot_of(folder, name.revision) for folder in _repository_folders(name.repository))
    return [Snapshot(folder) for folder in found if folder]


def all_snapshots(repository: str) -> list[Snapshot]:
    """Of any revision, the one that was last added to first."""
    found = [path for one in _repository_folders(repository) for path in one.glob("snapshots/*")]
    found.sort(key=lambda folder: folder.lstat().st_mtime_ns, reverse=True)
    return [Snapshot(folder) for folder in found if is_commit(folder.name)]


def _flat_folders() -> list[Path]:
    return [*_llama_cache(), platformdirs.user_cache_path("llama.cpp")]


def _flat_files(start: str) -> dict[str, Path]:
    """Those whose names start so in any letter case, by the rest of their names."""
    found: dict[str, Path] = {}
    for folder in _flat_folders():
        with suppress(OSError):
            for path in sorted(folder.iterdir()):
                if path.name.lower().startswith(start.lower()):
                    found.setdefault(path.name[len(start) :], path)
    return found


def flat_models(repository: str) -> dict[str, Path]:
    """By their names, less those of any REPOSITORY_MORE that has a manifest here."""
    found = _flat_files(f"{repository.replace('/', '_')}_")
    manifests = _flat_files(f"manifest={repository.replace('/', '=')}_")
    others = tuple(f"{ending.partition('=')[0]}_" for ending in manifests)
    return {
        name: path for name, path in found.items() if is_whole(path) and not name.startswith(others)
    }


def flat_manifests(repository: str) -> dict[str, tuple[str, Path]]:
    """For each tag in lower case: its file's path in the repository, and on this machine."""
    files, found = flat_models(repository), {}
    for ending, manifest in _flat_files(f"manifest={repository.replace('/', '=')}=").items():
        with suppress(InputError, KeyError, TypeError):
            path = str(read_json(manifest)["ggufFile"]["rfilename"])
            found[ending.removesuffix(".json").lower()] = path, files[path.replace("/", "_")]
    return found


def other_copy(listing: Listing, path: str) -> Path | None:
    """A listed model that Ollama has, by its digest, or an older llama.cpp, by names and sizes."""
    if not all(part in listing.files for part in parts_of(path)):
        return None
    listed = {part.replace("/", "_"): listing.files[part] for part in parts_of(path)}
    if len(listed) == 1 and (blob := ollama.blob_with(listing.files[path].blob)):
        return blob
    flat = flat_models(listing.repository)
    sizes = {name: flat[name].stat().st_size for name in listed if name in flat}
    if sizes == {name: file.size_bytes for name, file in listed.items()}:
        return flat[path.replace("/", "_")]
    return None


def pinned_name(model: str) -> HubName | None:
    """OWNER/REPOSITORY@COMMIT:PATH, which always means the same bytes. None for any other name."""
    name = parse_name(model)
    if not name or str(name) != model or os.path.lexists(user_path(model)):
        return None
    path = name.tag or ""
    is_inside = not {"", ".", ".."} & set(path.split("/"))
    is_gguf = path.lower().endswith(".gguf")
    return name if is_commit(name.revision) and is_gguf and is_inside else None


def local_copy(name: HubName) -> Path | None:
    """The first part of the model with this pinned name, if all of it is here."""
    assert name.revision
    assert name.tag
    for snapshot in snapshots(name):
        if is_whole(path := snapshot.folder / name.tag):
            return path
    listing = known_listing(name.repository, name.revision)
    if listing and len(parts_of(name.tag)) == 1 and name.tag in listing.files:
        return ollama.blob_with(listing.files[name.tag].blob)
    return None
