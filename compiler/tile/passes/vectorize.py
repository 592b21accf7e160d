"""Vectorisation: finds the register dimensions along which each load and store is contiguous."""

from dataclasses import replace

from tandem.compiler.ir.symbolic import Atom, Quotient, Size, from_terms, is_multiple, terms
from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Address, Buffer, Layout, Mask, Op, Program, Vector, capacity, dimensions_of

_MOST_BYTES = 16
"""The widest access. A longer vector moves in several."""
_MOST_ELEMENTS = 16


def vectorize(program: Program) -> Program:
    """Marks each load and store with the widest vector that it can move."""

    def vectorized(op: Op) -> tuple[Op]:
        if isinstance(op, ir.Load | ir.Store):
            mask = (*op.mask, *op.valid) if isinstance(op, ir.Load) else op.mask
            if vector := _widest(op.address, mask, program.buffers[op.address.buffer]):
                return (replace(op, vector=vector),)
        return (op,)

    return program if program.threads == 1 else program.rewrite(vectorized)


def _widest(address: Address, mask: Mask, buffer: Buffer) -> Vector | None:
    by_stride = {
        factor: monomial[0]
        for monomial, factor in terms(address.index[-1])
        if len(monomial) == 1 and isinstance(monomial[0], ir.Dimension) and not monomial[0].stride
    }
    layout: Layout = ()
    while (x := by_stride.get(capacity(layout))) is not None and isinstance(x.extent, int):
        width = capacity((*layout, x))
        if width & (width - 1) or width > _MOST_ELEMENTS or (layout and width > 8):
            break
        layout += (x,)
    for count in range(len(layout), 0, -1):
        if vector := _along(layout[:count], address, mask, buffer):
            return vector
    return None


def _along(layout: Layout, address: Address, mask: Mask, buffer: Buffer) -> Vector | None:
    start, width = _start(address.index[-1], layout), capacity(layout)
    if start is None or not all(_is_steady(index, layout) for index in address.index[:-1]):
        return None
    partial = []
    for less in mask:
        if not _is_steady(less.limit, layout):
            if less.position != -1 or (first := _start(less.limit, layout)) is None or not is_multiple(first, width):
                return None
        elif not _is_steady(less.position, layout):
            if (first := _start(less.position, layout)) is None:
                return None
            if not is_multiple(less.limit - first, width):
                partial.append(less)
    if buffer.swizzled and width * buffer.dtype.itemsize > _MOST_BYTES:
        return None
    step = min(width, _MOST_BYTES // buffer.dtype.itemsize)
    pitch = buffer.shape[-1] + buffer.padding if len(buffer.shape) > 1 else 0
    return Vector(layout, is_multiple(start, step) and pitch % step == 0, tuple(partial))


def _start(size: Size, layout: Layout) -> Size | None:
    """Returns a size at a vector's first element, if it rises by one with each further element."""
    wanted = {x.name: capacity(layout[:i]) for i, x in enumerate(layout)}
    rest = []
    for monomial, factor in terms(size):
        if len(monomial) == 1 and isinstance(monomial[0], ir.Dimension) and wanted.get(monomial[0].name) == factor:
            del wanted[monomial[0].name]
        elif all(_is_steady(atom, layout) for atom in monomial):
            rest.append((monomial, factor))
        else:
            return None
    return None if wanted else from_terms(rest)


def _is_steady(size: Size, layout: Layout) -> bool:
    """Whether a size is the same for all the elements of a vector."""
    if isinstance(size, int):
        return True
    if not isinstance(size, Atom):
        return all(_is_steady(atom, layout) for monomial, _ in terms(size) for atom in monomial)
    if isinstance(size, Quotient) and _is_steady(size.denominator, layout):
        width, start = capacity(layout), _start(size.numerator, layout)
        if start is not None:  # As the channels of an im2col operand, a vector lies within one quotient.
            return is_multiple(start, width) and is_multiple(size.denominator, width)
        return _is_steady(size.numerator, layout)
    return ir.without(layout, dimensions_of(size)) == layout
