"""Tensor: a node of a graph, with NumPy's operators.

Under `td.jit` a tensor stands for values to come. Elsewhere it either holds an array or is work that has not been done
yet, which is compiled as one program and run when its value is first read.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tandem import runner
from tandem.backends import get_backend
from tandem.backends.protocol import Executable, Options, Stored, to_host
from tandem.compiler.dtypes import Array, DType
from tandem.compiler.graph import Graph, Node, apply, topological
from tandem.compiler.primitives import Constant, Input, Shape, TensorType
from tandem.compiler.symbolic import Size, product
from tandem.errors import ProgramError


@dataclass(frozen=True)
class Held:
    array: Stored
    device: str | None
    """Where work on it should run. None leaves that open."""


_held: WeakKeyDictionary[Node, Held] = WeakKeyDictionary()
_tracing = ContextVar("tracing", default=False)
_programs: OrderedDict[tuple[str, str], Executable] = OrderedDict()
_PROGRAMS_KEPT = 128


@contextmanager
def tracing() -> Iterator[None]:
    """Inside, NumPy arrays become constants of the graph being built."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def is_tracing() -> bool:
    return _tracing.get()


def held_inputs(outputs: Sequence[Node]) -> dict[Node, Held]:
    """The tensors that hold an array, among all that these nodes need."""
    return {node: _held[node] for node in topological(outputs) if node in _held}


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if other is None:
            return NotImplemented  # type: ignore[no-any-return]
        function: Callable[[Any, Any], Tensor] = getattr(functions, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _method(name: str) -> Callable[..., Tensor]:
    return lambda self, *args, **options: getattr(functions, name)(self, *args, **options)


class Tensor:
    __array_priority__ = 100  # NumPy's operators defer to the reflected ones below.

    def __init__(self, value: Any) -> None:
        self.node: Node = value if isinstance(value, Node) else functions.asarray(value).node

    @staticmethod
    def holding(array: Stored, device: str | None) -> Tensor:
        node = apply(Input("held", TensorType(array.dtype, array.shape)))
        _held[node] = Held(array, device)
        return Tensor(node)

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    @property
    def device(self) -> str:
        """Where the tensor lies, or where the work it stands for will run."""
        named = (held.device for held in held_inputs([self.node]).values() if held.device)
        return get_backend(next(named, None)).name

    @property
    def T(self) -> Tensor:
        return functions.transpose(self)

    @property
    def mT(self) -> Tensor:
        return functions.matrix_transpose(self)

    def stored(self) -> Stored:
        """The tensor's array, on its device. Work that is pending runs now."""
        if isinstance(self.node.op, Constant):
            return self.node.op.array
        if self.node not in _held:
            self.node = self._computed().node
        return _held[self.node].array

    def _computed(self) -> Tensor:
        inputs = held_inputs([self.node])
        graph = Graph((), tuple(inputs), (self.node,), ("result",))
        if any(isinstance(node.op, Input) and node not in inputs for node in graph.nodes):
            raise ProgramError(
                "a traced tensor has no value until the compiled function runs, so Python cannot read it or branch on "
                "it. Call td's functions and not NumPy's, and choose between values with td.where (there is no td.cond "
                "yet)"
            )
        backend = get_backend(self.device)
        key = (backend.name, graph.fingerprint)
        _programs[key] = _programs.pop(key) if key in _programs else backend.compile(graph, Options())
        (result,), _ = runner.call(_programs[key], [held.array for held in inputs.values()], compiles=1)
        if len(_programs) > _PROGRAMS_KEPT:
            _programs.popitem(last=False)
        return Tensor.holding(result, backend.name)

    def numpy(self) -> Array:
        """A copy of the value, on the host."""
        array = self.stored()
        return array.copy() if isinstance(array, np.ndarray) else to_host(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        if self.node in _held:
            return f"Tensor({np.array2string(self.numpy(), prefix='Tensor(')}, {self.dtype}, device={self.device!r})"
        return f"Tensor({self.node.type})"

    def reshape(self, *shape: Any) -> Tensor:
        return functions.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return functions.transpose(self, (axes[0] if len(axes) == 1 else axes) or None)

    def __getitem__(self, key: Any) -> Tensor:
        return functions.index(self, key)

    def __neg__(self) -> Tensor:
        return functions.negative(self)

    __abs__, __invert__, __pos__ = _method("abs"), _method("bitwise_invert"), _method("asarray")
    astype, squeeze, clip = _method("astype"), _method("squeeze"), _method("clip")
    sum, mean, var, std = _method("sum"), _method("mean"), _method("var"), _method("std")
    max, min, argmax, argmin = _method("max"), _method("min"), _method("argmax"), _method("argmin")
    any, all = _method("any"), _method("all")

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", reflected=True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__


from tandem import functions  # noqa: E402  The functions build Tensors, and a Tensor's operators are those functions.
