"""A command line with its environment. No shell ever runs it."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from pinfer_tune.errors import InputError
from pinfer_tune.quoting import shell_line


@dataclass(frozen=True)
class Launch:
    command: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        variables = [f"{name}={value}" for name, value in self.environment.items()]
        if not variables:
            return [*self.command]
        # env would take such a program for one more variable, and run its first argument.
        through = ["nice", "-n", "0"] if "=" in self.command[0] else []
        return ["env", *variables, *through, *self.command]

    def __str__(self) -> str:
        return shell_line(self.arguments)


def find_program(name: str, folder: Path | None) -> str:
    """In the folder or its bin, where the user named one. Otherwise on PATH."""
    if "/" in name:
        found, where = shutil.which(name), ""
    elif folder:
        places = (folder.parent,) if folder.is_file() else (folder, folder / "bin")
        found = next(
            filter(None, (shutil.which(place.absolute() / name) for place in places)), None
        )
        where = f" in {folder}"
    else:
        found, where = shutil.which(name), " on PATH; name its folder with --runtime-path"
    if not found:
        raise InputError(f"there is no program {name}{where}")
    return os.fspath(Path(found).absolute())
