"""The GGUF models of a folder or a repository, which are usually one model's precisions."""

import os
from contextlib import suppress

from pinfer_tune.plugins.gguf.tags import models
from pinfer_tune.plugins.huggingface.listing import ask_listing, known_commits, known_listing
from pinfer_tune.plugins.huggingface.names import HubName, parse_name

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import user_path

_CHECKPOINT_FILES = ("*.safetensors", "pytorch_model*.bin")


def _in_folder(model: str) -> list[str]:
    """A large model's parts often have a folder of their own."""
    folder = user_path(model).absolute()
    if any(next(folder.glob(pattern), None) for pattern in _CHECKPOINT_FILES):
        return []
    paths = (path for depth in ("", "*/") for path in folder.glob(f"{depth}*.[gG][gG][uU][fF]"))
    return [str(folder / one) for one in models(str(path.relative_to(folder)) for path in paths)]


def _in_repository(name: HubName) -> list[str]:
    known = (known_listing(name.repository, commit) for commit in known_commits(name))
    listing = next(filter(None, known), None)
    if not (listing and listing.has_checkpoint):
        with suppress(InputError):  # resolving the name says what is wrong
            listing = ask_listing(name)
    if not listing or listing.has_checkpoint:
        return []
    return [str(HubName(listing.repository, listing.commit, one)) for one in models(listing.files)]


def collection(model: str) -> list[str]:
    """Their resolved names. Empty for a name of one model, or of a checkpoint."""
    if os.path.isdir(user_path(model)):  # noqa: PTH112 (Path's raises for long names)
        return _in_folder(model)
    name = None if os.path.lexists(user_path(model)) else parse_name(model)
    if not name or name.tag or "/" not in name.repository or model.lower().endswith(".gguf"):
        return []
    return _in_repository(name)
