"""`pinfer-tune export`"""

import shlex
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
from pinfer_tune.exporting import Export, ExportJob
from pinfer_tune.files import atomic_file
from pinfer_tune.progress import Reporter
from pinfer_tune.tuning.deploy import tuned_store
from pinfer_tune.tuning.hot_set import hot_neurons
from pinfer_tune.tuning.tuned import FILE_NAME, Tuned, find_tuned

SCHEMA_VERSION = 1


def _hot_set(tuned: Tuned, folder: Path, store_dir: Path | None) -> NDArray[np.bool_]:
    store = tuned_store(tuned, store_dir, Reporter(enabled=True))
    return hot_neurons(store, folder / tuned.profile, tuned.params)


def _run(name: str, job: ExportJob) -> Export:
    exporter = registry.exporter(name)
    try:
        made = exporter.export(job)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise RunError(f"the exporter {name} failed ({type(error).__name__}: {error})") from error
    for file in made.files:
        if Path(file).is_absolute() or ".." in Path(file).parts or file == FILE_NAME:
            raise RunError(f"the exporter {name} made a file named {file!r}, which is not allowed")
    return made


@click.command()
@click.argument("target", metavar="TUNED")
@click.option("--to", "name", required=True, metavar="NAME", help="An exporter; see `plugins`.")
@click.option(
    "--out", type=PATH, metavar="DIR", help="Where to write.  [default: TUNED's folder/NAME]"
)
@click.option("--vram", "vram_bytes", type=SIZE, help="The runtime's device memory.")
@store_dir_option
@json_option
def export(
    target: str,
    name: str,
    out: Path | None,
    vram_bytes: int | None,
    store_dir: Path | None,
    as_json: bool,
) -> None:
    """Write a tuned config in the form that another runtime takes."""
    if not (found := find_tuned(target)):
        raise InputError(f"{target} is not a {FILE_NAME}, nor a folder with one")
    tuned, folder = found
    out, vram_bytes = (out or folder / name).absolute(), vram_bytes or tuned.budget.vram_bytes
    made = _run(
        name, ExportJob(tuned, out, vram_bytes, partial(_hot_set, tuned, folder, store_dir))
    )
    for file, content in made.files.items():
        with atomic_file(out / file) as opened:
            opened.write(content)

    files = [str(out / file) for file in made.files]
    others = [knob for knob in Params.model_fields if knob not in (*made.carried, *made.dropped)]
    dropped = dict(made.dropped) | dict.fromkeys(others, "")
    if as_json:
        described = {"files": files, "command": [*made.command], "carried": [*made.carried]}
        output.print_json({"schema_version": SCHEMA_VERSION, **described, "dropped": dropped})
        return
    lines = [f"Wrote {file}." for file in files]
    lines.append(f"Carried: {', '.join(made.carried) or 'no knob'}.")
    lines += (f"Not carried: {knob} ({why})." for knob, why in made.dropped.items())
    lines += [f"Not carried: {', '.join(others)}."] * bool(others)
    lines += [f"Launch it with: {shlex.join(made.command)}"] * bool(made.command)
    for line in lines:
        output.print_line(line)
