"""From a name as people type it to one GGUF: a path, or a file in a commit on the hub."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from pinfer_tune.plugins.gguf import downloaded, ollama
from pinfer_tune.plugins.gguf.hub_config import fetch_config, listed_config
from pinfer_tune.plugins.gguf.ollama import OllamaName, parse_ollama_name
from pinfer_tune.plugins.gguf.tags import DEFAULT_TAG, choose, models, parts_of, tags
from pinfer_tune.plugins.huggingface.client import UnreachableError
from pinfer_tune.plugins.huggingface.listing import (
    Listing,
    ask_listing,
    known_commits,
    known_listing,
)
from pinfer_tune.plugins.huggingface.names import HubName, is_link, parse_name
from pinfer_tune.plugins.huggingface.transfer import missing_bytes

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import format_size

Found = HubName | Path


def _is_gguf_only(listing: Listing) -> bool:
    return bool(models(listing.files)) and not listing.has_checkpoint


def _in_listing(name: HubName, listing: Listing) -> Found | None:
    if not (path := choose(name.repository, name.tag, listing.files)):
        return None
    pinned = HubName(listing.repository, listing.commit, path)
    if any(path in snapshot.whole_files() for snapshot in downloaded.snapshots(pinned)):
        return pinned
    if listed_config(listing, path) and downloaded.local_copy(pinned):  # a path would lose it
        return pinned
    # An older llama.cpp's file does not say which revision it is of.
    return (None if name.revision else downloaded.other_copy(listing, path)) or pinned


def _in_snapshot(
    name: HubName, snapshot: downloaded.Snapshot, *, by_word: bool = True
) -> HubName | None:
    path = choose(name.repository, name.tag, snapshot.whole_files(), by_word=by_word)
    return HubName(snapshot.repository, snapshot.commit, path) if path else None


def _ollama_names(model: str, name: HubName) -> list[OllamaName]:
    owner, repository = name.repository.split("/")
    hosts = ollama.HUB_HOSTS if is_link(model) else (*ollama.HUB_HOSTS, ollama.REGISTRY)
    return [OllamaName(host, owner, repository, name.tag) for host in hosts]


def _known_listings(name: HubName) -> list[Listing]:
    commits = [snapshot.commit for snapshot in downloaded.snapshots(name)] + known_commits(name)
    found = (known_listing(name.repository, commit) for commit in dict.fromkeys(commits))
    return list(filter(None, found))


def _already_here(model: str, name: HubName) -> Iterator[Found | None]:
    """What each place on this machine has for the name, without the network."""
    # A commit's whole list comes first, since a file that is not here may fit the tag better.
    listings = _known_listings(name)
    for snapshot in downloaded.snapshots(name):
        if snapshot.commit not in {listing.commit for listing in listings}:
            yield _in_snapshot(name, snapshot, by_word=False)
    for listing in listings:
        found = _in_listing(name, listing)
        if isinstance(found, Path) or (found and downloaded.local_copy(found)):
            yield found
    if name.revision:
        return
    manifests = downloaded.flat_manifests(name.repository)
    if tagged := manifests.get((name.tag or DEFAULT_TAG).lower()):
        yield tagged[1]
    files = dict(manifests.values())
    if not listings and (path := choose(name.repository, name.tag, files, by_word=False)):
        yield files[path]
    yield from map(ollama.find, _ollama_names(model, name))


def _without_the_hub(name: HubName) -> Iterator[Found | None]:
    """What fits the name, but may not be what the hub would now give for it."""
    for snapshot in downloaded.snapshots(name):
        yield _in_snapshot(name, snapshot)
    if name.revision:
        return
    for snapshot in downloaded.all_snapshots(name.repository):
        yield _in_snapshot(name, snapshot)
    files = downloaded.flat_models(name.repository)
    if path := choose(name.repository, name.tag, files):
        yield files[path]


def _tags_here(model: str, name: HubName) -> list[str]:
    files = [p for one in downloaded.all_snapshots(name.repository) for p in one.whole_files()]
    pulled = [tag for one in _ollama_names(model, name) for tag in ollama.manifests(one)]
    return list(dict.fromkeys(tags([*files, *downloaded.flat_models(name.repository)]) + pulled))


def _may_be_checkpoint(name: HubName) -> bool:
    """For a name without a tag, going by what is on this machine."""
    if listings := _known_listings(name):
        return not _is_gguf_only(listings[0])
    return any(
        (one.folder / "config.json").is_file() and not one.whole_files()
        for one in downloaded.snapshots(name)
    )


def _from_hub(model: str, name: HubName, reporter: Reporter) -> Found | None:
    may_be_checkpoint = not name.tag and _may_be_checkpoint(name)
    if may_be_checkpoint and _known_listings(name):
        return None
    if not may_be_checkpoint and (found := next(filter(None, _already_here(model, name)), None)):
        return found
    try:
        listing = ask_listing(name)
    except InputError as error:
        is_offline = isinstance(error, UnreachableError) and not may_be_checkpoint
        if is_offline and (found := next(filter(None, _without_the_hub(name)), None)):
            reporter.note(f"Warning: {error}. Going by the files on this machine.")
            return found
        if not name.tag and (may_be_checkpoint or not _tags_here(model, name)):
            return None  # the reader of checkpoints tries, and says what is wrong
        if not (here := ", ".join(_tags_here(model, name))):
            raise
        raise InputError(f"{error}. Its tags on this machine: {here}") from None
    if not name.tag and not _is_gguf_only(listing):
        return None
    if found := _in_listing(name, listing):
        return found
    repository = replace(name, tag=None)
    if not (existing := tags(listing.files)):
        raise InputError(f"{repository} has no GGUF model; for a checkpoint, leave the tag out")
    raise InputError(f"{repository} has no tag {name.tag!r}; it has {', '.join(existing)}")


def _from_ollama(model: str, name: OllamaName) -> Path | None:
    if found := ollama.find(name):
        return found
    if existing := ollama.manifests(name):
        wanted = name.tag or DEFAULT_TAG
        raise InputError(
            f"Ollama has no tag {wanted!r} of {name.model} here; it has {', '.join(existing)}"
        )
    if not name.tag:
        return None
    closed = "".join(f"; {folder} cannot be read by you" for folder in ollama.unreadable_folders())
    raise InputError(
        f"{model} is not a file, and Ollama has not downloaded it; run `ollama pull {model}`, "
        f"or set OLLAMA_MODELS to the folder that has it{closed}"
    )


def _find(model: str, reporter: Reporter) -> Found | None:
    name = parse_name(model)
    if model.lower().endswith(".gguf") and not (name and (name.tag or is_link(model))):
        return None  # a file that is missing
    if name and "/" in name.repository:
        return _from_hub(model, name, reporter)
    pulled = parse_ollama_name(model)
    return _from_ollama(model, pulled) if pulled else None


def _in_words(found: Found) -> str:
    if isinstance(found, Path):
        return str(found)
    assert found.revision
    assert found.tag
    text = f"{found.tag} of {found.repository}, at commit {found.revision[:7]}"
    listing = known_listing(found.repository, found.revision)
    if listing and not downloaded.local_copy(found):
        parts = [part for part in parts_of(found.tag) if part in listing.files]
        return f"{text}, with {format_size(missing_bytes(listing, parts))} to download"
    return text


def resolve(model: str, reporter: Reporter) -> str | None:
    """A path or a pinned name, and a note that says which. None if `model` names no GGUF."""
    if os.path.lexists(user_path(model)):
        return None
    found: Found | None = downloaded.pinned_name(model)
    if not (isinstance(found, HubName) and downloaded.local_copy(found)):
        if not (found := _find(model, reporter)):
            return None
        reporter.note(f"Using {_in_words(found)}.")
    if isinstance(found, HubName) and (copy := downloaded.local_copy(found)):
        fetch_config(found, copy, reporter)
    return str(found)
