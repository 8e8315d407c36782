"""NumPy archives without pickles, which are written and read an array at a time."""

import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pinfer_tune.system import native
from pinfer_tune.system.atomic import atomic_file
from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import check_version
from pinfer_tune.system.units import KIB

_PIECE_BYTES = 256 * KIB


@contextmanager
def write_archive(path: Path, version: int) -> Iterator[Callable[[str, ArrayLike], None]]:
    """Yields a function that adds an array. The file appears when the block ends."""
    with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, array: ArrayLike) -> None:
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)

        add("schema_version", version)
        yield add


@contextmanager
def read_archive(path: Path, newest: int, what: str) -> Iterator[Any]:
    """Any sign of damage inside the block becomes an InputError."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            check_version(archive["schema_version"].item(), newest, path)
            yield archive
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}") from error
    except (ValueError, LookupError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"the {what} {path} is damaged; delete it and tune again") from error


def is_sound(path: Path) -> bool:
    """Whether an archive exists and matches its own checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        return False


def read_bytes(archive: Any, name: str, size: int) -> NDArray[np.uint8]:
    """An array of `size` bytes, read into huge pages without a second copy."""
    data = native.allocate(np.uint8, size)
    with archive.zip.open(f"{name}.npy") as member:
        np.lib.format.read_magic(member)
        if np.lib.format.read_array_header_1_0(member) != ((size,), False, data.dtype):
            raise ValueError(f"{name} is not {size} bytes")
        for at in range(0, size, _PIECE_BYTES):
            data[at : at + _PIECE_BYTES] = np.frombuffer(member.read(_PIECE_BYTES), np.uint8)
    return data
