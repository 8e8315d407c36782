"""A bundle: one folder with a tuned config and its weights, which can be moved anywhere."""

import re
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import BaseModel, ConfigDict

from pinfer_tune.store.store import MANIFEST
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version, read_json, validate

SCHEMA_VERSION: Literal[1] = 1
FILE_NAME = "bundle.json"


class Bundle(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    schema_version: Literal[1]
    model: str  # a GGUF or a packed store, from the bundle's folder


def bundled_model(folder: Path) -> Path | None:
    """None if the folder is no bundle."""
    if not (path := folder / FILE_NAME).is_file():
        return None
    check_version((content := read_json(path)).get("schema_version"), SCHEMA_VERSION, path)
    model = PurePosixPath(validate(Bundle, content, path).model)
    if model.is_absolute() or ".." in model.parts:
        raise InputError(f"{path} names a model outside its folder")
    found = folder.absolute() / model
    if not (found / MANIFEST if found.is_dir() else found).exists():
        raise InputError(f"the bundle {folder} lacks its weights, {model}; copy all of it again")
    return found


def home_of(config_folder: Path) -> Path:
    """A result that was set aside in a subfolder belongs to any bundle that holds it."""
    folder = config_folder.absolute()
    is_set_aside = re.fullmatch(r"(earlier|result)-\d+", folder.name)
    return folder.parent if is_set_aside and not (folder / FILE_NAME).is_file() else folder
