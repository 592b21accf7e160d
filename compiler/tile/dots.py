"""What matmuls and attention share: the staging of operands, the fragment layouts, the dot, and the epilogue."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import Access, Axis, Kernel, Load, MatmulKernel, Value
from tandem.compiler.ir.symbolic import Size, is_multiple, substitute, vmax
from tandem.compiler.tile import ir
from tandem.compiler.tile.body import Binding, Body
from tandem.compiler.tile.builder import REGISTERS, Builder, Span
from tandem.compiler.tile.ir import (
    Address,
    Dimension,
    Layout,
    MatrixInstruction,
    Tile,
    Unroll,
    capacity,
    coordinate,
    split,
)

WARP = 32
WARPGROUP = 128
VECTOR_BYTES = 16
SPECIALIZATION_BYTES = 1024 + 256
"""The shared memory that warp specialisation adds, to align the buffers and for their mbarriers."""
_PAIR, _QUAD_LOW, _QUAD_HIGH = (2, REGISTERS), (2, 1), (2, 2)


@dataclass(frozen=True)
class Side:
    """A block's part of one axis of an operand."""

    axis: Axis
    origin: Size
    size: int
    zeroed: bool = False
    """Whether positions past the axis's end must read as zero, as those along K must."""
    end: Size | None = None
    """Where it ends, if that is before its axis does."""

    @property
    def limit(self) -> Size:
        return self.axis.extent if self.end is None else self.end

    def span(self, layout: Layout) -> Span:
        return Span.of(layout, self.origin, self.limit)


@dataclass(frozen=True)
class Matrix:
    """A dot's operand in a buffer of two axes."""

    buffer: str
    k_major: bool
    """Whether K is its last axis."""

    def at(self, wide: Layout, k: Layout) -> Address:
        return Address(self.buffer, tuple(map(coordinate, (wide, k) if self.k_major else (k, wide))))


def plain(b: Builder, access: Access) -> tuple[Value, ...]:
    """Returns the values of an operand that has no prologue."""
    return (Load(b.kernel.slots[access.slot], access),)


def read(b: Builder, values: Sequence[Value], binding: Binding, zeroed: ir.Mask) -> Tile:
    """Evaluates an operand, which is zero wherever the mask `zeroed` fails."""
    body = Body(b, binding, values)
    match values:
        case [Load(_, access)] if not access.indirect:
            address, mask, _ = body.locate(access)
            valid = tuple(x for x in body.valid(binding) if all(x is not y for y in zeroed))
            return b.load(address, (*zeroed, *mask), valid)
    return b.where(zeroed, body.evaluate(len(values) - 1)[0], 0)


