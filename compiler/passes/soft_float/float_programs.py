"""Tells a quantised program, whose few floats a chip may emulate, from a float one, which is far better quantised."""

from tandem.compiler.composites.broadcasts import Constants
from tandem.compiler.composites.integer_ops import IntegerConv, IntegerMatMul, Lookup
from tandem.compiler.composites.quantization import Dequantize, Quantize
from tandem.compiler.ir.control import all_graphs
from tandem.compiler.ir.dtypes import FLOATS
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Contraction, View
from tandem.compiler.target import Target
from tandem.errors import CompileError


def require_quantized(graph: Graph, target: Target) -> None:
    """Raises if a program has float layers and no integer ones, or float inputs or outputs and no codes."""
    constants = Constants()
    nodes = [node for region in all_graphs(graph) for node in region.nodes if node not in constants]
    if any(isinstance(node.op, IntegerConv | IntegerMatMul) for node in nodes):
        return
    found = [f"{describe(node)} is in {node.dtype}" for node in nodes if _is_float_layer(node)]
    if not any(isinstance(node.op, Quantize | Dequantize | Lookup) for node in nodes):
        names = [*(getattr(x.op, "name", "") for x in graph.inputs), *graph.output_names]
        ports = zip(names, (*graph.inputs, *graph.outputs), strict=True)
        found = [f"{name!r} is {node.dtype}" for name, node in ports if node.dtype in FLOATS] + found
    if found:
        raise CompileError(
            f"{target.name} has no floats, and this is a float program ({found[0]}). Quantise the model with "
            "`tandem compile MODEL --chip CHIP --dtype int8 --calibration samples.npz -o model.tdm`, or in Python with "
            '`td.load(model, dtype="int8", calibration=samples)`, which also takes a module after '
            "`torch.export.export`. Or write the program in integers, or choose a chip with floats"
        )


def describe(node: Node) -> str:
    """The operator's name, and its layer's."""
    fn = getattr(node.op, "fn", None)
    name = " ".join([type(node.op).__name__, *([fn.name.lower()] if fn else [])]).removeprefix("Elementwise ")
    return f"{name} in {node.layer}" if node.layer else name


def _is_float_layer(node: Node) -> bool:
    return isinstance(node.op, Contraction) and node.dtype in FLOATS and not all(map(_is_dequantized, node.inputs))


def _is_dequantized(node: Node) -> bool:
    while isinstance(node.op, View):
        (node,) = node.inputs
    return isinstance(node.op, Dequantize)
