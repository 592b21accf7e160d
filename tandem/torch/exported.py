"""Imports a program of `torch.export`."""

import ast
import json
import math
import operator
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from pathlib import Path
from typing import Any

import torch
import torch.fx.traceback
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.primitives import Input, TensorType
from tandem.compiler.ir.shape_guards import Solution
from tandem.compiler.ir.symbolic import Dim, Size, bounds, substitute, terms
from tandem.errors import ConfigError, ModelError
from tandem.frontend.tensor import Tensor
from tandem.functions import asarray, logical_not
from tandem.functions.creation import build
from tandem.functions.sizes import check
from tandem.importers.building import DEFAULT_LEADING_RANGE, DEFAULT_RANGE, Dimensions, Ranges, check_shape, model_graph
from tandem.importers.registry import refuse_missing
from tandem.torch.archive import Archive, opened, scalar_type
from tandem.torch.as_strided import check_changed
from tandem.torch.graphs import check_operators, run_graph
from tandem.torch.guards import check_traced, conditions
from tandem.torch.operators import decompositions
from tandem.torch.operators.resize import keeping_resize_whole
from tandem.torch.recorded_strides import recorded_strides
from tandem.torch.replay import replay, strided_offsets, unknown_operators
from tandem.torch.table import without_libraries
from tandem.torch.values import TORCH_TYPES, element_type

_WEIGHTS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


def import_program(program: torch.export.ExportedProgram, ranges: Ranges) -> Graph:
    with tempfile.TemporaryDirectory() as folder:
        torch.export.save(program, path := Path(folder, "model.pt2"))
        return import_archive(path, ranges)


def import_archive(path: Path, ranges: Ranges) -> Graph:
    with opened(path) as archive:
        return _Program(archive, ranges).graph()


