"""Calls a compiled program with arrays as users have them."""

import os
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias, cast, get_args

import numpy as np

from tandem.backends.chip.runtime import ChipProgram
from tandem.backends.gpu.profiling import compile_timed
from tandem.backends.gpu.runtime import Device
from tandem.backends.mesh.mesh import Mesh
from tandem.backends.protocol import (
    NO_HOST,
    Backend,
    DeviceArray,
    Executable,
    Host,
    Mode,
    Options,
    Stats,
    Stored,
    to_host,
)
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.control import RegionOp
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph
from tandem.compiler.ir.primitives import Gather, Scatter, TensorType
from tandem.compiler.ir.signature import Port, Signature, Sizes, size_name
from tandem.compiler.ir.symbolic import Size, vmax, vmin
from tandem.errors import ConfigError, IndexRangeError, InputError, ProgramError, host_memory, user_line
from tandem.isa.config import ChipConfig
from tandem.support.variants import Variants

Chip: TypeAlias = str | os.PathLike[str] | ChipConfig

_PRECISIONS = (dtypes.float32, dtypes.bfloat16, dtypes.float16, *dtypes.FLOAT8)
_PROGRAMS_KEPT = 128
_programs: OrderedDict[tuple[str, str, Mode], Executable] = OrderedDict()


def device_for(device: str | None, chip: Chip | None) -> str | None:
    """Whoever names a chip and no device means the chip."""
    return "sim" if device is None and chip is not None else device


def checked_mesh(mesh: Any) -> Mesh | None:
    if mesh is not None and not isinstance(mesh, Mesh):
        raise ConfigError(f"a mesh is a td.Mesh, such as td.Mesh(data=4), not {mesh!r}")
    return mesh


def make_options(dtype: Any, chip: Chip | None, mode: str | None = None, schedules: Any = None) -> Options:
    if schedules is not None:
        if not callable(schedules) or mode == "single":
            raise ConfigError("`schedules` is a function of a kernel and its schedule, and needs the mode graph")
        mode = "graph"
    if (mode := mode or os.environ.get("TANDEM_MODE") or "auto") not in get_args(Mode):
        raise ConfigError(f"there is no mode {mode!r}; choose from {', '.join(get_args(Mode))}")
    tf32 = isinstance(dtype, str) and dtype == "tf32"
    try:
        precision = (
            dtypes.float32
            if dtype is None or tf32
            else dtypes.as_dtype(str(dtype).removeprefix("torch.") if hasattr(dtype, "is_complex") else dtype)
        )
    except ProgramError:
        precision = dtypes.bool_
    if precision not in _PRECISIONS:
        raise ConfigError(f"dtype {dtype!r} is not a precision; choose fp32, tf32, bf16, fp16 or fp8")
    config = ChipConfig.of("base" if chip is None else chip)
    return Options(precision, config, cast(Mode, mode), schedules, tf32=tf32, rounds_float64=dtype is not None)


@host_memory()
def compile_for(backend: Backend, graph: Graph, options: Options, *, profile: bool) -> Executable:
    if not profile:
        return backend.compile(graph, options)
    check_profiles(backend)
    if isinstance(backend, Device):
        return compile_timed(backend, graph, options)
    program = backend.compile(graph, options)
    assert isinstance(program, ChipProgram)
    program.profiles = True
    return program


def check_profiles(backend: Backend) -> None:
    if not isinstance(backend, Device) and backend.name != "sim":
        raise ConfigError(f"{backend.name} makes no profiles; choose cuda, opencl or sim")


def host_array(value: Any, name: str) -> Array:
    """A NumPy array of one of Tandem's types."""
    try:
        if hasattr(value, "is_cuda"):  # PyTorch's tensors, of which NumPy takes neither bfloat16 nor one in a graph.
            value = value.detach().cpu()
            value = value.float().numpy().astype(dtypes.bfloat16) if "bfloat16" in str(value.dtype) else value
        array = np.asarray(value)
        return array.astype(dtypes.as_dtype(array.dtype), copy=False)
    except (ValueError, ProgramError) as error:
        raise InputError(f"{name} is not an array of numbers: {error}") from error


def call(
    executable: Executable, inputs: Sequence[Stored], compiles: int, host: Host = NO_HOST
) -> tuple[list[Stored], Stats]:
    with host_memory():
        outputs, stats = executable.run(*fitted(executable.signature, inputs), host)
    return outputs, replace(stats, compiles=compiles)


def fitted(signature: Signature, inputs: Sequence[Stored]) -> tuple[list[Stored], Sizes]:
    sizes = signature.bind([array.shape for array in inputs])
    return [fit(*pair) for pair in zip(inputs, signature.inputs, strict=True)], sizes


def trimmed(signature: Signature, outputs: Sequence[Stored]) -> dict[str, Stored]:
    """A model's outputs by name. Those whose sizes are outputs too are cut to them."""
    named = {port.name: array for port, array in zip(signature.outputs, outputs, strict=True)}
    for port in signature.outputs:
        sizes = [named.pop(size_name(port.name, axis), None) for axis in range(len(port.shape))]
        if any(size is not None for size in sizes):
            window = tuple(slice(None if size is None else to_host(size).item()) for size in sizes)
            named[port.name] = np.asarray(to_host(named[port.name])[window], order="C")
    return named


def remembered(backend: Backend, graph: Graph) -> Executable:
    """For work outside `jit`, which is built anew each time."""
    key = (backend.name, graph.fingerprint, (options := make_options(None, None)).mode)
    if (executable := _programs.pop(key, None)) is None:
        executable, types = backend.compile(graph, options), [node.type for node in graph.inputs]
        _history(user_line(), backend.name, len(graph.nodes)).add(types, lambda earlier: _cause(earlier, types))
    _programs[key] = executable
    if len(_programs) > _PROGRAMS_KEPT:
        _programs.popitem(last=False)
    return executable


@lru_cache(maxsize=_PROGRAMS_KEPT)
def _history(line: str, device: str, nodes: int) -> Variants[list[TensorType]]:
    """Counts the programs of one length that a line of the user's has had compiled."""
    return Variants("work outside td.jit", limit=1)


def _cause(earlier: Sequence[TensorType], types: Sequence[TensorType]) -> str:
    for old, new in zip(earlier, types, strict=False):
        if old != new:
            return f"an input went from {old} to {new}; use td.jit, and name the axes that vary in dims="
    return "a Python number in it changed; use td.jit, and pass the number as a float or an array"


@contextmanager
def blaming(graph: Graph) -> Iterator[None]:
    """Adds to an index error the lines that index an axis of its size."""
    try:
        yield
    except IndexRangeError as error:
        sites = dict.fromkeys(site for site, size in _lookups(graph) if vmin(size) <= error.limit <= vmax(size))
        error.args = (f"{error}{' or'.join(filter(None, sites))}",)
        raise


def _lookups(graph: Graph) -> Iterator[tuple[str, Size]]:
    for node in graph.nodes:
        if isinstance(node.op, Gather | Scatter):
            yield node.op.site, node.inputs[0].shape[node.op.axis]
        for region in node.op.regions if isinstance(node.op, RegionOp) else ():
            yield from _lookups(region)


def fit(array: Stored, port: Port) -> Stored:
    if isinstance(array, DeviceArray) and array.dtype == port.dtype:
        return array
    array = to_host(array)
    if (misfit := dtypes.first_misfit(array, port.dtype)) is not None:
        raise InputError(f"input {port.name!r} takes {port.dtype}, which cannot hold its value {misfit}")
    return np.asarray(dtypes.convert(array, port.dtype), order="C")
