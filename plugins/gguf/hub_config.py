"""The config beside a GGUF on the hub. It can change what the file computes.

Other programs download only the weights, so a pinned name fetches the config wherever those lie.
"""

from pathlib import Path

from pinfer_tune.plugins.gguf.paths import config_path, config_places
from pinfer_tune.plugins.huggingface.cache import repository_folder
from pinfer_tune.plugins.huggingface.listing import Listing, fetch_listing, known_listing
from pinfer_tune.plugins.huggingface.names import HubName
from pinfer_tune.plugins.huggingface.transfer import download

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.memo import recall, remember
from pinfer_tune.system.progress import Reporter


def listed_config(listing: Listing, model_path: str) -> list[str]:
    """Its path in the repository, if there is one."""
    beside = (one.as_posix() for one in config_places(Path(model_path)))
    return [one for one in beside if one in listing.files][:1]


def config_for(pinned: HubName | None, copy: Path) -> Path:
    """Where the config of a GGUF on this machine is, if it has one."""
    if (beside := config_path(copy)).is_file() or not pinned:
        return beside
    snapshot = repository_folder(pinned.repository) / "snapshots" / str(pinned.revision)
    return config_path(snapshot / str(pinned.tag))


def fetch_config(pinned: HubName, copy: Path, reporter: Reporter) -> None:
    """Once the hub has answered, it is not asked again."""
    assert pinned.revision
    assert pinned.tag
    lacks_one = "no config on the hub", str(pinned)
    if config_for(pinned, copy).is_file() or recall(lacks_one):
        return
    try:
        listing = known_listing(pinned.repository, pinned.revision) or fetch_listing(pinned)
        if config := listed_config(listing, pinned.tag):
            download(listing, config)
        else:
            remember(lacks_one, "yes")
    except InputError as error:
        reporter.note(f"Warning: going without any config.json that the file has there: {error}.")
