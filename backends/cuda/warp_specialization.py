"""Hopper's lowering of pipelines: TMA copies, and warp specialisation.

The program is split in two. A producer warpgroup keeps the loops and the pipelines' producers, and two consumer
warpgroups keep all the rest. Each pipeline becomes a ring of buffers with a "full" and an "empty" mbarrier for each.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Self

from tandem.backends.gpu.tensor_maps import BOX_BYTES, BOX_ROWS, TensorMap, describe
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.symbolic import Size, symbols, terms
from tandem.compiler.tile import ir
from tandem.compiler.tile.dots import WARPGROUP
from tandem.compiler.tile.ir import (
    Block,
    Buffer,
    Less,
    Memory,
    Op,
    Program,
    Tile,
    Unroll,
    Variable,
    dimensions_of,
    walk,
)
from tandem.compiler.tile.passes.pipelining import replace_copies

MBARRIERS = "mbarriers"
_SCALAR_WORK = (ir.Constant, ir.Index, ir.Load, ir.Map, ir.Cast, ir.Where, ir.Assign, ir.Loop, ir.When)


@dataclass(frozen=True)
class TmaCopy(Op):
    """Starts to fill a whole buffer from a tensor, with zeros beyond its ends."""

    buffer: str
    map: TensorMap
    coordinates: tuple[Size, ...]
    multicast: bool
    """Whether all the cluster's blocks want the same, so that each asks for a part on behalf of all."""
    ring: str = ""


@dataclass(frozen=True)
class Ring:
    name: str
    stages: int
    arrivals: int
    """The producer's threads that arrive at a "full" mbarrier."""


class Action(Enum):
    """What a thread does to a ring. Each is a method of `StageRing` in hopper.cuh."""

    ACQUIRE = auto()
    EXPECT_BYTES = auto()
    ARRIVE_AFTER_COPIES = auto()
    ARRIVE_AFTER_STORES = auto()
    WAIT = auto()
    FENCE = auto()
    RELEASE = auto()
    RELEASE_PREVIOUS = auto()
    ADVANCE = auto()
    SKIP = auto()


@dataclass(frozen=True)
class RingOp(Op):
    ring: str
    action: Action
    operands: tuple[Size, ...] = ()


@dataclass(frozen=True)
class CurrentStage(ir.Definition):
    ring: str


@dataclass(frozen=True)
class FenceRegisters(Op):
    """Tells the C compiler that an asynchronous `wgmma` reads or changes these tiles here."""

    tiles: tuple[Tile, ...]


@dataclass(frozen=True)
class WaitWgmma(Op):
    pending: int


@dataclass(frozen=True)
class PingPong(Op):
    """A consumer waits for its turn at the tensor cores, or passes the turn on."""

    waits: bool


@dataclass(frozen=True)
class Specialize(Op):
    rings: tuple[Ring, ...]
    cluster: int
    consumers: int
    """The warpgroups that read each stage: 2 if they cooperate, and 1 in ping-pong."""
    producer: Block
    consumer: Block

    @property
    def bodies(self) -> tuple[Block, ...]:
        return self.producer, self.consumer

    def with_bodies(self, *bodies: Block) -> Self:
        return replace(self, producer=bodies[0], consumer=bodies[1])

    @property
    def only_tma(self) -> bool:
        """Whether one thread is all that the producer needs."""
        return all(ring.arrivals == 1 for ring in self.rings)


def use_tma(program: Program) -> Program:
    """Replaces a producer's copies of strided matrices by TMA. It needs their masks, so it precedes their removal."""
    return replace_copies(program, partial(_tma_copy, program))


