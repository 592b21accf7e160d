"""Reverse-mode automatic differentiation (VJP): the backward sweep over a graph, and the gradients of regions.

The gradient of a region is another region, which rematerialises the first from its inputs and then goes backward. No
residuals are therefore kept, apart from what a loop carries from step to step.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from typing import TypeAlias
from weakref import WeakKeyDictionary

from tandem.compiler.composites.attention import Attention, for_each_query_head
from tandem.compiler.composites.rewriting import decompose_nodes
from tandem.compiler.composites.softmax_patterns import raise_softmax
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.builders import call, cast, reshaped, transposed, zeros
from tandem.compiler.ir.composite import Composite, MultiComposite
from tandem.compiler.ir.control import DEVICE_SCALAR, CustomVJP, Infeed, Loop, ReadSize, RegionOp, Result, results_of
from tandem.compiler.ir.elementwise import Fn
from tandem.compiler.ir.graph import Graph, Node, apply, layer, topological
from tandem.compiler.ir.primitives import Input, MatMul, MultiResult, Slice, TensorType, Update, require
from tandem.compiler.ir.symbolic import maximum
from tandem.compiler.ir.unbacked import Unbacked
from tandem.compiler.ir.vjp_registry import RULES, Gradients, vjp
from tandem.compiler.transforms.vjp_rules import summed
from tandem.errors import ProgramError

Backward: TypeAlias = Callable[[Gradients], Gradients]
"""The VJP of a node with several results: it takes their cotangents, and gives the gradients of its operands."""


def differentiate(
    graph: Graph, cotangents: Gradients, wanted: Sequence[Node], sums: Mapping[Node, Node] | None = None
) -> tuple[Graph, list[Node]]:
    """The graph, with loops that now record their steps, and the gradients of the `wanted` inputs, built on it.

    `cotangents` are the gradients of the outputs. The gradient of an input that is among `sums` is added to that node.
    """
    graph = raise_softmax(graph)  # Then the gradient holds the softmax too, and flash attention can fuse it.
    seeded = [i for i, cotangent in enumerate(cotangents) if cotangent]
    active = _active(wanted, [graph.outputs[i] for i in seeded])
    while any(map(_lacks_rule, active)):
        # The forward pass is decomposed too, so that the backward pass can use its intermediate values.
        graph = decompose_nodes(graph, set(filter(_lacks_rule, active)))
        active = _active(wanted, [graph.outputs[i] for i in seeded])
    seeds = [(output, cotangent) for output, cotangent in zip(graph.outputs, cotangents, strict=True) if cotangent]
    new = {node: node for node in graph.inputs}
    backward: dict[Node, Backward] = {}
    for node in graph.nodes:
        new[node] = node.over(new)
        if node in active and isinstance(node.op, MultiResult):
            new[node], backward[node] = _prepared(new[node], [source in active for source in node.inputs])
    totals: dict[Node, Node] = dict(sums or {})
    parts: dict[Node, dict[int, Node]] = {}
    for output, cotangent in seeds:
        totals[output] = summed(totals.get(output), cotangent)
    for node in reversed(graph.nodes):
        if node not in active or isinstance(node.op, Input) or (node not in totals and node not in parts):
            continue
        with layer(node.layer):
            if isinstance(node.op, Result):
                results = parts.setdefault(node.inputs[0], {})
                results[node.op.index] = summed(results.get(node.op.index), totals.pop(node))
                continue
            if node in parts:
                results = parts.pop(node)
                gradients = backward[node]([results.get(i) for i in range(len(results_of(node)))])
            else:
                gradients = RULES[type(node.op)](node.op, new[node], totals.pop(node))
            for source, part in zip(node.inputs, gradients, strict=True):
                if part and source in active:
                    totals[source] = summed(totals.get(source), part)
    outputs, effects = (tuple(new[node] for node in nodes) for nodes in (graph.outputs, graph.effects))
    return replace(graph, outputs=outputs, effects=effects), [totals.get(node) or _no_gradient(node) for node in wanted]


def _lacks_rule(node: Node) -> bool:
    return isinstance(node.op, Composite) and type(node.op) not in RULES


def _is_real(node: Node) -> bool:
    return node.dtype in dtypes.FLOATS


def _sources(node: Node) -> Sequence[Node]:
    """The operands that a gradient can reach."""
    return node.inputs[node.op.count :] if isinstance(node.op, CustomVJP) else node.inputs


def _active(wanted: Iterable[Node], outputs: Sequence[Node]) -> set[Node]:
    """The nodes on a path of floats from a wanted input to an output."""
    nodes, varied = topological(outputs), set(wanted)
    for node in nodes:
        if (_is_real(node) or isinstance(node.op, MultiResult)) and not varied.isdisjoint(_sources(node)):
            varied.add(node)
    active = varied.intersection(outputs)
    for node in reversed(nodes):
        if node in active:
            active.update(varied.intersection(_sources(node)))
    return active


def _gradient_type(node: Node) -> TensorType:
    return TensorType(dtypes.arithmetic_type(node.dtype), node.shape)


def _no_gradient(node: Node) -> Node:
    return zeros(node.shape, _gradient_type(node).dtype)


def _placeholder(kind: TensorType) -> Node:
    return apply(Input("gradient", kind))


def _at_positions(length: int, positions: Iterable[int], gradients: Iterable[Node]) -> Gradients:
    found = dict(zip(positions, gradients, strict=True))
    return [found.get(i) for i in range(length)]


def _prepared(node: Node, active: Sequence[bool]) -> tuple[Node, Backward]:
    """Returns the forward pass of a node with several results, which saves any residuals, and its VJP."""
    match node.op:
        case Loop():
            return _recorded_loop(node, node.op, active)
        case RegionOp() as region_op:
            return node, lambda cotangents: _region_gradients(node, region_op, active, cotangents)
        case MultiComposite() as op:
            return node, lambda cotangents: RULES[type(op)](op, node, cotangents)
    return node, lambda cotangents: _custom_gradients(node, cotangents)


def _custom_gradients(node: Node, cotangents: Gradients) -> Gradients:
    assert isinstance(node.op, CustomVJP)
    results, operands = results_of(node), _sources(node)
    given = [cast(cotangent or _no_gradient(x), x.dtype) for cotangent, x in zip(cotangents, results, strict=True)]
    gradients = zip(node.op.rule(given, results, operands), operands, strict=True)
    return [None] * len(results) + [part and cast(part, _gradient_type(x).dtype) for part, x in gradients]


@vjp(Attention)
def attention_vjp(op: Attention, node: Node, cotangent: Node) -> Gradients:
    """Recomputes the weights W, and gives dV = Wᵀ dO, dQ = dS K and dK = dSᵀ Q.

    dS is dO Vᵀ, taken back through `weight_mod`, the softmax and `score_mod`. Those functions are regions, so the rule
    needs the backward sweep. The flash attention pass fuses the matmuls with the softmax.
    """
    query, key, value, *operands = node.inputs
    shared = partial(for_each_query_head, batch=query.shape[:-2])
    keys, values, d_result = shared(key), shared(value), cast(cotangent, value.dtype)
    scores = apply(MatMul(), query, transposed(keys))
    d_weights = apply(MatMul(), d_result, transposed(values))
    d_values = apply(MatMul(), transposed(op.weights(scores, *operands)), d_result)
    d_scores, *d_operands = _pulled_back(op.weights, d_weights, scores, *operands)
    d_scores = cast(d_scores, query.dtype)
    d_query, d_keys = apply(MatMul(), d_scores, keys), transposed(apply(MatMul(), transposed(query), d_scores))
    return d_query, *_pulled_back(shared, d_keys, key), *_pulled_back(shared, d_values, value), *d_operands


def _pulled_back(function: Callable[..., Node], cotangent: Node, *operands: Node) -> Sequence[Node]:
    """The gradients of the operands of `function(*operands)`, which is rematerialised."""
    inputs, seed = [_placeholder(x.type) for x in operands], _placeholder(cotangent.type)
    _, gradients = differentiate(Graph.region(inputs, [function(*inputs)]), [seed], inputs)
    return Graph.region((*inputs, seed), gradients).inlined((*operands, cotangent)).outputs


def _region_gradients(node: Node, op: RegionOp, active: Sequence[bool], cotangents: Gradients) -> Gradients:
    given = tuple(i for i, cotangent in enumerate(cotangents) if cotangent)
    wanted = tuple(i for i, is_active in enumerate(active[op.selectors :]) if is_active)
    reverse = op.map_regions(lambda region: _reversed(region, given, wanted))
    gradients = results_of(apply(reverse, *node.inputs, *filter(None, cotangents)))
    return _at_positions(len(active), (op.selectors + i for i in wanted), gradients)


_reversals: WeakKeyDictionary[Graph, dict[object, Graph]] = WeakKeyDictionary()


def _reversed(region: Graph, given: tuple[int, ...], wanted: tuple[int, ...]) -> Graph:
    """Builds a region's VJP, from its inputs and the `given` outputs' cotangents to the `wanted` inputs' gradients."""
    known = _reversals.setdefault(region, {})
    if (given, wanted) not in known:
        seeds = [_placeholder(_gradient_type(region.outputs[i])) for i in given]
        cotangents = _at_positions(len(region.outputs), given, seeds)
        again, gradients = differentiate(_repeatable(region), cotangents, [region.inputs[i] for i in wanted])
        known[given, wanted] = Graph.region((*region.inputs, *seeds), gradients, again.effects)
    return known[given, wanted]


