"""The reference: NumPy on the graph just as it was built, so that it checks every pass and shares code with none."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tandem.backends.protocol import Options, Stats, Stored, to_host
from tandem.compiler import dtypes
from tandem.compiler.dtypes import Array, DType
from tandem.compiler.graph import Graph
from tandem.compiler.primitives import MatMul
from tandem.compiler.signature import Signature, Sizes
from tandem.compiler.symbolic import evaluate


class Interpreter:
    """Of a 16-bit precision it applies the part that every device shares: the rounding of matrix operands."""

    def __init__(self, graph: Graph, precision: DType = dtypes.float32) -> None:
        self.graph, self.precision = graph, precision
        self.signature = Signature.of(graph)
        self._last_user = {source: node for node in graph.nodes for source in node.inputs}
        for output in graph.outputs:
            self._last_user.pop(output, None)

    def run(self, inputs: Sequence[Stored], sizes: Sizes) -> tuple[list[Stored], Stats]:
        values = dict(zip(self.graph.inputs, map(to_host, inputs), strict=True))
        known = partial(evaluate, values=sizes)
        for node in self.graph.nodes:
            if node in values:
                continue
            operands = [values[source] for source in node.inputs]
            if isinstance(node.op, MatMul) and node.inputs[0].dtype == dtypes.float32:
                operands = [dtypes.convert(operand, self.precision) for operand in operands]
            with np.errstate(all="ignore"):
                values[node] = np.asarray(node.op.compute(operands, known))
            for source in node.inputs:
                if self._last_user.get(source) is node:
                    values.pop(source, None)
        return [np.array(values[node], order="C") for node in self.graph.outputs], Stats()


class NumpyBackend:
    name = "numpy"
    description = f"the reference interpreter, on NumPy {np.__version__}"

    def compile(self, graph: Graph, options: Options) -> Interpreter:
        return Interpreter(graph, options.precision)

    def place(self, array: Array) -> Stored:
        return array.copy()
