"""A GPU's profile as one HTML page."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

from tandem.errors import printable
from tandem.profiles import drawing
from tandem.profiles.drawing import TRACK, WIDTH, Point, tag
from tandem.profiles.parts import Part, length
from tandem.profiles.table import HEADINGS, TEXT_COLUMNS, cells, slowest_first, summary
from tandem.profiles.trace import tracks


def page(title: str, parts: Sequence[Part]) -> str:
    body = [*(tag("p", line) for line in summary(parts)), drawing.key(part.kind for part in parts)]
    if total := length(parts):
        body += [tag("h2", "Timeline"), tag("p", "Each part is drawn once, as long as all its runs."), _timeline(parts)]
    if working := [part for part in parts if part.operations and part.nbytes and part.seconds]:
        points = [
            Point(x.operations / x.nbytes, x.rate(x.operations) / 1e9, x.seconds, x.kind, _hint(x)) for x in working
        ]
        ridges = [(x.operations / x.nbytes, x.operations / 1e9) for x in sorted({part.roof for part in working})]
        body += drawing.roofline(points, ridges, "GFLOP/s", "operations a byte")
    ranked = slowest_first(parts)
    rows = drawing.table([HEADINGS, *(cells(x, total) for x in ranked)], ["", *map(_layers, ranked)], TEXT_COLUMNS)
    return drawing.document(title, [*body, tag("h2", "Parts"), rows])


def _layers(part: Part) -> str:
    return "\n".join(map(printable, part.layers))


def _hint(part: Part) -> str:
    return f"{_layers(part)}\n{part.kind} {part.shape}, {1e6 * part.seconds:,.1f} µs".strip()


def _timeline(parts: Sequence[Part]) -> Element:
    scale, rows = WIDTH / length(parts), tracks(parts)
    marks = [
        drawing.mark(
            "rect", x.kind, _hint(x), x=x.start * scale, y=i * TRACK, width=x.seconds * scale, height=TRACK - 2
        )
        for i, track in enumerate(rows)
        for x in track
    ]
    return drawing.picture(marks, len(rows) * TRACK)
