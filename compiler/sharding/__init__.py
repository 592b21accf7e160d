"""SPMD partitioning: splits one graph into a graph for each device of a mesh.

The graph is a whole step, with its gradient and its optimizer. For one mesh axis at a time, a plan (data, tensor or
pipeline parallelism) or the user's annotations seed a few placements, sharding propagation extends them to the rest,
and each node becomes one node for each rank. All-reduces are then lowered to ring steps, and edges between devices are
routed over links and become sends and receives.
"""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tandem.compiler.composites.attention import Attention
from tandem.compiler.ir.control import Call, RegionOp, Result
from tandem.compiler.ir.dtypes import DType, float32
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Gather, Input, Shard
from tandem.compiler.ir.signature import Signature
from tandem.compiler.ir.symbolic import vmax
from tandem.compiler.passes.block_floating_point import with_accurate_matmuls
from tandem.compiler.passes.decompose import decompose_for_sharding
from tandem.compiler.passes.precision import with_full_precision
from tandem.compiler.passes.quantization.folding import fold_quantization
from tandem.compiler.passes.simplify import simplify
from tandem.compiler.sharding import plans
from tandem.compiler.sharding.collectives import lower_collectives
from tandem.compiler.sharding.costs import CONTRACTIONS
from tandem.compiler.sharding.device_graphs import per_device_graphs
from tandem.compiler.sharding.grid import DATA, PIPELINE, TENSOR, Grid
from tandem.compiler.sharding.pipeline_stages import assign_stages, on_one_device
from tandem.compiler.sharding.placed import Placed, all_nodes
from tandem.compiler.sharding.propagation import Propagation
from tandem.compiler.sharding.roles import batch_of, data_inputs, depending_on, fed_tensors
from tandem.compiler.sharding.routing import Routes
from tandem.compiler.sharding.spmd import spmd_partition
from tandem.compiler.sharding.tilings import Ports, ranks_of
from tandem.compiler.target import Target
from tandem.errors import ConfigError


@dataclass(frozen=True)
class Partition:
    """The graph of each rank, and how the whole program's inputs and outputs are sharded among them."""

    graphs: tuple[Graph, ...]
    ports: Ports


def partition(
    graph: Graph, grid: Grid, precision: DType, arguments: int, state: Mapping[int, int], target: Target | None = None
) -> Partition:
    """Partitions a graph over a mesh.

    The inputs after the first `arguments` are closed-over weights and state. `state` maps each output that is the new
    value of an input to that input. `target` is the chip's, whose choice of accurate matmuls needs the whole graph.
    """
    prepared = _prepared(with_full_precision(decompose_for_sharding(fold_quantization(graph))))
    if target and target.shared_exponents:
        prepared = with_accurate_matmuls(prepared, target)
    placed = _placed(prepared, grid, arguments, state)
    ranks, ends = placed.ranks, [rank for tiling in placed.outputs for rank in ranks_of(tiling)]
    routed = Routes(lower_collectives(placed.graph, ranks, precision), ends, ranks, grid).graph
    # The chip's float32 matmuls branch on their operands' values.
    parts = per_device_graphs(routed, ranks, all_affect_control=precision == float32)
    names: list[list[str]] = [[] for _ in range(grid.size)]
    for name, tiling in zip(graph.output_names, placed.outputs, strict=True):
        for rank in ranks_of(tiling):
            names[rank].append(name)
    idle = Graph.region((), ())
    graphs = (replace(parts.get(i, idle), dims=graph.dims, output_names=tuple(x)) for i, x in enumerate(names))
    return Partition(tuple(graphs), Ports(Signature.of(graph), tuple(placed.inputs), tuple(placed.outputs)))