class _Program:
    def __init__(self, archive: Archive, ranges: Ranges) -> None:
        self._module, self._bounds = archive.program["graph_module"], archive.program["range_constraints"]
        self._graph, self._specs = self._module["graph"], self._module["signature"]["input_specs"]
        self._unknown, self._guards = unknown_operators(self._graph), archive.program.get("guards_code", [])
        self._archive, self._declared = archive, set(ranges)
        self._environment = ShapeEnv()
        self._mode = FakeTensorMode(allow_fallback_kernels=False, shape_env=self._environment)
        self._fake_sizes: dict[Any, Any] = {}
        self._names = [self._name(spec) for spec in self._specs]
        self._weights = {
            i: archive.weight(self._names[i]) for i, spec in enumerate(self._specs) if spec.keys() & _WEIGHTS.keys()
        }
        self._types = {i: x.infer(()) for i, x in self._weights.items()} | self._input_types(ranges)

    @staticmethod
    def _name(spec: Mapping[str, Any]) -> str:
        ((kind, content),) = spec.items()
        if kind in _WEIGHTS or kind == "constant_input":
            return str(content[_WEIGHTS.get(kind, "name")])
        if kind != "user_input" or "as_tensor" not in content["arg"]:
            raise ModelError(
                f"the model has an input that is neither a tensor nor a constant: {json.dumps(spec)[:200]}"
            )
        return str(content["arg"]["as_tensor"]["name"])

    def _input_types(self, ranges: Ranges) -> dict[int, TensorType]:
        """The types of the inputs. A dimension is named after the first input and axis that it is the whole of."""
        metas = {
            i: self._graph["tensor_values"][self._names[i]] for i, x in enumerate(self._specs) if "user_input" in x
        }
        forms = {i: _forms(meta) for i, meta in metas.items()}
        places: dict[str, tuple[str, int]] = {}
        examples: dict[str, int] = {}
        for i, shape in forms.items():
            for axis, form in enumerate(shape):
                match form:
                    case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]):
                        places.setdefault(symbol, (f"{self._names[i]}_{axis}", axis))
                        examples[symbol] = (metas[i]["sizes"][axis]["as_expr"]["hint"] or {}).get("as_int", 0)
        dimensions = Dimensions(ranges, [name for name, _ in places.values()])
        self._sizes = {x: self._dimension(dimensions, x, *place, examples[x]) for x, place in places.items()}
        self._dims, self._examples = dimensions.finish(), {self._sizes[x]: size for x, size in examples.items()}
        return {
            i: TensorType(element_type(scalar_type(metas[i]["dtype"])), tuple(map(self._size, shape)))
            for i, shape in forms.items()
        }

    def _dimension(self, dimensions: Dimensions, symbol: str, name: str, axis: int, example: int) -> Size:
        """Makes a dimension. PyTorch traces with sizes from 2, and takes what it finds to hold for 0 and 1 too."""
        low, high = (self._bounds[symbol][key] for key in ("min_val", "max_val"))
        low, usual = 0 if (low or 0) <= 2 else low, (DEFAULT_RANGE if axis else DEFAULT_LEADING_RANGE)[1]
        if low or high is not None:
            self._declared.add(name)
        size = dimensions(name, (max(low, 1), max(usual, example, 2 * low) if high is None else high))
        least, most = bounds(size)
        if least < low or (high is not None and most > high):
            raise ConfigError(f"dimension {name!r} was exported for {low}:{high or ''}, and cannot be {least}:{most}")
        return size

    def _size(self, form: ast.expr) -> Size:
        match form:
            case ast.Call(ast.Name("Integer"), [number]):
                return operator.index(ast.literal_eval(number))
            case ast.Call(ast.Name("Symbol"), [ast.Constant(str(symbol))]) if symbol in self._sizes:
                return self._sizes[symbol]
            case ast.Call(ast.Name("Add" | "Mul" as name), parts):
                return reduce(operator.add if name == "Add" else operator.mul, map(self._size, parts))
        raise ModelError(
            "an input has a size that is not made of other inputs' sizes, as that of `2 * Dim(...)` alone is not; "
            "export its axis with a Dim of its own"
        )

    def _fake_size(self, size: Size) -> Any:
        if isinstance(size, Dim) and size not in self._fake_sizes:
            low, high, environment = max(size.min, 2), max(size.max, 2), self._environment
            source = ConstantSource(f"size{len(self._fake_sizes)}")
            hint = min(max(self._examples.get(size, 0), low), high)
            symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
            environment.constrain_symbol_range(symbol, low, high + (low == high))
            self._fake_sizes[size] = environment.create_symintnode(symbol, hint=hint, source=source)
        if isinstance(size, int | Dim):
            return self._fake_sizes.get(size, size)
        return sum(factor * math.prod(map(self._fake_size, monomial)) for monomial, factor in terms(size))

    def _blank(self, meta: Mapping[str, Any]) -> torch.Tensor:
        return torch.empty([self._fake_size(self._size(x)) for x in _forms(meta)], dtype=scalar_type(meta["dtype"]))

    def _fake_input(self, i: int) -> torch.Tensor:
        """A fake tensor with an input's layout during the export, which decides what is a view and what a copy."""
        ((_, spec),) = self._specs[i].items()
        meta = self._graph["tensor_values"][spec["arg"].get("as_tensor", spec["arg"])["name"]]
        shape = list(map(self._fake_size, self._types[i].shape))
        strides, offset = recorded_strides(meta, shape)
        span = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        with self._mode:
            dtype = TORCH_TYPES[self._types[i].dtype]
            if not offset:
                return torch.empty_strided(shape, strides, dtype=dtype)
            return torch.empty(span, dtype=dtype).as_strided(shape, strides, offset).detach()

    def _traced(self) -> tuple[fx.GraphModule, list[int]]:
        """Traces the program.

        After its outputs the graph gives the tensors that it changes, as listed, and its guards.
        """
        changed = list[int]()
        for i, kind in self._types.items():
            check_shape(kind.shape, f"input {self._names[i]!r}")
        fakes = list(map(self._fake_input, self._types))

        def run(*tensors: torch.Tensor) -> list[Any]:
            given = dict(zip(self._types, tensors, strict=True))
            truths = conditions(self._guards, {self._names[i]: x for i, x in given.items() if i not in self._weights})
            self._guards = list(truths)
            outputs = replay(self._graph, self._blank, *map(given.get, range(len(self._specs))))
            changed[:] = [i for i, x in given.items() if has_data_mutation(x)]
            if offsets := strided_offsets(self._graph):
                outputs_change = any("user_output" not in x for x in self._module["signature"]["output_specs"])
                check_changed(map(given.__getitem__, given if outputs_change else changed), offsets_matter=any(offsets))
            return [*outputs, *(given[i] for i in changed), *truths.values()]

        with (
            torch.no_grad(),
            enable_python_dispatcher(),
            torch.fx.traceback.preserve_node_meta(),
            without_libraries(),
            keeping_resize_whole(),
        ):
            module = make_fx(dispatch_functionalize(run), decompositions(), tracing_mode="symbolic")(*fakes)
        return module, changed

    def _check_unshared(self, changed: Sequence[int], module: fx.GraphModule) -> None:
        """Checks that no weight shares memory with one that the program changes, which becomes an input of its own."""
        used = {
            self._names[i]
            for i, x in zip(self._types, module.graph.find_nodes(op="placeholder"), strict=True)
            if x.users
        }
        for name in (self._names[i] for i in changed if i in self._weights):
            if others := [other for other in self._archive.aliases(name) if other in used]:
                raise ModelError(
                    f"the program changes {name!r}, which shares its memory with {others[0]!r}; "
                    "keep one buffer, and take the view inside forward"
                )

    def _output_names(self) -> list[str]:
        """Names the outputs as the function nested them. A tensor's new value is named after that tensor."""
        root = next(x["signature"] for x in self._module["module_call_graph"] if x["fqn"] == "")
        paths = _paths(json.loads(root["out_spec"])[1], ())
        names = []
        for spec in self._module["signature"]["output_specs"]:
            ((kind, content),) = spec.items()
            if kind == "user_output":
                path = next(paths)
                is_named = bool(path) and not isinstance(path[0], int)
                names.append(".".join(map(str, path if is_named else ("output", *path))))
            else:
                names.append(content.get("buffer_name") or content.get("parameter_name") or content["user_input_name"])
        return names

    def graph(self) -> Graph:
        """Builds the graph.

        A buffer that the program changes is an input, and its new value an output of the same name.
        """
        try:
            with ThreadPoolExecutor(1) as pool:
                pool.map(hash, self._weights.values())  # They keep their hashes, which take as long as tracing.
                module, changed = self._traced()
        except ModelError:
            refuse_missing(self._unknown)
            raise
        if not self._unknown:
            module.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
        check_operators(module, self._unknown)
        names = self._output_names()
        names += [f"{name}.changed" if (name := self._names[i]) in names else name for i in changed]
        stated = {
            content[key]
            for spec in self._module["signature"]["output_specs"]
            for kind, content in spec.items()
            if kind.endswith("_mutation") and (key := _WEIGHTS.get(kind.removesuffix("_mutation")))
        }
        fed = [i for i in self._types if i not in self._weights]
        fed += [i for i in self._weights if i in changed or self._names[i] in stated]
        self._check_unshared(fed, module)
        outputs: Any = module.graph.output_node().args[0]
        kept = [i for i, output in enumerate(outputs[: len(names)]) if output is not None]

        def run(solution: Solution, *tensors: Tensor) -> list[Tensor]:
            symbols = {size.node._expr: substitute(dim, solution) for dim, size in self._fake_sizes.items()}
            for guard in self._environment.guards:
                check_traced(guard.expr, symbols)
            given = dict(zip(fed, tensors, strict=True))
            inputs = (given[i] if i in given else build(self._weights[i]) for i in self._types)
            results = run_graph(module, symbols, *inputs)
            for code, holds in zip(self._guards, results[len(names) :], strict=True):
                check(logical_not(holds), f"the program was exported for inputs with {code}")
            return [asarray(results[i]) for i in kept]

        ports = [Input(self._names[i], self._types[i]) for i in fed]
        return model_graph(run, self._dims, ports, [names[i] for i in kept], self._declared)


def _forms(meta: Mapping[str, Any]) -> list[ast.expr]:
    """The sizes of a tensor, as SymPy writes them."""
    texts = (x["as_expr"]["expr_str"] if "as_expr" in x else f"Integer({int(x['as_int'])})" for x in meta["sizes"])
    return [ast.parse(text, mode="eval").body for text in texts]


def _paths(tree: Mapping[str, Any], path: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    """Yields the path of each leaf of a pytree. A mapping's context is its keys, as JSON."""
    if tree["type"] is None:
        yield path
    children = tree["children_spec"]
    keys = json.loads(tree["context"]) if isinstance(tree["context"], str) and tree["context"].startswith("[") else None
    named = isinstance(keys, list) and len(keys) == len(children) and all(isinstance(key, str) for key in keys)
    for key, child in zip(keys if named and keys else range(len(children)), children, strict=True):
        yield from _paths(child, (*path, key))
