"""One commit of a model on the hub, and what is known about the files that it has.

The hub's client is slow to import, so it is imported only where the network is needed.
"""

import logging
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json
from pinfer_tune.system.memo import remembered


class NotOnHubError(InputError):
    """The hub answered that there is no such file."""


def _cause(error: BaseException) -> str:
    if status := getattr(getattr(error, "response", None), "status_code", None):
        return f"HTTP {status}"
    if error.__cause__:
        return _cause(error.__cause__)
    return str(getattr(error, "strerror", None) or error).partition("\n")[0] or type(error).__name__


def _client() -> Any:
    import huggingface_hub.utils  # it sets its own level of logging, so it comes first

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # it would log every retry
    return huggingface_hub


def _download(model: str, name: str, revision: str | None) -> Path:
    from huggingface_hub.errors import GatedRepoError

    try:
        return Path(_client().hf_hub_download(model, name, revision=revision))
    except GatedRepoError as error:
        raise InputError(
            f"{model} is gated; accept its terms on Hugging Face, then run `hf auth login`"
        ) from error
    except Exception as error:  # the hub's own, its HTTP client's, or the disk's
        cause = _cause(error)
        kind = NotOnHubError if cause == "HTTP 404" else InputError
        if revision is None:
            raise kind(
                f"the model {model!r} is not a folder, and Hugging Face did not supply it "
                f"({cause}); check the name and the connection"
            ) from error
        raise kind(f"cannot download {name} of {model}: {cause}") from error


def downloaded_folder(model: str) -> Path | None:
    """The main branch in the hub's cache, if its config.json is there."""
    from huggingface_hub.constants import HF_HUB_CACHE

    repository = Path(HF_HUB_CACHE, f"models--{model.replace('/', '--')}")
    with suppress(OSError):
        folder = repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
        if (folder / "config.json").is_file():
            return folder
    return None


def start_download(model: str) -> Path:
    """Fetches the config alone, and returns the folder that it lands in."""
    try:
        return _download(model, "config.json", None).parent
    except NotOnHubError:
        with suppress(InputError):  # an adapter is then refused as such
            return _download(model, "adapter_config.json", None).parent
        raise


class Commit:
    """All of a model's files come from one commit, whose list of files never changes."""

    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._revision, self._repository = model, folder.name, folder.parent.parent

    def download(self, name: str) -> Path:
        return _download(self._model, name, self._revision)

    def has(self, name: str) -> bool | None:
        """None where the hub cannot be asked, and no earlier answer was kept."""
        if (self._repository / ".no_exist" / self._revision / name).exists():
            return False  # the hub's client leaves this mark when a file was asked for in vain
        return None if self._names is None else name in self._names

    @cached_property
    def _names(self) -> list[str] | None:
        def ask() -> str:
            return "\n".join(_client().list_repo_files(self._model, revision=self._revision))

        with suppress(InputError, KeyError):  # the list that `hf download` keeps
            return list(read_json(self._repository / "trees" / f"{self._revision}.json")["files"])
        try:
            return remembered(("hub files", self._model, self._revision), ask).splitlines()
        except Exception:  # the hub's own, or its HTTP client's
            return None
