"""Independent calls of one kernel, such as an optimizer makes for equal layers, gathered into one launch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.steps import BufferSlice, ControlFlow, KernelCall, MemorySpace, Step


@dataclass(frozen=True)
class FusedLaunch(KernelCall):
    """Its places are those of each call in turn."""

    count: int


def fuse_launches(steps: Sequence[Step], most: Callable[[Kernel], int]) -> tuple[Step, ...]:
    """`most` says how many calls of a kernel one launch can make."""
    result: list[Step] = []
    for are_calls, run in groupby(steps, lambda step: isinstance(step, KernelCall)):
        if are_calls:
            result += _gathered([step for step in run if isinstance(step, KernelCall)], most)
        else:
            result += (
                replace(x, bodies=tuple(fuse_launches(body, most) for body in x.bodies))
                if isinstance(x, ControlFlow)
                else x
                for x in run
            )
    return tuple(result)


def _gathered(calls: Sequence[KernelCall], most: Callable[[Kernel], int]) -> Iterator[Step]:
    """A call joins the latest launch of its kernel, unless that one or a later touches what it must follow."""
    cells, count = _cells([place for call in calls for place in call.places])
    written, touched = np.full((2, count), -1)
    launches: list[list[KernelCall]] = []
    latest: dict[Kernel, int] = {}
    for call in calls:
        output, *inputs = (cells[place, place.nbytes] for place in call.places)
        after = max(touched[output].max(initial=-1), *(written[x].max(initial=-1) for x in (output, *inputs)))
        if (turn := latest.get(call.kernel, -1)) <= after or len(launches[turn]) >= most(call.kernel):
            turn = latest[call.kernel] = len(launches)
            launches.append([])
        launches[turn].append(call)
        written[output] = turn
        for x in (output, *inputs):
            touched[x] = np.maximum(touched[x], turn)
    for first, *others in launches:
        places = tuple(place for call in (first, *others) for place in call.places)
        rechecks = all(call.rechecks for call in (first, *others))
        yield FusedLaunch(places, first.kernel, first.layers, 1 + len(others), rechecks=rechecks) if others else first


def _cells(places: Sequence[BufferSlice]) -> tuple[dict[tuple[BufferSlice, object], slice], int]:
    """Cuts memory into cells, and gives those that each place covers. With dynamic sizes the arena is one."""
    arena = [place for place in places if place.space is MemorySpace.ARENA]
    fixed = all(isinstance(size, int) for place in arena for size in (place.offset, place.nbytes))

    def ends(place: BufferSlice) -> list[tuple[int, int, int]]:
        span = (place.offset, place.offset + place.nbytes) if fixed and place.space is MemorySpace.ARENA else (0, 1)
        return [(place.space.value, place.index, int(end)) for end in span]

    numbers = {end: i for i, end in enumerate(sorted({end for place in places for end in ends(place)}))}
    return {(x, x.nbytes): slice(*(numbers[end] for end in ends(x))) for x in places}, len(numbers)
