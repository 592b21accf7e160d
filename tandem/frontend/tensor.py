"""Tensor: a node of a graph, with NumPy's operators.

Under `td.jit` a tensor is a tracer, which stands for the values of later calls. Elsewhere it is lazy: it holds either
an array or pending work, which is compiled as one program and run when its value is first read.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Self

import numpy as np

from tandem.backends import get_backend
from tandem.backends.protocol import AnyArray, Backend, DeviceArray, identity, share, to_host
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph, Node, topological
from tandem.compiler.ir.primitives import Constant, Input, Shape, TensorType, require
from tandem.compiler.ir.symbolic import Size, product
from tandem.compiler.ir.symint import wrap
from tandem.errors import ProgramError, user_line
from tandem.frontend.scope import Scope, current_scope, within
from tandem.runtime import runner
from tandem.runtime.statements import destination
from tandem.support.transactions import STATE_LOCK, Change, Transaction, check_readable


class Concrete(Node):
    """An input node that holds an array. `device` is where work on it should run, and None leaves that open.

    If the array could be donated, the node is one of its owners, and belongs to one tensor or to pending work, never to
    both. So a tensor whose node is the only owner can donate the buffer.
    """

    def __init__(self, array: AnyArray, device: str | None) -> None:
        kind = TensorType(array.dtype, array.shape)
        super().__init__(Input("held", kind), (), kind, "")
        self.array, self.device = share(array), device

    @property
    def may_move(self) -> bool:
        """Whether the array is on the host, and moves to the first device with its own memory that reads it."""
        return self.device is None and isinstance(self.array, np.ndarray)


def _shared(node: Node) -> Node:
    """Returns the same value for another owner."""
    if not isinstance(node, Concrete):
        return node
    array = share(node.array)
    if array is node.array and not node.may_move:
        return node
    other = object.__new__(Concrete)
    vars(other).update(vars(node), array=array)
    return other


def tracing() -> AbstractContextManager[None]:
    """Opens a scope with no parent, in which NumPy arrays become constants of the graph."""
    return within(Scope(None))


def is_tracing() -> bool:
    return current_scope() is not None


def _concrete_inputs(node: Node) -> list[Concrete]:
    return [x for x in topological([node]) if isinstance(x, Concrete)]


def _computed(node: Node, device: str | None) -> Concrete:
    """Compiles and runs pending work, on `device` if none of its inputs names one."""
    uses = _concrete_inputs(node)
    backend = get_backend(next((x.device for x in uses if x.device), device))
    graph, inputs = Graph((), tuple(uses), (node,), ("result",)), {identity(x.array): x for x in uses}
    if len(inputs) < len(uses):  # Each use of a tensor has its own node, and the program should take the array once.
        graph = replace(graph.inlined(inputs[identity(x.array)] for x in uses), inputs=tuple(inputs.values()))
    arrays = [x.array for x in inputs.values()]
    with runner.locating_index_errors(graph):
        (result,), _ = runner.call(runner.cached_executable(backend, graph), arrays, compiles=1)
    return Concrete(result, backend.name)


def _outside_every_scope(node: Node, *, depend: bool) -> Node | None:
    """Rewrites a traced value in terms of concrete arrays, or returns None if it depends on the trace's inputs.

    With `depend`, the trace is guarded on the tensors that this reads.
    """
    scope = current_scope()
    while scope:
        graph = Graph.region((x for x in topological([node]) if isinstance(x.op, Input)), [node])
        if graph.dims or (graph.inputs and not scope.origins.keys() >= set(graph.inputs)):
            return None
        if any(x.op.has_effect for x in graph.nodes):
            return None
        origins = [scope.origins[x] for x in graph.inputs]
        if scope.parent is None and depend:
            with within(None):
                for tensor in origins:
                    tensor.realize()
            scope.recording.values_read.update(origins)
        with within(scope := scope.parent):
            (node,) = graph.inlined(tensor.node for tensor in origins).outputs
    return node


def _operator(name: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        if other is None:
            return NotImplemented  # type: ignore[no-any-return]
        function: Callable[[Any, Any], Tensor] = getattr(functions, name)
        return function(other, self) if reflected else function(self, other)

    return method


def _augmented(name: str) -> Callable[[Tensor, Any], Tensor]:
    """Returns an operator like `+=`. It leaves the work to `+`, unless that would lose a write."""

    def method(self: Tensor, other: Any) -> Tensor:
        caller = sys._getframe(1)
        target = destination(caller.f_code, caller.f_lasti)
        if target != "item" and any(isinstance(base, Parameter) for base in self._live_bases()):
            return self.assign(getattr(functions, name)(self, other))
        require(
            target != "discarded",
            "an augmented assignment makes a new tensor, and nothing reads this one; "
            "to change the tensors that the loop goes over, write p.assign(p - g) or make them nn.Parameters",
        )
        return NotImplemented  # type: ignore[no-any-return]

    return method


def _method(name: str) -> Callable[..., Tensor]:
    def method(self: Tensor, *args: Any, **options: Any) -> Tensor:
        """Calls the function of this name. `numpy.sum` and the like pass None for options that they were not given."""
        function: Callable[..., Tensor] = getattr(functions, name)
        return function(self, *args, **{key: value for key, value in options.items() if value is not None})

    return method


def _view_method(name: str) -> Callable[..., Tensor]:
    method = _method(name)
    return lambda self, *args, **options: method(self, *args, **options).as_view_of(self)


def _is_basic(key: Any) -> bool:
    """Whether NumPy gives a view for this index."""
    items = key if isinstance(key, tuple) else (key,)
    return not any(isinstance(x, list | tuple | range) or getattr(x, "ndim", 0) for x in items)


def lost_write(line: str) -> ProgramError:
    """Returns the error for a write to a view, made at this line of the user's."""
    return ProgramError(
        f"a write to a slice or another view{line} does not reach the tensor that the view is of; "
        "index that tensor once, as in x[0, 1] = 0 or bias[2:4] = 1, or write to view.copy()"
    )


