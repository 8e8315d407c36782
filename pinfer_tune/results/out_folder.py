"""What an output folder holds, and whether a job may write there."""

import os
from contextlib import suppress
from pathlib import Path

from pinfer_tune.results.tuned import FILE_NAME, AnyTuned, read_tuned
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import atomic_file


def confirmed_in(folder: Path) -> AnyTuned | None:
    with suppress(InputError):
        if (tuned := read_tuned(folder / FILE_NAME)).search.confirmed:
            return tuned
    return None


def outranks(earlier: AnyTuned, newer: AnyTuned) -> bool:
    """Whether a confirmed config stays, since a newer result of its study has less evidence."""
    if not earlier.search.confirmed or earlier.search.study != newer.search.study:
        return False
    pairs = newer.search.unproven.pairs if newer.search.unproven else 0
    weaker = not newer.speedup.pairs and pairs < earlier.speedup.pairs
    return weaker or not newer.search.confirmed


def check_writable(folder: Path) -> None:
    """Fails now, not after the slow work."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"cannot write to {folder}: it is a file, and --out needs a folder")
    probe = folder / f".pinfer-tune-probe-{os.getpid()}"
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    with atomic_file(probe) as file:
        file.write(b"\n")
    probe.unlink()
    for path in created:
        with suppress(OSError):
            path.rmdir()
