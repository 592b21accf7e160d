"""`td.jit`: runs a Python function once on placeholders, and compiles the graph that it builds."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

import numpy as np

from tandem import runner
from tandem.backends import get_backend
from tandem.backends.protocol import Executable, Stats, Stored
from tandem.compiler import dtypes
from tandem.compiler.graph import Graph, Node, apply
from tandem.compiler.primitives import Input, TensorType, require
from tandem.compiler.symbolic import Dim, Expr, Size
from tandem.errors import InputError, ProgramError
from tandem.functions import asarray
from tandem.tensor import Tensor, held_inputs, is_tracing, tracing

Dims: TypeAlias = Mapping[str, Mapping[int, Dim]]
"""For each parameter, the dynamic dimension of each of its axes that has one."""


@dataclass(frozen=True)
class _Leaf:
    """Marks where a tensor stands among nested arguments or results."""

    position: int


def _map_nested(function: Callable[[str, Any], Any], tree: Any, path: str) -> Any:
    if isinstance(tree, Mapping):
        return {key: _map_nested(function, value, f"{path}.{key}") for key, value in tree.items()}
    if isinstance(tree, tuple | list) and not _is_list_of_numbers(tree):
        items = [_map_nested(function, item, f"{path}.{i}") for i, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return function(path, tree)


def _is_list_of_numbers(tree: Any) -> bool:
    return isinstance(tree, list) and all(
        isinstance(x, int | float | np.number) or _is_list_of_numbers(x) for x in tree
    )


def _is_tensor(value: Any) -> bool:
    return isinstance(value, list | float | Expr) or hasattr(value, "__array__")


def _hashable(tree: Any) -> Hashable:
    if isinstance(tree, dict):
        return dict, tuple((key, _hashable(value)) for key, value in tree.items())
    if isinstance(tree, tuple | list):
        return type(tree), tuple(map(_hashable, tree))
    if not isinstance(tree, Hashable):
        raise InputError(f"an argument of type {type(tree).__name__} is neither an array nor a hashable constant")
    return type(tree), tree


@dataclass(frozen=True)
class Trace:
    graph: Graph
    results: Any
    """What the function returned, with a `_Leaf` for each output."""
    captured: tuple[Stored, ...]
    """The arrays of tensors that the function closed over. They are the graph's last inputs."""


