"""If, Loop and Scan, as the compiler's own branches and loops."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import onnx

from tandem import functions as td
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import require
from tandem.compiler.ir.symbolic import positive_part, vmin
from tandem.compiler.ir.symint import unwrap
from tandem.frontend import control_flow
from tandem.frontend.scope import open_scope, within
from tandem.frontend.tensor import Tensor
from tandem.onnx.node import OnnxNode, Value, operator


@operator("If")
def _if(node: OnnxNode, condition: Tensor) -> list[Value]:
    """A branch. A condition that is known while compiling picks its arm then, and the other may be of any shape."""
    then, otherwise = (partial(node.run, node.get(name)) for name in ("then_branch", "else_branch"))
    if known := node.known(condition):
        return then() if known[0] else otherwise()
    return list(control_flow.cond(condition, then, otherwise))


@operator("Loop")
def _loop(node: OnnxNode, count: Tensor | None = None, condition: Tensor | None = None, *state: Value) -> list[Value]:
    """A loop. Its scan outputs are stacked in a buffer for the trip count, and cut to the iterations that ran."""
    graph, carried, outer = node.get("body"), len(state), open_scope()
    if count is not None and condition is not None and vmin(*node.known(count) or [0]) >= 2**31 - 1:
        count = None  # Exporters write a `while` so.
    stacked = len(graph.output) > 1 + carried
    require(count is not None or not stacked, "it stacks an output of each turn, so it needs a trip count")
    room = positive_part(*node.sizes(count)) if stacked and count is not None else 0
    stacks: list[Tensor] = []
    going = td.astype(td.reshape(True if condition is None else condition, ()), dtypes.bool_)
    may_stop = [node.known(going) != [True]]

    def turn(i: Tensor, values: tuple[Value, ...]) -> tuple[Tensor, tuple[Value, ...]]:
        again, *results = node.run(graph, i, td.asarray(True), *values)
        again = td.reshape(True if condition is None else again, ())
        may_stop.append(node.known(again) != [True])
        with within(outer):
            stacks[:] = [td.zeros((room, *unwrap(y.shape)), y.dtype) for y in results[carried:]]
        for stack, y in zip(stacks, results[carried:], strict=True):
            stack[i] = y
        return again, tuple(results[:carried])

    if count is not None and (condition is None or _keeps_its_condition(graph)):
        turns = td.where(going, td.maximum(td.reshape(count, ()), 0), 0)
        known, bound = node.known(turns), node.known(count)
        last = control_flow.for_loop(
            known[0] if known else turns, lambda i, values: turn(i, values)[1], state, bound[0] if bound else None
        )
    else:
        turns, _, last = control_flow.while_loop(
            lambda loop: loop[1] if count is None else loop[1] & (loop[0] < td.reshape(count, ())),
            lambda loop: (loop[0] + 1, *turn(loop[0], loop[2])),
            (td.asarray(0), going, state),
        )
    return [*last, *(stack[:turns] if any(may_stop) else stack for stack in stacks)]


def _keeps_its_condition(body: onnx.GraphProto) -> bool:
    """Whether a body passes its condition on unchanged. Such a loop is counted, so its index can serve as a size."""
    same = {body.input[1].name}
    for node in body.node:
        same.update(node.output if node.op_type == "Identity" and same.issuperset(node.input) else ())
    return body.output[0].name in same


@operator("Scan")
def _scan(node: OnnxNode, *inputs: Tensor) -> list[Tensor]:
    require(node.opset >= 9, "its form in opset 8 is not supported; convert to 9 or newer")
    carried = len(inputs) - node.get("num_scan_inputs")

    def settings(side: str, tensors: Sequence[Tensor]) -> Iterator[tuple[Tensor, int, int]]:
        axes, backward = (node.get(f"scan_{side}_{name}", [0] * len(tensors)) for name in ("axes", "directions"))
        return zip(tensors, axes, backward, strict=True)

    def step(state: Sequence[Tensor], items: Sequence[Tensor]) -> tuple[Any, Any]:
        results = node.run(node.get("body"), *state, *items)
        return results[:carried], results[carried:]

    xs = [
        td.flip(td.moveaxis(x, axis, 0), [0] if backward else [])
        for x, axis, backward in settings("input", inputs[carried:])
    ]
    last, ys = control_flow.scan(step, list(inputs[:carried]), xs)
    return [
        *last,
        *(td.moveaxis(td.flip(y, [0] if backward else []), 0, axis) for y, axis, backward in settings("output", ys)),
    ]
