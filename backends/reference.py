"""The reference backend, which interprets the unoptimised graph with NumPy and so serves to check the passes.

It does fold quantised regions into integers, since that decides how they round.
"""

import math
from collections.abc import Collection, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tandem.backends.protocol import NO_HOST, AnyArray, Donation, Host, Options, Stats, to_host
from tandem.compiler.ir import control, dtypes
from tandem.compiler.ir.dtypes import Array, DType
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import MatMul
from tandem.compiler.ir.signature import Signature, Sizes
from tandem.compiler.ir.symbolic import Symbol, evaluate
from tandem.compiler.passes.decompose import decompose
from tandem.compiler.passes.precision import in_precision
from tandem.compiler.passes.quantization.folding import fold_quantization
from tandem.errors import RunError


class Interpreter:
    """Evaluates a graph node by node.

    In a 16-bit precision it rounds only the operands of matmuls, as every device does.
    """

    donations: Collection[Donation] = ()

    def __init__(self, graph: Graph, precision: DType = dtypes.float32) -> None:
        self.graph, self.precision = graph, precision
        self.signature = Signature.of(graph)
        self._last_users = cache(_last_users)

    def run(
        self, inputs: Sequence[AnyArray], sizes: Sizes, host: Host = NO_HOST, donate: Collection[Donation] = ()
    ) -> tuple[list[AnyArray], Stats]:
        with np.errstate(all="ignore"):
            outputs = self._outputs(self.graph, list(map(to_host, inputs)), sizes, host)
        return [np.array(output, order="C") for output in outputs], Stats()

    def _outputs(self, graph: Graph, inputs: Sequence[Array], outer: Sizes, host: Host) -> list[Array]:
        values, sizes, last_users = dict(zip(graph.inputs, inputs, strict=True)), dict(outer), self._last_users(graph)
        for node in graph.nodes:
            if node not in values:
                values[node] = self._value(node, [values[source] for source in node.inputs], sizes, host)
            for source in node.inputs:
                if last_users.get(source) is node:
                    values.pop(source, None)
        return [values[node] for node in graph.outputs]

    def _value(self, node: Node, operands: list[Array], sizes: dict[Symbol, int], host: Host) -> Any:
        match node.op:
            case control.Call((region,)):
                return self._outputs(region, operands, sizes, host)
            case control.Match(arms):
                return self._outputs(arms[int(operands[0])], operands[1:], sizes, host)
            case control.Loop((body,)):
                while operands[0] > 0:
                    operands[: node.op.carried] = self._outputs(body, operands, sizes, host)
                return operands
            case control.ReadSize(symbol):
                sizes[symbol] = int(operands[0])
                return None
            case control.Check(message):
                if operands[0]:
                    raise RunError(message)
                return None
            case control.Infeed(channel):
                return host.infeed(channel)
            case control.Outfeed(channel):
                return host.outfeed(channel, [np.array(operand) for operand in operands])
            case control.Send(link):
                return host.send(link, np.array(operands[0], order="C").reshape(-1).view(np.uint8))
            case control.Recv(link, kind):
                shape = [evaluate(size, sizes) for size in kind.shape]
                payload = to_host(host.expect(link, math.prod(shape) * kind.dtype.itemsize)())
                return [payload.view(kind.dtype).reshape(shape)]
            case control.CustomVJP():
                return operands
            case MatMul(full_precision=False) if node.inputs[0].dtype == dtypes.float32:
                operands = [dtypes.convert(operand, self.precision) for operand in operands]
        return np.asarray(node.op.compute(operands, partial(evaluate, values=sizes)))


def _last_users(graph: Graph) -> dict[Node, Node]:
    outputs = set(graph.outputs)
    return {source: node for node in graph.nodes for source in node.inputs if source not in outputs}


class NumpyBackend:
    name = "numpy"
    can_profile = has_device_arrays = False
    description = f"the reference interpreter, on NumPy {np.__version__}"

    def compile(self, graph: Graph, options: Options, *, profile: bool = False) -> Interpreter:
        return Interpreter(*in_precision(decompose(fold_quantization(graph)), options.precision))

    def place(self, array: Array) -> AnyArray:
        return array.copy()
