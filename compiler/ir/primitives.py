"""The primitives. Each is a frozen record of its parameters, with its type rule and its meaning in NumPy."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.elementwise import MEANINGS, NUMBERS, REDUCTIONS, Fn, identity
from tandem.compiler.ir.symbolic import Size, Symbol, product, total, vmax, vmin
from tandem.errors import IndexRangeError, ProgramError

Shape: TypeAlias = tuple[Size, ...]
Known: TypeAlias = Callable[[Size], int]
"""Gives the value that a size has in this run."""


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def require(condition: bool, message: str) -> None:
    if not condition:
        raise ProgramError(message)


def replace_axis(shape: Shape, axis: int, *sizes: Size) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


class Primitive:  # As an ABC it would slow every `isinstance` of every pass. mypy checks its abstract methods.
    has_effect = False
    """Whether the node must run, once and in its turn, even if nothing uses it."""

    @property
    def defined_sizes(self) -> tuple[Symbol, ...]:
        """The unbacked sizes that have a value from this node on."""
        return ()

    @property
    def sizes(self) -> Shape:
        """The sizes among its parameters that its type does not show."""
        return ()

    @abstractmethod
    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        """The result's type. Raises ProgramError if the inputs do not fit."""

    @abstractmethod
    def compute(self, inputs: Sequence[Array], known: Known) -> Array: ...


class MultiResult(Primitive):
    """A primitive with any number of values. Its node's own type means nothing."""

    @abstractmethod
    def results(self, inputs: Sequence[TensorType]) -> Sequence[TensorType]: ...

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        self.results(inputs)
        return TensorType(dtypes.bool_, ())

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        raise AssertionError(f"{self} needs an interpreter")


@dataclass(frozen=True)
class Input(Primitive):
    name: str
    type: TensorType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return self.type

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        raise AssertionError(f"input {self.name!r} was given no value")


class Constant(Primitive):
    """An array that is known at compile time. Two constants are equal when their bits are."""

    __match_args__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = np.asarray(array, order="C")

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(self.array.dtype, self.array.shape)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return self.array

    @cached_property
    def digest(self) -> str:
        """A hash of the type and the bytes."""
        digest = hashlib.sha256(repr(self.infer(())).encode())
        digest.update(self.array.reshape(-1).view(np.uint8).data)
        return digest.hexdigest()[:32]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Constant({self.infer(())}, {self.digest})"


@dataclass(frozen=True)
class Iota(Primitive):
    """`start + step * i` for i below `length`. With a length of 1, it is how a size becomes a tensor."""

    start: Size
    step: int
    length: Size

    @property
    def sizes(self) -> Shape:
        return (self.start,)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(dtypes.int64, (self.length,))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return known(self.start) + self.step * np.arange(known(self.length), dtype=np.int64)


@dataclass(frozen=True)
class Elementwise(Primitive):
    """An elementwise function of operands of one shape and type: broadcasts and casts are nodes of their own."""

    fn: Fn

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        meaning, last = MEANINGS[self.fn], inputs[-1]
        if last.dtype not in meaning.types:  # Not `require`, whose message would be formatted for every node.
            raise ProgramError(f"{self.fn.name.lower()} is not defined for {last.dtype}")
        expected = [last] * meaning.arity
        if self.fn is Fn.SELECT:
            expected[0] = TensorType(dtypes.bool_, last.shape)
        if list(inputs) != expected:
            raise ProgramError(f"{self.fn.name.lower()} cannot take {list(inputs)}")
        return TensorType(dtypes.bool_, last.shape) if meaning.compares else last

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return MEANINGS[self.fn].numpy(*inputs)


@dataclass(frozen=True)
class Cast(Primitive):
    dtype: DType

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(self.dtype, inputs[0].shape)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return dtypes.convert(inputs[0], self.dtype)


@dataclass(frozen=True)
class Copy(Cast):
    """The same values in a tensor of their own, which has its own layout."""


class Identity(Primitive):
    """The base of the annotations, which change no value."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return inputs[0]

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return inputs[0]


@dataclass(frozen=True)
class Hint(Identity):
    """The user's hint that a tensor is to be materialised, or else computed by each kernel that needs it."""

    stored: bool


@dataclass(frozen=True)
class Shard(Identity):
    """The user's annotation that this axis is sharded over an axis of the mesh, or with None that none is."""

    over: str
    axis: int | None


@dataclass(frozen=True)
class Reduce(Primitive):
    fn: Fn
    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        require(x.dtype in NUMBERS and 0 <= self.axis < len(x.shape), f"cannot reduce axis {self.axis} of {x}")
        return TensorType(x.dtype, replace_axis(x.shape, self.axis))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        (x,) = inputs
        exact = dtypes.float64 if x.dtype in dtypes.FLOATS else x.dtype
        result = REDUCTIONS[self.fn].reduce(x, self.axis, exact, initial=identity(self.fn, x.dtype).item())
        return np.asarray(result, x.dtype)


