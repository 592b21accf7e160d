"""Runs a model on two devices, and where they disagree finds the first layer that does."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tandem.backends.protocol import Backend, Options
from tandem.compiler import dtypes
from tandem.compiler.dtypes import Array
from tandem.compiler.graph import Graph
from tandem.compiler.primitives import Constant, Input
from tandem.model import Model


def default_tolerance(options: Options, *devices: str) -> float:
    if options.precision != dtypes.float32:
        return 2e-2
    return 1e-3 if "sim" in devices else 1e-4


def relative_error(actual: Array, expected: Array) -> float:
    """The L2 norm of the difference over that of `expected`. Integers, infinities and NaN must be the same."""
    if expected.dtype not in dtypes.FLOATS:
        return 0.0 if np.array_equal(actual, expected) else np.inf
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return np.inf
    difference, size = np.linalg.norm(actual[finite] - expected[finite]), np.linalg.norm(expected[finite])
    return float(difference / size if size else difference)


@dataclass(frozen=True)
class Comparison:
    graph: Graph
    inputs: Mapping[str, Array]
    device: Backend
    reference: Backend
    options: Options

    def errors(self) -> dict[str, float]:
        """The relative error of each output."""
        actual, expected = self._outputs(self.device), self._outputs(self.reference)
        return {name: relative_error(actual[name], expected[name]) for name in expected}

    def _outputs(self, backend: Backend) -> dict[str, Array]:
        model = Model(backend.compile(self.graph, self.options), backend.name)
        return {name: tensor.numpy() for name, tensor in model(**self.inputs).items()}

    def first_differing_layer(self, tolerance: float) -> str:
        """Bisects over the layers, running the model up to one and comparing every tensor that is then alive.

        Cutting in one place leaves the kernels before it fused as they are in the whole model.
        """
        nodes = [node for node in self.graph.nodes if not isinstance(node.op, Input | Constant)]
        ends = [i + 1 for i, (node, after) in enumerate(pairwise(nodes)) if node.layer != after.layer]

        def differs(end: int) -> bool:
            needed = {source for node in nodes[end:] for source in node.inputs}.union(self.graph.outputs)
            alive = tuple(node for node in nodes[:end] if node in needed)
            cut = replace(self.graph, outputs=alive, output_names=tuple(map(str, range(len(alive)))))
            return any(error > tolerance for error in replace(self, graph=cut).errors().values())

        end = [*ends, len(nodes)][bisect_left(ends, True, key=differs)]
        return nodes[end - 1].layer if nodes else ""
