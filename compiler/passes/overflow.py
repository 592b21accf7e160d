"""Run-time checks for a device that holds int64 as int32 and float64 as float32.

Range analysis proves most integer arithmetic safe, and a result of which only the low 32 bits are used may wrap. The
rest is checked, so that the program stops with an error where it would otherwise go on with a wrong number.
"""

from dataclasses import replace

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast
from tandem.compiler.ir.constants import constant_array
from tandem.compiler.ir.control import Check
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, layer, topological
from tandem.compiler.ir.primitives import (
    Cast,
    Concat,
    Constant,
    Elementwise,
    Gather,
    Identity,
    Input,
    Iota,
    MatMul,
    Primitive,
    Reduce,
    Scatter,
    Update,
    View,
)
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.ir.value_ranges import ValueRanges, is_remainder, within
from tandem.compiler.target import Target
from tandem.errors import CompileError

_MODULAR = (Fn.ADD, Fn.SUB, Fn.MUL, Fn.NEG, Fn.AND, Fn.OR, Fn.XOR, Fn.SELECT)
"""The functions in which the low bits of the result follow from the low bits of the operands."""
_NAMES = {Fn.ADD: "sum", Fn.SUB: "difference", Fn.MUL: "product", Fn.SHL: "shift", Fn.FLOOR_DIV: "quotient"}
_WHOLE_FLOATS = (-(2**24), 2**24)
"""float32 holds every integer in this interval."""


def with_overflow_checks(graph: Graph, target: Target) -> Graph:
    """Adds the checks. Each comes before the next effect, so that no receiver sees a wrong number."""
    ranges = ValueRanges(graph.nodes, target.storage_dtype)
    demanded = _high_bits_demanded(graph, ranges) if ranges.overflowing else set()
    if wide := {node for node in ranges.overflowing - demanded if isinstance(node.op, Constant)}:
        return with_overflow_checks(_with_wrapped_constants(graph, wide), target)
    effects: list[Node] = []
    for node in graph.nodes:
        with layer(node.layer):
            if node.dtype == dtypes.int64 and node in ranges.overflowing and _needs_check(node, demanded):
                failed = _where_selected(_overflowed(node, target), node, graph)
                effects.append(_check(failed, _overflow_message(node, target)))
            if not target.rounds_float64:
                effects += _float64_checks(node, ranges, target)
        if node.op.has_effect:
            effects.append(node)
    return graph if len(effects) == len(graph.effects) else replace(graph, effects=tuple(effects))


def inputs_cast_to_float32(graph: Graph) -> set[int]:
    """The numbers of the inputs that the program does nothing with but round to float32 or less."""

    def is_rounded(node: Node) -> bool:
        if isinstance(node.op, Cast):
            return node.dtype in dtypes.FLOATS and node.dtype != dtypes.float64
        passes_on = isinstance(node.op, Input | View) and node not in graph.outputs
        return passes_on and all(map(is_rounded, graph.users[node]))

    return {i for i, node in enumerate(graph.inputs) if is_rounded(node)}


def _with_wrapped_constants(graph: Graph, constants: set[Node]) -> Graph:
    """Cuts constants of which only the low bits are demanded, such as a hash's multiplier, to 32 bits."""
    wrapped: dict[Node, Primitive] = {
        node: Constant(constant_array(node).astype(dtypes.int32).astype(dtypes.int64)) for node in constants
    }
    return graph.with_ops(wrapped)


def _where_selected(failed: Node, node: Node, graph: Graph) -> Node:
    """Leaves out the elements of a node that only lead to the arm of a `where` that is not taken."""
    while node not in graph.outputs and len(graph.users[node]) == 1:
        (user,) = graph.users[node]
        if not isinstance(user.op, Elementwise | Cast) or user.inputs.count(node) > 1:
            break
        if user.op == Elementwise(Fn.SELECT) and node is not user.inputs[0]:
            condition = user.inputs[0]
            waits = any(x.op.has_effect or unbacked(*x.dims) for x in topological([condition]))
            if not waits:  # Else the check could come before an effect that it needs.
                return call(Fn.AND, failed, condition if node is user.inputs[1] else call(Fn.XOR, condition, True))
        node = user
    return failed


