"""Numbers that another program prints: asking it for plain ones, and reading any other whole."""

import math
import re
from collections.abc import Mapping

from pinfer_tune.system.errors import RunError

_OTHER_CATEGORIES = (
    "LC_CTYPE", "LC_COLLATE", "LC_MESSAGES", "LC_MONETARY", "LC_TIME", "LC_ADDRESS",
    "LC_IDENTIFICATION", "LC_MEASUREMENT", "LC_NAME", "LC_PAPER", "LC_TELEPHONE",
)  # fmt: skip
_GROUP_MARKS = "'\u2019\u00a0\u2009\u202f"  # the apostrophes and spaces of thousands
_SIGN, _BARE_POINT = r"(?:(?<![^\s=:(])-)?", r"(?:(?<![\w.])\.)?"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
# A plain space parts two columns, unless a decimal comma shows that it groups thousands.
_SPACED = r"(?<![\w.,])\d{1,3}(?: \d{3})+,\d+"
_DIGIT_RUN = re.compile(rf"{_SPACED}|{_SIGN}{_BARE_POINT}\d+(?:[.,{_GROUP_MARKS}]\d+)*{_EXPONENT}")
_NUMBER = re.compile(
    r"(?P<sign>[-+]?)"
    rf"(?P<whole>\d*|(?!0)\d{{1,3}}(?P<mark>[., {_GROUP_MARKS}])(?:\d{{2,3}}(?P=mark))*\d{{3}})"
    rf"(?:(?!(?P=mark))[.,](?P<decimals>\d*))?(?P<exponent>{_EXPONENT})"
)
_QUOTED_CHARS = 40


def with_plain_numbers(environment: Mapping[str, str]) -> dict[str, str]:
    """A child's whole environment, in which a decimal point is a point and nothing is grouped.

    The rest of the locale, with its character encoding, stays as it was.
    """
    pinned = {**environment, "LC_NUMERIC": "C"}
    # LC_ALL overrides LC_NUMERIC, so its value moves to each of the other categories.
    if pinned.get("LC_ALL", "").partition(".")[0] not in ("", "C", "POSIX"):
        pinned |= dict.fromkeys(_OTHER_CATEGORIES, pinned.pop("LC_ALL"))
    return pinned


def printed_number(text: str) -> float:
    """From 1234.5, 1,234.5, 1234,5, 1.234,5 and the like. Raises RunError rather than guess."""
    text = text.strip()
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        raise RunError(
            f"its output has {text!r}, which could be {text.replace(',', '')} or "
            f"{text.replace(',', '.')}; have it print numbers without commas"
        )
    parts = _NUMBER.fullmatch(text)
    if parts and (parts["whole"] or parts["decimals"]):
        whole = re.sub(r"\D", "", parts["whole"])
        number = float(f"{parts['sign']}{whole}.{parts['decimals'] or 0}{parts['exponent']}")
        if math.isfinite(number):
            return number
    raise RunError(f"its output has {text[:_QUOTED_CHARS]!r} where a number should be")


def _is_delimited(match: re.Match[str], marks: str) -> bool:
    """Whether one of the marks is beside the group, and the pattern would not match without it."""
    text, (start, end) = match.string, match.span(1)
    for index in (start - 1, end):
        following = text[index + 1 : index + 2]
        # Before a space, it is only the punctuation of a sentence.
        if index >= 0 and following.strip() and text[index] in marks:
            again = match.re.match(f"{text[:index]}\0{text[index + 1 :]}", match.start())
            if not (again and again.start(1) <= start and end <= again.end(1)):
                return True
    return False


def captured_number(match: re.Match[str]) -> float:
    """The number in the pattern's one group, with any digits of it that the group left out.

    In `20,10 tok/s`, the pattern `([0-9.]+) tok/s` captures only 10. A pattern that itself has
    the comma beside its group reads one field of a list, as any does in `12,34.5,6`.
    """
    text, captured, (start, end) = match.string, match[1] or "", match.span(1)
    runs = _DIGIT_RUN.finditer(text, text.rfind("\n", 0, start) + 1)
    run = next((run for run in runs if run.end() > start), None)
    if not run or run.start() >= end or (start <= run.start() and run.end() <= end):
        return printed_number(captured)
    if _is_delimited(match, ".-"):
        return printed_number(captured)

    left, right = min(start, run.start()), max(end, run.end())
    whole = text[left:right].strip()
    if _is_delimited(match, ",") or ("," in whole and not _NUMBER.fullmatch(whole)):
        left = max(left, text.rfind(",", left, start) + 1)
        return printed_number(text[left:end] + text[end:right].partition(",")[0])
    is_enclosed = text[left - 1 : left] in "\n,[({" and text[right : right + 1] in "\r\n,])}"
    if " " in whole or ("," in whole and is_enclosed):
        raise RunError(
            f"the pattern captures {captured.strip()!r} of {whole[:_QUOTED_CHARS]!r}, which could "
            "be one number or several; capture all of it, or put the comma outside the group"
        )
    return printed_number(whole)
