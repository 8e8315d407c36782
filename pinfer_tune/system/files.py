"""Reads and validates the text, JSON and TOML files that people save."""

import codecs
import difflib
import io
import json
import math
import os
import re
import reprlib
import tomllib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.units import KIB, MIB, format_size

T = TypeVar("T")
Place = tuple[str | int, ...]  # the keys and indices that lead to a value

MAX_TEXT_BYTES = 64 * MIB
MAX_SETTINGS_BYTES, MAX_SETTINGS_DEPTH = 1 * MIB, 32  # options, descriptions and tuned configs

_PIECE_BYTES = 64 * KIB
_MISSPELLING_SIMILARITY = 0.85  # from 0 to 1
_UNKNOWN_KEY = ("extra_forbidden", "unexpected_keyword_argument")  # pydantic's error types


def user_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own raises for an unknown user)


def _decode(file: BinaryIO, path: Path, max_bytes: float) -> Iterator[str]:
    """Yields a file's text in pieces, so that a pipe or a huge file need not be read whole."""
    data, read_bytes = file.read(_PIECE_BYTES), 0
    # It goes by the BOM, or else by the zero bytes of the first character. Nothing is guessed.
    encoding = json.detect_encoding(data)
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    try:
        while data:
            read_bytes += len(data)
            if read_bytes > max_bytes:
                raise InputError(f"{path} is larger than the limit of {format_size(max_bytes)}")
            yield decoder.decode(data)
            data = file.read(_PIECE_BYTES)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        name, byte = error.encoding.upper(), read_bytes - len(error.object) + error.start
        raise InputError(
            f"{path} is not {name} text (see byte {byte}); save it as UTF-8"
        ) from error


def read_text(
    path: Path, *, first_bytes: int | None = None, max_bytes: int = MAX_TEXT_BYTES
) -> str:
    """A text file in UTF-8, UTF-16 or UTF-32, without its BOM, and with \\n line ends.

    With `first_bytes`, a file of any size gives that much of its text, counted as UTF-8.
    """
    utf8 = bytearray()
    try:
        with path.open("rb") as file:
            for text in _decode(file, path, math.inf if first_bytes else max_bytes):
                utf8 += (text if utf8 else text.lstrip("\ufeff")).encode()
                if first_bytes and len(utf8) >= first_bytes:
                    del utf8[first_bytes:]
                    break
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if 0 in utf8:
        raise InputError(f"{path} holds binary data, or UTF-16 without a BOM; save it as UTF-8")
    return utf8.decode(errors="ignore")  # the cut may have split a character


def _describe_character(text: str, message: str) -> str:
    """Names the character that a parser stopped at, which may be a look-alike or invisible.

    The rest of its line is not quoted, since that may hold a password.
    """
    if not (place := re.search(r"line (\d+),? column (\d+)", message)):
        return ""
    line, column = int(place[1]), int(place[2])
    found = text.split("\n", line)[line - 1][column - 1 : column]
    if found.isascii():
        return f"; found {found!r}" if found else ""
    return f"; found {found!r} ({unicodedata.name(found, 'unnamed').lower()})"


def _parse(text: str, form: str, loads: Callable[[str], Any], path: Path) -> Any:
    try:
        return loads(text)
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply") from error
    except ValueError as error:
        cause = f"{error}{_describe_character(text, str(error))}" if text.strip() else "it is empty"
        raise InputError(f"{path} is not valid {form}: {cause}") from error


