"""Counts the time and the memory that one rendering of a template takes, and stops it at a limit.

Two rules bound the memory. No value may be longer than a limit when it is printed, so an operation
that is in proportion to its arguments cannot make much. And every value is entered in a ledger,
which adds up those that the template still holds.
"""

import gc
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, MappingView, Set, Sized
from itertools import chain
from typing import Any, NamedTuple, TypeVar

from jinja2 import Undefined

from pinfer_tune.model.chat import costs
from pinfer_tune.system.units import KIB, format_size

T = TypeVar("T")

TIME_LIMIT_S = 2  # of the processor, so that neither other work nor a suspended machine counts
_BYTES_PER_CHARACTER = 32  # up to 4 in a text, of which an operation may make several copies
_ENTRY_BYTES = 192
_MAX_OBJECTS = 256  # such as namespaces and generators, whose content cannot be measured
_WORTH_COLLECTING_BYTES = 256 * KIB


class LimitError(Exception):
    """The message continues "the template"."""


class MemoryLimitError(LimitError):
    """More memory might have been enough."""


class _Entry(NamedTuple):
    value: object
    size: int  # in characters, when it is printed
    depth: int
    held_bytes: int  # without its items, which have entries of their own


def _is_unused(entry: _Entry) -> bool:
    return sys.getrefcount(entry.value) <= 2  # the entry's, and this call's


def _quoted_size(text: str | bytes) -> int:
    """A list prints its texts with escapes, of up to ten characters each."""
    return sum(len(repr(text[start : start + KIB])) for start in range(0, len(text), KIB))


class Meter:
    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._max_size = memory_bytes // _BYTES_PER_CHARACTER
        self._deadline = time.thread_time() + TIME_LIMIT_S
        self._ledger: dict[int, _Entry] = {}
        self._held_bytes = 0
        self._unjoined_size = 0  # of what has been written, and waits in Jinja's buffers

    def tick(self) -> None:
        if time.thread_time() > self._deadline:
            raise LimitError(f"did not end within {TIME_LIMIT_S} s")

    def allow(self, size: float) -> None:
        if size > self._max_size:
            raise self._out_of_memory()

    def size(self, value: object) -> int:
        return self._enter(value).size

    def keep(self, value: T) -> T:
        self.tick()
        self._enter(value)
        return value

    def each(self, items: Iterable[T]) -> Iterator[T]:
        """Lets a generator give no more than a list could hold."""
        total = 0
        for item in items:
            total += costs.ITEM + self.size(self.keep(item))
            self.allow(total)
            yield item

    def write(self, value: T) -> T:
        self._unjoined_size += costs.ITEM + self.size(self.keep(value))
        self.allow(self._unjoined_size / 2)
        return value

    def join(self, written: Iterable[str]) -> str:
        """The output of a macro or a block."""
        pieces = list(written)
        self.allow(size := sum(map(len, pieces)))
        self._unjoined_size = max(self._unjoined_size - size - costs.ITEM * len(pieces), 0)
        return self.keep("".join(pieces))

    def check(self, name: str, positional: list[Any], named: Mapping[str, Any]) -> None:
        """Before an operation. One that uses a generator up gets a list in its place."""
        if name not in costs.LINEAR:
            positional[:] = [list(v) if isinstance(v, Iterator) else v for v in positional]
            self.allow(costs.cost(name, positional, list(named.values()), self.size))

    def run(self, function: Callable[..., Any], args: list[Any], options: Mapping[str, Any]) -> Any:
        given = [*args, *options.values()]
        for value in given:
            self._enter(value)
        result = function(*args, **options)
        if isinstance(result, Iterator) and not isinstance(result, Sized):  # `loop` is both
            result = self.each(result)
        self._enter(result, made_of=given)
        return self.keep(result)

    def close(self) -> None:
        """A template's variables refer to each other, so they are not freed by themselves."""
        self._drop_unused()
        self._ledger.clear()
        if self._held_bytes > _WORTH_COLLECTING_BYTES:
            gc.collect()

    def _out_of_memory(self) -> MemoryLimitError:
        allowed = format_size(self._memory_bytes)
        return MemoryLimitError(f"needs more memory than the {allowed} that it may use")

    def _enter(self, value: object, made_of: Iterable[object] = ()) -> _Entry:
        if known := self._ledger.get(id(value)):
            return known
        if isinstance(value, int) and value.bit_length() > costs.MAX_INTEGER_BITS:
            raise LimitError(f"makes a number of more than {costs.MAX_INTEGER_BITS} bits")
        size, depth, held_bytes = 0, 0, _ENTRY_BYTES + sys.getsizeof(value)
        if isinstance(value, str | bytes):
            size = len(value)
        elif value is None or isinstance(value, int | float | complex | range):
            size = len(str(value))
        elif isinstance(value, list | tuple | Set | Mapping | MappingView):
            size, depth = self._measure_items(value)
        elif not isinstance(value, Undefined):
            # It may lead to any other value, so a list can hold only a few such objects.
            size = self._max_size // 8
            held_bytes = self._memory_bytes // 2 // _MAX_OBJECTS + sum(map(sys.getsizeof, made_of))
        self.allow(size)
        entry = self._ledger[id(value)] = _Entry(value, size, depth, held_bytes)
        self._hold(held_bytes)
        return entry

    def _measure_items(self, container: Any) -> tuple[int, int]:
        """Its size and its depth. An item counts as often as it occurs."""
        is_mapping = isinstance(container, Mapping)
        size = depth = 0
        for item in chain(container, container.values()) if is_mapping else container:
            entry = self._enter(item)
            size += costs.ITEM + (
                _quoted_size(item) if isinstance(item, str | bytes) else entry.size
            )
            depth = max(depth, entry.depth)
            self.allow(size)
        if depth >= costs.MAX_DEPTH:
            raise LimitError(f"nests lists more than {costs.MAX_DEPTH} deep")
        return size, depth + 1

    def _hold(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        if self._held_bytes > self._memory_bytes * 5 // 8:
            self._drop_unused()
            if self._held_bytes > self._memory_bytes // 2:  # the other half is an operation's
                raise self._out_of_memory()

    def _drop_unused(self) -> None:
        for key in reversed(list(self._ledger)):  # a list was entered after its items
            if _is_unused(self._ledger[key]):
                self._held_bytes -= self._ledger.pop(key).held_bytes
