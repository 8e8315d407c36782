"""Text that stays text: in a command that a user can paste, and in Markdown."""

import os
import re
import shlex
import sys
from collections.abc import Iterable
from contextlib import suppress

from pinfer_tune.system.progress import printable


def system_bytes(text: str) -> bytes:
    """As a path would be, or in UTF-8 where the locale has no way to write it."""
    try:
        return os.fsencode(text)
    except UnicodeEncodeError:
        return text.encode(errors="surrogateescape")


def _quoted(argument: str) -> str:
    """For a shell, on one line: $'...' holds what a terminal would not show as it is."""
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