@dataclass(frozen=True)
class Contraction(Primitive):
    """The base of the primitives that sum products of two operands, and so run on a device's matrix unit."""

    full_precision: bool = field(default=False, kw_only=True)
    """Whether its operands keep every bit, whatever precision the program is compiled for."""


@dataclass(frozen=True)
class MatMul(Contraction):
    """`[..., m, k] @ [..., k, n]` with equal leading axes. The result has the accumulators' type."""

    def takes(self, a: DType, b: DType) -> bool:
        return a == b != dtypes.bool_

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        a, b = inputs
        fits = len(a.shape) == len(b.shape) >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
        if not (fits and self.takes(a.dtype, b.dtype)):
            raise ProgramError(f"cannot multiply matrices {a} and {b}")
        return TensorType(dtypes.arithmetic_type(a.dtype), (*a.shape[:-1], b.shape[-1]))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        kind, is_bytes = inputs[0].dtype, inputs[0].dtype in (dtypes.int8, dtypes.uint8)
        result = dtypes.arithmetic_type(kind)
        # How far float32 sums drift depends on the host's BLAS. Bytes are exact in float64, and BLAS has no integers.
        a, b = (x.astype(dtypes.float64 if is_bytes or kind in dtypes.FLOATS else result, copy=False) for x in inputs)
        sums = np.asarray(a @ b)
        return (sums.astype(dtypes.int64) if is_bytes else sums).astype(result, copy=False)


@dataclass(frozen=True)
class MixedInputMatMul(MatMul):
    """A matmul of floats with int8 weights, for a matrix unit that converts those as it reads them."""

    def takes(self, a: DType, b: DType) -> bool:
        return a in dtypes.FLOATS and b == dtypes.int8


@dataclass(frozen=True)
class Gather(Primitive):
    """`numpy.take`: a negative index counts from the end, and one out of range is an error."""

    axis: int
    site: str = field(default="", compare=False, repr=False)
    """The line of the user's program to blame."""

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        table, indices = inputs
        require(indices.dtype in (dtypes.int32, dtypes.int64), f"indices must be integers, not {indices.dtype}")
        require(0 <= self.axis < len(table.shape), f"{table} has no axis {self.axis}")
        return TensorType(table.dtype, replace_axis(table.shape, self.axis, *indices.shape))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        table, indices = inputs
        return np.asarray(np.take(table, checked_indices(indices, table.shape[self.axis]), self.axis), table.dtype)


def checked_indices(indices: Array, limit: int) -> Array:
    if (stray := indices[(indices < -limit) | (indices >= limit)]).size:
        raise IndexRangeError(stray[0], limit)
    return indices


class Overwrite(Primitive):
    """A primitive that gives its first operand with some elements changed, in place where that is safe."""


@dataclass(frozen=True)
class Scatter(Overwrite):
    """Writes or adds the last operand where a gather with the second, a vector, would read. The last write wins."""

    axis: int
    adds: bool
    site: str = field(default="", compare=False, repr=False)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        table, indices, values = inputs
        fits = len(indices.shape) == 1 and values == Gather(self.axis).infer([table, indices])
        require(fits and (table.dtype in NUMBERS or not self.adds), f"cannot scatter {values} into {table}")
        return table

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        result, indices, values = np.array(inputs[0]), inputs[1], inputs[2]
        where: Any = (*[slice(None)] * self.axis, checked_indices(indices, result.shape[self.axis]))
        if self.adds:
            np.add.at(result, where, values)
        else:
            result[where] = values
        return result


@dataclass(frozen=True)
class Update(Overwrite):
    """Writes the second operand at `start + step * i` along each axis. Whoever builds one keeps that in range."""

    starts: Shape
    steps: tuple[int, ...]

    @staticmethod
    def along(axis: int, rank: int, start: Size, step: int = 1) -> "Update":
        return Update(replace_axis((0,) * rank, axis, start), tuple(step if i == axis else 1 for i in range(rank)))

    @property
    def sizes(self) -> Shape:
        return self.starts

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        whole, part = inputs
        fits = whole.dtype == part.dtype and len(whole.shape) == len(part.shape) == len(self.starts)
        require(fits, f"cannot write {part} into {whole}")
        return whole

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        result, part = np.array(inputs[0]), inputs[1]
        axes = zip(self.starts, self.steps, part.shape, strict=True)
        result[np.ix_(*(Iota(*axis).compute((), known) for axis in axes))] = part
        return result

    def place(self, index: Shape) -> Shape:
        return tuple(start + step * i for start, step, i in zip(self.starts, self.steps, index, strict=True))


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        kinds = {(x.dtype, len(x.shape), replace_axis(x.shape, self.axis)) for x in inputs}
        require(len(kinds) == 1, f"cannot join {list(inputs)} along axis {self.axis}")
        length = total(x.shape[self.axis] for x in inputs)
        return TensorType(inputs[0].dtype, replace_axis(inputs[0].shape, self.axis, length))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return np.concatenate(inputs, self.axis)


