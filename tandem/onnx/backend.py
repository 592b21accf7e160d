"""Tandem behind the `onnx.backend` API."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import onnx
from onnx import helper
from onnx.backend import base

from tandem.backends import CHIPS, get_backend
from tandem.backends.protocol import Executable, to_host
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.primitives import Input, TensorType
from tandem.compiler.ir.shape_values import DataDependence
from tandem.compiler.ir.signature import Port
from tandem.errors import CompileError, InputError, ModelError, TandemError, cause_of
from tandem.importers.building import model_graph
from tandem.onnx.importer import Importer
from tandem.onnx.node import element_type
from tandem.runtime import runner
from tandem.support.variants import Variants

_Key: TypeAlias = frozenset[tuple[str, tuple[int, ...], bytes | bool]]
"""Each input's name and shape, and its value if that is a constant of the compilation."""


class Prepared(base.BackendRep):
    """A model, compiled for the shapes of each call, and for the values of inputs that serve as shapes or axes."""

    def __init__(self, model: onnx.ModelProto, device: str | None, dtype: Any, chip: runner.Chip | None) -> None:
        self._importer, self._backend = Importer(model), get_backend(runner.device_for(device, chip))
        self._options = runner.make_options(dtype, chip)
        self._declared = {x.name: x for x in model.graph.input}
        types = {x.type.tensor_type.elem_type for x in (*model.graph.input, *model.graph.output)}
        if self._backend.name in CHIPS and dtype is None and onnx.TensorProto.DOUBLE in types:
            raise CompileError(
                "the model is in float64, and the chip holds that as float32; to accept this, give a dtype"
            )
        self._defaults = {x.name for x in model.graph.initializer}
        self._fixed: set[str] = set()
        self._variants = Variants[tuple[Executable, _Key]]("an ONNX model")

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """Takes arrays in order or by name, and gives a tuple that names can index too."""
        arrays = self._arrays(inputs)
        executable = self._executable(arrays)
        signature = executable.signature
        outputs, self.stats = runner.call(
            executable, [arrays[x.name] for x in signature.inputs], self._variants.compiles
        )
        named = runner.trimmed(signature, outputs)
        return base.namedtupledict("Outputs", list(named))(*map(to_host, named.values()))

    def _arrays(self, inputs: Any) -> dict[str, Array]:
        needed = [name for name in self._declared if name not in self._defaults]
        if not isinstance(inputs, Mapping):
            listed = inputs if isinstance(inputs, Sequence) else [inputs]
            inputs = dict(zip(needed, listed, strict=True)) if len(listed) == len(needed) else {"": None}
        if not self._declared.keys() >= inputs.keys() >= set(needed):
            raise InputError(f"the model takes each of {needed} once")
        return {name: self._fitted(name, value) for name, value in inputs.items()}

    def _fitted(self, name: str, value: Any) -> Array:
        if not (kind := self._declared[name].type).HasField("tensor_type"):
            raise ModelError(f"input {name!r} is not a tensor")
        port = Port(name, element_type(kind.tensor_type.elem_type, f"input {name!r}"), ())
        return to_host(runner.fit(runner.host_array(value, f"input {name!r}"), port))

    def _executable(self, arrays: Mapping[str, Array]) -> Executable:
        while True:
            key = frozenset((name, x.shape, name in self._fixed and x.tobytes()) for name, x in arrays.items())
            if found := self._variants.find(lambda _: True, key):
                return found[0]
            inputs = [
                Input(name, TensorType(x.dtype, x.shape)) for name, x in arrays.items() if name not in self._fixed
            ]
            build = partial(
                self._importer.outputs, inputs, {name: arrays[name] for name in self._fixed & arrays.keys()}
            )
            try:
                graph = model_graph(build, (), inputs, self._importer.output_names)
            except ModelError as error:
                needed = cause_of(error, DataDependence)
                if not needed or needed.name not in (op.name for op in inputs):
                    raise
                self._fixed.add(needed.name)
            else:
                variant = self._backend.compile(graph, self._options), key
                return self._variants.add(variant, partial(_cause, key), key)[0]


def _cause(key: _Key, previous: tuple[Executable, _Key]) -> str:
    name = min(name for name, *_ in key ^ previous[1])
    return f"input {name!r} had another shape, or another value where it is a shape; td.load compiles for a range"


class Backend(base.Backend):
    """The backend. A device is one of Tandem's, or "CUDA" or "CUDA:1", or "CPU" for Tandem's default."""

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Takes `dtype` and `chip`, as `td.load` does. With no `dtype`, results have the accuracy of their types."""
        return Prepared(model, _device(device), kwargs.get("dtype"), kwargs.get("chip"))

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Array, ...]:
        arrays = {
            name: runner.host_array(x, f"input {name!r}")
            for name, x in zip(filter(None, node.input), inputs, strict=True)
        }
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        graph = helper.make_graph(
            [node], "node", declared, list(map(helper.make_empty_tensor_value_info, filter(None, node.output)))
        )
        opset = helper.make_opsetid(node.domain, kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        return cls.prepare(helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            get_backend(_device(device))
        except TandemError:
            return False
        return True


def _device(name: str) -> str | None:
    return None if name == "CPU" else name.lower()
