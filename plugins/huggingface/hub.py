"""One commit of a checkpoint on the hub, and what is known about the files that it has."""

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from pinfer_tune.plugins.huggingface import transfer
from pinfer_tune.plugins.huggingface.cache import repository_folder, snapshot_of
from pinfer_tune.plugins.huggingface.client import cause_of, client, refusal
from pinfer_tune.plugins.huggingface.listing import WEIGHT_ENDINGS, Listing, listing_at
from pinfer_tune.plugins.huggingface.names import HubName, parse_name

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json
from pinfer_tune.system.memo import remembered


class NotOnHubError(InputError):
    """The hub answered that there is no such file."""


def checkpoint_name(model: str) -> HubName | None:
    name = parse_name(model)
    return None if not name or name.tag else name


def _download(name: HubName, file: str, *, is_first: bool = False) -> Path:
    hub = client()
    try:
        return Path(hub.hf_hub_download(name.repository, file, revision=name.revision))
    except (hub.errors.GatedRepoError, hub.errors.RevisionNotFoundError) as error:
        raise refusal(error, name.repository, name.revision) from error
    except Exception as error:  # the hub's own, its HTTP client's, or the disk's
        cause = cause_of(error)
        kind = NotOnHubError if cause == "HTTP 404" else InputError
        if is_first:
            raise kind(
                f"the model {str(name)!r} is not a folder, and Hugging Face did not supply it "
                f"({cause}); check the name and the connection"
            ) from error
        raise kind(f"cannot download {file} of {name.repository}: {cause}") from error


def downloaded_folder(name: HubName) -> Path | None:
    """The revision in the hub's cache, if its config.json is there."""
    folder = snapshot_of(repository_folder(name.repository), name.revision)
    with suppress(OSError):
        if folder and (folder / "config.json").is_file():
            return folder
    return None


def start_download(name: HubName) -> Path:
    """Fetches the config alone, and returns the folder that it lands in."""
    try:
        return _download(name, "config.json", is_first=True).parent
    except NotOnHubError:
        with suppress(InputError):  # an adapter is then refused as such
            return _download(name, "adapter_config.json", is_first=True).parent
        raise


class Commit:
    """All of a model's files come from one commit, whose list of files never changes."""

    def __init__(self, model: str, folder: Path) -> None:
        self._model, self._revision, self._repository = model, folder.name, folder.parent.parent

    def download(self, name: str) -> Path:
        listing = self.listing if name.endswith(WEIGHT_ENDINGS) else None
        if listing and name in listing.files:
            transfer.download(listing, [name])
            return listing.snapshot / name
        return _download(HubName(self._model, self._revision), name)

    @cached_property
    def listing(self) -> Listing | None:
        """With sizes and digests, which a download needs to resume. A mirror may not give it."""
        with suppress(InputError):
            return replace(listing_at(self._model, self._revision), repository=self._model)
        return None

    def has(self, name: str) -> bool | None:
        """None where the hub cannot be asked, and no earlier answer was kept."""
        if (self._repository / ".no_exist" / self._revision / name).exists():
            return False  # the hub's client leaves this mark when a file was asked for in vain
        return None if self._names is None else name in self._names

    @cached_property
    def _names(self) -> list[str] | None:
        def ask() -> str:
            return "\n".join(client().list_repo_files(self._model, revision=self._revision))

        with suppress(InputError, KeyError):  # the list that `hf download` keeps
            return list(read_json(self._repository / "trees" / f"{self._revision}.json")["files"])
        try:
            return remembered(("hub files", self._model, self._revision), ask).splitlines()
        except Exception:  # the hub's own, or its HTTP client's
            return None