def _high_bits_demanded(graph: Graph, ranges: ValueRanges) -> set[Node]:
    """Demanded-bits analysis: the nodes of which more than the low 32 bits may be used."""
    demanded = set(graph.outputs)
    for node in reversed(graph.nodes):
        modular, others = node.inputs, tuple[Node, ...]()
        match node.op:
            case Elementwise() if is_remainder(node):
                modular, others = (), node.inputs[1].inputs[0].inputs
            case Elementwise(Fn.AND) if masks := [x for x in node.inputs if ranges[x][0] >= 0]:
                modular = tuple(masks[-1:])
            case Elementwise(fn) if fn in _MODULAR:
                pass
            case Elementwise(Fn.SHL) | Gather():
                modular, others = node.inputs[:1], node.inputs[1:]
            case Scatter():
                modular, others = node.inputs[::2], node.inputs[1:2]
            case Cast(dtype) if dtype in dtypes.INTEGERS:
                modular = node.inputs if dtype == dtypes.int64 else ()
            case Reduce(Fn.ADD) | MatMul() | View() | Concat() | Update() | Identity():
                pass
            case _:
                modular, others = (), node.inputs
        demanded.update(others)
        if node in demanded:
            demanded.update(modular)
    return demanded


def _needs_check(node: Node, demanded: set[Node]) -> bool:
    """Whether an overflow matters. A cast from a float saturates, so even its low bits are wrong."""
    return isinstance(node.op, Cast) or (node in demanded and not isinstance(node.op, Constant))


def _overflowed(node: Node, target: Target) -> Node:
    """Builds the mask of the elements of an int64 result that have left 32 bits."""
    match node.op:
        case Iota():
            raise CompileError(f"{target.name} holds int64 in 32 bits, and {node.op} may need more; narrow the ranges")
        case Cast():
            x = cast(node.inputs[0], dtypes.float32)
            return call(Fn.OR, call(Fn.LT, x, -(2.0**31)), call(Fn.LE, 2.0**31, x))
        case Elementwise(Fn.SHL):
            return _differs(call(Fn.SHR, node, node.inputs[1]), node.inputs[0])
        case Elementwise(Fn.FLOOR_DIV):
            return call(Fn.AND, call(Fn.EQ, node.inputs[0], -(2**31)), call(Fn.EQ, node.inputs[1], -1))
    # The same operation in floats is roughly right, and a result that wrapped is off by a multiple of 2**32.
    floats = [cast(x, dtypes.float32) for x in node.inputs]
    if isinstance(node.op, Scatter):
        floats[1] = node.inputs[1]
    estimate = apply(MatMul(full_precision=True) if isinstance(node.op, MatMul) else node.op, *floats)
    return call(Fn.LE, 2.0**31, call(Fn.ABS, call(Fn.SUB, estimate, cast(node, dtypes.float32))))


def _overflow_message(node: Node, target: Target) -> str:
    what = "cast" if isinstance(node.op, Cast) else _NAMES.get(getattr(node.op, "fn", Fn.ADD), "result")
    place = f" in {node.layer}" if node.layer else ""
    return (
        f"an int64 {what}{place} does not fit the 32 bits that {target.name} holds it in; "
        "subtract an offset first, cast to a float, or cast to int32 if it may wrap"
    )


def _float64_checks(node: Node, ranges: ValueRanges, target: Target) -> list[Node]:
    """Checks that float64 holds whole numbers exactly: constants, and what is cast from or to an integer.

    A tiny or a huge constant is a threshold, a mask or a tail, and is rounded like any other.
    """
    advice = f"{target.name} holds float64 as float32, and {{}} does not fit; to have it rounded, give a dtype"
    source = node.inputs[0] if isinstance(node.op, Cast) else node
    if isinstance(node.op, Constant) and node.dtype == dtypes.float64:
        sizes = np.abs(array := node.op.array)
        if (misfit := dtypes.first_lost_in_float32(array[(sizes > _WHOLE_FLOATS[1]) & (sizes < 2**53)])) is not None:
            raise CompileError(advice.format(f"the constant {misfit}"))
    elif node.dtype == dtypes.float64 and source.dtype in dtypes.INTEGERS and not within(ranges[source], _WHOLE_FLOATS):
        restored = cast(cast(source, dtypes.float32), dtypes.int32)
        return [_check(_differs(restored, cast(source, dtypes.int32)), advice.format("an integer that is cast to it"))]
    elif source.dtype == dtypes.float64 and node.dtype in dtypes.INTEGERS:
        beyond = call(Fn.LT, _WHOLE_FLOATS[1], call(Fn.ABS, source))
        return [_check(beyond, advice.format("a number that is cast to an integer"))]
    return []


def _differs(a: Node, b: Node) -> Node:
    return call(Fn.XOR, call(Fn.EQ, a, b), True)


def _check(failed: Node, message: str) -> Node:
    flag = cast(failed, dtypes.int32)
    for axis in reversed(range(len(failed.shape))):
        flag = apply(Reduce(Fn.MAX, axis), flag)
    return apply(Check(message), call(Fn.MAX, flag, 0))
