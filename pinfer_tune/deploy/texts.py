"""The text that a profile is made from, and the other text that measurements decode."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from pinfer_tune.system.errors import InputError
from pinfer_tune.system.files import read_text
from pinfer_tune.system.units import MIB

_READ_BYTES = 1 * MIB  # reading more could pass the memory budget
_EXCERPT_CHARS = 1000
_CALIBRATION_EXCERPTS, _EVALUATION_EXCERPTS = 8, 4
_REPEAT_CHARS = 40  # this much text in common is a repeat, not a common phrase


@dataclass(frozen=True)
class Texts:
    calibration: str
    evaluation: str


def builtin_texts() -> Texts:
    folder = files("pinfer_tune.deploy")
    return Texts(
        *((folder / f"{name}.txt").read_text("utf-8") for name in ("calibration", "evaluation"))
    )


def _excerpts(text: str, count: int) -> str:
    """Evenly spread, so that a long file is more than its first page."""
    if len(text) <= count * _EXCERPT_CHARS:
        return text
    starts = (index * len(text) // count for index in range(count))
    return "\n\n".join(text[start : start + _EXCERPT_CHARS] for start in starts)


def _repeats(line: str, calibration: str) -> bool:
    starts = range(0, len(line) - _REPEAT_CHARS + 1, _REPEAT_CHARS // 2)
    return any(line[start : start + _REPEAT_CHARS] in calibration for start in starts)


def read_texts(path: Path | None) -> Texts:
    """A file's first two thirds calibrate. The rest evaluates, less any lines that it repeats."""
    if path is None:
        return builtin_texts()
    text = read_text(path, first_bytes=_READ_BYTES).strip()
    if not text:
        raise InputError(f"the text file {path} is empty")
    cut = max(2 * len(text) // 3, 1)
    cut += next((i for i, c in enumerate(text[cut : cut + _REPEAT_CHARS]) if c.isspace()), 0)
    calibration = _excerpts(text[:cut], _CALIBRATION_EXCERPTS)
    lines = _excerpts(text[cut:], _EVALUATION_EXCERPTS).splitlines(keepends=True)
    evaluation = "".join(line for line in lines if not _repeats(line, calibration)).strip()
    return Texts(
        calibration, builtin_texts().evaluation if evaluation in calibration else evaluation
    )
