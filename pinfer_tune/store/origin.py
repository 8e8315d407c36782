"""Finds the model that a store was packed from, without downloading any weights."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pinfer_tune.hooks import registry
from pinfer_tune.model.checkpoint import (
    Description,
    Reader,
    StreamingReader,
    Weights,
)
from pinfer_tune.store.layout import Packing
from pinfer_tune.store.store import MANIFEST, SCHEMA_VERSION, Manifest, name_parts
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_json


@dataclass(frozen=True)
class Origin:
    description: Description
    weights: Weights

    @property
    def is_streamed(self) -> bool:
        return hasattr(self.weights, "download_bytes")

    def manifest(self, packing: Packing) -> Manifest:
        return Manifest(
            SCHEMA_VERSION, self.description.name, self.weights.identity, packing.quant,
            packing.record, packing.model, self.description.text, packing.tensors, packing.order,
            packing.own_quants,
        )  # fmt: skip


def _is_on_this_machine(reader: Reader, model: str) -> bool:
    """Made-up weights need no files, and a reader that cannot list its own has to be tried."""
    local_files = getattr(reader, "local_files", None)
    return reader.name == "synthetic" or local_files is None or bool(local_files(model))


def origin_at(model: str, identity: str, scratch_folder: Path | None = None) -> Origin:
    """Raises an InputError that says why the model cannot supply these weights.

    With a `scratch_folder`, weights on the hub will do too. They are fetched as they are read.
    """
    reader, weights = registry.reader(model), None
    if _is_on_this_machine(reader, model):
        weights = reader.weights(description := reader.describe(model))
    elif scratch_folder and isinstance(reader, StreamingReader) and reader.is_on_hub(model):
        weights = reader.streamed(description := reader.describe(model), scratch_folder)
    if weights is None:
        raise InputError(f"its model, {model}, is not on this machine")
    if weights.identity != identity:
        raise InputError(f"its model, {model}, now has other weights or settings")
    return Origin(description, weights)


def find_origin(folder: Path, model: str | None = None, *, may_fetch: bool = False) -> Origin:
    """Tries `model`, and then the one that the store names, even in a damaged manifest."""
    models = [model] if model else []
    with suppress(InputError):
        if isinstance(named := read_json(folder / MANIFEST).get("model"), str):
            models.append(named)
    errors = []
    for one in dict.fromkeys(models):
        try:
            return origin_at(
                one, name_parts(folder)["weights"], folder.parent if may_fetch else None
            )
        except InputError as error:
            errors.append(error)
    raise errors[0] if errors else InputError("it no longer says which model it was packed from")
