"""Estimates the size of a template operation's result from its arguments, before it runs.

An operation is an operator, a filter, a test or a method, and is known by its name. A method's
first argument is the value that it belongs to. Sizes are in characters of printed text.
"""

import re
from collections.abc import Callable, Sequence, Sized
from math import inf, prod

ITEM_SIZE = 8  # a list item takes about as much memory as this many characters
MAX_INTEGER_BITS = 4096
MAX_DEPTH = 32  # of lists within lists
_MAX_RARE_SIZE = 512  # of the arguments of an operation that is not listed here
_COMPARISONS_PER_CHARACTER = 1024  # this many comparisons in a search count as one character

SizeOf = Callable[[object], int]

# These return at most a few times the size of their arguments, or yield one item at a time.
LINEAR = frozenset(
    """
    + / // == != < <= > >= abs attr boolean callable capitalize casefold copy count d default
    defined e endswith eq equalto escape escaped false filesizeformat filter find first float
    forceescape ge get greaterthan gt in index int integer isalnum isalpha isascii isdecimal isdigit
    isidentifier islower isnumeric isprintable isspace istitle isupper items iterable keys last le
    length lessthan lower lt map mapping ne none number partition random reject rejectattr
    removeprefix removesuffix reverse safe sameas select selectattr sequence startswith string
    swapcase test true truncate undefined upper values
    """.split()  # noqa: SIM905
)
# These make an object for each item, or each character, of their first argument.
_ITEMISING = frozenset(
    {"fromkeys", "list", "max", "min", "splitlines", "sum", "title", "wordcount"}
)
# These also make a key for each, which can have many parts.
_SORTING = frozenset({"dictsort", "groupby", "sort", "unique"})
# These may compare each character of one text with each character of another.
_SEARCHING = frozenset({"lstrip", "rfind", "rindex", "rpartition", "rstrip", "strip", "trim"})
_PADDING = frozenset({"center", "ljust", "rjust", "round", "zfill"})
# Jinja's tests divisibleby, even and odd apply %, which formats if it is given a text.
_PERCENT_FORMATTING = frozenset({"%", "divisibleby", "even", "format", "odd"})

_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_FIELD_OPTIONS = re.compile(r"[%)][-+ #]*+([\d.*]++)")


def _length(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0


def largest_width(options: str) -> float:
    """The largest width or precision in the options of a format's field."""
    return max((float(digits[0]) for digits in re.finditer(r"\d+", options)), default=0)


def _percent_format_size(form: object, values: Sequence[object], size: SizeOf) -> float:
    if isinstance(form, int | float):
        return 0
    text, width = str(form), 0.0
    for options in _FIELD_OPTIONS.finditer(text):
        width = max(width, largest_width(options[1]))
        if "*" in options[1]:  # one of the values gives the width
            given = (v for one in values for v in (one if isinstance(one, tuple) else [one]))
            width = max([width, *(abs(v) for v in given if isinstance(v, int))])
    repeats = text.count("%(")  # fields with a name can print one value many times
    return len(text) + text.count("%") * width + (1 + repeats) * sum(map(size, values))


def _repetition_size(left: object, right: object, size: SizeOf) -> int:
    count, repeated = (left, right) if isinstance(left, int) else (right, left)
    return count * size(repeated) if isinstance(count, int) and _length(repeated) else 0


def _power_size(base: object, exponent: object) -> float:
    if isinstance(base, int) and isinstance(exponent, int):
        return inf if (base.bit_length() - 1) * exponent > MAX_INTEGER_BITS else 0
    return 0


def _occurrences(text: object, part: object, size: SizeOf) -> int:
    return text.count(part) if isinstance(text, str) and isinstance(part, str) else size(text) + 1


def result_size(
    name: str, positional: Sequence[object], named: Sequence[object], size: SizeOf
) -> float:
    """Roughly the largest result that an operation outside LINEAR can have."""
    first, *others = [*positional, *named] or [None]
    second = positional[1] if len(positional) > 1 else None
    numbers = sum(abs(other) for other in others if isinstance(other, int))
    texts = sum(size(other) for other in others if not isinstance(other, int))
    searching = size(first) * texts // _COMPARISONS_PER_CHARACTER
    if name == "~":
        return sum(map(size, positional))
    if name == "-":  # with a mapping's keys on one side, it makes a set
        return 2 * ITEM_SIZE * (_length(first) + _length(second))
    if name == "*":
        return _repetition_size(first, second, size)
    if name == "**":
        return _power_size(first, second)
    if name == "replace":
        new = positional[2:3] or others
        return size(first) + _occurrences(first, second, size) * sum(map(size, new))
    if name == "join":
        return _length(first) * (ITEM_SIZE + sum(map(size, others)))
    if name in ("split", "rsplit"):
        return ITEM_SIZE * _occurrences(first, second, size) + searching
    if name == "indent":
        lines = 1 + sum(_occurrences(first, one, size) for one in _LINE_BREAKS)
        return size(first) + lines * (ITEM_SIZE + numbers + texts)
    if name == "wordwrap":
        return size(first) * (ITEM_SIZE + texts)
    if name in ("batch", "slice"):
        return ITEM_SIZE * _length(first) + numbers * (ITEM_SIZE + texts)
    if name == "tojson":  # one line's indentation, since the lines are counted as they are made
        return MAX_DEPTH * (numbers + texts)
    if name in _ITEMISING:
        return ITEM_SIZE * _length(first)
    if name in _SORTING:
        return ITEM_SIZE * (_length(first) * (2 + texts // 16) + texts)
    if name in _SEARCHING:
        return searching
    if name in _PADDING:
        return size(first) + numbers
    if name in _PERCENT_FORMATTING:
        return _percent_format_size(first, others, size)
    # Chat templates do not use the rest on long texts, so we need not know how each one grows.
    factors = (abs(v) if isinstance(v, int) else max(size(v), _length(v)) for v in (first, *others))
    return inf if prod(max(factor, 1) for factor in factors) > _MAX_RARE_SIZE else 0