def _tma_copy(program: Program, load: ir.Load, store: ir.Store) -> TmaCopy | None:
    buffer, mask, (offset,) = program.buffers[store.address.buffer], (*load.mask, *load.valid), load.address.index
    (rows, columns), size = buffer.shape, buffer.dtype.itemsize
    edges = [[less for less in mask if not dimensions_of(less.position - index)] for index in store.address.index]
    if list(map(len, (mask, *edges))) != [2, 1, 1] or rows % BOX_ROWS or columns * size % BOX_BYTES:
        return None
    (outer,), (inner,) = edges
    (unit,) = next(monomial for monomial, factor in terms(store.address.index[0]) if factor == 1)
    assert isinstance(unit, ir.Dimension)
    if not (found := describe(ir.slot_of(load.address.buffer), size, offset, inner, outer, unit)):
        return None
    coordinates = (inner.position - store.address.index[1], outer.position - store.address.index[0], *found[1])
    multicast = not any(isinstance(x, Variable) and x.name == ir.RANK for x in symbols(*coordinates))
    return TmaCopy(store.address.buffer, found[0], coordinates, multicast)


def specialize_warps(program: Program, cluster: int) -> Program:
    pipelines = [op for op in walk(program.body) if isinstance(op, ir.Pipeline)]
    rings = tuple(
        Ring(_ring(x), x.stages, sum(1 if a is Action.EXPECT_BYTES else WARPGROUP for a in _arrivals(x)))
        for x in pipelines
    )
    splitter = _Splitter(program)
    both = Specialize(
        rings,
        cluster,
        program.threads // WARPGROUP,
        *(tuple(x(program.body)) for x in (splitter.producer, splitter.consumer)),
    )
    mbarriers = Buffer(dtypes.uint64, Memory.SHARED, (2 * sum(x.stages for x in rings),), start=program.shared_bytes)
    return replace(program, buffers={**program.buffers, MBARRIERS: mbarriers}, body=(both,))


def _ring(pipeline: ir.Pipeline) -> str:
    return f"{pipeline.result.name}_ring"


def _buffers(pipeline: ir.Pipeline) -> tuple[str, ...]:
    return *pipeline.buffers, *(op.buffer for op in pipeline.produce if isinstance(op, TmaCopy))


def _arrivals(pipeline: ir.Pipeline) -> list[Action]:
    """Returns the ways in which a pipeline's producer signals that a stage is full."""
    kinds = {
        TmaCopy: Action.EXPECT_BYTES,
        ir.AsyncCopy: Action.ARRIVE_AFTER_COPIES,
        ir.Store: Action.ARRIVE_AFTER_STORES,
    }
    return [action for kind, action in kinds.items() if any(isinstance(op, kind) for op in pipeline.produce)]


