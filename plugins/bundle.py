"""The exporter `bundle`, and the reader that lets a bundle be tuned again."""

import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from pinfer_tune.model.checkpoint import Description, Weights
from pinfer_tune.model.weight_types import Floats
from pinfer_tune.plugin import Export, ExportJob, InputError, hookimpl
from pinfer_tune.results import bundle
from pinfer_tune.store.repair import open_store
from pinfer_tune.store.store import CHECKSUMS, MANIFEST, TOKENIZER, Store, is_packed_store
from pinfer_tune.system.file_state import FileState
from pinfer_tune.system.files import user_path
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.units import MIB, format_size

_PIECE_BYTES = 4 * MIB

Files = dict[str, tuple[int, Iterator[bytes]]]  # each one's size and content, by its name
Originals = dict[str, FileState]  # by the names of their copies


def _pieces(state: FileState) -> Iterator[bytes]:
    with Path(state.path).open("rb") as file:
        yield from iter(partial(file.read, _PIECE_BYTES), b"")
    state.check()


def _named(folder: str, states: Iterable[FileState]) -> Originals:
    return {f"{folder}{Path(one.path).name}": one for one in states}


def _copies(originals: Originals, out: Path) -> Files:
    """A file that already lies in its place is left alone."""
    return {
        name: (one.size_bytes, _pieces(one))
        for name, one in originals.items()
        if not _is_the_file(out / name, Path(one.path))
    }


def _is_the_file(place: Path, original: Path) -> bool:
    """A link to it will not do, since the bundle could not be moved."""
    return place.parent.resolve() / place.name == original.resolve()


def _model_files(store: Store, model: str) -> Originals:
    """The GGUF's parts from the first, and any config."""
    from pinfer_tune.plugins.gguf.paths import SHARED_CONFIG, own_config_path

    from pinfer_tune.deploy.source import local_files

    assert store.manifest.in_place
    parts = store.manifest.in_place.files
    found = _named("model/", parts)
    for path in local_files(model):
        if str(path) not in {part.path for part in parts}:
            is_shared = path.name == SHARED_CONFIG
            name = path.name if is_shared else own_config_path(Path(parts[0].path)).name
            found[f"model/{name}"] = FileState.of(path)
    return found


def _store_files(store: Store, folder: str, out: Path) -> Files:
    """The large ones are checked as they are read."""
    from pinfer_tune.deploy.source_loss import FILE_NAME

    small = store.overlay or store.folder
    paths = [small / name for name in (MANIFEST, CHECKSUMS, TOKENIZER, FILE_NAME)]
    files = _copies(_named(f"{folder}/", map(FileState.of, filter(Path.is_file, paths))), out)
    if not _is_the_file(out / folder, store.folder):
        for name, size in store.manifest.file_bytes.items():
            files[f"{folder}/{name}"] = size, map(bytes, store.file(name).pieces(size))
    return files


def _check_nothing_is_left_over(out: Path, model: str, names: Collection[str]) -> None:
    """Earlier weights would be a second copy, and an earlier config would change the model."""
    from pinfer_tune.plugins.gguf.paths import config_places

    others = list(config_places(out / model))
    with suppress(InputError):  # an earlier bundle that has lost its weights
        others += filter(None, [bundle.bundled_model(out)])
    for path in others:
        if path.exists() and path.relative_to(out).as_posix() not in (model, *names):
            raise InputError(
                f"{path} is not a part of this bundle; move it away, or give another --out"
            )


def _check_room(out: Path, needed: int) -> None:
    free = shutil.disk_usage(next(filter(Path.exists, (out, *out.parents)))).free
    if needed > free:
        raise InputError(
            f"not enough disk space in {out}: the bundle needs {format_size(needed)}, and "
            f"{format_size(free)} is free; give an --out on another disk"
        )


class BundleExporter:
    name = "bundle"

    def export(self, job: ExportJob) -> Export:
        from pinfer_tune.deploy.load import tuned_store
        from pinfer_tune.results.tuned import FILE_NAME

        tuned, store = job.tuned, tuned_store(job.tuned, job.store_dir, Reporter(enabled=True))
        originals = _model_files(store, tuned.model) if store.manifest.in_place else {}
        model = next(iter(originals), f"stores/{store.folder.name}")
        _check_nothing_is_left_over(job.out, model, originals)
        files = _copies(originals, job.out) if originals else _store_files(store, model, job.out)
        beside = [job.folder / name for name in (tuned.profile, tuned.calibration) if name]
        if missing := [path for path in beside if not path.is_file()]:
            raise InputError(f"{missing[0]} is missing; tune the model again")
        files |= _copies(_named("", map(FileState.of, beside)), job.out)
        _check_room(job.out, size := sum(size for size, _ in files.values()))

        key = tuned.store.model_copy(update={"folder": "stores"})
        tried = [one.model_copy(update={"model": Path(one.model).name}) for one in tuned.precisions]
        config = tuned.model_copy(update={"model": model, "store": key, "precisions": tried})
        index = bundle.Bundle(schema_version=bundle.SCHEMA_VERSION, model=model)
        # Files take their places from the last to the first, so these two come after the weights.
        written = {FILE_NAME: config, bundle.FILE_NAME: index}
        small = {
            name: f"{one.model_dump_json(indent=2)}\n".encode() for name, one in written.items()
        }
        return Export(
            files=small | {name: content for name, (_, content) in files.items()},
            command=["pinfer-tune", "serve", str(job.out)],
            carried=list(tuned.params.model_dump()),
            notes=[f"Copied {format_size(size)}. The folder needs no network wherever it goes."],
        )


@dataclass(frozen=True)
class _PackedWeights:
    identity: str

    def read(self, name: str, rows: range, cols: range) -> Floats:
        raise InputError("the bundle holds only packed weights, which cannot be packed again")


class BundleReader:
    """A bundle's name resolves to its GGUF, or to its packed store, which this reader takes."""

    name = "bundle"

    def resolve(self, model: str, reporter: Reporter) -> str | None:
        if not os.path.isdir(folder := user_path(model)):  # noqa: PTH112 (Path's raises for long names)
            return None
        found = folder.absolute() if is_packed_store(folder) else bundle.bundled_model(folder)
        return str(found) if found else None

    def accepts(self, model: str) -> bool:
        return is_packed_store(user_path(model))

    def local_files(self, model: str) -> list[Path]:
        """None of them is a source to compare the store with, or to repair it from."""
        return []

    def describe(self, model: str) -> Description:
        store = open_store(user_path(model).absolute())
        own = store.tokenizer, store.manifest.text, store.manifest.own_quants
        return Description(str(store.folder), store.architecture, *own)

    def weights(self, description: Description) -> Weights:
        return _PackedWeights(Store.open(Path(description.name)).manifest.weights)


@hookimpl
def pinfer_tune_exporters() -> list[BundleExporter]:
    return [BundleExporter()]


@hookimpl
def pinfer_tune_readers() -> list[BundleReader]:
    return [BundleReader()]
