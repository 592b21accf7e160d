"""Software pipelining: runs each pipeline's producer some steps ahead of its consumer, through a ring of buffers.

An asynchronous copy lands by itself. With two stages it is issued before the consumer runs, and with more after it. Any
other operand is loaded before the consumer, waits in registers, and is converted and stored after it.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Block, Less, Memory, Op, Program, Tile, Unroll, Variable, capacity

_COPY_BYTES = 16


def replace_copies(program: Program, rule: Callable[[ir.Load, ir.Store], Op | None]) -> Program:
    """Offers the rule each load of a producer that is only stored. What it returns takes the place of both."""

    def converted(op: Op) -> tuple[Op]:
        if not isinstance(op, ir.Pipeline):
            return (op,)
        loads = {x.result.name: x for x in op.produce if isinstance(x, ir.Load)}
        uses, new = Counter(name for x in op.produce for name in x.reads), dict[int, list[Op]]()
        for store in (x for x in op.produce if isinstance(x, ir.Store) and not x.mask and uses[x.value.name] == 1):
            if (load := loads.get(store.value.name)) and (copy := rule(load, store)):
                new[id(load)], new[id(store)] = [], [copy]
        return (replace(op, produce=tuple(x for old in op.produce for x in new.get(id(old), [old]))),)

    return program.rewrite(converted)


def use_async_copies(program: Program) -> Program:
    """Replaces a producer's copies of aligned 16-byte vectors by `cp.async`. It runs after vectorisation."""

    def async_copy(load: ir.Load, store: ir.Store) -> ir.AsyncCopy | None:
        vector, source = load.vector, program.buffers[load.address.buffer]
        if not (vector and vector.aligned and store.vector == replace(vector, partial=())):
            return None
        if source.memory is not Memory.GLOBAL or capacity(vector.layout) * source.dtype.itemsize != _COPY_BYTES:
            return None
        return ir.AsyncCopy(store.address, load.address, (*load.mask, *load.valid), vector)

    return replace_copies(program, async_copy)


def software_pipeline(program: Program) -> Program:
    def lowered(op: Op) -> Block:
        return _Pipeliner(op, program).lowered() if isinstance(op, ir.Pipeline) else (op,)

    return program.rewrite(lowered)


class _Pipeliner:
    def __init__(self, pipeline: ir.Pipeline, program: Program) -> None:
        self._pipeline, self._program = pipeline, program
        self._turn = Tile(f"{pipeline.result.name}_turn", program.index_type)
        self._is_async = any(isinstance(op, ir.AsyncCopy) for op in pipeline.produce)
        self._copies_late = pipeline.stages > 2

    def lowered(self) -> Block:
        pipeline, ahead = self._pipeline, self._pipeline.stages - 1
        barrier: Block = (ir.Barrier(),) if self._program.threads > 1 else ()
        consume = ir.When((), (*self._enter(0), ir.When(pipeline.condition, pipeline.consume)))
        if not ahead:
            step = (
                *self._enter(0),
                ir.When(
                    pipeline.condition,
                    (*pipeline.produce, *self._commit, *self._wait(0), *barrier, *pipeline.consume, *barrier),
                ),
            )
            return (ir.Loop(self._turn, 0, pipeline.count, 1, Unroll.NONE, step),)
        loads, copies, finish = self._split()
        prologue = (*self._enter(0), *loads, *copies, *finish)
        middle = (consume, *copies) if self._copies_late else (*copies, consume)
        # Loads stand before the barrier, or ptxas sinks them to their uses, and nothing hides their latency.
        step = (*self._enter(ahead), *loads, *self._wait(ahead - 1), *barrier, *middle, *finish)
        return (
            ir.Loop(self._turn, 0, ahead, 1, Unroll.FULLY, prologue),
            ir.Loop(self._turn, 0, pipeline.count, 1, Unroll.NONE, step),
            *self._wait(0),
        )

    @property
    def _commit(self) -> Block:
        return (ir.CommitCopies(),) if self._is_async else ()

    def _wait(self, pending: int) -> Block:
        return (ir.WaitCopies(pending),) if self._is_async else ()

    def _enter(self, ahead: int) -> Block:
        """Sets the pipeline's step, and picks the stage of its buffers."""
        pipeline = self._pipeline
        step = Variable(self._turn.name, 1 << 30, self._turn, max=1 << 30) + ahead
        return ir.Index(pipeline.result, step), ir.UseStage(tuple(pipeline.buffers), step % pipeline.stages)

    def _split(self) -> tuple[Block, Block, Block]:
        """Returns the loads with what they need, the asynchronous copies, and the rest.

        A step that will not be consumed reads nothing.
        """
        pipeline, needed = self._pipeline, set[str]()
        step = Variable(pipeline.result.name, 1 << 30, pipeline.result, max=1 << 30)
        wanted = (Less(step, pipeline.count), *pipeline.condition)
        loads, copies, finish = list[Op](), list[Op](), list[Op]()
        for op in reversed(pipeline.produce):
            if isinstance(op, ir.AsyncCopy):
                # A mask, unlike a branch, lets ptxas place a late copy among the consumer's last instructions.
                copies.append(replace(op, mask=(*wanted, *op.mask)) if self._copies_late else ir.When(wanted, (op,)))
            elif isinstance(op, ir.Load | ir.CheckIndex):
                loads.append(replace(op, valid=(*wanted, *op.valid)))
            elif isinstance(op, ir.Definition) and op.result.name in needed:
                loads.append(op)
            else:
                finish.append(op)
                continue
            needed |= op.reads
        return tuple(reversed(loads)), (*reversed(copies), *self._commit), tuple(reversed(finish))
