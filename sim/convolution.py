"""The matrix unit's convolutions: the address generator, the array's four modes and the output stage."""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tandem.isa import arithmetic
from tandem.isa.arithmetic import Words
from tandem.isa.encoding import (
    HEADER_LINES,
    Fault,
    Filter,
    Format,
    Instruction,
    Lane,
    Sticky,
    unpack_window,
)
from tandem.isa.faults import ChipFault
from tandem.sim.scratchpad import BankView
from tandem.sim.state import Job, State
from tandem.sim.timing import chunks, convolution_cycles, sliding_taps

STICKY = (Sticky.TO_PITCH, Sticky.A_PITCH, *(x for x in Sticky if x >= Sticky.WIDTH))
_COORDINATES = range(-(2**15), 2**15)
_LEAST_INTEGER, _MINUS_INFINITY = -(2**31), arithmetic.INFINITY | arithmetic.SIGN
_UNSPECIFIED = 0x7FDEAD00
"""A convolution may leave anything in its accumulators. This NaN, a large integer, exposes a program that reads it."""


@dataclass(frozen=True)
class _Axis:
    """The windows along the rows or the columns of the image."""

    count: int
    start: int
    size: int
    taps: int
    stride: int
    dilation: int
    upsampling: int

    @staticmethod
    def of(state: State, count: int, start: Sticky, size: Sticky, window: Sticky) -> "_Axis":
        x = unpack_window(state.sticky[window])
        numbers = x.last_tap + 1, x.skip + 1, x.gap + 1, x.upsampling
        axis = _Axis(count, state.sticky[start], state.sticky[size], *numbers)
        if any(n not in _COORDINATES for n in (count, axis.start, axis.size, axis.start + axis.span)):
            raise ChipFault(Fault.BANK, "a coordinate of its image does not fit 16 bits")
        return axis

    @property
    def span(self) -> int:
        return (self.count - 1) * self.stride + (self.taps - 1) * self.dilation + 1

    @property
    def inside(self) -> range:
        """The coordinates within the span that are not padding."""
        return range(max(self.start, 0), min(self.start + self.span, self.size))

    @property
    def stored(self) -> range:
        """The rows or columns of the scratchpad that those come from."""
        inside = self.inside
        return range(inside[0] >> self.upsampling, (inside[-1] >> self.upsampling) + 1) if inside else range(0)

    def tap(self, number: int) -> slice:
        """Picks from the span the element that a tap reads in each window."""
        return slice(first := number * self.dilation, first + (self.count - 1) * self.stride + 1, self.stride)


def convolution(state: State, x: Instruction) -> Job:
    if (x.a.format in arithmetic.INTEGERS) < (x.to.format in arithmetic.INTEGERS):
        raise ChipFault(Fault.ILLEGAL, "its image is of floats and its destination of integers")
    rows, columns, depth = state.counts(x.rows, x.columns, x.depth)
    if not rows * columns * depth or state.sticky[Sticky.WIDTH] <= 0:
        return Job()
    firsts = [state.block(place, 1, 1) for place in (x.to, x.a, x.b)]
    firsts += (state.scratchpad.block(y.bank * state.config.bank_bytes, Format.W32, 1, 1) for y in (x.sums, x.rest))
    try:
        return _Convolution(state, x, firsts, rows, columns, depth).job()
    except ChipFault as fault:
        raise ChipFault(fault.fault, f"{fault.detail} (only the simulator checks this)") from fault