def unsupported_attribute(cure: str) -> Any:
    """Returns a property for one of PyTorch's attributes, which raises an error that says what to use instead."""

    def refuse(*_: object) -> None:
        raise AttributeError(cure + user_line())

    return property(refuse, refuse)


class Tensor:
    """An array on a device, pending work that computes one, or a value in a function that is being traced."""

    __array_priority__ = 100  # NumPy's operators defer to the reflected ones below.
    _bases: tuple[weakref.ref[Tensor], ...] = ()
    """The tensors that this one would be a view of in NumPy."""
    written_views: tuple[tuple[Tensor, str], ...] = ()
    """The views that a trace has written to, each with the user's line. Reading the tensor is then an error."""

    def __init__(self, value: Any) -> None:
        self._node: Node = _shared(value) if isinstance(value, Node) else functions.asarray(value).node
        self._scope = current_scope()

    @staticmethod
    def holding(array: AnyArray, device: str | None) -> Tensor:
        """Returns a tensor of an array that nothing else will write to, also during a trace."""
        tensor = Tensor(Concrete(array, device))
        tensor._scope = None
        return tensor

    @property
    def node(self) -> Node:
        """The tensor's present value, as a node of the graph that is being built."""
        scope = current_scope()
        if self.written_views:
            raise lost_write(self.written_views[0][1])
        if scope is None and self._scope is None:
            check_readable((self,))
            with STATE_LOCK:  # A call on another thread may have taken its buffer as a donation.
                return _shared(self._node)
        if self._scope is scope:
            return self._node
        if scope is None or not (self._scope is None or self._scope.is_open):
            raise ProgramError(
                "this tensor was kept from the trace of another function, a loop or a branch, and has no value here; "
                "return it from there, or give it to an outer tensor with `assign`"
            )
        return scope.read(self)

    @property
    def type(self) -> TensorType:
        return self._node.type

    @property
    def shape(self) -> tuple[Any, ...]:
        """The size of each axis: an int, or a `SymInt` if it is dynamic."""
        shape: tuple[Any, ...] = wrap(self._node.shape)
        return shape

    @property
    def raw_shape(self) -> Shape:
        """The shape as the compiler's expressions, whose `==` is structural. Tandem's own code reads this one."""
        return self._node.shape

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def is_traced(self) -> bool:
        return self._scope is not None

    def version(self) -> Node:
        """Returns an object whose identity changes with every assignment."""
        return self._node

    @property
    def ndim(self) -> int:
        return len(self.raw_shape)

    @property
    def size(self) -> Any:
        """The number of elements: an int, or a `SymInt` if it is dynamic."""
        return wrap(self.raw_size)

    @property
    def raw_size(self) -> Size:
        """The number of elements, as the compiler's expression."""
        return product(self.raw_shape)

    @property
    def device(self) -> str:
        """The device on which the tensor lies, or on which its pending work will run."""
        return get_backend(self.named_device).name

    @property
    def named_device(self) -> str | None:
        """The same as `device`, but None if nothing has chosen one yet."""
        return next((x.device for x in _concrete_inputs(self._node) if x.device), None)

    @property
    def T(self) -> Tensor:
        return functions.transpose(self).as_view_of(self)

    @property
    def mT(self) -> Tensor:
        return functions.matrix_transpose(self).as_view_of(self)

    def realize(self, device: str | None = None) -> AnyArray:
        """Returns the tensor's array, as a new owner. Pending work runs now, on `device` if it names none itself."""
        node = self.node
        if is_tracing() and (node := _outside_every_scope(node, depend=True)) is None:  # type: ignore[assignment]
            raise ProgramError(
                "a traced tensor has no value until the compiled function runs, so Python cannot read it or branch on "
                "it. Call td's functions and not NumPy's, branch with td.cond or td.where, and loop with td.while_loop"
            )
        if isinstance(node.op, Constant):
            return node.op.array
        if isinstance(node, Concrete):
            return node.array
        result = _computed(node, device)
        with STATE_LOCK:
            if self._node is node:  # Another thread may have assigned to it meanwhile.
                self._node = _shared(result)
        return result.array

    def resident(self, backend: Backend) -> AnyArray:
        """Returns the array for a program on this device, to which a host array moves once. It needs STATE_LOCK."""
        node = self._node
        if not isinstance(node, Concrete):
            return self.realize(backend.name)
        if node.may_move and backend.has_device_arrays:
            node.array = backend.place(to_host(node.array))
        return share(node.array)

    def change_to(self, array: AnyArray, device: str | None) -> Change:
        """Returns the change that gives the tensor this array, once it is committed."""
        return self, "_node", Concrete(array, device)

    def can_donate(self) -> bool:
        """Whether a call may overwrite the tensor's device buffer. The answer holds while STATE_LOCK is held.

        The other owners that prevent it are copies, pending work, running calls and the results of `realize`. A host
        array is never overwritten, since a call donates its own copy on the device.
        """
        node = self._node
        return isinstance(node, Concrete) and not (isinstance(node.array, DeviceArray) and node.array.is_shared)

    def assign(self, value: Any) -> Self:
        """Replaces the value, and keeps the shape and the type. A compiled function does so at each call."""
        self._accept_written_view(value)
        given = functions.asarray(value, self.dtype)
        fits = given.ndim <= self.ndim and all(
            a in (1, b) for a, b in zip(given.raw_shape[::-1], self.raw_shape[::-1], strict=False)
        )
        require(fits, f"cannot assign {given.type} to {self.type}")
        result = functions.broadcast_to(given, self.raw_shape).copy()
        if not is_tracing():
            result.realize()
        self._write(lambda: result.node)
        return self

    def _write(self, value: Callable[[], Node]) -> None:
        """Rebinds the tensor to a value that may depend on its old one."""
        if is_tracing():
            self.rebind(value())
        else:
            Transaction([self]).run(lambda: self.rebind(value()))

    def rebind(self, node: Node) -> None:
        """Makes a node the tensor's value. For an outer tensor, the current scope records the assignment."""
        scope, _ = current_scope(), self.node
        for base in self._live_bases():
            if scope is None or base._scope is not scope:
                raise lost_write("")
            base.written_views += ((self, user_line()),)
        if scope is None or self._scope is scope:
            with STATE_LOCK:
                self._node = _shared(node)
        else:
            scope.write(self, node)

    def as_view_of(self, base: Tensor) -> Self:
        """Notes that NumPy would give this tensor as a view of another."""
        if self is not base:
            self._bases = tuple(map(weakref.ref, [base, *base._live_bases()]))
        return self

    def _live_bases(self) -> list[Tensor]:
        """Returns the bases that still exist, since only those can miss a write to this view."""
        return [base for reference in self._bases if (base := reference()) is not None]

    def _accept_written_view(self, value: Any) -> None:
        """Forgets a write to a view that is now assigned to its base, as in `x[0] += 1`, since it is not lost."""
        if self.written_views:
            self.written_views = tuple(pair for pair in self.written_views if pair[0] is not value)

    def copy(self) -> Tensor:
        """Returns a tensor of the same value, which later assignments to this one do not change."""
        return Tensor(self.node)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = object.__new__(type(self))
        with STATE_LOCK:
            vars(twin).update(vars(self), _bases=(), _node=_shared(self._node))
        return twin

    def numpy(self) -> Array:
        """Returns a copy of the value on the host."""
        array = self.realize()
        return array.copy() if isinstance(array, np.ndarray) else to_host(array)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        require(copy is not False, "an array cannot share a tensor's memory, so leave out copy=False")
        return np.asarray(self._exported(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        """Exports a copy on the host."""
        return np.array(self._exported()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def _exported(self) -> Array:
        """Returns the value for a library that takes the tensor for a number or an array, and so loses its gradient."""
        array, scope = self.numpy(), current_scope()
        require(
            not (scope and scope.is_differentiated and self.dtype in dtypes.FLOATS and self.may_have_gradient),
            "no gradient passes through NumPy, math or float(); call td's functions, or say x.numpy() or x.item()",
        )
        return array

    @property
    def may_have_gradient(self) -> bool:
        return self.is_traced or isinstance(self, Parameter)

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self._exported().item())

    def __len__(self) -> int:
        if not self.raw_shape:
            raise TypeError("a tensor with no axes has no length")
        return int(self.raw_shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[i] for i in range(len(self)))

    def __index__(self) -> int:
        if self.dtype not in dtypes.INTEGERS or self.ndim:
            raise TypeError(f"only an integer with no axes is an index, not {self.type}")
        return int(self)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        """Shows the value, or only the type of a tensor that has no value yet."""
        name, shown = type(self).__name__, self
        if is_tracing() or self.is_traced:
            readable = is_tracing() and (self._scope is None or self._scope.is_open)
            if not readable or (node := _outside_every_scope(self.node, depend=False)) is None:
                return f"{name}({self.type})"
            with within(None):
                shown = Tensor(node)
        with within(None):
            text = np.array2string(shown.numpy(), prefix=f"{name}(")
        place = f", device={shown.named_device!r}" if shown.named_device else ""
        return f"{name}({text}, {self.dtype}{place})"

    def reshape(self, *shape: Any) -> Tensor:
        return functions.reshape(self, shape[0] if len(shape) == 1 else shape).as_view_of(self)

    def transpose(self, *axes: Any) -> Tensor:
        return functions.transpose(self, (axes[0] if len(axes) == 1 else axes) or None).as_view_of(self)

    def __getitem__(self, key: Any) -> Tensor:
        result = functions.index(self, key)
        return result.as_view_of(self) if _is_basic(key) else result

    def __setitem__(self, key: Any, value: Any) -> None:
        self._accept_written_view(value)
        self._write(lambda: functions.updated(self, key, value).node)

    def __neg__(self) -> Tensor:
        return functions.negative(self)

    __abs__, __invert__, __pos__ = _method("abs"), _method("bitwise_invert"), _method("asarray")
    astype, squeeze, clip = _method("astype"), _view_method("squeeze"), _method("clip")
    sum, mean, var, std = _method("sum"), _method("mean"), _method("var"), _method("std")
    max, min, argmax, argmin = _method("max"), _method("min"), _method("argmax"), _method("argmin")
    prod, cumsum, flatten = _method("prod"), _method("cumsum"), _view_method("flatten")
    swapaxes, detach = _view_method("swapaxes"), _view_method("stop_gradient")
    any, all = _method("any"), _method("all")
    backward = grad = unsupported_attribute(
        "gradients are values here: td.grad(f)(model, ...) gives them, and optimizer.step takes them"
    )
    data = unsupported_attribute(
        "a tensor has no `data`; change it with x.assign(value), and cut its gradient with x.detach()"
    )
    to = unsupported_attribute("a tensor has no `to`; use x.astype(dtype), or td.asarray(x, device=...)")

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
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", reflected=True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__
    __iadd__, __isub__ = _augmented("add"), _augmented("subtract")
    __imul__, __itruediv__ = _augmented("multiply"), _augmented("divide")
    __ifloordiv__, __imod__ = _augmented("floor_divide"), _augmented("remainder")
    __ipow__, __imatmul__ = _augmented("pow"), _augmented("matmul")


def _in_place(name: str) -> Callable[[Tensor, Any], Tensor]:
    def method(self: Tensor, other: Any) -> Tensor:
        def update() -> Tensor:
            return self.assign(getattr(functions, name)(self, other))

        return update() if is_tracing() else Transaction([self]).run(update)

    return method


class Parameter(Tensor):
    """A tensor that training changes. Its gradient counts every use of it, and `+=` and the like assign to it."""

    def __init__(self, value: Any, requires_grad: bool = True) -> None:
        require(not is_tracing(), "a parameter is made once, so make it outside the compiled function")
        super().__init__(value)
        self.requires_grad = requires_grad

    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __ifloordiv__, __imod__ = _in_place("floor_divide"), _in_place("remainder")
    __ipow__, __imatmul__ = _in_place("pow"), _in_place("matmul")


from tandem import functions  # noqa: E402  The functions build Tensors, and a Tensor's operators are those functions.
