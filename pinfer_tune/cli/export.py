"""`pinfer-tune export`"""

import math
import sys
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from pinfer_tune.cli import output
from pinfer_tune.cli.options import PATH, SIZE, json_option, runtime_path_option, store_dir_option
from pinfer_tune.deploy.hot_set import hot_neurons
from pinfer_tune.deploy.load import device_warning, held_params, tuned_store
from pinfer_tune.hooks import registry
from pinfer_tune.results.exported import ExportedFiles
from pinfer_tune.results.exporting import Export, Exporter, ExportJob, RuntimeExporter, SlowExporter
from pinfer_tune.results.out_folder import check_writable
from pinfer_tune.results.tuned import FILE_NAME, AnyTuned, RuntimeTuned, Tuned, find_any_tuned
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError, RunError
from pinfer_tune.system.memo import weights_digest
from pinfer_tune.system.progress import Reporter
from pinfer_tune.system.quoting import shell_line

SCHEMA_VERSION = 1


def _hot_set(tuned: Tuned, folder: Path, store_dir: Path | None) -> NDArray[np.bool_]:
    store = tuned_store(tuned, store_dir, Reporter(enabled=True))
    return hot_neurons(store, folder / tuned.profile, tuned.params)


def _texts(values: Collection[object]) -> bool:
    listed = isinstance(values, Collection) and not isinstance(values, str)
    return listed and all(isinstance(value, str) for value in values)


def _check_types(made: object) -> None:
    if not isinstance(made, Export):
        raise TypeError(f"it returned {type(made).__name__}, not an Export")
    contents = made.files.values()
    if not (_texts(made.files) and all(isinstance(one, bytes | Iterator) for one in contents)):
        raise TypeError("its files must map strings to bytes, or to iterators of bytes")
    if not (_texts(made.command) and _texts(made.carried) and _texts(made.notes)):
        raise TypeError("its command, carried and notes must be sequences of strings")
    figures = (isinstance(x, int | float) and math.isfinite(x) for x in made.measured.values())
    if not (_texts(made.measured) and all(figures)):
        raise TypeError("its measured must map strings to finite numbers")
    if not _texts([*made.dropped, *made.dropped.values()]):
        raise TypeError("its dropped must map strings to strings")


def _check_names(name: str, files: Iterable[str], tuned: AnyTuned) -> None:
    """--out may be the tuned folder itself, so the names of the config's own files are taken.

    Only a bundle has them too, and like any export it replaces no file that it did not write.
    """
    own = (tuned.profile, tuned.calibration) if isinstance(tuned, Tuned) else ()
    taken = {Path(file) for file in (FILE_NAME, *own) if file and name != "bundle"}
    folders = {Path()}
    for file in files:
        path = Path(file)
        outside = path.is_absolute() or ".." in path.parts
        if outside or "\0" in file or path in folders or taken & {path, *path.parents}:
            raise RunError(f"the exporter {name} made a file named {file!r}, which is not allowed")
        taken.add(path)
        folders.update(path.parents)


@contextmanager
def _guarded(name: str) -> Iterator[None]:
    """Around an exporter's own code."""
    try:
        with redirect_stdout(sys.stderr):  # what it prints must not spoil --json
            yield
    except (InputError, RunError):
        raise
    except (Exception, SystemExit) as error:
        raise RunError(f"the exporter {name} failed ({type(error).__name__}: {error})") from error


def _run(name: str, job: Callable[[], Export], tuned: AnyTuned) -> Export:
    with _guarded(name):
        made = job()
        _check_types(made)
    _check_names(name, made.files, tuned)
    return made


def _check_weights(tuned: RuntimeTuned) -> None:
    """A model that is not here may be where the export is going."""
    if (weights := weights_digest(tuned.model)) and weights != tuned.runtime.weights:
        raise InputError(f"{tuned.model} holds other weights than the tuned ones; tune it again")


def _pieces(name: str, content: bytes | Iterator[bytes]) -> Generator[bytes, None, None]:
    with _guarded(name):
        for piece in [content] if isinstance(content, bytes) else content:
            if not isinstance(piece, bytes):
                raise TypeError(f"it gave {type(piece).__name__} as a piece of a file, not bytes")
            yield piece