class _Splitter:
    def __init__(self, program: Program) -> None:
        self._program, self._ping_pong = program, program.threads == WARPGROUP
        self._which = Variable(ir.CONSUMER, 2, Tile(ir.CONSUMER, program.index_type), max=1)

    def _steps(self, pipeline: ir.Pipeline, start: Action, body: list[Op]) -> ir.Loop:
        ring, stage = _ring(pipeline), Tile(f"{pipeline.result.name}_stage", self._program.index_type)
        use = ir.UseStage(_buffers(pipeline), Variable(stage.name, pipeline.stages, stage, max=pipeline.stages - 1))
        step = (RingOp(ring, start), CurrentStage(stage, ring), use, *body, RingOp(ring, Action.ADVANCE))
        return ir.Loop(pipeline.result, 0, pipeline.count, 1, Unroll.NONE, (ir.When(pipeline.condition, step),))

    def producer(self, block: Block) -> Iterator[Op]:
        for op in block:
            if isinstance(op, ir.Pipeline):
                yield self._steps(op, Action.ACQUIRE, [*self._produce(op), *self.producer(op.consume)])
            elif any(isinstance(x, ir.Pipeline) for x in walk([op])):
                yield op.with_bodies(*(tuple(self.producer(body)) for body in op.bodies))
            elif all(map(_is_scalar_work, walk([op]))):
                yield op

    def _produce(self, pipeline: ir.Pipeline) -> Iterator[Op]:
        ring, buffers = _ring(pipeline), self._program.buffers
        if copies := [replace(op, ring=ring) for op in pipeline.produce if isinstance(op, TmaCopy)]:
            nbytes = sum(buffers[op.buffer].nbytes // pipeline.stages for op in copies)
            first = Less(ir.Dimension("producer", WARPGROUP, 1, 0, max=WARPGROUP - 1), 1)
            yield ir.When((first,), (RingOp(ring, Action.EXPECT_BYTES, (nbytes,)), *copies))
        yield from (op for op in pipeline.produce if not isinstance(op, TmaCopy))
        yield from (RingOp(ring, action) for action in _arrivals(pipeline) if action is not Action.EXPECT_BYTES)

    def consumer(self, block: Block) -> Iterator[Op]:
        for i, op in enumerate(block):
            if isinstance(op, ir.Pipeline):
                is_main_loop = all(isinstance(x, ir.Dot) for x in op.consume)
                yield from self._main_loop(op) if is_main_loop else [self._consume(op)]
            elif isinstance(op, ir.Loop) and op.persistent and self._ping_pong:
                (pipeline,) = (x for x in walk(op.body) if isinstance(x, ir.Pipeline))
                skip = RingOp(_ring(pipeline), Action.SKIP, (pipeline.count,))
                yield ir.When((Less(0, self._which),), (skip, PingPong(waits=False)))
                body = (*self.consumer(op.body), skip)
                yield replace(op, start=op.start + self._which * op.step, step=2 * op.step, body=body)
            elif isinstance(op, ir.Dot):
                yield from (FenceRegisters((op.result,)), op) if op.accumulates else (op,)
                if not any(isinstance(x, ir.Dot) for x in block[i + 1 : i + 2]):
                    yield WaitWgmma(0)
                    yield FenceRegisters(tuple(x.result for x in _dots_up_to(block, i)))
            else:
                yield op.with_bodies(*(tuple(self.consumer(body)) for body in op.bodies))

    def _fence(self, pipeline: ir.Pipeline) -> list[Op]:
        """What `cp.async` wrote becomes visible to `wgmma` only after a proxy fence."""
        return [RingOp(_ring(pipeline), Action.FENCE)] if Action.ARRIVE_AFTER_COPIES in _arrivals(pipeline) else []

    def _consume(self, pipeline: ir.Pipeline) -> Op:
        """Releases a stage as soon as the last dot that reads it has ended."""
        buffers, body = set(_buffers(pipeline)), list(self.consumer(pipeline.consume))
        last = max(
            i for i, op in enumerate(body) if any(x.buffer in buffers for y in walk([op]) for x in ir.accesses(y)[0])
        )
        if isinstance(body[last], ir.Dot):
            last = next(i for i in range(last, len(body)) if isinstance(body[i], WaitWgmma)) + 1
        body.insert(last + 1, RingOp(_ring(pipeline), Action.RELEASE))
        return self._steps(pipeline, Action.WAIT, [*self._fence(pipeline), *body])

    def _main_loop(self, pipeline: ir.Pipeline) -> Iterator[Op]:
        """Keeps one step's `wgmma` in flight while it issues the next, and so releases each stage a step late."""
        step = Variable(pipeline.result.name, pipeline.count, pipeline.result, max=1 << 30)
        release = RingOp(_ring(pipeline), Action.RELEASE_PREVIOUS)
        fence = FenceRegisters(tuple(op.result for op in pipeline.consume if isinstance(op, ir.Dot)))
        yield fence
        if self._ping_pong:
            yield PingPong(waits=True)
        body = [*self._fence(pipeline), *pipeline.consume, WaitWgmma(1), ir.When((Less(0, step),), (release,))]
        yield self._steps(pipeline, Action.WAIT, body)
        if self._ping_pong:
            yield PingPong(waits=False)
        yield from (WaitWgmma(0), fence, ir.When((Less(0, pipeline.count),), (release,)))


def _is_scalar_work(op: Op) -> bool:
    """Whether an operation works out a number that is the same for all threads, as where a tile lies is."""
    result = op.result if isinstance(op, ir.Definition) else ()
    return isinstance(op, _SCALAR_WORK) and not dimensions_of(tuple(op.parts), result)


def _dots_up_to(block: Block, last: int) -> Iterator[ir.Dot]:
    while last >= 0 and isinstance(op := block[last], ir.Dot):
        yield op
        last -= 1
