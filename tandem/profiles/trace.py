"""A profile in the JSON trace format that Perfetto opens. Its times are in microseconds."""

import json
import math
from collections.abc import Sequence
from typing import Any

from tandem.profiles.parts import Part


def nanoseconds(part: Part) -> tuple[int, int]:
    return round(1e9 * part.start), round(1e9 * (part.start + part.seconds))


def slice_times(start: int, end: int) -> dict[str, float]:
    """Returns the `ts` and `dur` of a slice, given its ends in nanoseconds."""
    return {"ts": _microseconds(start), "dur": _microseconds(end - start)}


def _microseconds(nanoseconds: int) -> float:
    """Converts a time so that it survives Perfetto, which multiplies by 1000 and truncates.

    Otherwise 1.001 would become 1000 ns, and neighbours would overlap.
    """
    nearest = nanoseconds / 1e3
    return nearest if nearest * 1e3 >= nanoseconds else math.nextafter(nearest, math.inf)


def tracks(parts: Sequence[Part]) -> list[list[Part]]:
    """Spreads the parts over tracks, so that no two on one track overlap."""
    found: list[list[Part]] = []
    for part in sorted(parts, key=nanoseconds):
        free = (track for track in found if nanoseconds(track[-1])[1] <= nanoseconds(part)[0])
        if (track := next(free, None)) is None:
            found.append(track := [])
        track.append(part)
    return found


def trace(title: str, parts: Sequence[Part]) -> str:
    events: list[dict[str, Any]] = [{"ph": "M", "pid": 1, "name": "process_name", "args": {"name": title}}]
    for number, track in enumerate(tracks(parts), 1):
        events += [{"ph": "X", "pid": 1, "tid": number, **_slice(part)} for part in track]
    return json.dumps({"displayTimeUnit": "ns", "traceEvents": events})


def _slice(part: Part) -> dict[str, Any]:
    facts = {"layers": part.layers, "shape": part.shape, "runs": part.runs, "bytes": part.nbytes}
    facts |= {"operations": part.operations, "share of the roofline": part.efficiency}
    if part.blocks:
        facts["blocks"] = f"{part.blocks[0]} to {part.blocks[-1]}"
    return {"name": part.name, "cat": part.kind, **slice_times(*nanoseconds(part)), "args": facts}