class Jitted:
    """A function that is compiled once for each combination of types, static shapes and constant arguments."""

    def __init__(
        self, function: Callable[..., Any], device: str | None, dims: Dims, dtype: Any, chip: runner.Chip | None
    ) -> None:
        functools.update_wrapper(self, function)
        self.stats = Stats()
        self._function, self._device, self._dims = function, runner.device_for(device, chip), dims
        self._options = runner.make_options(dtype, chip)
        self._parameters = inspect.signature(function)
        self._compiled: dict[Hashable, tuple[Trace, Executable]] = {}
        self._check_dims()

    def _check_dims(self) -> None:
        seen: dict[str, Dim] = {}
        for name, axes in self._dims.items():
            known = name.partition(".")[0] in self._parameters.parameters
            require(known, f"dims names {name!r}, but the parameters are {list(self._parameters.parameters)}")
            valid = isinstance(axes, Mapping) and all(isinstance(dim, Dim) for dim in axes.values())
            require(valid, f"dims[{name!r}] must map axes to td.Dim, as in {{0: td.Dim('n', max=4096)}}")
            for dim in axes.values():
                require(seen.setdefault(dim.name, dim) == dim, f"two dimensions are named {dim.name!r}")

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else functools.partial(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_tracing():
            return self._function(*args, **kwargs)
        backend = get_backend(self._device)
        arguments, inputs, arrays = self._split(args, kwargs)
        key = (backend.name, _hashable(arguments), inputs)
        if key not in self._compiled:
            trace = self._trace(arguments, inputs)
            self._compiled[key] = trace, backend.compile(trace.graph, self._options)
        trace, executable = self._compiled[key]
        outputs, self.stats = runner.call(executable, [*arrays, *trace.captured], len(self._compiled))
        return _filled(trace.results, [Tensor.holding(array, backend.name) for array in outputs])

    def graph(self, *args: Any, **kwargs: Any) -> Graph:
        """The graph that a call with these arguments would compile."""
        return self._trace(*self._split(args, kwargs)[:2]).graph

    def _split(self, args: Any, kwargs: Any) -> tuple[dict[str, Any], tuple[Input, ...], list[Stored]]:
        """Takes the arrays out of a call's arguments."""
        try:
            bound = self._parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(f"the call does not fit the function's parameters: {error}") from error
        inputs: list[Input] = []
        arrays: list[Stored] = []

        def take(path: str, value: Any) -> Any:
            if not _is_tensor(value):
                return value
            array = value.stored() if isinstance(value, Tensor) else runner.host_array(value, f"argument {path!r}")
            plain = not hasattr(value, "dtype") or self._options.precision != dtypes.float32
            dtype = dtypes.float32 if array.dtype == dtypes.float64 and plain else array.dtype
            inputs.append(Input(path, TensorType(dtype, tuple(self._shape(path, array.shape)))))
            arrays.append(array)
            return _Leaf(len(arrays) - 1)

        arguments = {name: _map_nested(take, value, name) for name, value in bound.arguments.items()}
        for path in self._dims:
            if "." in path and all(op.name != path for op in inputs):
                raise InputError(f"dims names {path!r}, but the tensors are {[op.name for op in inputs]}")
        return arguments, tuple(inputs), arrays

    def _shape(self, path: str, shape: tuple[int, ...]) -> Iterator[Size]:
        axes = self._dims.get(path) or self._dims.get(path.partition(".")[0], {})
        if any(not -len(shape) <= axis < len(shape) for axis in axes):
            raise InputError(f"argument {path!r} has shape {list(shape)}, but dims names its axes {list(axes)}")
        for axis, size in enumerate(shape):
            dim = axes.get(axis, axes.get(axis - len(shape)))
            yield size if dim is None else dim.min if dim.min == dim.max else dim

    def _trace(self, arguments: dict[str, Any], inputs: tuple[Input, ...]) -> Trace:
        placeholders = [apply(op) for op in inputs]
        outputs: dict[str, Node] = {}

        def give(path: str, value: Any) -> Any:
            if not _is_tensor(value):
                return value
            outputs[f"{path}#{len(outputs)}" if path in outputs else path] = asarray(value).node
            return _Leaf(len(outputs) - 1)

        bound = inspect.BoundArguments(self._parameters, _filled(arguments, [Tensor(node) for node in placeholders]))
        with tracing():
            results = _map_nested(give, self._function(*bound.args, **bound.kwargs), "output")
        captured = held_inputs(list(outputs.values()))
        dims = dict.fromkeys(size for op in inputs for size in op.type.shape if isinstance(size, Dim))
        graph = Graph(tuple(dims), (*placeholders, *captured), tuple(outputs.values()), tuple(outputs))
        _check_closed(graph)
        return Trace(graph, results, tuple(held.array for held in captured.values()))


def _check_closed(graph: Graph) -> None:
    inputs = set(graph.inputs)
    for node in graph.nodes:
        if isinstance(node.op, Input) and node not in inputs:
            raise ProgramError(
                f"tensor {node.op.name!r} was kept from another function's trace; pass it as an argument"
            )
        if loose := sorted(dim.name for dim in node.dims.difference(graph.dims)):
            raise ProgramError(f"dimension {loose[0]!r} is not an axis of any argument; name it in jit's dims")


def _filled(tree: Any, tensors: list[Tensor]) -> Any:
    return _map_nested(lambda path, leaf: tensors[leaf.position] if isinstance(leaf, _Leaf) else leaf, tree, "")


@overload
def jit(
    function: Callable[..., Any],
    *,
    device: str | None = None,
    dims: Dims | None = None,
    dtype: Any = None,
    chip: runner.Chip | None = None,
) -> Jitted: ...
@overload
def jit(
    *, device: str | None = None, dims: Dims | None = None, dtype: Any = None, chip: runner.Chip | None = None
) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    device: str | None = None,
    dims: Dims | None = None,
    dtype: Any = None,
    chip: runner.Chip | None = None,
) -> Jitted | Callable[[Callable[..., Any]], Jitted]:
    """Compiles a function of tensors. Use it as a decorator, with or without options, or call it on a function.

    Arrays, lists of numbers and Python floats are inputs, also inside tuples, lists and dicts. Any other argument, an
    integer included, is a constant of the compilation.
    """

    def decorate(function: Callable[..., Any]) -> Jitted:
        return Jitted(function, device, dims or {}, dtype, chip)

    return decorate if function is None else decorate(function)
