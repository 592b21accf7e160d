"""Branches, loops and functions that stay in the compiled program."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import cast
from tandem.compiler.ir.control import DEVICE_SCALAR, Call, Loop, Match, ReadSize
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Shape, require
from tandem.compiler.ir.symbolic import Size, positive_part, vmax
from tandem.compiler.ir.symint import unwrap
from tandem.compiler.ir.unbacked import Unbacked, is_never_negative, unbacked
from tandem.frontend.closed_trace import implicit_jit
from tandem.frontend.dependencies import Dependencies
from tandem.frontend.regions import Traced, is_operand, placeholders, trace
from tandem.frontend.scope import open_scope, within
from tandem.frontend.tensor import Tensor
from tandem.functions import asarray, astype, clip, reshape, where, zeros
from tandem.functions.creation import TensorLike, as_size
from tandem.functions.indexing import index as element
from tandem.functions.shape_guards import common_size, may_be_equal, with_shape
from tandem.functions.sizes import Index, as_symbolic, check, unbacked_size
from tandem.runtime.pytree import Path, constants, flatten, hashable, is_number, is_tensor, name_of, unflatten

__all__ = ["cond", "for_loop", "function", "match", "scan", "while_loop"]

_MAX_STEPS = 2**31 - 1


def _scalar(value: TensorLike, what: str) -> Tensor:
    tensor = asarray(value)
    require(tensor.raw_size == 1, f"{what} must be one element, not {tensor.type}")
    return reshape(tensor, ())


def _count(value: TensorLike, what: str) -> Tensor:
    tensor = _scalar(value, what)
    require(tensor.dtype not in dtypes.FLOATS, f"{what} must be an integer, not {tensor.dtype}")
    return tensor


def _operands(tree: Any, wanted: Callable[[Any], bool] = is_tensor) -> tuple[list[Tensor], Any]:
    leaves, structure = flatten(tree, wanted)
    return list(map(asarray, leaves.values())), structure


def _traced_on(function: Callable[..., Any], tensors: Sequence[Tensor], structure: Any, **options: Any) -> Traced:
    def call(*given: Tensor) -> Any:
        args, kwargs = unflatten(structure, given)
        return function(*args, **kwargs)

    traced = trace(call, placeholders([x.type for x in tensors]), runs_once=False, **options)
    inner = {size for node in traced.effects for size in node.op.defined_sizes}
    for node in traced.results.values():
        require(
            inner.isdisjoint(unbacked(*node.shape)),
            f"cannot return {node.type}: its size was measured inside the branch or function; pad it, or slice outside",
        )
    return traced


@implicit_jit
def cond(pred: TensorLike, then: Callable[..., Any], otherwise: Callable[..., Any], *args: Any) -> Any:
    """Returns `then(*args)` if `pred` is true, and otherwise `otherwise(*args)`. Only that arm runs."""
    return _branch(astype(_scalar(pred, "a condition"), dtypes.bool_), [otherwise, then], args)


@implicit_jit
def match(index: TensorLike, arms: Sequence[Callable[..., Any]], *args: Any) -> Any:
    """Returns `arms[index](*args)`. Only that arm runs."""
    require(len(arms) > 0, "match needs at least one arm")
    index = astype(_count(index, "an arm's index"), dtypes.int64)
    check((index < 0) | (index >= len(arms)), f"match has arms 0 to {len(arms) - 1}, and its index is none of them")
    return _branch(index, arms, args)


def _branch(index: Tensor, functions: Sequence[Callable[..., Any]], args: Any) -> Any:
    tensors, structure = _operands((args, {}), is_operand)
    arms = [_traced_on(function, tensors, structure, leaves=is_number) for function in functions]
    shapes = [{path: node.shape for path, node in arm.results.items()} for arm in arms]
    arms = [
        arm if own == shapes[0] else _with_shapes(arm, own, shapes[0]) for arm, own in zip(arms, shapes, strict=True)
    ]
    for arm in arms[1:]:
        _check_constants(arms[0].structure, arm.structure, "the arms return")
    kinds = {path: functools.reduce(dtypes.promote, (arm.results[path].dtype for arm in arms)) for path in shapes[0]}
    captured = list(dict.fromkeys(tensor for arm in arms for tensor in arm.captured))
    assigned = list(dict.fromkeys(tensor for arm in arms for tensor in arm.updated(tensors)))

    def region(arm: Traced) -> Graph:
        spare = map(apply, placeholders([x.type for x in captured]))
        inputs = [*arm.arguments, *(arm.captured.get(x, node) for x, node in zip(captured, spare, strict=True))]
        last = dict(zip([*tensors, *captured], inputs, strict=True))
        last |= dict(zip(arm.updated(tensors), arm.updates.values(), strict=True))
        results = [cast(arm.results[path], dtype) for path, dtype in kinds.items()]
        return Graph.region(inputs, [*results, *(last[tensor] for tensor in assigned)], arm.effects)

    operands = (x.node for x in (astype(index, dtypes.int32), *tensors, *captured))
    outputs = open_scope().perform(Match(tuple(map(region, arms))), *operands)
    for tensor, node in zip(assigned, outputs[len(kinds) :], strict=True):
        tensor.rebind(node)
    return unflatten(arms[0].structure, list(map(Tensor, outputs[: len(kinds)])))


def _with_shapes(arm: Traced, own: Mapping[Path, Shape], wanted: Mapping[Path, Shape]) -> Traced:
    """Adds shape guards to an arm, so that its results have the shapes of another's."""
    message = f"every arm must return the same shapes, not {_show(wanted)} and {_show(own)}"
    require(own.keys() == wanted.keys(), message)
    fitted = trace(
        lambda *results: [with_shape(x, wanted[path], message) for path, x in zip(own, results, strict=True)],
        placeholders([node.type for node in arm.results.values()]),
    )
    graph = fitted.graph().inlined(arm.results.values())
    return replace(arm, results=dict(zip(own, graph.outputs, strict=True)), effects=[*arm.effects, *graph.effects])


