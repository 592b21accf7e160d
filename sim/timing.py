"""The timing model: when instructions start and retire.

The sequencer dispatches in order into a queue for each unit. An instruction starts once its unit is free and the
previous owner of each bank that it names has retired, and from then on only a slow memory can stall it.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tandem.isa.arithmetic import has_header
from tandem.isa.config import OPERANDS, ChipConfig
from tandem.isa.encoding import HEADER_LINES, SLIDING_TAPS, Alu, Filter, Format, Instruction, Opcode, Unit
from tandem.sim import vector_timing
from tandem.sim.dma_patterns import Stretch

Count = TypeVar("Count", int, NDArray[Any])

MAD_CYCLES = 3
DIV_CYCLES = 34
LOOP_CYCLES = 3
SERIAL_CYCLES = 35
"""A sequencer that is not pipelined multiplies and shifts a bit a cycle, which takes this long."""
READ_CYCLES, EXECUTE_CYCLES, CHECK_CYCLES = 3, 2, 18
"""It also takes this much longer to read operands, to execute a scalar instruction, and to dispatch any other."""
JUMP_CYCLES = 3
"""Every taken jump costs this many more cycles."""
DISPATCH_CYCLES = 4
"""An instruction takes this long to reach its queue. It shows only at the start, and when the sequencer waits."""
FENCE_CYCLES = 1
"""A transfer with the wait bit starts at least this long after the other engine's earlier ones have retired."""
TRANSFER_LEAD = 9
"""A transfer without indices moves its first piece this many cycles after it starts."""
INDEX_CYCLES, BIT_SERIAL_INDEX_CYCLES = 6, 37
"""Reading an index and multiplying it by its stride adds this much."""
MATRIX_LEAD = 2
"""The matrix unit takes a cycle before an instruction's first step, and one after its last."""
ADDRESS_STEPS = 9
"""The window generator takes this many steps to turn a pixel's coordinates into an address."""


_SCALAR_OPERANDS = {
    **dict.fromkeys((Opcode.CALL, Opcode.RETURN, Opcode.SET), 1),
    **dict.fromkeys((Opcode.ALU, Opcode.BRANCH), 2),
    **dict.fromkeys((Opcode.MAD, Opcode.LOOP, Opcode.NEXT), 3),
}


def scalar_cycles(x: Instruction, config: ChipConfig) -> int:
    """Returns the cycles of a scalar instruction that does not jump."""
    function = x.function if x.opcode is Opcode.ALU else None
    cycles = {Opcode.MAD: MAD_CYCLES, Opcode.LOOP: LOOP_CYCLES, Opcode.NEXT: LOOP_CYCLES}.get(x.opcode, 1)
    if function is Alu.DIV:
        cycles = DIV_CYCLES
    if config.pipelined:
        return cycles
    if x.opcode is Opcode.MAD or function in (Alu.SHL, Alu.SAR):
        cycles = SERIAL_CYCLES
    return _read_cycles(_SCALAR_OPERANDS[x.opcode], config) + cycles + EXECUTE_CYCLES


class SequencerCycles(NamedTuple):
    """The sequencer's cycles around the instructions that are not scalar."""

    boot: int
    """Its time at the start of a run."""
    lead: int
    """From its time until an instruction can be dispatched."""
    resume: int
    """From the end of a peek or a fetch until its time goes on."""
    queue: int
    """The least from an instruction's dispatch, and from its unit's previous start, until it starts."""

    @staticmethod
    def of(config: ChipConfig) -> "SequencerCycles":
        if config.pipelined:
            return SequencerCycles(boot=1 + DISPATCH_CYCLES, lead=0, resume=DISPATCH_CYCLES, queue=2)
        return SequencerCycles(boot=0, lead=_read_cycles(OPERANDS, config) + CHECK_CYCLES, resume=0, queue=14)