def _placed(graph: Graph, grid: Grid, arguments: int, state: Mapping[int, int]) -> Placed:
    """Partitions along each axis in turn: pipeline stages first, then the batch, then the others."""
    axes = {name: (length, grid.stride(i)) for i, (name, length) in enumerate(grid.axes)}
    data = data_inputs(graph, arguments)
    batch = [graph.inputs.index(x) for x in batch_of([graph.inputs[i] for i in data])]
    if PIPELINE in axes:
        placed = assign_stages(graph, depending_on(graph, (graph.inputs[i] for i in data)), *axes.pop(PIPELINE), state)
        if any(isinstance(x.op, Shard) and x.op.over == PIPELINE for x in all_nodes(graph)):
            raise ConfigError(f"td.shard cannot name the axis {PIPELINE!r}, whose devices have different layers")
        if (
            len({placed.ranks[x] for x in placed.graph.nodes if isinstance(x.op, (*CONTRACTIONS, Gather, RegionOp))})
            < 2
        ):
            raise _unsplit(PIPELINE, "the program is not a chain of layers, or they are all inside one loop")
    else:
        placed = on_one_device(graph)
    order = [(DATA, *axes.pop(DATA))] if DATA in axes else []
    if grid.micro_batches > 1:
        order.append((DATA, grid.micro_batches, 0))  # Micro-batches are shards on one device, so their stride is 0.
    for name, shard_count, stride in (*order, *((name, *axis) for name, axis in axes.items())):
        pieces = placed.input_pieces
        rows = [x for i in batch for x in pieces[i]] + batch_of(fed_tensors(placed.graph))
        if not stride and rows and (shard_count := min(shard_count, max(vmax(x.shape[0]) for x in rows))) < 2:
            continue
        propagation = Propagation(placed.graph, shard_count)
        if not (annotated := plans.seed_from_annotations(propagation, name)):
            if name == DATA:
                plans.seed_data_parallel(propagation, rows)
            elif name == TENSOR:
                plans.seed_tensor_parallel(
                    propagation, depending_on(placed.graph, (x for i in data for x in pieces[i]))
                )
        if stride:
            single = any(graph.inputs[i].shape[:1] == (1,) for i in data)
            _check_split(propagation, name, annotated=annotated, single=single)
        placed = spmd_partition(placed, propagation, stride, state)
    return placed


def _check_split(propagation: Propagation, name: str, *, annotated: bool, single: bool) -> None:
    """Raises if nothing is sharded over an axis. `single` excuses a batch of one, as the last of an epoch can be."""
    if any(map(propagation.split, propagation.nodes)):
        matmuls = [x for x in propagation.nodes if isinstance(x.op, (*CONTRACTIONS, Attention))]
        if matmuls and not annotated and not any(map(propagation.placement, matmuls)):
            warnings.warn(
                f"no matmul is split over the mesh's axis {name!r}; td.shard says what to split", stacklevel=2
            )
    elif annotated:
        raise _unsplit(name, "its annotations, which replace any plan, split nothing")
    elif name == TENSOR:
        raise _unsplit(name, "the program has no matmul with a weight; say what to split with td.shard")
    elif name != DATA:
        named = sorted({x.op.over for x in propagation.nodes if isinstance(x.op, Shard)})
        raise _unsplit(name, f"it is not data, tensor, pipeline or micro_batches, and td.shard names {named or 'none'}")
    elif not single:
        raise _unsplit(name, "no argument has a batch as its first axis; say where it is with td.shard")


def _unsplit(name: str, why: str) -> ConfigError:
    return ConfigError(f"nothing is split over the mesh's axis {name!r}: {why}")


def _prepared(graph: Graph) -> Graph:
    """Simplifies a graph, gives each region op private regions, and inlines calls unless their sizes would collide.

    The arms of a branch then share their inputs, of which the first is the branch's index.
    """
    inlined: dict[Node, tuple[Node, ...]] = {}
    new, effects = {node: node for node in graph.inputs}, list[Node]()
    graph = simplify(graph, annotated=True)
    for node in graph.nodes:
        new[node] = node.over(new)
        if isinstance(op := node.op, Call) and not op.regions[0].defined_sizes:
            body = _prepared(op.regions[0]).inlined(new[node].inputs)
            inlined[node] = body.outputs
            effects += body.effects
            continue
        if isinstance(op, Result) and node.inputs[0] in inlined:
            new[node] = inlined[node.inputs[0]][op.index]
        elif isinstance(op, RegionOp):
            new[node] = _with_own_regions(new[node], op)
        if op.has_effect:
            effects.append(new[node])
    return plans.reassociate_matmul_sums(
        replace(graph, outputs=tuple(new[x] for x in graph.outputs), effects=tuple(effects))
    )


def _with_own_regions(node: Node, op: RegionOp) -> Node:
    inputs = [apply(Input("operand", x.type)) for x in node.inputs]

    def own(region: Graph) -> Graph:
        copy = _prepared(region).rewrite(replace, inputs[op.selectors :])
        return Graph.region(inputs, copy.outputs, copy.effects)

    return replace(node, op=op.map_regions(own), inputs=(*node.inputs[: op.selectors], *node.inputs))
