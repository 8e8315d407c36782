"""Finds the models that Ollama has downloaded. Its folders are only ever read."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.plugins.gguf.paths import entries_called
from pinfer_tune.plugins.gguf.tags import DEFAULT_TAG

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, user_path

SERVICE_FOLDER = Path("/usr/share/ollama/.ollama/models")  # where Linux's installer has them
REGISTRY = "registry.ollama.ai"
HUB_HOSTS = ("hf.co", "huggingface.co")
_WORD = r"\w[\w.-]*"
_NAME = re.compile(
    rf"(https?://)?(((?P<host>\w[\w.:-]*)/)?(?P<owner>[\w-]+)/)?(?P<model>{_WORD})(:(?P<tag>{_WORD}))?",
    re.ASCII,
)
_LAYER = "application/vnd.ollama.image."


@dataclass(frozen=True)
class OllamaName:
    host: str
    owner: str
    model: str
    tag: str | None


def parse_ollama_name(model: str) -> OllamaName | None:
    if not (found := _NAME.fullmatch(model)):
        return None
    host = REGISTRY if found["host"] in (None, "ollama.com") else found["host"]
    return OllamaName(host, found["owner"] or "library", found["model"], found["tag"])


def folders() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'")
    usual = [user_path("~/.ollama/models"), SERVICE_FOLDER]
    return [user_path(chosen).absolute(), *usual] if chosen else usual


def unreadable_folders() -> list[Path]:
    found = []
    for folder in folders():
        with suppress(OSError):
            try:
                os.scandir(folder / "manifests").close()
            except PermissionError:
                found.append(folder)
    return found


def manifests(name: OllamaName) -> dict[str, Path]:
    """Of each tag that the model has here, in lower case, since Ollama ignores the case."""
    places = [folder / "manifests" for folder in folders()]
    for word in (name.host, name.owner, name.model):
        places = [entry for place in places for entry in entries_called(place, word)]
    found: dict[str, Path] = {}
    for place in places:
        with suppress(OSError):
            found = {path.name.lower(): path for path in sorted(place.iterdir())} | found
    return found


def blob_with(sha256: str) -> Path | None:
    blobs = (folder / "blobs" / f"sha256-{sha256}" for folder in folders())
    return next(filter(os.path.isfile, blobs), None)


def find(name: OllamaName) -> Path | None:
    """The model's GGUF, or None if Ollama has no such tag."""
    tag = name.tag or DEFAULT_TAG
    if not (manifest := manifests(name).get(tag.lower())):
        return None
    called, layers = f"Ollama's {name.model}:{tag}", read_json(manifest).get("layers") or []
    if not isinstance(layers, list) or not all(isinstance(layer, dict) for layer in layers):
        raise InputError(f"{manifest} is damaged: its layers are not a list of objects")

    def digests(kind: str) -> list[str]:
        return [str(one.get("digest")) for one in layers if one.get("mediaType") == _LAYER + kind]

    if digests("adapter"):
        raise InputError(f"{called} adds a LoRA adapter to its weights, which is not supported")
    if len(found := digests("model")) != 1:
        held = f"{len(found)} GGUF files" if found else "no GGUF file"
        raise InputError(f"{called} has {held}, and only a model in one can be read")
    if not (digest := re.fullmatch("sha256[:-]([0-9a-fA-F]{64})", found[0])):
        raise InputError(f"{manifest} is damaged: {found[0]!r} is not a digest")
    if not (blob := blob_with(digest[1])):
        raise InputError(f"the file of {called} is missing; run `ollama pull` for it again")
    return blob
