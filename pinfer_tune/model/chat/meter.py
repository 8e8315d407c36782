"""Counts the time and the memory that one rendering of a template takes, and stops it at a limit.

Two rules bound the memory. First, no value may be longer than a limit when it is printed, so an
operation whose result is proportional to its arguments cannot allocate much. Second, every value is
tracked, and the total of those that the template still holds is limited too.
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

TIME_LIMIT_S = 2  # CPU time, so that neither other work nor a suspended machine counts
_BYTES_PER_CHARACTER = 32  # a string takes up to 4, and an operation may make several copies
_ENTRY_BYTES = 192
_MAX_OBJECTS = 256  # such as namespaces and generators, whose content cannot be measured
_WORTH_COLLECTING_BYTES = 256 * KIB


class LimitError(Exception):
    """Its message completes a sentence that starts with "the template"."""


class MemoryLimitError(LimitError):
    """More memory might have been enough."""


class _Entry(NamedTuple):
    value: object
    size: int  # in characters, when it is printed
    depth: int
    held_bytes: int  # without its items, which have entries of their own


def _is_unused(entry: _Entry) -> bool:
    return sys.getrefcount(entry.value) <= 2  # one reference is the entry's, and one this call's


def _quoted_size(text: str | bytes) -> int:
    """A list prints its texts with escapes, of up to ten characters each."""
    return sum(len(repr(text[start : start + KIB])) for start in range(0, len(text), KIB))


class Meter:
    def __init__(self, memory_bytes: int) -> None:
        self._memory_bytes = memory_bytes
        self._max_size = memory_bytes // _BYTES_PER_CHARACTER
        self._deadline = time.thread_time() + TIME_LIMIT_S
        self._entries: dict[int, _Entry] = {}
        self._held_bytes = 0
        self._unjoined_size = 0  # of the output that is still in Jinja's buffers

    def check_size(self, size: float) -> None:
        if size > self._max_size:
            raise self._out_of_memory()

    def size(self, value: object) -> int:
        return self._entry_for(value).size

    def track(self, value: T) -> T:
        """Counts a value against the memory limit, and checks the time limit."""
        if time.thread_time() > self._deadline:
            raise LimitError(f"did not end within {TIME_LIMIT_S} s")
        self._entry_for(value)
        return value

    def track_items(self, items: Iterable[T]) -> Iterator[T]:
        """Stops a generator once it has yielded more than a list would be allowed to hold."""
        total = 0
        for item in items:
            total += costs.ITEM_SIZE + self.size(self.track(item))
            self.check_size(total)
            yield item

    def track_output(self, value: T) -> T:
        self._unjoined_size += costs.ITEM_SIZE + self.size(self.track(value))
        self.check_size(self._unjoined_size / 2)
        return value

    def join(self, written: Iterable[str]) -> str:
        """Joins the output of a macro or a block."""
        pieces = list(written)
        self.check_size(size := sum(map(len, pieces)))
        self._unjoined_size = max(self._unjoined_size - size - costs.ITEM_SIZE * len(pieces), 0)
        return self.track("".join(pieces))

    def check_operation(self, name: str, positional: list[Any], named: Mapping[str, Any]) -> None:
        """Refuses an operation with too large a result. Generators in `positional` become lists."""
        if name not in costs.LINEAR:
            positional[:] = [list(v) if isinstance(v, Iterator) else v for v in positional]
            self.check_size(costs.result_size(name, positional, list(named.values()), self.size))

    def run(self, function: Callable[..., Any], args: list[Any], options: Mapping[str, Any]) -> Any:
        arguments = [*args, *options.values()]
        for value in arguments:
            self._entry_for(value)
        result = function(*args, **options)
        if isinstance(result, Iterator) and not isinstance(result, Sized):  # `loop` is both
            result = self.track_items(result)
        self._entry_for(result, made_of=arguments)
        return self.track(result)

    def close(self) -> None:
        """A template's variables refer to each other, so they are not freed by themselves."""
        self._drop_unused()
        self._entries.clear()
        if self._held_bytes > _WORTH_COLLECTING_BYTES:
            gc.collect()

    def _out_of_memory(self) -> MemoryLimitError:
        allowed = format_size(self._memory_bytes)
        return MemoryLimitError(f"needs more memory than the {allowed} that it may use")

    def _entry_for(self, value: object, made_of: Iterable[object] = ()) -> _Entry:
        if known := self._entries.get(id(value)):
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
            # An opaque object may refer to anything, so a list may hold only a few of them.
            size = self._max_size // 8
            held_bytes = self._memory_bytes // 2 // _MAX_OBJECTS + sum(map(sys.getsizeof, made_of))
        self.check_size(size)
        entry = self._entries[id(value)] = _Entry(value, size, depth, held_bytes)
        self._hold(held_bytes)
        return entry

    def _measure_items(self, container: Any) -> tuple[int, int]:
        """Its size and its depth. An item counts as often as it occurs."""
        is_mapping = isinstance(container, Mapping)
        size = depth = 0
        for item in chain(container, container.values()) if is_mapping else container:
            entry = self._entry_for(item)
            size += costs.ITEM_SIZE + (
                _quoted_size(item) if isinstance(item, str | bytes) else entry.size
            )
            depth = max(depth, entry.depth)
            self.check_size(size)
        if depth >= costs.MAX_DEPTH:
            raise LimitError(f"nests lists more than {costs.MAX_DEPTH} deep")
        return size, depth + 1

    def _hold(self, size_bytes: int) -> None:
        self._held_bytes += size_bytes
        if self._held_bytes > self._memory_bytes * 5 // 8:
            self._drop_unused()
            if self._held_bytes > self._memory_bytes // 2:  # the other half is for an operation
                raise self._out_of_memory()

    def _drop_unused(self) -> None:
        for key in reversed(list(self._entries)):  # a list is tracked after its items
            if _is_unused(self._entries[key]):
                self._held_bytes -= self._entries.pop(key).held_bytes
