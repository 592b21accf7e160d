"""Calibration: runs the float graph on each sample with NumPy, and gathers the statistics of chosen tensors."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from tandem.backends.protocol import AnyArray, Host, to_host
from tandem.backends.reference import Interpreter
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import in_regions
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph, Node, apply
from tandem.compiler.ir.primitives import Identity
from tandem.compiler.ir.signature import Signature
from tandem.compiler.ir.symbolic import Symbol
from tandem.compiler.passes.decompose import decompose
from tandem.compiler.passes.simplify import simplify
from tandem.errors import ConfigError, InputError, RunError
from tandem.quantization.layers import rebuilt
from tandem.quantization.placement import Placement
from tandem.quantization.statistics import ChannelStatistics, Histogram
from tandem.runtime import runner
from tandem.support import progress

Samples: TypeAlias = Iterable[Mapping[str, Any]]
"""Each sample is the inputs of one call of the model, by name."""


@dataclass
class Statistics:
    """What the samples showed. A tensor in a branch that no sample took is not `seen`."""

    histograms: dict[Node, Histogram] = field(default_factory=dict)
    """By the representative of the tensors that share an encoding."""
    channels: dict[Node, ChannelStatistics] = field(default_factory=dict)
    """By the operand of a layer."""
    seen: set[Node] = field(default_factory=set)


@dataclass(frozen=True)
class _Observe(Identity):
    """Marks a tensor whose values calibration reads."""

    number: int


class _Observer(Interpreter):
    def __init__(self, graph: Graph, observe: Callable[[int, Array], None]) -> None:
        super().__init__(graph)
        self._observe = observe

    def _value(self, node: Node, operands: list[Array], sizes: dict[Symbol, int], host: Host) -> Any:
        if isinstance(node.op, _Observe):
            self._observe(node.op.number, operands[0])
        return super()._value(node, operands, sizes, host)


def calibrate(graph: Graph, placement: Placement, samples: Samples) -> Statistics:
    """A streaming model takes the samples as one stream, and keeps its state from each to the next."""
    if isinstance(samples, Mapping | str | bytes) or not isinstance(samples, Iterable):
        raise ConfigError(f"calibration takes a list or an iterator of dicts of inputs, not a {type(samples).__name__}")
    found = Statistics(
        {placement.representative(node): Histogram() for node in placement.coded},
        {x.operand: ChannelStatistics(x.channel_axes) for x in placement.layers.values()},
    )
    watched: list[Node] = []

    def watch(node: Node, moved: Node, new: Mapping[Node, Node]) -> Node:
        if node not in placement.coded and node not in found.channels:
            return moved
        watched.append(node)
        return apply(_Observe(len(watched) - 1), moved)

    def observe(number: int, values: Array) -> None:
        node = watched[number]
        if not np.isfinite(values).all() and (node in found.channels or np.isnan(values).any()):
            raise InputError(f"it makes NaN or an infinity at layer {node.layer!r}")
        found.seen.add(node)
        if node in placement.coded:
            found.histograms[placement.representative(node)].add(values)
        if node in found.channels:
            found.channels[node].add(values)

    observer, count = _Observer(_simplified(decompose(rebuilt(graph, watch))), observe), 0
    signature, state = observer.signature, observer.signature.fresh_state()
    with progress.task("Calibrating"):
        for count, sample in enumerate(samples, 1):
            try:
                outputs, _ = observer.run(*runner.fitted(signature, named_inputs(signature, sample, state)))
            except (InputError, RunError) as error:
                raise InputError(f"calibration sample {count - 1}: {error.args[0]}") from error
            state = {x.name: to_host(y) for x, y in zip(signature.outputs, outputs, strict=True) if x.name in state}
    if not count:
        raise InputError("there are no calibration samples, and quantising needs at least one")
    return found


def _simplified(graph: Graph) -> Graph:
    """Folds constants, and takes the quick formulas of a 16-bit precision, which are close enough for a range."""
    return in_regions(simplify(graph, dtypes.bfloat16), _simplified)


def named_inputs(signature: Signature, sample: Any, state: Mapping[str, Array]) -> Sequence[AnyArray]:
    """Checks a dict of a model's inputs, and returns its arrays in order. `state` stands in for any that it lacks."""
    names = [port.name for port in signature.inputs]
    if not isinstance(sample, Mapping):
        raise InputError(f"the model takes a dict of the inputs {names}, not a {type(sample).__name__}")
    if set(given := {**state, **sample}) != set(names):
        raise InputError(f"the model takes {[x for x in names if x not in state]}, and was given {list(sample)}")
    arrays = [runner.host_array(given[name], f"input {name!r}") for name in names]
    for name, port, array in zip(names, signature.inputs, arrays, strict=True):
        if array.ndim + 1 == len(port.shape):
            raise InputError(
                f"input {name!r} has shape {list(array.shape)}, but the program takes {list(port.shape)}; each sample "
                "needs the batch's axis too, so a file of samples has one axis more than the input"
            )
        if array.dtype in dtypes.FLOATS and np.isnan(array).any():
            raise InputError(f"input {name!r} holds NaN")
    return arrays
