"""The generator for contractions and convolutions, by a plan from `plans`.

An overlapped epilogue is a routine that pauses every few instructions, and goes on after each product of the next
group. So neither it nor the products fill a queue and hold up the other's dispatch.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from tandem.backends.chip.codegen.banks import in_place, most_alive
from tandem.backends.chip.codegen.instruction_selection import FORMATS
from tandem.backends.chip.codegen.ir import (
    Invoke,
    Let,
    Loop,
    Op,
    Pause,
    Range,
    Routine,
    Statement,
    Tile,
    Use,
    Variable,
    When,
    latched,
    nest,
    shifted,
    substituted,
    variable_for,
)
from tandem.backends.chip.codegen.plans import Epilogue, Operand, Plan, Problem, best_plans
from tandem.backends.chip.codegen.tile_body import Geometry, TileBody
from tandem.backends.chip.codegen.transfers import LOAD_FENCE, UNORDERED, Side, even_side, operand_load, windowed
from tandem.backends.chip.codegen.vector_expressions import BroadcastKind, SramValue, constant
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import Access, Axis, ConvolutionKernel, MatmulKernel
from tandem.compiler.ir.symbolic import (
    Size,
    Symbol,
    coefficient,
    product,
    symbols,
    vmax,
    vmin,
)
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Format, Lane, Opcode, Sticky

_TRIES = 12
_WITHIN = Variable("within", max=2**20)
"""Stands for how far a tile is into its group."""


def tiled_products(
    kernel: MatmulKernel, config: ChipConfig, precision: DType, most: int
) -> list[tuple[Size, Iterator[list[Statement]]]]:
    """Up to `most` variants, each with a size that is positive where a later one suits better.

    A variant is its best few tilings, and then the least demanding.
    """
    plane, least = plane_of(kernel, config), Plan(config.array, config.array, config.array, 1, 1, 0, 0, 1)
    problem = problem_of(kernel, plane, config, precision)

    def tilings(plans: Sequence[Plan]) -> Iterator[list[Statement]]:
        for plan in plans[:_TRIES]:
            yield MatmulGenerator(kernel, plan, plane, config, precision).statements()
        yield MatmulGenerator(kernel, least, None, config, precision).statements()

    return [(problem.girth - end, tilings(plans)) for end, plans in best_plans(problem, config, most)]


def _window(kernel: MatmulKernel) -> tuple[Axis, ...]:
    return kernel.window if isinstance(kernel, ConvolutionKernel) else (kernel.depth,)


def _rhs_runs_deep(kernel: MatmulKernel) -> bool:
    """Whether the rhs is loaded along K. A single column that lies so is one long row, and not many short ones."""
    if kernel.columns.extent == 1:
        return kernel.rhs.stride(kernel.depth) == 1
    return not kernel.rhs.is_contiguous(kernel.columns)


def plane_of(kernel: MatmulKernel, config: ChipConfig) -> Axis | None:
    """The axis before the rows, if only the lhs tells the two apart and a tile can take several of it."""
    rows, run = kernel.rows, _window(kernel)[-1]
    if len(kernel.axes) < 3 or not isinstance(rows.extent, int) or not kernel.lhs.is_contiguous(run):
        return None
    axis, others = kernel.axes[-3], [form for form in kernel.linear_forms if form not in kernel.lhs.forms]
    joined = all(
        coefficient(form, axis) == coefficient(form, rows) * rows.extent for form in (*others, kernel.store.offset)
    )
    short = rows.extent > 1 and 2 * rows.extent**2 <= config.bank_bytes // 4
    distinct = all(x.offset != kernel.lhs.offset for x in kernel.accesses if x is not kernel.lhs)
    return axis if joined and short and distinct and kernel.rhs.stride(axis) == 0 else None


def _epilogue(kernel: MatmulKernel, geometry: Geometry, sums: Tile, precision: DType) -> list[Op]:
    body = TileBody(kernel, geometry, precision)
    body.terms[kernel.product] = SramValue(sums, BroadcastKind.BOTH)
    body.store_all()
    return [*body.front, *in_place(body.back, spent={sums})]


def problem_of(kernel: MatmulKernel, plane: Axis | None, config: ChipConfig, precision: DType) -> Problem:
    side = 64 * config.array
    geometry = Geometry(Side(kernel.rows, side, side), Side(kernel.columns, side, side), side**2, config, True)
    ops = _epilogue(kernel, geometry, Tile(Format.W32, 0), precision)
    whole = [op for op in ops if any(use.tile.bytes >= side**2 for use in op.uses.values())]
    loads, stores = (
        [op.uses["tile"].tile.format.size for op in whole if op.opcode is x] for x in (Opcode.LOAD, Opcode.STORE)
    )
    computed = [op for op in whole if "tile" not in op.uses]
    moved = {op.uses["tile"].tile for op in ops if "tile" in op.uses}
    passing = {use.tile for op in computed for use in op.uses.values() if use.tile.bytes >= side**2} - moved
    tiles = max(len(loads), len(whole) < len(ops)), len(stores), len(passing)
    epilogue = Epilogue(len(computed), sum(loads), sum(stores), most_alive(ops) / side**2, tiles)

    batches, (*taps, run) = [axis for axis in kernel.axes[:-2] if axis != plane], _window(kernel)
    height = 1 if plane is None else int(kernel.rows.extent)

    def operand(access: Access, runs_deep: bool) -> Operand:
        distinct = product(axis.extent for axis in batches if axis in symbols(*access.forms))
        return Operand(kernel.slots[access.slot].itemsize, runs_deep, distinct)

    return Problem(
        product(axis.extent for axis in batches),
        kernel.rows.extent if plane is None else plane.extent * height,
        kernel.columns.extent,
        run.extent,
        prod(int(axis.extent) for axis in taps),
        height,
        operand(kernel.lhs, kernel.lhs.is_contiguous(run)),
        operand(kernel.rhs, _rhs_runs_deep(kernel)),
        epilogue,
    )


class Loaded(NamedTuple):
    """An operand's tile, which lies in the scratchpad the way that it did in memory."""

    use: Use
    pitch: int
    transposed: bool


