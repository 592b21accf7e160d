"""What a compiled program takes and gives, and what it costs at each size. None of it needs the graph to be used."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TypeAlias

import numpy as np

from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Input, Shape
from tandem.compiler.ir.symbolic import Dim, Size, Symbol, evaluate, product, symbols
from tandem.errors import InputError

Sizes: TypeAlias = Mapping[Symbol, int]
STATE_PREFIX = "state/"
"""An input and an output that share a name which starts so are a streaming model's state. Zeros are a fresh state."""


@dataclass(frozen=True)
class Port:
    name: str
    dtype: DType
    shape: Shape
    scale: float = 0.0
    """If this is not 0, an element is a code that stands for `scale * (code - zero_point)`."""
    zero_point: int = 0

    @property
    def elements(self) -> Size:
        return product(self.shape)

    def shape_at(self, sizes: Sizes) -> tuple[int, ...]:
        return tuple(evaluate(size, sizes) for size in self.shape)


def size_name(output: str, axis: int) -> str:
    """The name of the output that gives the length of another output's axis, where data decide that."""
    return f"{output}.shape[{axis}]"


@dataclass(frozen=True)
class Signature:
    dims: tuple[Dim, ...]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]

    @staticmethod
    def of(graph: Graph) -> Signature:
        encodings = {name: (scale, zero_point) for name, scale, zero_point in graph.quantized_ports}

        def port(name: str, node: Node) -> Port:
            return Port(name, node.dtype, node.shape, *encodings.get(name, (0.0, 0)))

        inputs = (port(x.op.name, x) for x in graph.inputs if isinstance(x.op, Input))
        outputs = map(port, graph.output_names, graph.outputs)
        return Signature(tuple(dim for dim in graph.dims if isinstance(dim, Dim)), tuple(inputs), tuple(outputs))

    def fresh_state(self) -> dict[str, Array]:
        """Zeros for each input that is part of the model's state."""
        state = (x for x in self.inputs if x.name.startswith(STATE_PREFIX) and x in self.outputs)
        return {x.name: np.zeros(x.shape_at({}), x.dtype) for x in state if not symbols(*x.shape)}

    def bind(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        """The size of each dim, given the shapes of the inputs."""
        return self._bindings(tuple(shapes))

    @cached_property
    def _bindings(self) -> Callable[[Sequence[tuple[int, ...]]], Sizes]:
        return lru_cache(maxsize=256)(self._bind)

    def _bind(self, shapes: Sequence[tuple[int, ...]]) -> Sizes:
        sizes: dict[Symbol, int] = {}
        witness: dict[Symbol, str] = {}
        for port, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(port.shape):
                raise _misshapen(port, shape)
            for dim, size in zip(port.shape, shape, strict=True):
                if not isinstance(dim, Dim):
                    continue
                if not dim.min <= size <= dim.max:
                    raise InputError(
                        f"input {port.name!r} has {dim.name} = {size}, outside the compiled range "
                        f"{dim.min}:{dim.max}; compile with a range that holds it"
                    )
                if sizes.setdefault(dim, size) != size:
                    raise InputError(
                        f"{dim.name} is {sizes[dim]} in input {witness[dim]!r} but {size} in input {port.name!r}"
                    )
                witness.setdefault(dim, port.name)
        for port, shape in zip(self.inputs, shapes, strict=True):
            if (wanted := port.shape_at(sizes)) != shape:
                raise _misshapen(port, shape, f", which is {list(wanted)} in this call" if wanted != port.shape else "")
        return sizes


def _misshapen(port: Port, shape: tuple[int, ...], note: str = "") -> InputError:
    return InputError(f"input {port.name!r} has shape {list(shape)}, but the program takes {list(port.shape)}{note}")


@dataclass(frozen=True)
class Costs:
    arena: Size
    """The bytes of the arena."""
    peaks: tuple[Size, ...]
    """The largest is the most bytes of the arena that are alive at one time."""
    macs: Size
    """The multiply-accumulates of the program's matmuls, with no padding; -1 if data decide them."""

    def live_bytes(self, sizes: Sizes) -> int:
        return max(evaluate(peak, sizes) for peak in self.peaks)
