"""The files that belong to a GGUF, by their names alone."""

import re
from pathlib import Path

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


def part_paths(path: Path) -> list[Path]:
    """All the parts of a split model, given any one. Any other name stands for itself."""
    if not (named := _PART.fullmatch(path.name)) or not int(named[2]):
        return [path]
    numbers = range(1, int(named[2]) + 1)
    return [path.with_name(f"{named[1]}-{number:05}-of-{named[2]}.gguf") for number in numbers]


def config_path(path: Path) -> Path:
    return path.parent / "config.json"
