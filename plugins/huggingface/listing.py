"""The files of one commit on the hub. Each answer is remembered, since a commit never changes."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path

from pinfer_tune.plugins.huggingface.cache import repository_folder
from pinfer_tune.plugins.huggingface.client import client, refusal
from pinfer_tune.plugins.huggingface.names import HubName, is_commit, parse_name

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import recall, remember

WEIGHT_ENDINGS = (".safetensors", ".bin")


@dataclass(frozen=True)
class ListedFile:
    size_bytes: int
    blob: str  # its name in the cache: the SHA-256 of a large file, or else its id in git


@dataclass(frozen=True)
class Listing:
    repository: str  # as the hub spells it
    commit: str
    files: dict[str, ListedFile]  # by path

    @property
    def snapshot(self) -> Path:
        """Where its files go in the hub's cache."""
        return repository_folder(self.repository) / "snapshots" / self.commit

    @property
    def has_checkpoint(self) -> bool:
        """Many repositories of GGUF files have a config.json too, so that says nothing."""
        weights = (path for path in self.files if path.startswith(("model", "pytorch_model")))
        return any(path.endswith(WEIGHT_ENDINGS) for path in weights)


def _key(kind: str, repository: str, revision: str | None) -> object:
    return kind, repository.lower(), revision


def known_listing(repository: str, commit: str) -> Listing | None:
    if not (text := recall(_key("hub tree", repository, commit))):
        return None
    found = json.loads(text)
    files = {path: ListedFile(**file) for path, file in found["files"].items()}
    return Listing(found["repository"], commit, files)


def known_commits(name: HubName) -> list[str]:
    """Those that the hub has given for this revision, the latest first."""
    if name.revision and is_commit(name.revision):
        return [name.revision]
    return (recall(_key("hub commits", name.repository, name.revision)) or "").split()


def _is_usable(path: str, file: ListedFile) -> bool:
    """Both names become paths in the cache, so neither may lead out of it."""
    is_inside = not {"", ".", ".."} & set(path.split("/"))
    has_digest = re.fullmatch("[0-9a-f]{40}|[0-9a-f]{64}", str(file.blob))
    return is_inside and bool(has_digest) and isinstance(file.size_bytes, int)


def fetch_listing(name: HubName) -> Listing:
    """Without remembering it, which would change what later names stand for."""
    hub = client()
    try:
        timeout_s = hub.constants.HF_HUB_ETAG_TIMEOUT
        info = hub.model_info(name.repository, revision=name.revision, timeout=timeout_s)
        # That call can give sizes and digests too, but some mirrors leave them out of it.
        tree = list(hub.list_repo_tree(name.repository, revision=info.sha, recursive=True))
    except hub.errors.HFValidationError as error:
        raise InputError(f"{name.repository!r} cannot be the name of a repository") from error
    except Exception as error:  # the hub's own, or its HTTP client's
        raise refusal(error, name.repository, name.revision) from None
    if not is_commit(info.sha) or parse_name(str(info.id)) != HubName(info.id):
        raise InputError(f"the hub's answer for {name.repository} names no commit of a repository")
    listed = {
        one.path: ListedFile(one.size, one.lfs.sha256 if one.lfs else one.blob_id)
        for one in tree
        if isinstance(one, hub.hf_api.RepoFile)
    }
    files = {path: file for path, file in listed.items() if _is_usable(path, file)}
    return Listing(info.id, info.sha, files)


def ask_listing(name: HubName) -> Listing:
    listing = fetch_listing(name)
    for repository in {name.repository, listing.repository}:  # it may have been renamed
        remember(_key("hub tree", repository, listing.commit), json.dumps(asdict(listing)))
    commits = dict.fromkeys([listing.commit, *known_commits(name)])
    remember(_key("hub commits", name.repository, name.revision), " ".join(commits))
    return listing


def listing_at(repository: str, commit: str) -> Listing:
    return known_listing(repository, commit) or ask_listing(HubName(repository, commit))