def _repeatable(region: Graph) -> Graph:
    """Returns the region without its effects, which rematerialising it must not repeat."""

    def quiet(node: Node) -> Node:
        require(
            not isinstance(node.op, Infeed),
            "a gradient cannot pass through a loop, a branch or a function that reads a feeder; "
            "take the gradient inside it, or read the feeder outside it",
        )
        loud = isinstance(node.op, RegionOp) and node.op.has_effect
        return replace(node, op=node.op.map_regions(_repeatable)) if loud and isinstance(node.op, RegionOp) else node

    region = region.rewrite(quiet)
    return replace(region, effects=tuple(node for node in region.effects if isinstance(node.op, ReadSize)))


def _recorded_loop(node: Node, op: Loop, active: Sequence[bool]) -> tuple[Node, Backward]:
    """Makes a loop count its steps and stack the carried values that its VJP needs. A second loop unwinds them."""
    if op.most is None:
        raise ProgramError("a gradient through a loop of unknown length needs a bound; give the loop max_steps")
    body, most = op.body, maximum(op.most, 1)
    carried, fixed = body.inputs[: op.carried], body.inputs[op.carried :]
    real = [i for i, x in enumerate(carried) if _is_real(x)]
    summands = [i for i in range(op.carried, len(active)) if active[i]]
    seeds, sums = ([_placeholder(_gradient_type(body.inputs[i])) for i in group] for group in (real, summands))
    wanted = [body.inputs[i] for i in (*real, *summands)]
    again, gradients = differentiate(
        _repeatable(body),
        _at_positions(op.carried, real, seeds),
        wanted,
        dict(zip(wanted[len(real) :], sums, strict=True)),
    )
    reverse = Graph.region((*body.inputs, *seeds, *sums), gradients, again.effects)
    needed = set(reverse.nodes)
    saved = [x for x in carried if x in needed]
    stacks = [_placeholder(TensorType(x.dtype, (most, *x.shape))) for x in saved]
    taken = {size.name for size in (*body.dims, *body.defined_sizes)}
    step = Unbacked.up_to(next(name for i in count() if (name := f"turn#{i}") not in taken), most - 1)
    counter = _placeholder(DEVICE_SCALAR)

    pushed = (
        apply(Update.along(0, len(stack.shape), step), stack, reshaped(x, 1, *x.shape))
        for stack, x in zip(stacks, saved, strict=True)
    )
    recording = Graph.region(
        (*carried, counter, *stacks, *fixed),
        (*body.outputs, call(Fn.ADD, counter, 1), *pushed),
        (apply(ReadSize(step), counter), *body.effects),
    )
    starts = [zeros(x.shape, x.dtype) for x in (counter, *stacks)]
    forward = apply(replace(op, regions=(recording,)), *node.inputs[: op.carried], *starts, *node.inputs[op.carried :])

    popped = {x: reshaped(apply(Slice(0, step, 1, 1), s), *x.shape) for x, s in zip(saved, stacks, strict=True)}
    reverse, previous = reverse.inlined(popped.get(x, x) for x in reverse.inputs), call(Fn.SUB, counter, 1)
    unwinding = Graph.region(
        (counter, *seeds, *sums, *stacks, *fixed),
        (previous, *reverse.outputs),
        (apply(ReadSize(step), previous), *reverse.effects),
    )

    def backward(cotangents: Gradients) -> Gradients:
        steps, *records = results_of(forward)[op.carried :]
        firsts = [cotangents[i] or _no_gradient(carried[i]) for i in real] + list(map(_no_gradient, sums))
        loop = apply(replace(op, regions=(unwinding,)), steps, *firsts, *records, *node.inputs[op.carried :])
        return _at_positions(len(active), (*real, *summands), results_of(loop)[1:])

    return forward, backward
