"""`pinfer-tune export`"""

import math
import os
import shlex
import sys
from collections.abc import Collection, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, redirect_stdout, suppress
from functools import partial
from pathlib import Path

import click
import numpy as np
from numpy.typing import NDArray

from pinfer_tune import registry
from pinfer_tune.cli import output
from pinfer_tune.cli.options import PATH, SIZE, json_option, store_dir_option
from pinfer_tune.engine.params import Params
from pinfer_tune.errors import InputError, RunError
from pinfer_tune.exporting import Export, Exporter, ExportJob
from pinfer_tune.files import atomic_file
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.deploy import tuned_store
from pinfer_tune.tuning.hot_set import hot_neurons
from pinfer_tune.tuning.tuned import FILE_NAME, Tuned, check_writable, find_tuned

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


def _check_names(name: str, files: Iterable[str], tuned: Tuned) -> None:
    """--out may be the tuned folder itself, so the names of the config's own files are taken."""
    taken = {Path(file) for file in (FILE_NAME, tuned.profile, tuned.calibration) if file}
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


def _run(exporter: Exporter, job: ExportJob) -> Export:
    with _guarded(exporter.name):
        made = exporter.export(job)
        _check_types(made)
    _check_names(exporter.name, made.files, job.tuned)
    return made


def _pieces(name: str, content: bytes | Iterator[bytes]) -> Generator[bytes, None, None]:
    with _guarded(name):
        for piece in [content] if isinstance(content, bytes) else content:
            if not isinstance(piece, bytes):
                raise TypeError(f"it gave {type(piece).__name__} as a piece of a file, not bytes")
            yield piece


def _write(name: str, made: Export, out: Path) -> None:
    """No file takes its place until all are whole, since an exporter may yet fail."""
    missing = {path for file in made.files for path in (out / file).parents if not path.exists()}
    try:
        with ExitStack() as stack:
            for file, content in made.files.items():
                opened = stack.enter_context(atomic_file(out / file))
                opened.writelines(stack.enter_context(closing(_pieces(name, content))))
                opened.flush()
    except BaseException:
        for path in sorted(missing, reverse=True):
            with suppress(OSError):
                path.rmdir()
        raise


def _quoted(argument: str) -> str:
    """For a shell, on one line: $'...' holds what a terminal would not show as it is."""
    with suppress(UnicodeError):
        if argument.isprintable() and argument.encode(sys.stdout.encoding):
            return shlex.quote(argument)
    plain = set(range(32, 127)) - set(b"'\\!")
    data = os.fsencode(argument)
    escaped = "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data)
    return f"$'{escaped}'" if argument else "''"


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
@store_dir_option
@json_option
def export(
    target: str,
    name: str,
    out: Path | None,
    vram_bytes: int | None,
    text: Path | None,
    store_dir: Path | None,
    as_json: bool,
) -> None:
    """Write a tuned config in the form that another runtime takes."""
    if not (found := find_tuned(target)):
        raise InputError(f"{target} is not a {FILE_NAME}, nor a folder with one")
    (tuned, folder), exporter = found, registry.exporter(name)
    out, vram_bytes = (out or folder / name).absolute(), vram_bytes or tuned.budget.vram_bytes
    check_writable(out)
    hot_set = partial(_hot_set, tuned, folder, store_dir)
    made = _run(exporter, ExportJob(tuned, out, vram_bytes, hot_set, folder, store_dir, text))
    _write(exporter.name, made, out)

    files = [str(out / file) for file in made.files]
    others = [knob for knob in Params.model_fields if knob not in (*made.carried, *made.dropped)]
    dropped = dict(made.dropped) | dict.fromkeys(others, "")
    if as_json:
        described = {"files": files, "command": [*made.command], "carried": [*made.carried]}
        said = {"dropped": dropped, "notes": [*made.notes], "measured": dict(made.measured)}
        output.print_json({"schema_version": SCHEMA_VERSION, **described, **said})
        return
    lines = [f"Wrote {file}." for file in files]
    lines.append(f"Carried: {', '.join(made.carried) or 'no knob'}.")
    lines += (f"Not carried: {knob} ({why})." for knob, why in made.dropped.items())
    lines += [f"Not carried: {', '.join(others)}."] * bool(others)
    lines += made.notes
    lines += [f"Launch it with: {' '.join(map(_quoted, made.command))}"] * bool(made.command)
    for line in lines:
        output.print_line(line)
