"""Sizes, durations and numbers as people type and read them."""

import math
import re

from pinfer_tune.system.errors import InputError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_SIZES = {"": 1, "b": 1}
for _power, _prefix in enumerate("kmgt", start=1):
    _SIZES |= dict.fromkeys((_prefix, f"{_prefix}i", f"{_prefix}ib"), 1024**_power)
    _SIZES[f"{_prefix}b"] = 1000**_power

_SECONDS = (
    dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1)
    | dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60)
    | dict.fromkeys(("h", "hr", "hour", "hours"), 3600)
)
_NUMBER = r"(?:\d{1,18}(?:[.,]\d*)?|[.,]\d+)"


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def parse_number(text: str) -> float:
    """A finite number, with a point or a comma before its decimals."""
    text = text.strip()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", text):
        whole, decimal = text.replace(",", ""), text.replace(",", ".")
        raise InputError(f"{text!r} is ambiguous; write {whole} or {decimal}")
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise InputError(f"{text!r} is not a number")
    return value


def parse_size(text: str) -> int:
    """Bytes. K, M and G are binary, as KiB, MiB and GiB are; kB, MB and GB are decimal."""
    match = re.fullmatch(rf"({_NUMBER})\s*([a-z]*)", text.strip().lower())
    if not match or match[2] not in _SIZES:
        raise InputError(f"{text!r} is not a size; write it like 512MiB or 1.5GB")
    return round(parse_number(match[1]) * _SIZES[match[2]])


def parse_duration(text: str) -> float:
    """Seconds, from forms such as 90, 45s, 5m and 1h30m."""
    part = rf"({_NUMBER})\s*([a-z]*)\s*"
    cleaned = text.strip().lower()
    parts = re.findall(part, cleaned)
    if not parts or re.sub(part, "", cleaned) or any(unit not in _SECONDS for _, unit in parts):
        raise InputError(f"{text!r} is not a duration; write it like 90s or 5m")
    return sum(parse_number(number) * _SECONDS[unit] for number, unit in parts)


def format_size(size_bytes: float) -> str:
    for unit, name in ((GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")):
        if size_bytes >= unit:
            return (
                f"{size_bytes / unit:.{2 if unit == GIB else 1}f}".rstrip("0").rstrip(".")
                + f" {name}"
            )
    return f"{size_bytes:.0f} B"


def format_figure(value: float) -> str:
    """To about three digits, and never with an exponent."""
    decimals = 0 if value >= 100 else 1 if value >= 10 else 4 if 0 < value < 0.1 else 2
    return f"{value:.{decimals}f}"


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
