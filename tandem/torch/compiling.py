"""The backend of `torch.compile`. PyTorch hands it a forward graph, and for training a backward one."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandem import functions as F
from tandem import random
from tandem.backends import backend_for_gpu, get_backend
from tandem.backends.gpu.runtime import Device
from tandem.backends.protocol import AnyArray, Backend, Executable, Options, Stats, to_host
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.primitives import Input, TensorType
from tandem.compiler.ir.shape_guards import Solution, shape_guards
from tandem.compiler.ir.symbolic import substitute
from tandem.compiler.ir.unbacked import unbacked
from tandem.errors import CompileError, ConfigError, ModelError, ProgramError
from tandem.frontend.closed_trace import ClosedTrace
from tandem.frontend.tensor import Tensor
from tandem.importers.building import trace_unified
from tandem.runtime import runner
from tandem.support.variants import Variants
from tandem.torch.as_strided import annotate_strided, check_changed, has_offset
from tandem.torch.dynamic_sizes import Domain, DynamicSizes, Values
from tandem.torch.exchange import Exchange, exchange_with
from tandem.torch.graphs import check_operators, run_graph
from tandem.torch.mutations import KeepingStrides
from tandem.torch.operators import decompositions
from tandem.torch.operators.resize import keeping_resize_whole
from tandem.torch.operators.whole_attention import keeping_attention_whole
from tandem.torch.partitioning import SAVED_ORDER, partition
from tandem.torch.table import without_libraries
from tandem.torch.values import (
    NUMBER_TYPES,
    Symbols,
    as_size,
    element_type,
    inverse_order,
    is_contiguous,
    is_known,
    memory_order,
)
from tandem.torch.views import changed_inputs, laid_out_as, split_off_strided_inputs, split_off_views

_OPTIONS = ("device", "dtype", "chip", "mode", "report")
_ROOMS = (8, 2)
"""A dynamic size is compiled for up to so many times its value: the first of these that the device has room for."""
_VARIANTS_KEPT = 8
"""So many compilations of one graph are kept. On the chip, each has memory that holds all the weights."""


def backend(
    module: fx.GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """The `torch.compile` backend, which compiles an FX graph with Tandem.

    `options` has `device`, `dtype`, `chip` and `mode` as `td.jit` does, and `report`, a function that is given the
    statistics of each graph that runs. PyTorch's own modes are for its own compiler, and change nothing.
    """
    given = dict(options or {})
    if unknown := given.keys() - set(_OPTIONS):
        raise ConfigError(f"the backend has no option {min(unknown)!r}; it has {', '.join(_OPTIONS)}")
    if not callable(given.get("report") or bool):
        raise ConfigError("the option 'report' is a function, such as print")
    for node in module.graph.nodes:
        if isinstance(like := node.meta.get("example_value"), torch.Tensor):
            element_type(like.dtype)
    gpu = next((x.device for x in inputs if isinstance(x, torch.Tensor) and x.is_cuda), None)
    name = runner.device_for(given.get("device"), given.get("chip"))
    device = backend_for_gpu(str(gpu)) if gpu and not name else get_backend(name)
    settings = runner.make_options(given.get("dtype"), given.get("chip"), given.get("mode"))

    def compiler(graph: fx.GraphModule, _: Any) -> _Compiled:
        orders = _eager_orders(module, graph)
        return _Compiled(graph, orders, device, settings, exchange_with(device, gpu), given.get("report"))

    partitioner = partial(partition, saves_channels_last=_prefers_channels_last(device))
    split = aot_autograd(fw_compiler=compiler, decompositions=decompositions(), partition_fn=partitioner)
    strided = annotate_strided(module)
    changed = [i for i, x in enumerate(module.graph.find_nodes(op="placeholder")) if _is_changed(x, strided)]
    at_risk = any(_is_changed(x, ()) and not is_contiguous(x.meta["example_value"]) for x in module.graph.nodes)
    with (
        sdpa_kernel(SDPBackend.MATH) if gpu else nullcontext(),
        keeping_resize_whole(),
        keeping_attention_whole(on_gpu=gpu is not None),
        KeepingStrides() if at_risk else nullcontext(),  # type: ignore[no-untyped-call]
        without_libraries(),
    ):
        compiled = split(module, inputs)

    def checked(*arguments: Any) -> Any:
        """Checks the storage offsets, on which PyTorch has no guard, and then runs the graph."""
        check_changed((arguments[i] for i in changed), offsets_matter=any(map(has_offset, strided)))
        return compiled(*arguments)

    return checked if strided and changed else compiled


def _prefers_channels_last(device: Backend) -> bool:
    """Whether a device runs convolutions and their gradients as implicit GEMM."""
    return isinstance(device, Device) and device.dialect.target(dtypes.float32).convolves


def _is_changed(node: fx.Node, strided: Sequence[fx.Node]) -> bool:
    """Whether a graph of Dynamo's changes this tensor, in place or in a copy that keeps its layout."""
    if not isinstance(like := node.meta.get("example_value"), torch.Tensor) or like.is_inference():
        return False
    return like._version > 0 or any("scatter" in str(call.target) and call.args[0] is node for call in strided)