@dataclass(frozen=True)
class KStep:
    """One step along K: the tiles, and how much of each there is."""

    sums: Use
    sums_pitch: int
    a: Loaded
    b: Loaded
    rows: Size
    columns: Size
    depth: Size
    done: Size
    """How much of K the earlier steps covered."""

    def instruction(self, to: Use, a: Use, b: Use, accumulate: Size) -> Op:
        """A pass through the array, of any tiles that lie as the step's own do."""
        counts = {"rows": self.rows, "columns": self.columns, "depth": self.depth, "accumulate": accumulate}
        flags = {"a_transposed": self.a.transposed, "b_transposed": self.b.transposed, "infinities": True}
        pitches = {Sticky.TO_PITCH: self.sums_pitch, Sticky.A_PITCH: self.a.pitch, Sticky.B_PITCH: self.b.pitch}
        return Op(Opcode.MATMUL, {"to": to, "a": a, "b": b, **counts, **flags}, pitches)


class MatmulGenerator:
    """Writes the loops, the loads and the epilogue of a plan, around one pass through the array for each step."""

    def __init__(
        self, kernel: MatmulKernel, plan: Plan, plane: Axis | None, config: ChipConfig, precision: DType
    ) -> None:
        self.kernel, self.plan, self.plane, self.config, self.precision = kernel, plan, plane, config, precision
        self.lets: list[Statement] = []
        lanes, (*self.taps, run) = config.array, _window(kernel)
        self.height = 1 if plane is None else int(kernel.rows.extent)
        """Rows for each index of `down`."""
        if plane is None:
            self.down = even_side(kernel.rows, plan.rows, lanes, self.lets)
        else:
            self.down = even_side(plane, plan.rows // self.height, 1, self.lets)
            self.lets.append(Let(kernel.rows, 0))
        self.across = even_side(kernel.columns, plan.columns, lanes, self.lets)
        self.run = even_side(run, plan.depth, lanes, self.lets)
        count = prod(int(axis.extent) for axis in self.taps)
        packed = max(plan.depth // max(vmax(run.extent), 1), 1)
        tap = Axis("tap", count, max=count)
        self.tap = even_side(tap, packed, 1, self.lets) if packed > 1 else Side(tap, 1, 1)
        self.outer, self.inner = (self.down, self.across) if plan.rows_outside else (self.across, self.down)

        self.sums = Tile(Format.W32, 4 * plan.rows * plan.columns, plan.group * (1 + plan.overlapped))
        self.a, self.b = (
            Tile(FORMATS[dtype := kernel.slots[access.slot]], wide * plan.depth * dtype.itemsize, 2)
            for access, wide in ((kernel.lhs, plan.rows), (kernel.rhs, plan.columns))
        )
        self.a.lent = self.b.lent = bool(plan.lends)
        self.staying, self.passing = (self.a, self.b) if plan.rows_outside else (self.b, self.a)
        self.staying.copies = plan.kept or 2
        most = config.scratchpad_bytes
        self.shelf, self.turn, self.half, self.member = (
            Variable(x, max=most) for x in ("shelf", "turn", "half", "member")
        )
        """Offsets: of the outer operand's copy, the other's, the group's sums, and a tile's among them."""
        self.fresh, self.pending = Variable("fresh", max=1), Variable("pending", max=1)
        self.start, self.span = (
            variable_for("start", self.inner.axis),
            Variable("span", max=vmax(self.inner.step) * plan.group),
        )

    def statements(self) -> list[Statement]:
        kernel, plan, bank = self.kernel, self.plan, self.config.bank_bytes
        if plan.group == 1:
            groups = self.inner.range
        else:
            groups = Range(self.start, self.span, self.inner.axis.extent, self.inner.step * plan.group)
        varying = symbols(*(kernel.lhs if plan.rows_outside else kernel.rhs).forms)
        batches = [Range(axis, None, axis.extent, 1) for axis in kernel.axes[:-2] if axis != self.plane]
        outside = [*(x for x in batches if x.index in varying), self.outer.range]
        inside = [*(x for x in batches if x.index not in varying), groups]
        finish, routine = self._finish(), None
        resume, drain = list[Statement](), list[Statement]()
        if plan.overlapped:
            latches, copying = latched(
                [self.half, *(x for loop in (*outside, *inside) for x in (loop.index, loop.tail))]
            )
            routine = Routine([*substituted(finish, latches), Let(self.pending, 0)])
            resume = [When(self.pending, [Invoke(routine, resumes=True)])]
            drain = [When(self.pending, [Invoke(routine, resumes=True)], repeats=True)]
            finish = [*drain, *copying, Let(self.pending, 1), Invoke(routine)]
            finish.append(Let(self.half, plan.group * bank - self.half))
        depth = [*[self.tap.range] * bool(self.taps), self.run.range]
        group = [*nest(depth, self._step(resume)), *finish]
        if plan.kept:
            body = [Let(self.fresh, 1), *nest(inside, [Let(self.shelf, 0), *group, Let(self.fresh, 0)])]
        else:
            body = list(nest(inside, group))
        zeroed = [self.shelf, self.turn, self.half, *[self.pending] * plan.overlapped]
        end = [*drain, routine] if routine else []
        return [*self.lets, *(Let(x, 0) for x in zeroed), *nest(outside, body), *end]

    def _members(self, name: str, body: Sequence[Statement]) -> list[Statement]:
        """The body for each tile of a group, with `member` as the offset of its sums."""
        if self.plan.group == 1:
            return substituted(body, {self.member: self.half})
        within, count = Variable(f"{name}_within", max=self.span.max), variable_for(f"{name}_count", self.inner.count)
        member = Variable(f"{name}_member", max=self.member.max)
        values: dict[Symbol, Size] = {self.member: member, self.inner.axis: self.start + within, _WITHIN: within}
        assert isinstance(self.inner.count, Variable)
        body = [*substituted(body, values | {self.inner.count: count}), Let(member, member + self.config.bank_bytes)]
        return [Let(member, self.half), Loop(Range(within, count, self.span, self.inner.step), body)]

    def _step(self, resume: Sequence[Statement]) -> list[Statement]:
        """One step of depth. The rhs comes first: it is often weights, which need not wait for the last kernel."""
        kernel, plan, bank = self.kernel, self.plan, self.config.bank_bytes
        done = self.run.axis + (self.tap.axis * self.run.axis.extent if self.taps else 0)
        depth = Side(kernel.depth, plan.depth, self.run.count * self.tap.count)
        columns = Side(kernel.columns, plan.columns, self.across.count)
        b_transposed = _rhs_runs_deep(kernel)
        load_b, b_pitch, _ = operand_load(
            kernel, kernel.rhs, self.b, *((columns, depth) if b_transposed else (depth, columns))
        )
        loads_a, a_pitch, a_transposed = self._lhs_loads()
        loads = {self.b: substituted([load_b], {kernel.depth: done}), self.a: loads_a}
        if plan.group > 1:
            loads[self.staying] = [When(1 - _WITHIN, loads[self.staying])]
        if plan.kept:
            loads[self.staying] = [When(self.fresh, loads[self.staying])]
        a, b = Loaded(Use(self.a), a_pitch, a_transposed), Loaded(Use(self.b), b_pitch, b_transposed)
        counts = self.down.count * self.height, columns.count, depth.count
        multiply = self.multiply(KStep(Use(self.sums, offset=self.member), plan.columns, a, b, *counts, done))
        order = When(UNORDERED, [LOAD_FENCE, Let(UNORDERED, 0)])
        body = shifted(
            [*loads[self.b], order, *loads[self.a], *multiply], {self.staying: self.shelf, self.passing: self.turn}
        )
        body = self._members("step", [*body, Let(self.turn, bank - self.turn), *resume])
        return [*body, Let(self.shelf, self.shelf + bank if plan.kept else bank - self.shelf)]

    def multiply(self, step: KStep) -> list[Statement]:
        return [step.instruction(step.sums, step.a.use, step.b.use, step.done)]

    def _lhs_loads(self) -> tuple[list[Statement], int, bool]:
        """A convolution's tile has several taps side by side."""
        kernel, plan, lhs = self.kernel, self.plan, self.kernel.lhs
        rows = Side(kernel.rows, plan.rows, self.down.count if self.plane is None else self.height)
        load, pitch, transposed = operand_load(
            kernel, lhs, self.a, rows, Side(self.run.axis, plan.depth, self.run.count)
        )
        if self.plane is not None:
            strides = {
                Sticky.DRAM_PLANE: lhs.stride(self.plane) * self.a.format.size,
                Sticky.TILE_PLANE: self.height * pitch,
            }
            load = Op(Opcode.LOAD, {**load.fields, "planes": self.down.count}, {**load.sticky, **strides})
        load = windowed(load, lhs, (self.plane, kernel.rows, self.run.axis))
        if not self.taps:
            return [load], pitch, transposed
        which = Variable("which_tap", max=vmax(self.tap.step))
        rest, body = self.tap.axis + which, list[Statement]()
        for i, axis in enumerate(self.taps):
            later = prod(int(x.extent) for x in self.taps[i + 1 :])
            body.append(Let(axis, rest // later))
            rest -= axis * later
        body += shifted([load], {self.a: which * self.run.axis.extent * self.a.format.size})
        return [Loop(Range(which, None, self.tap.count, 1), body)], pitch, transposed

    def _finish(self) -> list[Statement]:
        """The epilogue of a group."""
        kernel, plan, lanes = self.kernel, self.plan, self.config.array
        height, total = -(-plan.rows // plan.strips), self.down.count * self.height
        top, count = Variable("top", max=plan.rows), Variable("strip", max=height)
        rows = Side(kernel.rows, height, count if plan.strips > 1 else total)
        columns = Side(kernel.columns, plan.columns, self.across.count)
        geometry = Geometry(rows, columns, height * plan.columns, self.config, height % lanes == 0)
        ops = _epilogue(kernel, geometry, self.sums, self.precision)
        body: list[Statement] = []
        if vmin(kernel.depth.extent) == 0:
            clear = TileBody(kernel, geometry, self.precision).vector(
                Lane.MOVE, SramValue(self.sums, BroadcastKind.BOTH), constant(0)
            )
            body.append(When(1 - kernel.depth.extent, [clear]))
        products = -(-max(vmax(kernel.depth.extent), 1) // plan.depth)
        length = max(self.config.queue_depth // 2, -(-len(ops) * plan.strips // products))
        for first in range(0, len(ops), length):
            body += [*ops[first : first + length], *[Pause()] * plan.overlapped]
        if plan.strips == 1:
            return self._members("finish", shifted(body, {self.sums: self.member}))
        body = shifted(
            substituted(body, {kernel.rows: kernel.rows + top}), {self.sums: self.member + 4 * plan.columns * top}
        )
        return self._members("finish", [Loop(Range(top, count, total, height), body)])
