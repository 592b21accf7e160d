"""The backend of `torch.compile`. PyTorch hands it a forward graph, and for training a backward one."""

from collections.abc import Container, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.descriptors import GradAOTOutput, PlainAOTInput, PlainAOTOutput
from torch.nn.attention import SDPBackend, sdpa_kernel

from tandem.backends import backend_for_gpu, get_backend
from tandem.backends.gpu.runtime import Device
from tandem.backends.protocol import Backend
from tandem.compiler.ir import dtypes
from tandem.errors import ConfigError
from tandem.importers.registry import REGISTERED
from tandem.runtime import runner
from tandem.torch.as_strided import annotate_strided, check_changed, has_offset
from tandem.torch.compiled_graph import CompiledGraph
from tandem.torch.decompositions import DECOMPOSITIONS
from tandem.torch.exchange import exchange_with
from tandem.torch.mutations import KeepingStrides
from tandem.torch.operators import decompositions
from tandem.torch.operators.resize import keeping_resize_whole
from tandem.torch.operators.whole_attention import keeping_attention_whole
from tandem.torch.partitioning import LIFETIME, partition
from tandem.torch.table import name_of, without_libraries
from tandem.torch.values import (
    element_type,
    is_contiguous,
    memory_order,
)
from tandem.torch.write_back import only_writes_data, with_write_back

_OPTIONS = ("device", "dtype", "chip", "mode", "report")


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

    weights = {i for i, x in enumerate(inputs) if isinstance(x, torch.nn.Parameter)}

    def functional(graph: fx.GraphModule, *, is_backward: bool) -> CompiledGraph:
        _mark_weight_gradients(graph, weights)
        orders, exchange = _eager_orders(module, graph), exchange_with(device, gpu)
        return CompiledGraph(graph, orders, device, settings, exchange, given.get("report"), is_backward=is_backward)

    def compiler(graph: fx.GraphModule, _: Any, *, is_backward: bool) -> Any:
        return with_write_back(graph, partial(functional, is_backward=is_backward))

    partitioner = partial(partition, saves_channels_last=_prefers_channels_last(device))
    compilers = {name: partial(compiler, is_backward=name == "bw_compiler") for name in ("fw_compiler", "bw_compiler")}
    rules = decompositions() | {op: x for op, x in DECOMPOSITIONS.items() if name_of(op) not in REGISTERED}
    split = aot_autograd(
        **compilers,
        decompositions=rules,
        partition_fn=partitioner,
        keep_inference_input_mutations=only_writes_data(module),
    )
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


def _mark_weight_gradients(traced: fx.GraphModule, weights: Container[int]) -> None:
    last: Any = traced.graph.output_node()
    for node, x in zip(last.args[0], last.meta.get("desc", ()), strict=False):
        if node and isinstance(x, GradAOTOutput) and isinstance(x.grad_of, PlainAOTInput) and x.grad_of.idx in weights:
            node.meta[LIFETIME] = "until the optimizer's step"


def _eager_orders(module: fx.GraphModule, traced: fx.GraphModule) -> dict[fx.Node, list[int]]:
    """The order of axes in memory that eager PyTorch gives each output. A decomposition may give it another."""
    outputs: Any = module.graph.output_node().args[0]
    last: Any = traced.graph.output_node()
    pairs = zip(last.args[0], last.meta.get("desc", ()), strict=False)
    examples = {node: outputs[x.idx].meta.get("example_value") for node, x in pairs if isinstance(x, PlainAOTOutput)}
    return {node: memory_order(x) for node, x in examples.items() if isinstance(x, torch.Tensor)}
