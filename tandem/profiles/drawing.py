"""The HTML and SVG elements of a report. A page has no script and is built as a tree, so a model's names stay text."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple
from xml.etree.ElementTree import Element, tostring

WIDTH = 960
HEIGHT = 400
MARGIN = 56
TRACK = 22
"""The height of one track of a timeline. All four are in SVG units."""
_SHORT = 24
"""A cell with fewer characters never wraps."""


def tag(name: str, content: str | Iterable[Element] = (), **attributes: str | float) -> Element:
    texts = {key.rstrip("_"): x if isinstance(x, str) else f"{x:.2f}" for key, x in attributes.items()}
    element = Element(name, texts)
    if isinstance(content, str):
        element.text = content
    else:
        element.extend(content)
    return element


def document(title: str, body: Iterable[Element]) -> str:
    style = files("tandem.profiles").joinpath("page.css").read_text(encoding="utf-8")
    head = tag("head", [tag("meta", charset="utf-8"), tag("title", title), tag("style", style)])
    whole = tag("html", [head, tag("body", [tag("h1", title), *body])], lang="en")
    return f"<!doctype html>\n{tostring(whole, 'unicode', method='html')}\n"


def key(kinds: Iterable[str], labels: Mapping[str, str] = {}) -> Element:
    return tag("p", [tag("span", labels.get(kind, kind), class_=f"key {kind}") for kind in dict.fromkeys(kinds)])


def mark(shape: str, kind: str, hint: str, **place: float) -> Element:
    return tag(shape, [tag("title", hint)], class_=kind, **place)


def picture(marks: Iterable[Element], height: int) -> Element:
    return tag("svg", marks, viewBox=f"0 0 {WIDTH} {height}")


def table(rows: Sequence[Sequence[str]], hints: Sequence[str], texts: int) -> Element:
    """Returns a table whose first row is the headings. The first `texts` columns are text, and the rest figures."""

    def row(cell: str, cells: Sequence[str], hint: str) -> Element:
        kinds = ("figure" if i >= texts else "short" if len(x) < _SHORT else "" for i, x in enumerate(cells))
        return tag("tr", [tag(cell, x, class_=kind) for x, kind in zip(cells, kinds, strict=True)], title=hint)

    return tag("table", map(row, ["th", *["td"] * len(rows)], rows, hints))


@dataclass(frozen=True)
class Axis:
    """A logarithmic axis, from one power of ten to another."""

    powers: range
    first: float
    last: float

    @staticmethod
    def holding(values: Sequence[float], first: float, last: float) -> "Axis":
        return Axis(range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2), first, last)

    def __call__(self, value: float) -> float:
        return self.first + (math.log10(value) - self.powers[0]) / (len(self.powers) - 1) * (self.last - self.first)

    @property
    def ticks(self) -> Iterator[tuple[str, float]]:
        values = [x * 10.0**power for power in self.powers[:-1] for x in ((1, 2, 5) if len(self.powers) < 5 else (1,))]
        return ((f"{value:g}", self(value)) for value in [*values, 10.0 ** self.powers[-1]])


def grid(points: Iterable[tuple[float, float]], up: str, across: str) -> tuple[Axis, Axis, list[Element]]:
    """Returns two axes that hold the points, and their grid lines and labels."""
    xs, ys = zip(*points, strict=True)
    x, y = Axis.holding(xs, MARGIN, WIDTH - MARGIN / 2), Axis.holding(ys, HEIGHT - MARGIN, 24)
    marks = [tag("text", up, x=MARGIN, y=12), tag("text", across, x=WIDTH / 2, y=HEIGHT - 12)]
    for text, at in x.ticks:
        marks += [tag("line", x1=at, x2=at, y1=y.first, y2=y.last), tag("text", text, x=at, y=y.first + 18)]
    for text, at in y.ticks:
        marks += [tag("line", x1=x.first, x2=x.last, y1=at, y2=at), tag("text", text, x=MARGIN / 2, y=at + 4)]
    return x, y, marks


def polyline(corners: Iterable[tuple[float, float]]) -> Element:
    return tag("polyline", points=" ".join(f"{a:.1f},{b:.1f}" for a, b in corners))


class Point(NamedTuple):
    intensity: float
    rate: float
    time: float
    kind: str
    hint: str


def roofline(points: Sequence[Point], ridges: Sequence[tuple[float, float]], up: str, across: str) -> list[Element]:
    x, y, marks = grid([*(point[:2] for point in points), *ridges], up, across)
    for ridge, rate in ridges:
        fall = max(10.0 ** x.powers[0] / ridge, 10.0 ** y.powers[0] / rate)
        marks.append(polyline([(x(ridge * fall), y(rate * fall)), (x(ridge), y(rate)), (x.last, y(rate))]))
    longest = max(point.time for point in points)
    for intensity, rate, time, kind, hint in points:
        marks.append(mark("circle", kind, hint, cx=x(intensity), cy=y(rate), r=max(14 * math.sqrt(time / longest), 2)))
    return [tag("h2", "Roofline"), tag("p", "A circle's area follows its time."), picture(marks, HEIGHT)]