def _write(name: str, made: Export, files: ExportedFiles) -> None:
    """No file takes its place until all are whole, since an exporter may yet fail."""
    out = files.folder
    missing = {path for file in made.files for path in (out / file).parents if not path.exists()}
    try:
        with ExitStack() as stack:
            for file, content in made.files.items():
                opened = stack.enter_context(atomic_file(out / file))
                pieces = stack.enter_context(closing(_pieces(name, content)))
                opened.writelines(stack.enter_context(closing(files.checked(file, pieces))))
                opened.flush()
            files.record()
    except BaseException:
        for path in sorted(missing, reverse=True):
            with suppress(OSError):
                path.rmdir()
        raise


@click.command()
@click.argument("target", metavar="TUNED")
@click.option("--to", "name", required=True, metavar="NAME", help="An exporter; see `plugins`.")
@click.option(
    "--out", type=PATH, metavar="DIR", help="Where to write.  [default: TUNED's folder/NAME]"
)
@click.option("--vram", "vram_bytes", type=SIZE, help="The runtime's device memory.")
@click.option(
    "--text", type=PATH, metavar="FILE", help="Text like yours, for an exporter that fits on text."
)
@runtime_path_option
@store_dir_option
@json_option
def export(
    target: str,
    name: str,
    out: Path | None,
    vram_bytes: int | None,
    text: Path | None,
    runtime_path: Path | None,
    store_dir: Path | None,
    as_json: bool,
) -> None:
    """Write a tuned config in the form that another runtime takes."""
    if not (found := find_any_tuned(target)):
        raise InputError(f"{target} is not a {FILE_NAME}, nor a folder with one")
    tuned, folder = found
    exporter: Exporter = registry.exporter(name)
    out = (out or folder / name).absolute()
    check_writable(out)
    exported = ExportedFiles(out, exporter.name, tuned.model)
    if isinstance(exporter, SlowExporter) and isinstance(tuned, Tuned):
        for file in exporter.slow_files(tuned):
            exported.check_replaceable(file)
    if warning := device_warning(tuned.device):
        Reporter(enabled=True).note(f"Warning: {warning}.")
    if isinstance(tuned, Tuned):
        if tuned.params.lossy:  # a knob that was edited must still keep the quality budget
            params = held_params(tuned, folder, store_dir, Reporter(enabled=True))
            tuned = tuned.model_copy(update={"params": params})
        hot_set = partial(_hot_set, tuned, folder, store_dir)
        vram_bytes = vram_bytes or tuned.budget.vram_bytes
        job = ExportJob(tuned, out, vram_bytes, hot_set, folder, store_dir, text, runtime_path)
        made = _run(name, partial(exporter.export, job), tuned)
    elif isinstance(exporter, RuntimeExporter):
        _check_weights(tuned)
        made = _run(name, partial(exporter.export_runtime, tuned, out, runtime_path), tuned)
    else:
        raise InputError(
            f"{name} exports configs of pinfer-tune's engine, and this one was tuned for "
            f"{tuned.backend}; its {FILE_NAME} holds the knobs and the command"
        )
    _write(exporter.name, made, exported)

    files = [str(out / file) for file in made.files]
    others = [
        knob for knob in tuned.params.model_dump() if knob not in (*made.carried, *made.dropped)
    ]
    dropped = dict(made.dropped) | dict.fromkeys(others, "")
    if as_json:
        described = {"files": files, "command": [*made.command], "carried": [*made.carried]}
        said = {"dropped": dropped, "notes": [*made.notes], "measured": dict(made.measured)}
        output.print_json({"schema_version": SCHEMA_VERSION, **described, **said})
        return
    lines = [f"Wrote {file}." for file in files]
    lines.append(f"Carried: {', '.join(made.carried) or 'no knob'}.")
    lines += (f"Not carried: {knob} ({why})." for knob, why in made.dropped.items())
    if others:
        lines.append(f"Not carried: {', '.join(others)}.")
    lines += made.notes
    if made.command:
        lines.append(f"Launch it with: {shell_line(made.command)}")
    for line in lines:
        output.print_line(line)
