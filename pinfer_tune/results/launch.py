"""A command line with its environment. No shell ever runs it."""

import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

from pinfer_tune.results.templates import REFERENCE
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.passwords import masked_command
from pinfer_tune.system.quoting import shell_line


def _shell_word(argument: str) -> str:
    """A reference becomes "${NAME:?}", at which a shell stops if the variable is not set."""
    parts = REFERENCE.split(argument)  # literal text and variables, in turn
    quoted = (
        f'"${{{part}:?}}"' if at % 2 else shell_line([part])
        for at, part in enumerate(parts)
        if part
    )
    return "".join(quoted) or "''"


@dataclass(frozen=True)
class Launch:
    """In one that is shown or stored, {env:NAME} stands for the value of that variable."""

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

    @property
    def variables(self) -> list[str]:
        """Those that it refers to."""
        names = (name for argument in self.arguments for name in REFERENCE.findall(argument))
        return list(dict.fromkeys(names))

    def __str__(self) -> str:
        return " ".join(map(_shell_word, self.arguments))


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
        raise InputError(f"there is no program {masked_command(name)}{where}")
    return os.fspath(Path(found).absolute())