def stage(
    b: Builder,
    values: Sequence[Value],
    binding: Binding,
    sides: tuple[Side, Side],
    contiguous: Axis,
    dtype: DType,
    threads: int,
) -> str:
    """Copies a block of an operand to a new buffer with these two axes. Threads read along the `contiguous` one."""
    slow, fast = sides if sides[1].axis == contiguous else sides[::-1]
    if threads == 1:
        placed = {x.axis: _serial_side(b, x) for x in (slow, fast)}
    else:
        layouts = b.blocked(slow.size, fast.size, VECTOR_BYTES // dtype.itemsize, threads)
        placed = {x.axis: (y, x.span(y)) for x, y in zip((slow, fast), layouts, strict=True)}
    zeroed = tuple(less for side in sides if side.zeroed for less in placed[side.axis][1].valid)
    tile = read(b, values, {**binding, **{axis: span for axis, (_, span) in placed.items()}}, zeroed)
    buffer = b.allocate("operand", dtype, *(side.size for side in sides))
    index = tuple(coordinate(placed[side.axis][0]) for side in sides)
    b.store(Address(buffer, index), b.cast(tile, dtype), threads=threads)
    return buffer


def _serial_side(b: Builder, side: Side) -> tuple[Layout, Span]:
    """Lays one side of an operand out in a single thread.

    A CPU's dot reads whole vectors, so such a side is padded with zeros. It stops at the end of any other.
    """
    if not side.zeroed:
        return b.serial("k", side.origin, side.limit, side.size)
    return (layout := b.layout("j", (side.size, REGISTERS))), side.span(layout)


def microkernel(dtype: DType, rows: int, columns: int, lanes: int) -> MatrixInstruction:
    """Returns a CPU's instruction: broadcast scalars of the lhs times vectors of the rhs, summed in registers."""
    return MatrixInstruction("microkernel", dtype, dtype, m=rows, n=columns, k=1, lanes=lanes)


def fragment_rows(b: Builder, size: int, warps: int, stride: int = WARP) -> Layout:
    """Returns the layout of the M of a tensor core's accumulators, of which a warp's fragment has 16.

    Where the epilogue will shuffle rows, each bit of the lane is a dimension of its own.
    """
    low, lanes = min(warps, 4) if warps % 4 == 0 else 1, [(2, 4), (2, 8), (2, 16)] if _ragged(b.kernel) else [(8, 4)]
    return b.layout("i", *lanes, _PAIR, (low, stride), (warps // low, stride * low), (size // (16 * warps), REGISTERS))


def _ragged(kernel: Kernel) -> bool:
    """Whether a matmul stores long rows that do not all start at a multiple of a vector's size."""
    store, pitch = kernel.store, kernel.store.stride(kernel.rows)
    if not isinstance(kernel, MatmulKernel) or not isinstance(pitch, int) or store.stride(kernel.columns) != 1:
        return False
    return pitch * kernel.slots[0].itemsize % VECTOR_BYTES != 0 and vmax(kernel.columns.extent) >= WARP


def fragment_columns(b: Builder, size: int, warps: int = 1) -> Layout:
    """Returns the layout of their N. Four lanes share 8 columns, and each holds a pair."""
    own = size // warps
    pairs = [_PAIR for width in (16, 32, 64) if own % width == 0]
    rest = own // (8 << len(pairs))
    return b.layout("j", _PAIR, _QUAD_LOW, _QUAD_HIGH, *pairs, (warps, WARP), (rest, REGISTERS))


def dot(
    b: Builder,
    result: Tile,
    lhs: Tile | Matrix,
    rhs: Matrix,
    layouts: tuple[Layout, Layout, Layout],
    instruction: MatrixInstruction | None,
    *,
    accumulates: bool = True,
) -> Tile:
    """Emits a dot over the layouts of M, N and K. Without an instruction, it loops over the upper dimensions of K."""
    m, n, k = layouts
    if instruction:
        operand = lhs if isinstance(lhs, Tile) else lhs.at(m, k)
        return b.emit(ir.Dot(result, operand, rhs.at(n, k), m, n, k, instruction, accumulates))
    assert isinstance(lhs, Matrix)
    if not accumulates:
        b.assign(result, b.constant(0, result.dtype))
    inner, _ = split(k, 4 if lhs.k_major or rhs.k_major else 1)
    steps = capacity(k) // capacity(inner)
    with b.loop("k", steps, unroll=Unroll.FULLY if steps <= 16 else Unroll.PARTLY) as step:
        tiles = []
        for matrix, wide in ((lhs, m), (rhs, n)):
            address, along = matrix.at(wide, inner), int(matrix.k_major)
            index = tuple(x + step * capacity(inner) if i == along else x for i, x in enumerate(address.index))
            tiles.append(b.load(replace(address, index=index)))
        b.emit(ir.Dot(result, b.cast(tiles[0], result.dtype), b.cast(tiles[1], result.dtype), m, n, inner))
    return result


def depth_layout(b: Builder, size: int, instruction: MatrixInstruction | None) -> Layout:
    """Returns a layout of K for operands in buffers: what one instruction takes, and how many such steps there are."""
    step = instruction.k if instruction else 4
    return b.layout("k", (step, REGISTERS), (-(-size // step), REGISTERS))


def epilogue(
    body: Body,
    b: Builder,
    value: int,
    tile: Tile,
    spans: tuple[Span, Span],
    chunks: Layout = (),
    exchanges: Iterable[tuple[Dimension, Dimension]] = (),
) -> None:
    """Computes and stores those of the kernel's results that follow from `value`, given the tile that stands for it.

    It takes one index of the `chunks` dimensions at a time, to bound the registers. Shuffles first exchange each pair
    of a lane's and a register's dimension.
    """
    with b.unrolled(chunks) as indices:
        tile, moved = b.extract(tile, chunks, indices), dict[Dimension, Size](zip(chunks, indices, strict=True))
        for lane, register in exchanges:
            if not register.stride and register.capacity == 2 and register not in moved:
                tile, new = b.shuffle(tile, lane, register)
                moved |= new
        rows, columns = (_substituted(span, moved) for span in spans)
        chunk = body.at({b.kernel.rows: rows, b.kernel.columns: columns})
        chunk.tiles[value] = tile
        chunk.store(_stores_after(b.kernel, value))


def _stores_after(kernel: Kernel, value: int) -> list[tuple[int, Access]]:
    """Returns all the stores of a matmul. Those of attention follow either from its result or from its statistics."""
    return [x for x in kernel.stores if isinstance(kernel, MatmulKernel) or value in kernel.needed([x[0]])]


def fragment_epilogue(
    body: Body, b: Builder, value: int, tile: Tile, layouts: tuple[Layout, Layout], spans: tuple[Span, Span]
) -> None:
    """The epilogue of a tensor core's accumulators, in chunks of 16 rows and up to 64 columns for each warp.

    Each thread gets up to 8 neighbours, which it stores as one vector. If that would not be aligned, the warp gets a
    run of one row instead, so that its narrow stores coalesce.
    """
    m, n = layouts
    exchanges = zip(n[1:3], n[3:5], strict=False)
    if _ragged(b.kernel):
        in_pairs = is_multiple(b.kernel.store.stride(b.kernel.rows), 2)
        exchanges = zip(m[:3], n[3:6] if in_pairs else (n[0], *n[3:5]), strict=False)
    chunks = ir.in_registers((*split(m, 16)[1], *split(n, 64)[1]))
    epilogue(body, b, value, tile, spans, chunks, exchanges)


def _substituted(span: Span, values: dict[Dimension, Size]) -> Span:
    if not values:
        return span
    position = substitute(span.position, dict(values.items()))
    return Span(position, tuple(replace(less, position=position) for less in span.valid))
