"""Measures how far each layer of a quantised graph is from the float graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tandem.backends import get_backend
from tandem.compiler.ir.dtypes import FLOATS, Array
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Input
from tandem.compiler.ir.signature import Signature
from tandem.quantization.calibration import named_inputs
from tandem.quantization.insertion import QuantizedGraph
from tandem.quantization.placement import source_of
from tandem.runtime import runner


@dataclass(frozen=True)
class LayerError:
    """The error of one tensor, which includes all that it inherits from the layers before it."""

    name: str
    step: float | None
    """The step of its codes, or None if it is float. Errors are then in 255ths of its range."""
    sqnr: float
    """The signal-to-quantisation-noise ratio, in dB."""
    rms_steps: float
    max_steps: float


def layer_errors(quantized: QuantizedGraph, inputs: Mapping[str, Array]) -> tuple[list[LayerError], list[LayerError]]:
    """The errors of the layers outside branches and loops, in order, and those of the float outputs."""
    original, parts = quantized.original, quantized.counterparts
    nodes = [x for x in original.nodes if x in parts]
    ports = zip(original.output_names, original.outputs, quantized.graph.outputs, strict=True)
    rows = [(x.op.name if isinstance(x.op, Input) else x.layer, x, parts[x].node, parts[x].step) for x in nodes]
    rows += [(name, x, y, getattr(parts.get(source_of(x)), "step", None)) for name, x, y in ports if x.dtype in FLOATS]
    expected = _values(original, [row[1] for row in rows], inputs)
    actual = _values(quantized.graph, [row[2] for row in rows], inputs)
    errors = [_error(name, step, *pair) for (name, _, _, step), *pair in zip(rows, actual, expected, strict=True)]
    return errors[: len(nodes)], errors[len(nodes) :]


def _values(graph: Graph, nodes: Sequence[Node], inputs: Mapping[str, Array]) -> list[Array]:
    state = Signature.of(graph).fresh_state()
    graph = replace(graph, outputs=tuple(nodes), output_names=tuple(map(str, range(len(nodes)))))
    executable = get_backend("numpy").compile(graph, runner.make_options(None, None))
    arrays = named_inputs(executable.signature, inputs, state)
    outputs, _ = runner.call(executable, arrays, 0)
    return [np.asarray(x) for x in outputs]


@np.errstate(all="ignore")
def _error(name: str, step: float | None, actual: Array, expected: Array) -> LayerError:
    if actual.shape != expected.shape:  # The data decide its size.
        return LayerError(name, step, -np.inf, np.inf, np.inf)
    finite = np.isfinite(expected)
    signal = expected[finite].astype(np.float64)
    if not (noise := np.abs(actual[finite].astype(np.float64) - signal)).any():
        return LayerError(name, step, np.inf, 0.0, 0.0)
    unit = step or np.ptp(signal) / 255
    sqnr = 10 * np.log10(np.square(signal).sum() / np.square(noise).sum())
    return LayerError(
        name, step, float(sqnr), float(np.sqrt(np.square(noise).mean()) / unit), float(noise.max() / unit)
    )
