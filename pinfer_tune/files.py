"""Reading the files that people save, and writing ours so that a crash leaves no half of one."""

import codecs
import fcntl
import glob
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from pydantic import TypeAdapter, ValidationError

from pinfer_tune.errors import InputError
from pinfer_tune.units import KIB, MIB, format_size

T = TypeVar("T")

MAX_TEXT_BYTES = 64 * MIB

# UTF-32 comes first, because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def _encoding(data: bytes) -> str:
    for mark, name in _MARKS:
        if data.startswith(mark):
            return name
    # Without a mark, UTF-16 shows in the zero half of its spaces and Latin letters.
    even, odd = data[0:4096:2].count(0), data[1:4096:2].count(0)
    if max(even, odd) > 4 * min(even, odd) + 1:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def read_text(path: Path, *, first_bytes: int | None = None) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, without its BOM, and with \\n line ends."""
    limit, data = first_bytes or MAX_TEXT_BYTES, bytearray()
    try:
        with path.open("rb") as file:
            while len(data) <= limit and (piece := file.read(64 * KIB)):  # a pipe has no size
                data += piece
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > limit and not first_bytes:
        raise InputError(f"{path} is larger than the limit of {format_size(limit)}")
    encoding = _encoding(bytes(data[:4096]))
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(
            bytes(data[:limit]), final=len(data) <= limit
        )
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} is not {encoding.upper()} text (see byte {error.start}); save it as UTF-8"
        ) from error
    if "\0" in text:
        raise InputError(f"{path} holds binary data, not text")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def validate(kind: type[T], content: object, source: object = None) -> T:
    """Builds `kind` from plain data, or names the first field that is wrong."""
    try:
        return TypeAdapter(kind).validate_python(content)
    except ValidationError as error:
        first = error.errors()[0]
        parts = (
            source,
            ".".join(map(str, first["loc"])),
            first["msg"].removeprefix("Value error, "),
        )
        raise InputError(": ".join(str(part) for part in parts if part)) from error


def check_version(found: object, newest: int, path: Path) -> None:
    if type(found) is not int or found < 1:
        raise InputError(f"{path} has no valid schema_version, so pinfer-tune did not write it")
    if found > newest:
        raise InputError(
            f"{path} has schema_version {found}, and this release reads up to {newest}; "
            "upgrade pinfer-tune"
        )


def _sweep(path: Path) -> None:
    """Removes what killed writers left. A living one holds a lock on its file."""
    for stale in path.parent.glob(f".{glob.escape(path.name)}.*.partial"):
        with suppress(OSError), stale.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file.fileno()).st_size:  # an empty one may be about to be locked
                stale.unlink()


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _sweep(path)
        try:
            with partial.open("wb") as file:
                with suppress(OSError):  # without locks, nothing is swept either
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield file
                file.flush()
                os.fsync(file.fileno())
                partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def copy_file(source: Path, path: Path) -> None:
    with source.open("rb") as original, atomic_file(path) as copy:
        shutil.copyfileobj(original, copy)