def _eager_orders(module: fx.GraphModule, traced: fx.GraphModule) -> dict[fx.Node, list[int]]:
    """The order of axes in memory that eager PyTorch gives each output. A decomposition may give it another."""
    outputs: Any = module.graph.output_node().args[0]
    last: Any = traced.graph.output_node()
    pairs = zip(last.args[0], last.meta.get("desc", ()), strict=False)
    examples = {node: outputs[x.idx].meta.get("example_value") for node, x in pairs if isinstance(x, PlainAOTOutput)}
    return {node: memory_order(x) for node, x in examples.items() if isinstance(x, torch.Tensor)}


@dataclass(frozen=True)
class _Variant:
    domain: Domain
    carried: Sequence[Any]
    """The symbols that are no axis of an input. An empty input has them as its axes."""
    trace: ClosedTrace
    executable: Executable

    @cached_property
    def needs_tensors(self) -> bool:
        """Whether a call has state, host transfers or results of data-dependent sizes, which the trace sees to."""
        traced = self.trace.traced
        is_padded = any(unbacked(*node.shape) for node in traced.results.values())
        return bool(traced.captured or traced.recording.channels or is_padded)


class _Compiled:
    """One graph of PyTorch's. It is compiled at its first call, and again for sizes outside the ranges so far."""

    def __init__(
        self,
        module: fx.GraphModule,
        eager_orders: Mapping[fx.Node, list[int]],
        device: Backend,
        options: Options,
        exchange: Exchange,
        report: Callable[[Stats], Any] | None,
    ) -> None:
        self._strided = split_off_strided_inputs(module)
        check_operators(module)
        self._module, self._device, self._options, self._report = module, device, options, report
        self._exchange = exchange
        self._inputs = module.graph.find_nodes(op="placeholder")
        changed = changed_inputs(module.graph)
        self._outputs, self._views = split_off_views(module)
        self._computed = module.graph.output_node().all_input_nodes
        self._orders = {
            node: memory_order(like)
            for node in (*self._inputs, *self._computed)
            if isinstance(like := node.meta.get("val"), torch.Tensor)
        }
        viewed = {source for node in self._views for source in node.all_input_nodes}
        self._orders |= {x: x.meta[SAVED_ORDER] for x in self._orders if SAVED_ORDER in x.meta and x not in viewed}
        self._orders |= {x: eager_orders[x] for x in self._computed if x in eager_orders and x not in viewed}
        self._permutations = {
            x: (axes, inverse_order(axes)) for x, axes in self._orders.items() if axes != sorted(axes)
        }
        """For each tensor that is not row-major, the permutations to its order in memory and back."""
        # PyTorch makes a view of a changed input anew, with the strides of the same view of that input's new value.
        self._aliased = {node: source for node, source in changed.items() if node in viewed}
        self._places = {x: x.meta["val"].device for x in self._computed if x in self._orders}
        self._ranges = DynamicSizes(self._inputs)
        self._fed = [x for x in self._inputs if x.users and not _is_size(x, self._ranges.symbols)]
        self._variants = Variants[_Variant]("a graph of torch.compile", _VARIANTS_KEPT)
        self._boxed_call = True  # Tells PyTorch to pass one list. Its wrappers copy only the instance's attributes.

    def __call__(self, arguments: list[Any]) -> list[Any]:
        views = self._strided(*arguments) if self._strided else []
        given = dict(zip(self._inputs, [*arguments, *views], strict=True))
        arguments.clear()
        values = self._ranges.values(given)
        variant = self._variants.find(lambda x: not x.domain.violation(values)) or self._compile(values)
        carrier = np.empty((0, *(values[symbol] for symbol in variant.carried)), dtypes.int32)
        results = iter(self._run(variant, [carrier, *(self._stored(node, given[node]) for node in self._fed)]))
        given |= {node: self._result(node, values, results) for node in self._computed}
        for node in (*self._computed, *self._views):
            if node not in given:
                operands, named = fx.node.map_arg((node.args, node.kwargs), given.__getitem__)
                given[node] = cast(Callable[..., Any], node.target)(*operands, **named)
            if node in self._aliased:
                given[node] = laid_out_as(given[node], given[self._aliased[node]])
        return list(fx.node.map_arg(self._outputs, given.__getitem__))

    def _run(self, variant: _Variant, arrays: Sequence[AnyArray]) -> list[AnyArray]:
        """Runs a compiled graph. Its only state is the generator of random numbers, whose seed PyTorch draws."""
        trace, executable, compiles = variant.trace, variant.executable, self._variants.compiles
        with self._exchange.running(executable):
            if variant.needs_tensors:
                with random.seeded(int(torch.randint(2**62, ()))) if trace.traced.captured else nullcontext():
                    tensors, stats = trace.run(executable, self._device.name, arrays, arrays, compiles)
                results = [x.realize() for x in tensors]
            else:  # Wrapping hundreds of results as tensors would take longer than the kernels do.
                with runner.locating_index_errors(trace.graph):
                    results, stats = runner.call(executable, arrays, compiles)
        if self._report:
            self._report(stats)
        return results

    def _stored(self, node: fx.Node, value: Any) -> AnyArray:
        """Passes a tensor to the device with its axes in their order in memory, so that it needs no copy."""
        if not isinstance(value, torch.Tensor):
            return runner.host_array(value, "a number")
        axes = self._permutations.get(node)
        return self._exchange.given(value.permute(axes[0]) if axes else value)

    def _result(self, node: fx.Node, values: Values, results: Iterator[AnyArray]) -> Any:
        """Takes the next result.

        A tensor has the order in memory that PyTorch gives it, since later code may count on that.
        """
        if (place := self._places.get(node)) is None:
            if _is_size(node, values):
                return as_size(node.meta["val"], values)
            return None if node.meta.get("val") is None else to_host(next(results)).item()
        tensor, axes = self._exchange.taken(next(results)).to(place), self._permutations.get(node)
        return tensor.permute(axes[1]) if axes else tensor

    def _compile(self, values: Values) -> _Variant:
        """Compiles for ranges of sizes, or else for these alone, since PyTorch may know more than ranges tell."""
        try:
            variant, obstacle = self._for_ranges(values), None
        except (ModelError, CompileError, ProgramError) as error:
            if not values:
                raise
            variant = self._variant(Domain(values, {}), values)
            obstacle = f"it cannot be compiled for a range of sizes ({error}); pad the inputs to a few fixed sizes"
        return self._variants.add(variant, lambda last: obstacle or str(last.domain.violation(values)))

    def _for_ranges(self, values: Values) -> _Variant:
        *wider, narrowest = _ROOMS
        if values:
            for room in wider:
                with suppress(CompileError):
                    return self._variant(self._ranges.around(values, room), values)
        return self._variant(self._ranges.around(values, narrowest), values)

    def _variant(self, domain: Domain, values: Values) -> _Variant:
        """Compiles for a domain. The host checks the shape guards, so that a call which fails one is compiled anew."""
        ports = [self._port(node, domain.sizes) for node in self._fed]
        carried = {x: dim for x, dim in domain.dims.items() if all(dim not in port.type.shape for port in ports)}
        ports.insert(0, Input("sizes", TensorType(dtypes.int32, (0, *carried.values()))))
        traced, dims, solution = trace_unified(partial(self._build, domain.sizes), [*domain.dims.values()], ports, ())
        guards = shape_guards(traced.effects)
        domain = domain.solved(solution, dims, guards.values())
        if violation := domain.violation(values):
            raise ProgramError(violation)
        trace = ClosedTrace(replace(traced, effects=[node for node in traced.effects if node not in guards]), dims)
        return _Variant(domain, list(carried), trace, self._device.compile(trace.graph, self._options))

    def _build(self, sizes: Symbols, solution: Solution, _: Tensor, *tensors: Tensor) -> list[Tensor]:
        sizes = {symbol: substitute(size, solution) for symbol, size in sizes.items()}
        pairs = zip(self._fed, tensors, strict=True)
        given = {node: F.permute_dims(x, inverse_order(self._orders.get(node, ()))) for node, x in pairs}
        inputs = (as_size(x.meta["val"], sizes) if _is_size(x, sizes) else given.get(x) for x in self._inputs)
        return [
            F.permute_dims(F.asarray(result), self._orders.get(node, ()))
            for node, result in zip(self._computed, run_graph(self._module, dict(sizes), *inputs), strict=True)
            if node.meta.get("val") is not None and not _is_size(node, sizes)
        ]

    def _port(self, node: fx.Node, sizes: Symbols) -> Input:
        if isinstance(like := node.meta["val"], torch.Tensor):
            shape = tuple(as_size(like.shape[axis], sizes) for axis in self._orders[node])
            return Input(node.name, TensorType(element_type(like.dtype), shape))
        return Input(node.name, TensorType(NUMBER_TYPES[type(like)], ()))


def _is_size(node: fx.Node, known: Container[Any]) -> bool:
    return isinstance(like := node.meta.get("val"), torch.SymInt | int) and is_known(like, known)
