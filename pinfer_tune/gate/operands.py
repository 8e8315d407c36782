"""Reads the arguments that name a side: a revision, a command, a tuned config or saved runs."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from pinfer_tune.gate.configs import Config
from pinfer_tune.gate.saved_formats import SavedRun, parse_saved_run
from pinfer_tune.results.tuned import FILE_NAME, find_any_tuned
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json_value, user_path
from pinfer_tune.system.passwords import masked_command


@dataclass(frozen=True)
class Revision:
    ref: str


@dataclass(frozen=True)
class Command:
    line: str


Operand = Revision | Command | Config | list[SavedRun]
KINDS = {
    Revision: "a git revision",
    Command: "a command",
    Config: "a tuned config",
    list: "a saved result",
}


def _prefix(text: str) -> str | None:
    return text[:3].lower() if text[:4].lower() in ("git:", "cmd:") else None


def describe(texts: Sequence[str]) -> str:
    """A side as the user typed it, with any secrets in a command masked."""
    return " ".join(
        text[:4] + masked_command(text[4:]) if _prefix(text) == "cmd" else text for text in texts
    )


def split_sides(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Finds the two sides, even after a shell has expanded `before/*.json after/*.json`."""
    if len(arguments) == 2:
        return [arguments[0]], [arguments[1]]
    if not any(map(_prefix, arguments)):
        by_folder = groupby(arguments, lambda text: Path(text).parent)
        by_name = groupby(arguments, lambda text: re.sub(r"\d+(\D*)$", r"\1", text))
        for grouping in (by_folder, by_name):
            if len(groups := [list(group) for _, group in grouping]) == 2:
                return groups[0], groups[1]
    raise InputError(
        f"these {len(arguments)} operands do not fall into a baseline and a candidate; put "
        "quotes around a command or a pattern, such as 'before-*.json'"
    )


def _exists(text: str) -> bool:
    return bool(text) and os.path.exists(user_path(text))  # noqa: PTH110 (Path's raises for long names)


def _expand_paths(text: str) -> list[Path]:
    """The paths for a name, a glob pattern, or a comma-separated list of those."""
    if _exists(text):
        return [user_path(text)]
    if matches := glob.glob(str(user_path(text)), recursive=True) if text else []:  # noqa: PTH207
        return sorted(map(Path, matches))
    parts = [part.strip() for part in text.split(",")]
    if len(parts) > 1 and any(map(_exists, parts)):
        return [path for part in parts if part for path in _expand_paths(part)]
    if "*" in text:
        raise InputError(f"no file matches {masked_command(text)!r}")
    raise InputError(
        f"{masked_command(text)!r} is no file or folder; write a revision as git:REF, "
        "and a command as cmd:LINE"
    )


def _result_files(folder: Path) -> list[Path]:
    def matching(pattern: str) -> list[Path]:
        return sorted(path for path in folder.glob(pattern) if path.is_file())

    # pytest's --benchmark-storage saves into a folder for the interpreter, as 0001_name.json.
    found = matching("[!.]*.[jJ][sS][oO][nN]") or matching("*-*bit/[0-9]*_*.json")
    if not found:
        raise InputError(f"{folder} holds no {FILE_NAME}, and no results in .json files")
    return found


def _read_json(path: Path) -> object:
    try:
        return read_json_value(path)
    except InputError as error:
        if "Extra data" not in str(error):
            raise
        raise InputError(
            f"{error}; save each run in a file of its own, and for llama-bench use -o json"
        ) from error


def _read_config(path: Path) -> Config:
    if not (found := find_any_tuned(str(path))):
        raise InputError(f"{path} is no {FILE_NAME}, and no folder that holds one")
    return Config(str(path), found[0])


def _read(path: Path) -> list[Config | SavedRun]:
    if _exists(str(path / FILE_NAME)):
        return [_read_config(path)]
    if path.is_dir():
        return [one for file in _result_files(path) for one in _read(file)]
    content = _read_json(path)
    if isinstance(content, dict) and {"speedup", "search"} & content.keys():
        return [_read_config(path)]
    return [parse_saved_run(content, path)]


def parse_operand(texts: Sequence[str]) -> Operand:
    """Only saved results can have more than one file on a side."""
    if not texts:
        raise InputError("a side needs at least one file")
    if prefix := next(filter(None, map(_prefix, texts)), None):
        if len(texts) > 1:
            raise InputError(f"a {prefix}: operand must be the only one on its side")
        if not (rest := texts[0][4:]).strip():
            raise InputError(f"{texts[0]!r} has nothing after its colon")
        return Revision(rest.strip()) if prefix == "git" else Command(rest)
    found = [one for text in texts for path in _expand_paths(text) for one in _read(path)]
    if config := next((one for one in found if isinstance(one, Config)), None):
        if len(found) > 1:
            raise InputError(f"{config.path} is a tuned config, so it must be alone on its side")
        return config
    return [one for one in found if isinstance(one, SavedRun)]
