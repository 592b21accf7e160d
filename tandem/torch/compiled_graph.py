"""One graph of `torch.compile`, with its compilations for ranges of sizes."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import fx

from tandem import functions as F
from tandem import random
from tandem.backends.gpu.runtime import DeviceProgram
from tandem.backends.protocol import AnyArray, Backend, Executable, Options, Stats, to_host
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import RegionOp
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.primitives import Input, TensorType
from tandem.compiler.ir.shape_guards import Solution, shape_guards
from tandem.compiler.ir.symbolic import substitute
from tandem.compiler.ir.unbacked import unbacked
from tandem.errors import CompileError, IndexRangeError, ModelError, ProgramError
from tandem.frontend.closed_trace import ClosedTrace
from tandem.frontend.tensor import Tensor
from tandem.importers.building import trace_unified
from tandem.runtime import runner
from tandem.support.variants import Variants
from tandem.torch.dynamic_sizes import Domain, DynamicSizes, Values
from tandem.torch.exchange import Exchange, SharedGpu
from tandem.torch.graphs import check_operators, run_graph
from tandem.torch.partitioning import LIFETIME, SAVED_ORDER
from tandem.torch.values import (
    NUMBER_TYPES,
    Symbols,
    as_size,
    element_type,
    inverse_order,
    is_known,
    memory_order,
)
from tandem.torch.views import changed_inputs, output_builder, split_off_strided_inputs, split_off_views

_ROOMS = (8, 2)
"""A dynamic size is compiled for up to so many times its value: the first of these that the device has room for."""
_VARIANTS_KEPT = 8
"""So many compilations of one graph are kept. On the chip, each has memory that holds all the weights."""
_SIZES_KEPT = 256
_KEY = TensorType(dtypes.int32, (2,))
_Call: TypeAlias = Callable[[list[Any]], list[Any]]
"""This takes a graph's arguments, and gives the values of the nodes that the device computes."""


@dataclass(frozen=True)
class _Variant:
    domain: Domain
    carried: Sequence[Any]
    """The symbols that are no axis of an input. An empty input has them as its axes."""
    trace: ClosedTrace
    executable: Executable

    @cached_property
    def needs_tensors(self) -> bool:
        """Whether a call has host transfers or results of data-dependent sizes, which the trace sees to."""
        traced = self.trace.traced
        is_padded = any(unbacked(*node.shape) for node in traced.results.values())
        return bool(traced.captured or traced.recording.channels or is_padded)

    @cached_property
    def draws(self) -> bool:
        """Whether it reads its second input, the key of its random numbers."""
        return bool(self.trace.graph.users[self.trace.graph.inputs[1]])