def _check_constants(one: Any, other: Any, who: str) -> None:
    one, other = constants(one), constants(other)
    require(one == other, f"only tensors can differ, and {who} both {[*one.values()]} and {[*other.values()]}")


def _show(shapes: Mapping[Path, Shape]) -> str:
    texts = (f"{name_of(path)}: {list(shape)}" if path else str(list(shape)) for path, shape in shapes.items())
    return ", ".join(texts) or "nothing"


def repeat(
    counter: Any, step: Callable[[Any, Any], tuple[Any, Any]], state: Any, most: Size | None, counted: bool
) -> tuple[Any, Any]:
    """Traces the loop `counter, state = step(counter, state)`, which runs while the counter's first tensor is positive.

    That tensor is an int32.
    """
    leaves, structure = flatten((counter, state), is_number)
    firsts = dict(zip(leaves, map(asarray, leaves.values()), strict=True))

    def body(*carried: Tensor) -> list[Tensor]:
        nexts, returned = flatten(step(*unflatten(structure, carried)), is_number)
        names = [sorted(name_of(("state", *path[1:])) for path in paths if path[0]) for paths in (firsts, nexts)]
        require(nexts.keys() == firsts.keys(), f"a loop's body takes {names[0]} and must return it, not {names[1]}")
        _check_constants(structure, returned, "a loop's state holds")
        return [_like(nexts[path], first) for path, first in firsts.items()]

    for _ in range(2):  # A Python number takes the type that the body gives it.
        traced = trace(body, placeholders([x.type for x in firsts.values()]), runs_once=False)
        lasts = dict(zip(firsts, traced.results.values(), strict=True))
        retyped = [
            path for path, x in leaves.items() if _is_weak(x, lasts[path]) and lasts[path].dtype != firsts[path].dtype
        ]
        if not retyped:
            break
        firsts |= {path: asarray(leaves[path], lasts[path].dtype) for path in retyped}
    for (path, first), argument in zip(firsts.items(), traced.arguments, strict=True):
        require(
            lasts[path].type == argument.type == first.type,
            f"a loop's {name_of(('state', *path[1:]))} starts as {argument.type} and comes back as {lasts[path].type}; "
            "it must keep its shape and its type",
        )
    assigned = [tensor for tensor, node in traced.captured.items() if node in traced.updates]
    captured = [*assigned, *(tensor for tensor, node in traced.captured.items() if node not in traced.updates)]
    region = Graph.region(
        [*traced.arguments, *(traced.captured[tensor] for tensor in captured)],
        [*traced.results.values(), *(traced.updates[traced.captured[tensor]] for tensor in assigned)],
        traced.effects,
    )
    outputs = open_scope().perform(Loop((region,), most, counted), *(x.node for x in (*firsts.values(), *captured)))
    for tensor, node in zip(assigned, outputs[len(firsts) :], strict=True):
        tensor.rebind(node)
    result: tuple[Any, Any] = unflatten(structure, list(map(Tensor, outputs[: len(firsts)])))
    return result


def _is_weak(value: TensorLike, beside: Tensor | Node) -> bool:
    """Whether a value is weakly typed: a Python number that can take the other's type."""
    return type(value) in (bool, int) or (type(value) is float and beside.dtype in dtypes.FLOATS)


def _like(value: TensorLike, first: Tensor) -> Tensor:
    """Gives a loop's next state the shape that it started with. The loop itself reports one that can never fit."""
    x = asarray(value, first.dtype if _is_weak(value, first) else None)
    if x.raw_shape == first.raw_shape or not may_be_equal(x.raw_shape, first.raw_shape):
        return x
    return with_shape(x, first.raw_shape, f"a loop's state starts as {first.type} and comes back as {x.type}")


def _bound(steps: Size, what: str) -> Size:
    steps = positive_part(as_size(steps))
    require(vmax(steps) <= _MAX_STEPS, f"{what} may be at most {_MAX_STEPS}")
    return steps


