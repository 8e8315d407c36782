"""Quotes text for a shell command that a user can paste, and for Markdown."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress

from pinfer_tune.system.progress import printable


def system_bytes(text: str) -> bytes:
    """Encodes text as a path is encoded, or as UTF-8 if the locale cannot represent it."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def _quoted(argument: str) -> str:
    """Quotes for a shell, on one line. Unprintable characters are escaped inside $'...'."""
    with suppress(UnicodeError):
        if argument.isprintable() and argument.encode(sys.stdout.encoding):
            return shlex.quote(argument)
    plain = set(range(32, 127)) - set(b"'\\!")
    data = system_bytes(argument)
    escaped = "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in data)
    return f"$'{escaped}'" if argument else "''"


def shell_line(arguments: Iterable[str]) -> str:
    return " ".join(map(_quoted, arguments))


def markdown_text(text: str) -> str:
    """Markdown that shows as the text itself, and makes no link."""
    marks = (
        r"[\\`*\[\]<>|&~$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.|^[-+=]|(?<=^\d)[.)](?= )"
    )
    return re.sub(marks, r"\\\g<0>", printable(text).strip())


def markdown_table(headers: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [[markdown_text(cell) for cell in row] for row in (headers, *rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