class CompiledGraph:
    """One graph of PyTorch's. It is compiled at its first call, and again for sizes outside the ranges so far."""

    def __init__(
        self,
        module: fx.GraphModule,
        eager_orders: Mapping[fx.Node, list[int]],
        device: Backend,
        options: Options,
        exchange: Exchange,
        report: Callable[[Stats], Any] | None,
        *,
        is_backward: bool,
    ) -> None:
        self._strided = split_off_strided_inputs(module)
        check_operators(module)
        self._module, self._device, self._options, self._report = module, device, options, report
        self._exchange, self._is_backward = exchange, is_backward
        self._inputs = module.graph.find_nodes(op="placeholder")
        changed = changed_inputs(module.graph)
        outputs, views = split_off_views(module)
        self._computed = module.graph.output_node().all_input_nodes
        self._orders = {
            node: memory_order(like)
            for node in (*self._inputs, *self._computed)
            if isinstance(like := node.meta.get("val"), torch.Tensor)
        }
        viewed = {source for node in views for source in node.all_input_nodes}
        self._orders |= {x: x.meta[SAVED_ORDER] for x in self._orders if SAVED_ORDER in x.meta and x not in viewed}
        self._orders |= {x: eager_orders[x] for x in self._computed if x in eager_orders and x not in viewed}
        self._permutations = {
            x: (axes, inverse_order(axes)) for x, axes in self._orders.items() if axes != sorted(axes)
        }
        """For each tensor that is not row-major, the permutations to its order in memory and back."""
        self._lifetimes = {x: x.meta.get(LIFETIME) for x in self._computed if x not in viewed}
        aliased = {node: source for node, source in changed.items() if node in viewed}
        self._build_outputs = output_builder([*self._inputs, *self._computed], views, outputs, aliased)
        self._places = {x: x.meta["val"].device for x in self._computed if x in self._orders}
        self._ranges = DynamicSizes(self._inputs)
        self._fed_positions = [
            i for i, x in enumerate(self._inputs) if x.users and not _is_size(x, self._ranges.symbols)
        ]
        self._fed = [self._inputs[i] for i in self._fed_positions]
        self._variants = Variants[_Variant]("a graph of torch.compile", _VARIANTS_KEPT)
        self._call_at = lru_cache(_SIZES_KEPT)(self._prepare)
        self._boxed_call = True  # Tells PyTorch to pass one list. Its wrappers copy only the instance's attributes.

    def __call__(self, arguments: list[Any]) -> list[Any]:
        given = [*arguments, *self._strided(*arguments)] if self._strided else arguments.copy()
        arguments.clear()
        computed = self._call_at(self._ranges.values(given))([given[i] for i in self._fed_positions])
        return self._build_outputs(*given, *computed)

    def _prepare(self, sizes: tuple[int, ...]) -> _Call:
        """Returns the call at these sizes, which it compiles unless they are in the range of an earlier one."""
        values = dict(zip(self._ranges.symbols, sizes, strict=True))
        variant = self._variants.find(lambda x: not x.domain.violation(values)) or self._compile(values)
        return self._replayed(variant, values) or partial(self._exchanging, variant, values)

    def _replayed(self, variant: _Variant, values: Values) -> _Call | None:
        """Returns the cheap call, if all of the graph's tensors and all of its work are on one GPU."""
        program, place = variant.executable, self._exchange.place
        if not isinstance(self._exchange, SharedGpu) or variant.needs_tensors:
            return None
        from tandem.backends.cuda.caller_stream import needs_host
        from tandem.torch.replayed import ReplayedGraph

        assert isinstance(program, DeviceProgram)
        results = [x for x in self._computed if x.meta.get("val") is not None and not _is_size(x, values)]
        symbols = {dim: symbol for symbol, dim in variant.domain.dims.items()}
        plan = program.plan(tuple(values[symbols[dim]] for dim in program.signature.dims))
        tensors = [*self._fed, *results]
        if not results or needs_host(program, plan):
            return None
        if any(getattr(x.meta["val"], "device", None) != place for x in tensors):
            return None
        orders, unread = [self._orders[x] for x in tensors], 1 if variant.draws else 2
        if variant.draws:
            orders.insert(0, [0])
        lifetimes = list(map(self._lifetimes.get, results))
        replay = ReplayedGraph(program, plan, place.index, orders, lifetimes, unread, is_backward=self._is_backward)
        numbers = [(i, self._result(x, values, iter(()))) for i, x in enumerate(self._computed) if x not in results]
        stats = replace(plan.stats, launches=plan.launches, compiles=self._variants.compiles)

        def call(tensors: list[Any]) -> list[Any]:
            if variant.draws:
                tensors.insert(0, self._key())
            try:
                computed: list[Any] = replay(tensors)
            except IndexRangeError:
                with runner.locating_index_errors(variant.trace.graph):
                    raise
            for position, number in numbers:
                computed.insert(position, number)
            if self._report:
                self._report(stats)
            return computed

        return call

    def _key(self) -> torch.Tensor:
        """Draws the key of a call's random numbers from PyTorch's generator."""
        return torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device=self._exchange.place)

    def _exchanging(self, variant: _Variant, values: Values, arguments: list[Any]) -> list[Any]:
        """Makes a call through the device's own runtime."""
        trace, executable, compiles = variant.trace, variant.executable, self._variants.compiles
        carrier = np.empty((0, *(values[symbol] for symbol in variant.carried)), dtypes.int32)
        key = self._exchange.given(self._key()) if variant.draws else np.zeros(2, dtypes.int32)
        arrays = [carrier, key, *map(self._stored, self._fed, arguments)]
        with self._exchange.running(executable):
            if variant.needs_tensors:
                tensors, stats = trace.run(executable, self._device.name, arrays, arrays, compiles)
                results = [x.realize() for x in tensors]
            else:  # Wrapping hundreds of results as tensors would take longer than the kernels do.
                with runner.locating_index_errors(trace.graph):
                    results, stats = runner.call(executable, arrays, compiles)
        if self._report:
            self._report(stats)
        remaining = iter(results)
        return [self._result(node, values, remaining) for node in self._computed]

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
        self._call_at.cache_clear()  # It would keep alive the variant that this one displaces.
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
        ports[:0] = Input("sizes", TensorType(dtypes.int32, (0, *carried.values()))), Input("key", _KEY)
        traced, dims, solution = trace_unified(partial(self._build, domain.sizes), [*domain.dims.values()], ports, ())
        guards = shape_guards(traced.effects)
        domain = domain.solved(solution, dims, guards.values())
        if violation := domain.violation(values):
            raise ProgramError(violation)
        trace = ClosedTrace(replace(traced, effects=[node for node in traced.effects if node not in guards]), dims)
        return _Variant(domain, list(carried), trace, self._device.compile(trace.graph, self._options_for(trace.graph)))

    def _options_for(self, graph: Graph) -> Options:
        """A megakernel cannot be replayed, and only one with a loop or a branch saves more than its call costs."""
        is_straight = not any(isinstance(node.op, RegionOp) for node in graph.nodes)
        replays = isinstance(self._exchange, SharedGpu) and self._options.mode == "auto" and is_straight
        return replace(self._options, mode="graph") if replays else self._options

    def _build(self, sizes: Symbols, solution: Solution, _: Tensor, key: Tensor, *tensors: Tensor) -> list[Tensor]:
        sizes = {symbol: substitute(size, solution) for symbol, size in sizes.items()}
        pairs = zip(self._fed, tensors, strict=True)
        given = {node: F.permute_dims(x, inverse_order(self._orders.get(node, ()))) for node, x in pairs}
        inputs = (as_size(x.meta["val"], sizes) if _is_size(x, sizes) else given.get(x) for x in self._inputs)
        with random.keyed(key):
            results = run_graph(self._module, dict(sizes), *inputs)
        return [
            F.permute_dims(F.asarray(result), self._orders.get(node, ()))
            for node, result in zip(self._computed, results, strict=True)
            if node.meta.get("val") is not None and not _is_size(node, sizes)
        ]

    def _port(self, node: fx.Node, sizes: Symbols) -> Input:
        if isinstance(like := node.meta["val"], torch.Tensor):
            shape = tuple(as_size(like.shape[axis], sizes) for axis in self._orders[node])
            return Input(node.name, TensorType(element_type(like.dtype), shape))
        return Input(node.name, TensorType(NUMBER_TYPES[type(like)], ()))


def _is_size(node: fx.Node, known: Container[Any]) -> bool:
    return isinstance(like := node.meta.get("val"), torch.SymInt | int) and is_known(like, known)