def _read_cycles(operands: int, config: ChipConfig) -> int:
    return -(-operands // config.register_ports) + READ_CYCLES


def latency(unit: Unit, config: ChipConfig) -> int:
    """Returns the cycles from an instruction's last cycle in its unit until it retires."""
    levels = config.array.bit_length() - 1
    if unit is Unit.MATRIX:
        stages = 10 if config.convolution else 8
        if config.floats:
            stages = 19 + (levels + 1) // 2
        return stages + levels + config.columns_per_lane
    if unit is Unit.VECTOR:
        return vector_timing.latency(config)
    return config.memory_latency + (4 if unit is Unit.LOAD else 8)


def chunks(count: int, config: ChipConfig) -> int:
    return -(-count // config.array)


def port_sharing(banks: Sequence[int]) -> int:
    """Returns the slowdown from bank conflicts: a bank has one read port, so operands that share one take turns."""
    return max(map(banks.count, banks), default=1)


def chunk_beats(size: int, config: ChipConfig) -> int:
    """Returns the cycles in which a port moves a chunk of elements that have `size` bytes."""
    return max(size * config.array // config.port_bytes, 1)


def shortest_pass(config: ChipConfig) -> int:
    """Returns the fewest steps in a pass: those that load the next weights, or that bring an accumulator round."""
    return max(config.array, 9 if config.floats else 6 if config.convolution else 4)


def fill_steps(config: ChipConfig) -> int:
    """Returns the steps that it takes to read a block of weights, or to find a pixel, and then to load the array."""
    return 1 + max(config.array + 1, ADDRESS_STEPS) + config.array


def array_cycles(
    config: ChipConfig,
    *,
    panels: Count,
    passes: Count,
    steps: Count,
    outputs: Count,
    size: int,
    loads: Count,
    store_beats: int,
    header_steps: int = 0,
) -> Count:
    """Returns the cycles of the matrix unit's steps, for `panels` chunks of N that each take `passes` passes.

    A step lasts while the ports read a chunk of elements of `size` bytes. Each of a pass's `outputs` may take longer:
    in the first pass if that `loads` its sums, and in the last, which stores them in `store_beats` cycles.
    """
    fill, beats, idle = fill_steps(config), chunk_beats(size, config), np.maximum(shortest_pass(config) - steps, 0)
    loading, storing = loads * (config.columns_per_lane - beats), max(store_beats - beats, 0)
    waits = loading + storing - (passes <= 1) * np.minimum(loading, storing)
    cycles: Count = beats * (fill + panels * (header_steps + passes * (steps + idle)) - idle) + panels * outputs * waits
    return cycles


def matmul_cycles(
    m: int, n: int, k: int, config: ChipConfig, *, size: int, a_transposed: bool, accumulates: bool, sharing: int = 1
) -> int:
    """Returns how long a matmul occupies the weight-stationary array, if its wider operand has `size` bytes.

    Each block of b stays in the array while the rows of a stream past, and the next block is loaded behind it. A
    transposed a goes through a transposer, which takes only whole blocks.
    """
    cycles = array_cycles(
        config,
        panels=chunks(n, config),
        passes=chunks(k, config),
        steps=chunks(m, config) * config.array if a_transposed else m,
        outputs=m,
        size=size,
        loads=int(accumulates),
        store_beats=config.columns_per_lane,
    )
    return MATRIX_LEAD + sharing * int(cycles)


def sliding_taps(function: Filter, taps: int, dilation: int, config: ChipConfig) -> int:
    """Returns how many of the taps in a row of a window one pass takes."""
    slides = function in (Filter.DEPTHWISE, Filter.SUM) and dilation == 1
    return min(taps, SLIDING_TAPS, config.array) if slides else 1


def convolution_cycles(
    function: Filter,
    config: ChipConfig,
    *,
    rows: int,
    width: int,
    columns: int,
    depth: int,
    taps: tuple[int, int],
    stride: int,
    dilation: int,
    format: Format,
    continues: bool,
    output_size: int | None,
) -> int:
    """Returns how long a convolution occupies the array. `stride` and `dilation` are those along a row.

    Its image has this format, and its output elements of `output_size` bytes. A partial one has no output. A pass
    takes a step for each output pixel. Where the window slides, it takes one for each pixel of the image.
    """
    run, words = sliding_taps(function, taps[1], dilation, config), config.columns_per_lane
    slowest, store_beats, draining = max(config.columns_per_output_lane, words), words, 0
    headed = has_header(format, continues=continues, partial=output_size is None)
    if output_size is not None:
        store_beats = max(config.columns_per_output_lane, chunk_beats(output_size, config))
        draining = slowest - words + 9
        if config.floats:  # The output lanes have a stage more, and so has a narrower, or three for small floats.
            draining += 4 if config.float16 or config.float8 else 2
    cycles = array_cycles(
        config,
        panels=chunks(columns, config),
        passes=taps[0] * -(-taps[1] // run) * (chunks(depth, config) if function is Filter.DENSE else 1),
        steps=rows * (width if run == 1 else (width - 1) * stride + run),
        outputs=rows * width,
        size=format.size,
        loads=int(continues),
        store_beats=store_beats,
        header_steps=HEADER_LINES * slowest if headed else 0,
    )
    return MATRIX_LEAD + int(cycles) + draining


NEVER = 1 << 62
"""This stands for a time that is not yet known, which happens only with a memory that is not ideal."""


@dataclass(slots=True, eq=False)
class Issue:
    """The timing of one instruction."""

    unit: Unit
    dispatch: int
    after: tuple[int, int]
    """This many loads, and this many stores, have retired before it starts, whatever the memory's timing."""
    start: int = NEVER
    free: int = NEVER
    """Its unit can start another instruction in this cycle."""
    retire: int = NEVER


class Horizon(NamedTuple):
    """The time by which all that the sequencer had dispatched at some point has retired."""

    now: int
    latest: Sequence[Issue] = ()

    @property
    def time(self) -> int:
        return max([self.now, *(issue.retire for issue in self.latest)])


_Owner: TypeAlias = tuple[Issue, int, int]
"""This is an instruction, with how many loads and stores are sure to have retired when it has."""
_LOAD, _STORE = Unit.LOAD, Unit.STORE


@dataclass
class _Queue:
    recent: deque[Issue]
    """These are as many of the latest instructions as may wait or be in flight."""
    latest: _Owner
    issued: int = 0
    busy: int = 0
    blocked: int = 0
    after: tuple[int, int] = (0, 0)


class Scoreboard:
    """The scoreboard with the ideal memory, where an instruction's times are known as soon as it is dispatched."""

    def __init__(self, config: ChipConfig) -> None:
        self.sequencer = SequencerCycles.of(config)
        self.now = self.sequencer.boot
        """This is the sequencer's time. The next instruction can be dispatched its `lead` cycles later."""
        nothing, kept = Issue(_LOAD, 0, (0, 0), start=-1, free=0, retire=0), max(config.queue_depth, config.banks)
        self.queues = [_Queue(deque([nothing] * kept, kept), (nothing, 0, 0)) for _ in Unit]
        self.owners = [(nothing, 0, 0)] * config.banks
        """This holds each bank's last owner."""
        self._queue_depth, self._most_in_flight = config.queue_depth, config.banks
        self._latencies = [latency(unit, config) for unit in Unit]

    def issue(
        self, unit: Unit, banks: Sequence[int], occupancy: int, *, wait: bool = False, stretches: Iterable[Stretch] = ()
    ) -> Issue:
        """Times an instruction. With `wait`, a load waits for all earlier stores, and a store for all earlier loads.

        `occupancy` holds with the ideal memory. For any other, a transfer's `stretches` say what it asks of memory.
        """
        queue, owners, fence = self.queues[unit], self.owners, None
        (loads, stores), recent = queue.after, queue.recent
        while (room := recent[-self._queue_depth].start) == NEVER:
            self.serve_burst()
        # This is the simulator's innermost code, and `max` is slower.
        dispatch = room + 1 if room >= (earliest := self.now + self.sequencer.lead) else earliest
        awaited = [recent[-self._most_in_flight]]
        for bank in banks:
            owner, loaded, stored = owners[bank]
            awaited.append(owner)
            loads = loaded if loaded > loads else loads
            stores = stored if stored > stores else stores
        if wait:
            fence, loaded, stored = self.queues[1 - unit].latest
            loads, stores = max(loads, loaded), max(stores, stored)
        queue.after = after = loads, stores
        self._schedule(issue := Issue(unit, dispatch, after), recent[-1], awaited, fence, occupancy, stretches)
        recent.append(issue)
        queue.issued = issued = queue.issued + 1
        queue.latest = latest = issue, issued if unit is _LOAD else loads, issued if unit is _STORE else stores
        for bank in banks:
            owners[bank] = latest
        self.now = dispatch + 1
        return issue

    def _schedule(
        self,
        issue: Issue,
        previous: Issue,
        awaited: Sequence[Issue],
        fence: Issue | None,
        occupancy: int,
        stretches: Iterable[Stretch],
    ) -> None:
        """Starts an instruction after its unit's `previous` one, once those that are `awaited` have retired."""
        due = (previous.start if previous.start > issue.dispatch else issue.dispatch) + self.sequencer.queue
        start = due = previous.free if previous.free > due else due
        for other in awaited:
            start = other.retire if other.retire > start else start
        if fence:
            start = max(start, fence.retire + FENCE_CYCLES)
        issue.start, issue.free = start, start + occupancy
        issue.retire = start + occupancy + self._latencies[issue.unit]
        queue = self.queues[issue.unit]
        queue.blocked += start - due
        queue.busy += occupancy

    def busy(self, unit: Unit) -> int:
        return self.queues[unit].busy

    @property
    def next_burst(self) -> int:
        """Returns when memory can begin the earliest burst that it has yet to serve."""
        return NEVER

    def serve_burst(self) -> bool:
        raise AssertionError("the ideal memory leaves no time unknown")

    def retirement(self, issue: Issue) -> int:
        """Returns when an instruction retires. Nothing may be dispatched before that time afterwards."""
        while issue.retire == NEVER:
            self.serve_burst()
        return issue.retire

    @property
    def horizon(self) -> Horizon:
        return Horizon(self.now, [queue.recent[-1] for queue in self.queues])

    @property
    def drained(self) -> int:
        """Returns when all has retired, if nothing more is dispatched."""
        return max(self.now, *map(self.retirement, self.horizon.latest))
