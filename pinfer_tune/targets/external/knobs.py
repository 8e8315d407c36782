"""A runtime's knobs, what the user fixes of them, and the space that is left."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from pinfer_tune.results.tuned import Setting
from pinfer_tune.search.coordinates import Chooser, Coordinates
from pinfer_tune.system.errors import InputError, unknown
from pinfer_tune.system.units import parse_number

Value = int | float | str
Values = Mapping[str, Value]

UNSET = ""  # the program's own default

_MOST_ALTERNATIVES = 4  # that seed the search, for each knob


@dataclass(frozen=True)
class Knob:
    name: str
    default: Value
    choices: tuple[Value, ...]  # numbers in rising order
    idle: str = ""  # why it is not searched, unless the user asks; empty if it is
    lossy: bool = False
    start: Value | None = None  # where the search starts, if the default is not among the choices
    redundant: tuple[Value, ...] = ()  # values that act like a choice, so only --set tries them
    rounds: bool = False  # it changes how results are rounded, so a winner is checked
    locked: str = ""  # why even --set cannot move it from its default

    @property
    def numbers(self) -> list[int | float]:
        return [choice for choice in self.choices if not isinstance(choice, str)]

    @property
    def ordered(self) -> bool:
        return len(self.numbers) == len(self.choices)

    def _value(self, text: str) -> Value:
        values = (*self.choices, *self.redundant, self.default)
        named = {str(value).lower() or "unset": value for value in values}
        if (word := text.strip().lower() or "unset") in named:
            return named[word]
        if not self.numbers:
            raise unknown(self.name, text, named)
        try:
            number = parse_number(text)
        except InputError as error:
            raise InputError(f"{self.name}: {error}") from error
        if any(isinstance(choice, float) for choice in self.numbers):
            return number
        if number % 1 or number < 0 <= self.numbers[0]:
            raise InputError(f"{self.name} takes a whole number like {self.numbers[0]}, not {text}")
        return int(number)

    def _asked(self, text: str) -> list[Value]:
        if ".." in text and self.numbers:
            low, high = map(self._value, text.split("..", 1))
            if isinstance(low, str) or isinstance(high, str) or low > high:
                raise InputError(f"{self.name}={text} is not a range of numbers from low to high")
            return [*sorted({low, high, *(n for n in self.numbers if low < n < high)})]
        whole = text in self.choices or (
            re.fullmatch(r"-?0,\d+", text.strip()) and float in map(type, self.choices)
        )
        values = dict.fromkeys(map(self._value, [text] if whole else text.split(",")))
        return sorted(values, key=lambda v: (0, 0) if isinstance(v, str) else (1, v))

    def narrowed(self, text: str) -> "Knob":
        """The knob, limited to one value, a list or a range. The default moves inside the limit."""
        choices = self._asked(text)
        if self.locked and choices != [self.default]:
            raise InputError(f"{self.name}={text} {self.locked}")
        default, numbers = self.default, [one for one in choices if not isinstance(one, str)]
        if default not in choices:
            near = self.start if isinstance(default, str) else default
            middle = near if isinstance(near, int | float) else 0
            default = min(numbers, key=lambda number: abs(number - middle), default=choices[0])
        return replace(self, default=default, choices=tuple(choices), idle="")

    def choose(self, chooser: Chooser) -> Value:
        if self.idle or len(self.choices) == 1:
            return self.default
        if self.ordered:
            return self.choices[chooser.suggest_int(f"{self.name}_index", 0, len(self.choices) - 1)]
        named = {str(choice): choice for choice in self.choices}
        return named[chooser.suggest_categorical(self.name, list(named))]

    def coordinates(self) -> list[Coordinates]:
        """The start, and then a few others that span the choices."""
        start = self.default if self.default in self.choices else self.start
        count = len(self.choices)
        first = self.choices.index(start) if start in self.choices else count // 2 * self.ordered
        steps = min(count, _MOST_ALTERNATIVES + 1) - 1
        spread = (round(step * (count - 1) / max(steps, 1)) for step in range(steps + 1))
        return [
            {f"{self.name}_index": index} if self.ordered else {self.name: str(self.choices[index])}
            for index in dict.fromkeys([first, *spread])
        ]


def lossy_changes(knobs: Sequence[Knob], values: Values) -> list[str]:
    """The names of the lossy knobs that are not at their defaults."""
    return [knob.name for knob in knobs if knob.lossy and values[knob.name] != knob.default]


def narrowed(knobs: Sequence[Knob], asked: Mapping[str, str]) -> list[Knob]:
    names = [knob.name for knob in knobs]
    if strange := [name for name in asked if name not in names]:
        raise unknown("knob", strange[0], names)
    return [knob.narrowed(asked[knob.name]) if knob.name in asked else knob for knob in knobs]


@dataclass(frozen=True)
class Space:
    knobs: Sequence[Knob]
    allows: Callable[[Values], bool]

    @property
    def default(self) -> Setting:
        return Setting({knob.name: knob.default for knob in self.knobs})

    def suggest(self, chooser: Chooser) -> Setting | None:
        values = {knob.name: knob.choose(chooser) for knob in self.knobs}
        return Setting(values) if self.allows(values) else None

    def seeds(self) -> Iterator[Coordinates]:
        """The start, and then points that each differ from it in one knob."""
        varied = [knob.coordinates() for knob in self.knobs if not knob.idle]
        start = {name: value for first, *_ in varied for name, value in first.items()}
        yield start
        for turn in range(1, max(map(len, varied), default=0)):
            yield from (start | others[turn] for others in varied if turn < len(others))

    def notes(self) -> Iterator[str]:
        for why in dict.fromkeys(knob.idle for knob in self.knobs if knob.idle):
            names = ", ".join(knob.name for knob in self.knobs if knob.idle == why)
            yield f"Not searched, {why}: {names}."
