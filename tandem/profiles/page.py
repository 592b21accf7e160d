"""A profile as one HTML page. It has no script, and is built as a tree, so a model's names stay text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from tandem.errors import printable
from tandem.profiles.parts import Part, length
from tandem.profiles.table import HEADINGS, TEXTS, cells, slowest_first, summary
from tandem.profiles.trace import tracks

_WIDTH, _HEIGHT, _MARGIN, _TRACK = 960, 400, 56, 22


def page(title: str, parts: Sequence[Part]) -> str:
    style = files("tandem.profiles").joinpath("page.css").read_text(encoding="utf-8")
    head = _tag("head", [_tag("meta", charset="utf-8"), _tag("title", title), _tag("style", style)])
    key = [_tag("span", kind, class_=f"key {kind}") for kind in dict.fromkeys(part.kind for part in parts)]
    body = [_tag("h1", title), *(_tag("p", line) for line in summary(parts)), _tag("p", key)]
    if length(parts):
        body += [
            _tag("h2", "Timeline"),
            _tag("p", "Each part is drawn once, as long as all its runs."),
            _timeline(parts),
        ]
    if working := [part for part in parts if part.operations and part.nbytes and part.seconds]:
        body += [_tag("h2", "Roofline"), _tag("p", "A circle's area follows its time."), _roofline(working)]
    body += [_tag("h2", "Parts"), _table(parts)]
    return (
        f"<!doctype html>\n{tostring(_tag('html', [head, _tag('body', body)], lang='en'), 'unicode', method='html')}\n"
    )


def _tag(name: str, content: str | Iterable[Element] = (), **attributes: str | float) -> Element:
    texts = {key.rstrip("_"): x if isinstance(x, str) else f"{x:.2f}" for key, x in attributes.items()}
    element = Element(name, texts)
    if isinstance(content, str):
        element.text = content
    else:
        element.extend(content)
    return element


def _layers(part: Part) -> str:
    return "\n".join(map(printable, part.layers))


def _mark(shape: str, part: Part, **place: float) -> Element:
    hint = f"{_layers(part)}\n{part.kind} {part.shape}, {1e6 * part.seconds:,.1f} µs"
    return _tag(shape, [_tag("title", hint.strip())], class_=part.kind, **place)


def _table(parts: Sequence[Part]) -> Element:
    def row(cell: str, texts: Sequence[str], hint: str) -> Element:
        return _tag("tr", [_tag(cell, x, class_="figure" * (i >= TEXTS)) for i, x in enumerate(texts)], title=hint)

    whole = length(parts)
    return _tag(
        "table", [row("th", HEADINGS, ""), *(row("td", cells(x, whole), _layers(x)) for x in slowest_first(parts))]
    )


def _timeline(parts: Sequence[Part]) -> Element:
    scale, rows = _WIDTH / length(parts), tracks(parts)
    marks = [
        _mark("rect", part, x=part.start * scale, y=i * _TRACK, width=part.seconds * scale, height=_TRACK - 2)
        for i, track in enumerate(rows)
        for part in track
    ]
    return _tag("svg", marks, viewBox=f"0 0 {_WIDTH} {len(rows) * _TRACK}")


@dataclass(frozen=True)
class _Axis:
    """Logarithmic, from one power of ten to another."""

    powers: range
    first: float
    last: float

    @staticmethod
    def holding(values: Sequence[float], first: float, last: float) -> "_Axis":
        return _Axis(range(math.floor(math.log10(min(values))), math.floor(math.log10(max(values))) + 2), first, last)

    def __call__(self, value: float) -> float:
        return self.first + (math.log10(value) - self.powers[0]) / (len(self.powers) - 1) * (self.last - self.first)

    @property
    def ticks(self) -> Iterator[tuple[str, float]]:
        return ((f"{10.0**power:g}", self(10.0**power)) for power in self.powers)


def _roofline(parts: Sequence[Part]) -> Element:
    points = [(part.operations / part.nbytes, part.rate(part.operations) / 1e9) for part in parts]
    ridges = [(roof.operations / roof.nbytes, roof.operations / 1e9) for roof in sorted({part.roof for part in parts})]
    intensities, rates = zip(*points, *ridges, strict=True)
    x, y = _Axis.holding(intensities, _MARGIN, _WIDTH - _MARGIN / 2), _Axis.holding(rates, _HEIGHT - _MARGIN, 24)
    marks = [_tag("text", "GFLOP/s", x=_MARGIN, y=12), _tag("text", "operations a byte", x=_WIDTH / 2, y=_HEIGHT - 12)]
    for text, at in x.ticks:
        marks += [_tag("line", x1=at, x2=at, y1=y.first, y2=y.last), _tag("text", text, x=at, y=y.first + 18)]
    for text, at in y.ticks:
        marks += [_tag("line", x1=x.first, x2=x.last, y1=at, y2=at), _tag("text", text, x=_MARGIN / 2, y=at + 4)]
    for ridge, rate in ridges:
        fall = max(10.0 ** x.powers[0] / ridge, 10.0 ** y.powers[0] / rate)
        corners = [(x(ridge * fall), y(rate * fall)), (x(ridge), y(rate)), (x.last, y(rate))]
        marks.append(_tag("polyline", points=" ".join(f"{a:.1f},{b:.1f}" for a, b in corners)))
    longest = max(part.seconds for part in parts)
    for part, (intensity, rate) in zip(parts, points, strict=True):
        radius = max(14 * math.sqrt(part.seconds / longest), 2)
        marks.append(_mark("circle", part, cx=x(intensity), cy=y(rate), r=radius))
    return _tag("svg", marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}")
