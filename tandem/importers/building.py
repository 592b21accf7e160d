"""What every importer needs: the ranges of dynamic dimensions, size limits, errors by node, and the final graph."""

from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from tandem.compiler.ir.graph import Graph, layer
from tandem.compiler.ir.primitives import Input, TensorType
from tandem.compiler.ir.shape_guards import ShapeGuard, Solution, caps_a_dim, guess, shape_guards, solve
from tandem.compiler.ir.signature import size_name
from tandem.compiler.ir.symbolic import Dim, Size, substitute, symbols, total, vmin
from tandem.compiler.ir.symint import unwrap
from tandem.errors import ConfigError, ModelError, TandemError
from tandem.frontend.padding import Padding
from tandem.frontend.regions import Traced, trace
from tandem.frontend.scope import Scope, open_scope, within
from tandem.frontend.tensor import Tensor
from tandem.runtime.pytree import flatten

Ranges: TypeAlias = Mapping[str, tuple[int, int] | str]
"""The least and the greatest size of dynamic dimensions, or the name of an equal one."""

MOST_NODES, MOST_NESTING, MOST_AXES, MOST_ELEMENTS = 200_000, 16, 16, 2**36
DEFAULT_LEADING_RANGE = (1, 32)
DEFAULT_RANGE = (1, 512)
"""A dynamic dimension with no range gets the first of these if it is a leading axis, and else the second."""


class Dimensions:
    """A model's dynamic dimensions, as its inputs name them. One may be a sum of others, as in `past + length`."""

    def __init__(self, ranges: Ranges, names: Collection[str]) -> None:
        sums = {name: name for name in names if "+" in name and set(_parts(name)) <= {*names} - {name}}
        self._ranges, self._names, self._chiefs = {**sums, **ranges}, names, dict[str, Size]()
        others = [x for other in self._ranges.values() if isinstance(other, str) for x in self._summands(other)]
        if unknown := sorted({*ranges, *(x for x in others if not x.isdecimal())} - set(names)):
            raise ConfigError(f"the model has no dynamic dimension {unknown[0]!r}; it has {[*names] or 'none'}")

    def _summands(self, text: str) -> list[str]:
        return [text] if text in self._names and self._ranges.get(text) != text else _parts(text)

    def __call__(self, name: str, default: tuple[int, int], *through: str) -> Size:
        if name in through:
            raise ConfigError(f"dimension {name!r} is given in terms of itself")
        if isinstance(given := self._ranges.get(name, default), str):
            return total(
                self(x, default, name, *through) if x in self._names else int(x) for x in self._summands(given)
            )
        dim = Dim(name, min=given[0], max=given[1])
        return self._chiefs.setdefault(name, dim.min if dim.min == dim.max else dim)

    def finish(self) -> tuple[Dim, ...]:
        return tuple(dim for dim in self._chiefs.values() if isinstance(dim, Dim))


def _parts(text: str) -> list[str]:
    return [part.strip() for part in text.split("+")]


def check_nodes(count: int, nesting: int) -> None:
    if count > MOST_NODES:
        raise ModelError(f"the model has over {MOST_NODES:,} nodes, once its functions are written out")
    if nesting > MOST_NESTING:
        raise ModelError(f"the model's branches, loops and functions nest over {MOST_NESTING} deep, or without end")


def check_shape(shape: Sequence[Size], what: str) -> None:
    if len(shape) > MOST_AXES:
        raise ModelError(f"{what} has {len(shape)} axes, and the limit is {MOST_AXES}")
    elements = 1
    for size in shape:
        elements *= max(vmin(size), 1)
    if elements > MOST_ELEMENTS:
        raise ModelError(f"{what} has shape {list(shape)}, which is over the limit of 2**36 elements")


def check_results(results: Any) -> None:
    for tensor in flatten(results, lambda x: isinstance(x, Tensor))[0].values():
        check_shape(unwrap(tensor.shape), "its result")


@contextmanager
def importing(operator: str, node: str, name: str) -> Iterator[None]:
    """Wraps the import of one node. What that builds belongs to the layer `name`, and its errors name the node."""
    try:
        with layer(name):
            yield
    except TandemError as error:
        raise ModelError(f"{operator} node {node!r}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{operator} node {node!r}: its inputs or attributes do not fit it ({error})") from error


def trace_unified(
    function: Callable[..., Sequence[Tensor]], dims: Sequence[Dim], inputs: Sequence[Input], declared: Container[str]
) -> tuple[Traced, tuple[Dim, ...], Solution]:
    """Traces a model again for as long as its guards determine dims from others. It gives the dims that are left too.

    `function` takes the solution so far, and then the tensors. A trace that fails counts as well, since with the
    solution it may be able to compare the sizes. If it has no solution, a guess is tried before giving up.
    """
    solution: Solution = {dim: dim for dim in dims}
    scopes: list[Scope] = []

    def run(*tensors: Tensor) -> list[Tensor]:
        scopes[:] = [open_scope()]
        return list(function(solution, *tensors))

    while True:
        ports = [
            Input(x.name, TensorType(x.type.dtype, tuple(substitute(n, solution) for n in x.type.shape)))
            for x in inputs
        ]
        outcome: Traced | ModelError
        try:
            with within(None):
                outcome = trace(run, ports)
        except ModelError as error:
            outcome = error
        left = tuple(x for dim, x in solution.items() if isinstance(x, Dim) and x.name == dim.name)
        differences = shape_guards(scopes[0].effects).values()
        step = solve(differences, left, declared)
        if not step and isinstance(outcome, ModelError):
            step = guess(differences, left, declared)
        if step:
            solution = {dim: substitute(size, step) for dim, size in solution.items()}
        elif isinstance(outcome, ModelError):
            raise outcome
        else:
            return outcome, left, solution


def model_graph(
    function: Callable[..., Sequence[Tensor]],
    dims: Sequence[Dim],
    inputs: Sequence[Input],
    names: Sequence[str],
    declared: Container[str] = (),
) -> Graph:
    """Builds a model's graph. An output of a data-dependent size is padded to its bound, and the size is an output too.

    `function` is as for `trace_unified`, and `declared` names the dims whose ranges are not merely defaults.
    """
    for op in inputs:
        check_shape(op.type.shape, f"input {op.name!r}")
    traced, dims, _ = trace_unified(function, dims, inputs, declared)
    for guard, difference in shape_guards(traced.effects).items():
        if isinstance(guard.op, ShapeGuard) and caps_a_dim(difference):
            (dim,) = symbols(difference)
            raise ModelError(f"{dim.name} cannot reach {dim.max}, so narrow its range: {guard.op.message}")
    if traced.captured:
        raise ModelError(
            "a loaded model cannot draw random numbers or use an outer tensor; was it exported without .eval()?"
        )
    results = list(traced.results.values())
    padding = Padding(results)
    outputs, sizes = (
        dict(zip(names, padding.nodes, strict=False)),
        dict(zip(padding.sizes, padding.nodes[len(names) :], strict=True)),
    )
    for name, result in zip(names, results, strict=True):
        for axis, size in enumerate(result.shape):
            if size_name(name, axis) in names:
                raise ModelError(f"the output name {size_name(name, axis)!r} is reserved for a size of {name!r}")
            outputs |= {size_name(name, axis): sizes[size]} if size in sizes else {}
    return Graph(tuple(dims), tuple(traced.arguments), tuple(outputs.values()), tuple(outputs), tuple(traced.effects))