class _Convolution:
    """One instruction, with its operands as views of the scratchpad."""

    def __init__(
        self, state: State, x: Instruction, firsts: list[BankView], rows: int, columns: int, depth: int
    ) -> None:
        """`firsts` are the first elements of to, a, b, sums and rest, which are all that the hardware checks."""
        self.state, self.x, self.columns, self.lanes = state, x, columns, state.config.array
        sticky, scratchpad, bank = state.sticky, state.scratchpad, state.config.bank_bytes
        to, a, b, sums, rest = self.banks = tuple(first.bank for first in firsts)
        if len({to, b, sums}) < 3 or {a, rest} & {to, b, sums}:
            raise ChipFault(Fault.OVERLAP, "two of its operands share a bank")

        self.is_dense, self.is_integer = x.function is Filter.DENSE, x.a.format in arithmetic.INTEGERS
        self.depth, self.chunks = depth if self.is_dense else columns, chunks(columns, state.config)
        self.down = _Axis.of(state, rows, Sticky.TOP, Sticky.IMAGE_ROWS, Sticky.WINDOW_Y)
        self.across = _Axis.of(state, sticky[Sticky.WIDTH], Sticky.LEFT, Sticky.IMAGE_COLUMNS, Sticky.WINDOW_X)
        self.pixels, self.taps = rows * self.across.count, (self.down.taps, self.across.taps)
        self.a_zero, self.b_zero = (_zero_point(sticky[name], x.a.format) for name in (Sticky.A_ZERO, Sticky.B_ZERO))

        self.image = self._image_parts(firsts[1].start)
        keeps_sums = x.continues or x.partial
        shape = (self.chunks if keeps_sums else 1, self.pixels, self.lanes)
        self.sums = self._view(sums * bank, Format.W32, shape, (self.pixels * self.lanes, self.lanes))
        headed = arithmetic.has_header(x.a.format, continues=x.continues, partial=x.partial)
        lines = HEADER_LINES * self.chunks if headed else 0
        if not x.partial:
            shape, pitches = (rows, self.across.count, columns), (sticky[Sticky.TO_ROW], sticky[Sticky.TO_PITCH])
            self.to = self._view(firsts[0].start, x.to.format, shape, pitches)
            if _overlaps_itself(shape, pitches):
                raise ChipFault(Fault.OVERLAP, "the pixels of its destination overlap")
        if headed:
            self.header = scratchpad.block(firsts[2].start, Format.W32, lines, self.lanes, self.lanes).elements
        if x.function in (Filter.DENSE, Filter.DEPTHWISE):
            terms = self.taps[0] * self.taps[1] * (depth if self.is_dense else 1)
            start, pitches = firsts[2].start + lines * state.config.line_bytes, (terms * self.lanes, self.lanes)
            self.weights = self._view(start, x.a.format, (self.chunks, terms, self.lanes), pitches, bank=b)

    def _view(
        self, start: int, format: Format, shape: tuple[int, ...], pitches: tuple[int, int], bank: int | None = None
    ) -> NDArray[Any]:
        """Returns an operand of three axes, which must lie in `bank`, by default the one that it starts in."""
        strides = [pitch % 2**32 * format.size * (n > 1) for pitch, n in zip(pitches, shape, strict=False)]
        if any(stride % (self.lanes * format.size) for stride in strides):
            raise ChipFault(Fault.ALIGNMENT, f"the pitches {pitches} must be whole {self.lanes}-element chunks")
        end = start + (shape[0] - 1) * strides[0] + (shape[1] - 1) * strides[1] + shape[2] * format.size
        scratchpad = self.state.scratchpad
        scratchpad.bank_of(start if bank is None else bank * self.state.config.bank_bytes, end)
        return np.ndarray(shape, arithmetic.STORAGE[format], scratchpad.bytes.data, start, (*strides, format.size))

    def _image_parts(self, start: int) -> list[NDArray[Any]]:
        """Returns the stored rows that the windows cover: those in the bank of a, and then those in `rest`."""
        sticky, size, bank = self.state.sticky, self.x.a.format.size, self.state.config.bank_bytes
        rows, columns, split = self.down.stored, self.across.stored, sticky[Sticky.SPLIT_ROW]
        if split not in range(_COORDINATES.stop):
            raise ChipFault(Fault.BANK, "a coordinate of its image does not fit 16 bits")
        pitches, parts = (sticky[Sticky.A_ROW], sticky[Sticky.A_PITCH]), []
        own, others = range(rows.start, min(rows.stop, split)), range(max(rows.start - split, 0), rows.stop - split)
        for number, part in ((self.banks[1], own), (self.banks[4], others)):
            if part and columns:
                skips = part.start * (pitches[0] % 2**32), columns.start * (pitches[1] % 2**32)
                if any(skip and pitch % self.lanes for skip, pitch in zip(skips, pitches, strict=True)):
                    raise ChipFault(Fault.ALIGNMENT, f"the pitches {pitches} must be whole {self.lanes}-element chunks")
                offset = sum(skips)
                first, shape = number * bank + start % bank + offset * size, (len(part), len(columns), self.depth)
                parts.append(self._view(first, self.x.a.format, shape, pitches, number))
        return parts

    def job(self) -> Job:
        x, config, across = self.x, self.state.config, self.across
        cycles = convolution_cycles(
            x.function,
            config,
            rows=self.down.count,
            width=across.count,
            columns=self.columns,
            depth=self.depth,
            taps=self.taps,
            stride=across.stride,
            dilation=across.dilation,
            format=x.a.format,
            continues=x.continues,
            output_size=None if x.partial else x.to.format.size,
        )
        terms = {Filter.DENSE: self.depth, Filter.DEPTHWISE: 1}.get(x.function, 0) * self.taps[0] * self.taps[1]
        return Job(self.banks, cycles, self._compute, self.pixels * self.columns * terms)

    def _compute(self) -> None:
        start = _by_column(self.sums)[:, : self.columns] if self.x.continues else None
        with np.errstate(all="ignore"):
            if self.is_integer:
                sums = self._integers(start)
            else:
                sums = self._floats(np.tile(self._header()[0], (self.pixels, 1)) if start is None else start)
        sums = sums.reshape(self.pixels, self.columns)
        if self.x.partial:
            for chunk, kept in enumerate(self.sums):
                part = sums[:, chunk * self.lanes :][:, : self.lanes]
                kept[:, : part.shape[1]] = part
        else:
            self.to[...] = arithmetic.narrow(self._output(sums), self.x.to.format).reshape(self.to.shape)
            self.sums[...] = _UNSPECIFIED

    def _header(self) -> Words:
        return _by_column(self.header.reshape(self.chunks, HEADER_LINES, self.lanes))[:, : self.columns]

    def _output(self, sums: Words) -> Words:
        bias, b, c = self._header()
        if not self.is_integer:
            return arithmetic.lane(Lane.FMIN, arithmetic.lane(Lane.FMAX, sums, b), c)
        if self.x.to.format in arithmetic.INTEGERS:
            return arithmetic.lane(Lane.REQUANTIZE, sums + bias, b, c)
        words: Words = sums + bias
        return words

    def _padded(self, convert: Any, dtype: Any, fill: Any) -> NDArray[Any]:
        """Returns the span of the windows, with each stored element converted and the padding filled in."""
        down, across = self.down, self.across
        span = np.empty((down.span, across.span, self.depth), dtype)
        if (len(down.inside), len(across.inside)) != span.shape[:2]:
            span[...] = fill
        if self.image:
            stored = np.concatenate(self.image) if len(self.image) > 1 else self.image[0]
            for number, axis in enumerate((down, across)):
                if axis.upsampling:
                    stored = stored.take((np.array(axis.inside) >> axis.upsampling) - axis.stored.start, number)
            places = (slice(x.inside.start - x.start, x.inside.stop - x.start) for x in (down, across))
            span[tuple(places)] = convert(stored)
        return span

    def _taps(self, span: NDArray[Any]) -> list[NDArray[Any]]:
        return [span[self.down.tap(y), self.across.tap(x)] for y, x in product(*map(range, self.taps))]

    def _integers(self, start: Words | None) -> Words:
        function = self.x.function
        fill = _LEAST_INTEGER if function is Filter.MAX else 0
        if function in (Filter.DENSE, Filter.DEPTHWISE):
            weights = _by_column(self.weights)[:, : self.columns].astype(np.int32) - self.b_zero
        # BLAS is exact on integers while every sum fits the significand.
        exact = np.float32 if self.is_dense and 255 * np.abs(weights).sum(0).max() < 2**24 else np.float64
        dtype = exact if self.is_dense else np.int32
        taps = self._taps(self._padded(lambda codes: np.subtract(codes, self.a_zero, dtype=dtype), dtype, fill))
        if self.is_dense:
            columns = (np.concatenate(taps, 2) if len(taps) > 1 else taps[0]).reshape(self.pixels, -1)
            sums = (columns @ weights.astype(exact)).astype(np.int32 if exact is np.float32 else np.int64)
        elif function is Filter.DEPTHWISE:
            sums = taps[0] * weights[0]
            for tap, weight in zip(taps[1:], weights[1:], strict=True):
                sums += tap * weight
        else:
            sums = (np.maximum if function is Filter.MAX else np.add).reduce(taps, dtype=np.int32)
        words: Words = sums.astype(np.int32, copy=False).view(np.uint32).reshape(self.pixels, self.columns)
        if start is None:
            return words
        return arithmetic.lane(Lane.IMAX if function is Filter.MAX else Lane.IADD, words, start)

    def _floats(self, start: Words) -> Words:
        function, format = self.x.function, self.x.a.format
        fill = _MINUS_INFINITY if function is Filter.MAX else 0
        span = self._padded(lambda stored: arithmetic.widen(stored, format), np.uint32, fill)
        taps = np.array(self._taps(span)).reshape(*self.taps, self.pixels, self.depth)
        if function is Filter.MAX:
            values = arithmetic.through_array(taps).reshape(-1, self.pixels * self.columns)
            return arithmetic.reduce_columns(Lane.FMAX, start.ravel(), values)
        if function is Filter.SUM:
            weights = np.ones((*self.taps, 1, self.columns), np.float32).view(np.uint32)
        else:
            weights = arithmetic.widen(_by_column(self.weights)[:, : self.columns], format)
            weights = weights.reshape(*self.taps, -1, self.columns)
        if self.is_dense:
            for y, x in product(*map(range, self.taps)):
                a, b = arithmetic.align(taps[y, x].T, self.lanes), arithmetic.align(weights[y, x], self.lanes)
                start = arithmetic.matmul(a, b, start, infinities=True)
        else:
            run = sliding_taps(function, self.taps[1], self.across.dilation, self.state.config)
            for y, x in product(range(self.taps[0]), range(0, self.taps[1], run)):
                start = arithmetic.columnwise_dot(taps[y, x : x + run], weights[y, x : x + run], start)
        return start


def _by_column(chunked: NDArray[Any]) -> NDArray[Any]:
    """Turns [chunks, rows, lanes] into [rows, columns]."""
    return chunked.transpose(1, 0, 2).reshape(chunked.shape[1], -1)


def _zero_point(register: int, format: Format) -> int:
    """Reads the low byte of a sticky register as a code."""
    return (register + 128) % 256 - 128 if format is Format.I8 else register % 256


def _overlaps_itself(shape: tuple[int, ...], pitches: tuple[int, int]) -> bool:
    reach = shape[2]
    for pitch, count in sorted(zip(pitches, shape, strict=False)):
        if count > 1 and pitch < reach:
            return True
        reach += (count - 1) * pitch
    return False
