"""IF and WHILE, as the compiler's own branches and loops, and the operators of resource variables."""

from collections.abc import Callable, Sequence
from functools import partial

from tandem import functions as td
from tandem.compiler.ir.primitives import Constant, require
from tandem.frontend import control_flow
from tandem.frontend.tensor import Tensor
from tandem.tflite.node import TfliteNode, Value, any_type
from tandem.tflite.state import STARTED, resource_name

Variables = dict[str, Tensor]


def _captured(node: TfliteNode, value: Value) -> Callable[[], Value]:
    """A function that gives an outer value inside a branch or a loop, where a constant or a size stays known."""
    if not isinstance(value, Tensor):
        return lambda: value
    outer = value.node

    def inner() -> Tensor:
        if isinstance(outer.op, Constant):
            return Tensor(outer)
        node.shapes.equate(value.node, outer)
        return value

    return inner


@any_type("IF")
def _if(node: TfliteNode, condition: Tensor, *inputs: Value) -> list[Value]:
    operands = [_captured(node, x) for x in inputs]

    def arm(option: str) -> tuple[list[Value], Variables]:
        variables = dict(node.variables)
        return node.run(node.subgraph(option), variables, *(x() for x in operands)), variables

    arms = partial(arm, "ThenSubgraphIndex"), partial(arm, "ElseSubgraphIndex")
    results, variables = control_flow.cond(td.reshape(condition, ()), *arms)
    node.variables.update(variables)
    return list(results)


@any_type("WHILE")
def _while(node: TfliteNode, *inputs: Value) -> list[Value]:
    """Imports WHILE. What the body passes on unchanged, as it does its weights, is not carried."""
    body = node.subgraphs[node.subgraph("BodySubgraphIndex")]
    outer = [_captured(node, x) for x in inputs]
    ends = enumerate(zip(inputs, body.inputs, body.outputs, strict=True))
    carried = [i for i, (x, first, last) in ends if first is not last and isinstance(x, Tensor)]

    def operands(tensors: Sequence[Tensor]) -> list[Value]:
        current = dict(zip(carried, tensors, strict=True))
        return [current[i] if i in current else x() for i, x in enumerate(outer)]

    def goes_on(state: tuple[Sequence[Tensor], Variables]) -> Tensor:
        variables = dict(state[1])
        (answer,) = node.run(node.subgraph("CondSubgraphIndex"), variables, *operands(state[0]))
        require(all(x is state[1][name] for name, x in variables.items()), "its condition cannot assign a variable")
        return td.reshape(answer, ())

    def step(state: tuple[Sequence[Tensor], Variables]) -> tuple[list[Tensor], Variables]:
        variables = dict(state[1])
        results = node.run(node.subgraph("BodySubgraphIndex"), variables, *operands(state[0]))
        return [results[i] for i in carried], variables

    last, variables = control_flow.while_loop(goes_on, step, ([inputs[i] for i in carried], dict(node.variables)))
    node.variables.update(variables)
    return operands(last)


@any_type("STABLEHLO_COMPOSITE")
def _composite(node: TfliteNode, *inputs: Value) -> list[Value]:
    return node.run(node.subgraph("DecompositionSubgraphIndex"), node.variables, *inputs)


@any_type("CALL_ONCE")
def _call_once(node: TfliteNode) -> list[Value]:
    """Imports CALL_ONCE, whose assignments count only while the state is fresh."""
    variables = dict(node.variables)
    node.run(node.subgraph("InitSubgraphIndex"), variables)
    for name, first in variables.items():
        if first is not node.variables[name]:
            node.variables[name] = td.where(node.variables[STARTED], node.variables[name], first)
    return []


@any_type("VAR_HANDLE")
def _var_handle(node: TfliteNode) -> str:
    return node.variable_names.get(resource_name(node.operation), "")


@any_type("READ_VARIABLE")
def _read_variable(node: TfliteNode, name: Value) -> Tensor:
    require(isinstance(name, str) and name in node.variables, "it needs the handle of a variable of a known shape")
    return node.variables[name]


@any_type("ASSIGN_VARIABLE")
def _assign_variable(node: TfliteNode, name: Value, value: Tensor) -> list[Value]:
    _read_variable(node, name)
    node.assign(name, value)
    return []
