"""Which of a checkpoint's files hold its weights."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json, validate

_INDEX = ".index.json"
WEIGHT_FILES = (  # in the order in which transformers looks for them
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)


class _Index(BaseModel):
    weight_map: dict[str, str]


def _check_inside(names: list[str], named_by: Path) -> list[str]:
    if outside := [name for name in names if Path(name).name != name]:
        raise InputError(f"{named_by} names a file outside the checkpoint: {outside[0]}")
    return names


def first_files(folder: Path) -> list[str]:
    """The names that the weights, or their index, may have. A config.json can choose its own."""
    config = folder / "config.json"
    chosen = read_json(config).get("transformers_weights")
    return _check_inside([str(chosen)], config) if chosen else list(WEIGHT_FILES)


def is_index(name: str) -> bool:
    return name.endswith(_INDEX)


def shard_names(first: Path) -> list[str]:
    """The files that an index lists, or else the one file itself."""
    if not is_index(first.name):
        return [first.name]
    listed = validate(_Index, read_json(first), first).weight_map.values()
    return _check_inside(sorted(set(listed)), first)


def local_shards(folder: Path) -> list[Path]:
    """The files that hold the weights, or none unless all of them are in the folder."""
    with suppress(InputError, OSError):  # reading the model names what is wrong
        for first in (folder / name for name in first_files(folder)):
            if first.is_file():
                shards = [folder / name for name in shard_names(first)]
                return shards if all(shard.is_file() for shard in shards) else []
    return []