@implicit_jit
def while_loop(
    cond: Callable[[Any], TensorLike], body: Callable[[Any], Any], state: Any, max_steps: Size | None = None
) -> Any:
    """Runs `state = body(state)` while `cond(state)`. A gradient needs `max_steps`, and to exceed that is an error."""
    max_steps = unwrap(max_steps)
    most = None if max_steps is None else _bound(max_steps, "max_steps")

    def steps_left(state: Any, left: TensorLike) -> Tensor:
        return where(_scalar(cond(_as_tensors(state)), "a loop's condition"), asarray(left, dtypes.int32), -1)

    def step(left: Tensor, state: Any) -> tuple[Tensor, Any]:
        state = body(state)
        return steps_left(state, 1 if most is None else left - 1), state

    left, state = repeat(steps_left(state, 1 if most is None else most), step, state, most, counted=False)
    if most is not None:
        check(left == 0, f"while_loop has not ended after its max_steps of {most}; raise that, or mend its condition")
    return state


def _as_tensors(state: Any) -> Any:
    leaves, structure = flatten(state, is_number)
    return unflatten(structure, list(map(asarray, leaves.values())))


@implicit_jit
def for_loop(count: TensorLike, body: Callable[[Tensor, Any], Any], state: Any, max_steps: Size | None = None) -> Any:
    """Runs `state = body(i, state)` for each i below `count`. If that is a tensor, a gradient needs `max_steps`."""
    max_steps = unwrap(max_steps)
    require(callable(body), "for_loop takes (count, body, state), and counts from 0")

    def plain_loop(total: Tensor, most: Size | None) -> Any:
        """Traces a loop whose index is an ordinary tensor, and not a size."""
        step = lambda left, state: (left - 1, body(astype(total - left, dtypes.int64), state))  # noqa: E731
        return repeat(total, step, state, most, counted=most is not None)[1]

    total = astype(_count(count, "a loop's count"), dtypes.int64)
    steps = as_symbolic(total) if isinstance(count, Tensor) or getattr(count, "shape", None) else as_size(count)
    if max_steps is not None:
        most = _bound(max_steps, "max_steps")
        if steps is None or not is_never_negative(most - steps):
            check(total > most, f"for_loop's count is over its max_steps of {most}")
        steps = unbacked_size(total, most) if steps is None else steps
    if steps is None:
        return plain_loop(astype(clip(total, 0, _MAX_STEPS), dtypes.int32), None)
    if (steps := _bound(steps, "a loop's count")) == 0:
        return plain_loop(zeros((), dtypes.int32), 0)

    def counted_step(left: Tensor, state: Any) -> tuple[Tensor, Any]:
        scope = open_scope()
        scope.perform(ReadSize(remaining := Unbacked.up_to(f"left#{scope.depth}", steps, least=1)), left.node)
        return left - 1, body(Index(steps - remaining), state)

    return repeat(asarray(steps, DEVICE_SCALAR.dtype), counted_step, state, steps, counted=True)[1]


@implicit_jit
def scan(
    body: Callable[[Any, Any], tuple[Any, Any]],
    state: Any,
    xs: Any,
    *,
    length: Size | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `state, y = body(state, x)` for each x along the first axis of `xs`.

    It returns the last state and the stacked ys.
    """
    tensors, structure = _operands(xs)
    lengths = {x.raw_shape[0] if x.ndim else None for x in tensors}
    if length is not None:
        lengths.add(as_size(length))
    message = f"scan needs one length, not {sorted(map(str, lengths))}"
    require(bool(lengths) and None not in lengths, message)
    outer, steps, stacks = open_scope(), common_size(map(as_size, lengths), message), []
    tensors = [with_shape(x, (steps, *x.raw_shape[1:]), message) for x in tensors]

    def step(i: Tensor, state: Any) -> Any:
        i = steps - 1 - i if reverse else i
        returned = body(state, unflatten(structure, [element(x, i) for x in tensors]))
        require(isinstance(returned, tuple | list) and len(returned) == 2, "scan's body must return (state, y)")
        ys, shape = _operands(returned[1])
        with within(outer):
            stacks.append(unflatten(shape, buffers := [zeros((steps, *y.raw_shape), y.dtype) for y in ys]))
        for buffer, y in zip(buffers, ys, strict=True):
            buffer[i] = y
        return returned[0]

    return for_loop(steps, step, state), stacks[-1]


def function(python_function: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates a function that is traced and compiled once, however often a program calls it with the same types.

    Its gradient rematerialises it: the function runs again, and none of its intermediate tensors is kept.
    """

    @functools.wraps(python_function)
    @implicit_jit
    def call(*args: Any, **kwargs: Any) -> Any:
        scope, (tensors, structure) = open_scope(), _operands((args, kwargs), is_operand)
        key = (python_function, hashable(structure), tuple(x.type for x in tensors), scope.depth)
        known = scope.recording.functions
        if key not in known or not known[key][0].hold():
            dependencies = Dependencies(python_function, {name_of(path): x for path, x in constants(structure).items()})
            traced, guards = dependencies.record(lambda: _traced_on(python_function, tensors, structure))
            known[key] = guards, dependencies, traced, Call((traced.graph(),)), structure
        _, dependencies, traced, op, _ = known[key]
        dependencies.replay()
        outputs: list[Node] = scope.perform(op, *(x.node for x in (*tensors, *traced.captured)))
        return traced.finish(outputs, tensors)

    return call
