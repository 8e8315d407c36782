"""Two kinds of chart, as SVG elements. The page's style sheet colours them by class."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal
from xml.etree.ElementTree import Element, SubElement

_LEFT, _RIGHT, _TOP, _BOTTOM, _LEGEND = 48, 14, 22, 40, 20
_CHARACTER = 6.4  # about as wide as one is

Kind = Literal["runs", "line", "tuned", "default"]


@dataclass(frozen=True)
class Series:
    name: str
    kind: Kind
    points: Sequence[tuple[float, float]]
    labels: Sequence[str] = ()  # one for each point, or none


def _add(parent: Element, tag: str, text: str | None = None, **values: object) -> Element:
    element = SubElement(parent, tag)
    for name, value in values.items():
        shown = f"{value:.1f}" if isinstance(value, float) else str(value)
        element.set(name.rstrip("_").replace("_", "-"), shown)
    element.text = text
    return element


def _canvas(width: int, height: int, label: str) -> Element:
    return Element("svg", {"viewBox": f"0 0 {width} {height}", "role": "img", "aria-label": label})


class _Axis:
    """From round number to round number, or over named places."""

    def __init__(
        self, values: Sequence[float], start: float, end: float, names: Sequence[str] = ()
    ) -> None:
        self._start, self._end = start, end
        if names:
            self._low, self._high = -0.5, len(names) - 0.5
            self.ticks = dict[float, str](enumerate(names))
            return
        low, high = min([0, *values]), max(values, default=0) or 1
        rough = (high - low) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= rough * 0.999)
        steps = range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)
        self._low, self._high = steps[0] * step, steps[-1] * step
        self.ticks = {n * step: f"{n * step:g}" for n in steps}

    def __call__(self, value: float) -> float:
        share = (value - self._low) / (self._high - self._low)
        return self._start + share * (self._end - self._start)


def _draw(svg: Element, kind: str, places: Sequence[tuple[float, float]]) -> None:
    if kind == "line":
        _add(svg, "polyline", points=" ".join(f"{x:.1f},{y:.1f}" for x, y in places), class_=kind)
        return
    for x, y in places:
        _add(svg, "circle", cx=float(x), cy=float(y), r=3 if kind == "runs" else 5, class_=kind)


def plot(
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    names: Sequence[str] = (),
    *,
    small: bool = False,
) -> Element:
    """With `names`, x is an index into them."""
    series = [one for one in series if one.points]
    width, height, legend = (300, 190, 0) if small else (460, 280, _LEGEND)
    bottom = height - _BOTTOM - legend
    svg = _canvas(width, height, f"{y_label} against {x_label}")
    x = _Axis([x for one in series for x, _ in one.points], _LEFT, width - _RIGHT, names)
    y = _Axis([y for one in series for _, y in one.points], bottom, _TOP)
    for value, text in y.ticks.items():
        _add(svg, "line", x1=_LEFT, x2=width - _RIGHT, y1=y(value), y2=y(value), class_="grid")
        _add(svg, "text", text, x=_LEFT - 6, y=y(value) + 4, text_anchor="end")
    for value, text in x.ticks.items():
        _add(svg, "text", text, x=x(value), y=bottom + 16, text_anchor="middle")
    _add(svg, "text", y_label, x=4, y=12, class_="axis")
    middle = (_LEFT + width) // 2
    _add(svg, "text", x_label, x=middle, y=bottom + 33, text_anchor="middle", class_="axis")
    left = float(_LEFT)
    for one in series:
        _draw(svg, one.kind, [(x(a), y(b)) for a, b in one.points])
        for text, (a, b) in zip(one.labels, one.points, strict=False):
            shift, anchor = (-8, "end") if x(a) > 0.8 * width else (8, "start")
            _add(svg, "text", text, x=x(a) + shift, y=y(b) + 13, text_anchor=anchor, class_="axis")
        if not small:
            shifts = (-7, 7) if one.kind == "line" else (0,)
            _draw(svg, one.kind, [(left + shift, height - 8) for shift in shifts])
            _add(svg, "text", one.name, x=left + 11, y=height - 4)
            left += 30 + _CHARACTER * len(one.name)
    return svg


def bars(rows: Mapping[str, Mapping[str, float]], unit: str) -> Element:
    """A stacked bar for each row. All rows have the same parts."""
    parts, width, left = list(next(iter(rows.values()))), 460, 56
    legend_top = 34 * len(rows) + 20
    svg = _canvas(
        width, legend_top + 18 * math.ceil(len(parts) / 2), f"{', '.join(parts)}, in {unit}"
    )
    scale = (width - left - 70) / max(sum(row.values()) for row in rows.values())
    for index, (name, row) in enumerate(rows.items()):
        x, y = float(left), 34 * index + 4
        _add(svg, "text", name, x=left - 8, y=y + 17, text_anchor="end")
        for number, (part, value) in enumerate(row.items()):
            bar = _add(
                svg, "rect", x=x, y=y, width=float(value * scale), height=26, class_=f"p{number}"
            )
            _add(bar, "title", f"{part}: {value:.1f} {unit}")
            x += value * scale
        _add(svg, "text", f"{sum(row.values()):.4g} {unit}", x=x + 6, y=y + 17)
    for number, part in enumerate(parts):
        x, y = left + number % 2 * 190, legend_top + number // 2 * 18
        _add(svg, "rect", x=x, y=y - 9, width=10, height=10, class_=f"p{number}")
        _add(svg, "text", part, x=x + 15, y=y)
    return svg
