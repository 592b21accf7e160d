"""Scalar functions: graphs of elementwise work on single numbers, which an operator applies to whole tensors.

They hold no shapes, so an operator that has one among its parameters can be sharded without changing it.
"""

from dataclasses import replace

from tandem.compiler.composites.axes import broadcast
from tandem.compiler.ir.constants import uniform_value
from tandem.compiler.ir.control import CustomVJP, Result
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order
from tandem.compiler.ir.primitives import Broadcast, Cast, Constant, Elementwise, Input, Primitive, Shape, TensorType


def is_pointwise(node: Node) -> bool:
    """Whether each element of a node follows from the same element of its operands."""
    if isinstance(node.op, CustomVJP):
        return len({x.shape for x in node.inputs}) == 1
    if isinstance(node.op, Result):
        return is_pointwise(node.inputs[0])
    return isinstance(node.op, Elementwise | Cast)


def pointwise_sources(node: Node) -> list[Node]:
    """A node and all that pointwise steps make it from, in topological order."""
    return post_order([node], lambda x: x.inputs if is_pointwise(x) else ())


def extract(argument: Node, result: Node) -> tuple[Graph, list[Node]]:
    """Makes a scalar function of the pointwise steps that lead from `argument` to `result`.

    It also returns the other tensors that the steps read, without their broadcasts. They follow the first argument.
    """
    inputs, operands = [apply(Input("0", TensorType(argument.dtype, ())))], list[Node]()
    scalars = {argument: inputs[0]}

    def scalar(node: Node) -> Node:
        if node not in scalars:
            if (value := uniform_value(node)) is not None:
                scalars[node] = apply(Constant(value))
            else:
                operands.append(node.inputs[0] if isinstance(node.op, Broadcast) else node)
                inputs.append(apply(Input(str(len(inputs)), TensorType(node.dtype, ()))))
                scalars[node] = inputs[-1]
        return scalars[node]

    varied = {argument}
    for node in pointwise_sources(result):
        if is_pointwise(node) and not varied.isdisjoint(node.inputs):
            varied.add(node)
            with layer(node.layer):
                scalars[node] = apply(_for_shape(node.op, ()), *map(scalar, node.inputs))
    output = scalar(result)
    return Graph.region(inputs, [output]), operands


def evaluate(function: Graph, argument: Node, *operands: Node) -> Node:
    """Applies a scalar function to every element of `argument`, against which the other operands are broadcast."""
    shape = argument.shape
    values = {x: broadcast(given, shape) for x, given in zip(function.inputs, (argument, *operands), strict=True)}
    for node in function.nodes:
        if isinstance(node.op, Constant):
            values[node] = broadcast(node, shape)
        elif node not in values:
            with layer(node.layer):
                values[node] = apply(_for_shape(node.op, shape), *(values[x] for x in node.inputs))
    return values[function.outputs[0]]


def _for_shape(op: Primitive, shape: Shape) -> Primitive:
    return replace(op, type=replace(op.type, shape=shape)) if isinstance(op, Result) else op