class View(Primitive):
    """A primitive that moves no data: it only changes which element of its source an index means."""

    @abstractmethod
    def source_index(self, index: Shape, source: Shape) -> Shape | None:
        """Where element `index` comes from, or None if saying so would take division."""


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        counts = product(x.shape), product(self.shape)
        if counts[0] != counts[1] or any(vmax(size) < 0 for size in self.shape):
            raise ProgramError(f"cannot reshape {x} to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return inputs[0].reshape([known(size) for size in self.shape])

    def source_index(self, index: Shape, source: Shape) -> Shape | None:
        parts = iter(zip(index, self.shape, strict=True))
        result = []
        for wanted in source:  # Each source axis must be a run of whole result axes.
            position: Size = 0
            covered: Size = 1
            while covered != wanted:
                if (part := next(parts, None)) is None:
                    return None
                position, covered = position * part[1] + part[0], covered * part[1]
            result.append(position)
        return tuple(result)


@dataclass(frozen=True)
class Permute(View):
    axes: tuple[int, ...]

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        require(sorted(self.axes) == list(range(len(x.shape))), f"{self.axes} is not an order of the axes of {x}")
        return TensorType(x.dtype, tuple(x.shape[axis] for axis in self.axes))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return inputs[0].transpose(self.axes)

    def source_index(self, index: Shape, source: Shape) -> Shape:
        return tuple(index[self.axes.index(axis)] for axis in range(len(source)))


@dataclass(frozen=True)
class Broadcast(View):
    """Adds leading axes, and stretches axes of size 1."""

    shape: Shape

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        pairs = zip(reversed(x.shape), reversed(self.shape), strict=False)
        fits = len(x.shape) <= len(self.shape) and all(old in (1, new) for old, new in pairs)
        if not fits or any(vmax(size) < 0 for size in self.shape):
            raise ProgramError(f"cannot broadcast {x} to {list(self.shape)}")
        return TensorType(x.dtype, self.shape)

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return np.broadcast_to(inputs[0], [known(size) for size in self.shape])

    def source_index(self, index: Shape, source: Shape) -> Shape:
        kept = index[len(index) - len(source) :]
        return tuple(0 if size == 1 else position for position, size in zip(kept, source, strict=True))


@dataclass(frozen=True)
class Slice(View):
    """Elements `start + step * i` of one axis, for i below `length`. Whoever builds one keeps them in range."""

    axis: int
    start: Size
    step: int
    length: Size

    @property
    def sizes(self) -> Shape:
        return (self.start,)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        (x,) = inputs
        last = self.start + self.step * (self.length - 1)
        strays = any(vmax(i) < 0 or vmin(i - x.shape[self.axis]) >= 0 for i in (self.start, last))
        require(not strays or vmin(self.length) <= 0, f"{self} reaches outside {x}")
        return TensorType(x.dtype, replace_axis(x.shape, self.axis, self.length))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        return np.take(inputs[0], Iota(self.start, self.step, self.length).compute((), known), self.axis)

    def source_index(self, index: Shape, source: Shape) -> Shape:
        return replace_axis(index, self.axis, self.start + self.step * index[self.axis])


@dataclass(frozen=True)
class Window(View):
    """Turns an axis into two, of `size` and `count`: element [k, i] is the source's `k * dilation + i * step`."""

    axis: int
    size: int
    dilation: Size
    count: Size
    step: int

    @property
    def sizes(self) -> Shape:
        return (self.dilation,)

    def infer(self, inputs: Sequence[TensorType]) -> TensorType:
        return TensorType(inputs[0].dtype, replace_axis(inputs[0].shape, self.axis, self.size, self.count))

    def compute(self, inputs: Sequence[Array], known: Known) -> Array:
        places = np.add.outer(np.arange(self.size) * known(self.dilation), np.arange(known(self.count)) * self.step)
        return np.asarray(np.take(inputs[0], places, self.axis))

    def source_index(self, index: Shape, source: Shape) -> Shape:
        within, which = index[self.axis : self.axis + 2]
        return (*index[: self.axis], within * self.dilation + which * self.step, *index[self.axis + 2 :])
