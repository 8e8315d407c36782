"""The files that belong to a GGUF."""

import os
import re
from pathlib import Path

SHARED_CONFIG = "config.json"
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def part_paths(path: Path) -> list[Path]:
    """All the parts of a split model, given any one. Any other name stands for itself."""
    if not (named := _PART.fullmatch(path.name)) or not int(named[2]):
        return [path]
    numbers = range(1, int(named[2]) + 1)
    return [path.with_name(f"{named[1]}-{number:05}-of-{named[2]}.gguf") for number in numbers]


def own_config_path(path: Path) -> Path:
    """NAME.config.json for NAME.gguf, or for any part of it."""
    named = _PART.fullmatch(path.name)
    name = named[1] if named else re.sub(r"(?i)\.gguf$", "", path.name)
    return path.with_name(f"{name}.{SHARED_CONFIG}")


def config_places(path: Path) -> tuple[Path, Path]:
    """Of the file's own config, and of the one that its whole folder shares."""
    return own_config_path(path), path.with_name(SHARED_CONFIG)


def config_path(path: Path) -> Path:
    """The file's own config if it has one, or else the shared one."""
    own, shared = config_places(path)
    return own if os.path.isfile(own) else shared  # noqa: PTH113 (Path's raises for long names)


def is_whole(path: Path) -> bool:
    """Whether the file is here, with all of its parts."""
    return all(map(os.path.isfile, (path, *part_paths(path))))  # Path's raises for long names


def entries_called(folder: Path, name: str) -> list[Path]:
    """In any letter case, the exact spelling first. Empty if the folder cannot be read."""
    try:
        found = [path for path in folder.iterdir() if path.name.lower() == name.lower()]
    except OSError:
        return []
    return sorted(found, key=lambda path: (path.name != name, path.name))