def _without_repeats(pairs: list[tuple[str, Any]], *, is_private: bool = False) -> dict[str, Any]:
    if len(content := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        named = "a key" if is_private else f"the key {key!r}"
        raise ValueError(f"one object has {named} more than once")
    return content


def read_json_value(path: Path, *, max_bytes: int = MAX_TEXT_BYTES, repeats: bool = False) -> Any:
    """Any JSON value, NaN included. With `repeats`, the last of a repeated key counts."""
    hook = None if repeats else _without_repeats
    text = read_text(path, max_bytes=max_bytes)
    return _parse(text, "JSON", lambda text: json.loads(text, object_pairs_hook=hook), path)


def _require_object(content: object, path: Path) -> dict[str, Any]:
    if not isinstance(content, dict):
        raise InputError(f"{path} does not hold a JSON object")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """An object that a program wrote. A checkpoint's may repeat a key, as transformers allows."""
    return _require_object(read_json_value(path, repeats=True), path)


def read_json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """The object on each line that is not blank, with the line's number. No error quotes a line."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.lstrip("\ufeff")).strip():  # files that were joined each have a BOM
            continue
        place = f"{path}, line {number},"
        try:
            content = json.loads(line, object_pairs_hook=partial(_without_repeats, is_private=True))
        except RecursionError as error:
            raise InputError(f"{place} is nested too deeply") from error
        except ValueError as error:
            cause = str(error).replace("line 1 ", "") + _describe_character(line, str(error))
            raise InputError(f"{place} is not one whole JSON object: {cause}") from error
        if not isinstance(content, dict):
            raise InputError(f"{place} is not a JSON object; each line must be one")
        yield number, content


def misspelling_of(word: str, known: Sequence[str]) -> str | None:
    """The known word that was probably meant."""
    close = difflib.get_close_matches(word, known, n=1, cutoff=_MISSPELLING_SIMILARITY)
    return close[0] if close else None


def _error_at(source: object, place: Place, cause: object) -> InputError:
    parts = (source, ".".join(map(str, place)), cause)
    return InputError(": ".join(str(part) for part in parts if part))


def _check_values(content: object, path: Path, place: Place = ()) -> None:
    if len(place) > MAX_SETTINGS_DEPTH:
        raise InputError(f"{path} is nested too deeply; the limit is {MAX_SETTINGS_DEPTH} levels")
    if isinstance(content, dict | list):
        for key, value in content.items() if isinstance(content, dict) else enumerate(content):
            _check_values(value, path, (*place, key))
    elif isinstance(content, float) and not math.isfinite(content):
        raise _error_at(path, place, f"{json.dumps(content)} is not a finite number")


def read_settings(path: Path, form: Literal["JSON", "TOML"]) -> dict[str, Any]:
    """Reads a small file that a person may have edited."""
    if form == "JSON":
        content = read_json_value(path, max_bytes=MAX_SETTINGS_BYTES)
    else:
        content = _parse(read_text(path, max_bytes=MAX_SETTINGS_BYTES), form, tomllib.loads, path)
    _check_values(content, path)
    return _require_object(content, path)


def _keys_at(schema: dict[str, Any], place: Place) -> list[str]:
    """The keys that a JSON Schema allows in the object at `place`."""

    def resolved(node: dict[str, Any]) -> Any:
        node = node.get("anyOf", [node])[0]  # the other choice is null
        return schema["$defs"][node["$ref"].rpartition("/")[2]] if "$ref" in node else node

    node = resolved(schema)
    for step in place:
        each = node.get("items") or node.get("additionalProperties") or {}
        node = resolved(node.get("properties", {}).get(step, each))
    return list(node.get("properties", ()))


def validate(kind: type[T], content: object, source: object = None) -> T:
    """Builds `kind` from plain data, or names the first field that is wrong."""
    from pydantic import TypeAdapter, ValidationError  # 0.1 s, which many workers never need

    adapter = TypeAdapter(kind)
    try:
        return adapter.validate_python(content)
    except ValidationError as error:
        # Report an unknown key first: if it is a misspelling, it also explains a missing key.
        first = min(error.errors(), key=lambda found: found["type"] not in _UNKNOWN_KEY)
        place = first["loc"]
        if first["type"] in _UNKNOWN_KEY and (known := _keys_at(adapter.json_schema(), place[:-1])):
            raise _error_at(source, place[:-1], unknown("key", str(place[-1]), known)) from error
        # A model that ignores unknown keys reports a misspelt one only as missing.
        if first["type"] == "missing" and isinstance(first["input"], dict):
            wanted, known = str(place[-1]), _keys_at(adapter.json_schema(), place[:-1])
            others = [str(key) for key in first["input"] if key not in known]
            if key := misspelling_of(wanted, others):
                raise _error_at(source, place[:-1], unknown("key", key, [wanted])) from error
        raise _error_at(source, place, first["msg"].removeprefix("Value error, ")) from error


def check_version(found: object, newest: int, path: Path) -> None:
    if found is None:
        raise InputError(f"{path} has no schema_version, so pinfer-tune did not write it")
    if type(found) is not int or found < 1:
        raise InputError(
            f"{path} has schema_version {reprlib.repr(found)}; "
            f"it must be a whole number such as {newest}, with no quotes or point"
        )
    if found > newest:
        raise InputError(
            f"{path} has schema_version {found}, and this release reads up to {newest}; "
            "upgrade pinfer-tune"
        )
