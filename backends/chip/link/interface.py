"""Converts a program's signature and costs to and from the text in a binary's header."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType, as_dtype
from tandem.compiler.ir.signature import Costs, Port, Signature, Sizes
from tandem.compiler.ir.steps import Fail, HostTransfer
from tandem.compiler.ir.symbolic import Dim, Size, Symbol, evaluate, parse, show, vmax
from tandem.compiler.ir.unbacked import unbacked
from tandem.compiler.pipeline import Program
from tandem.errors import FileError, ProgramError, printable
from tandem.isa.binary import FIRST_DIM_REGISTER, Binary, Buffer, Dimension, Request, TiledBuffer
from tandem.isa.encoding import REGISTERS

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
STORAGE_TYPES: dict[DType, DType] = {dtypes.int64: dtypes.int32, dtypes.float64: dtypes.float32}


def storage_type(port: Port) -> DType:
    """Returns the type in which the chip stores a port."""
    return STORAGE_TYPES.get(port.dtype, port.dtype)


def as_float32(port: Port) -> Port:
    """Declares a float64 input as float32, to which the host rounds any value."""
    return replace(port, dtype=dtypes.float32) if port.dtype == dtypes.float64 else port


def storage_bytes(port: Port) -> Size:
    return port.elements * storage_type(port).itemsize


def by_register(dims: Sequence[Dim]) -> dict[str, Symbol]:
    return {f"r{i}": dim for i, dim in enumerate(dims, FIRST_DIM_REGISTER)}


def size_text(size: Size, dims: Sequence[Dim]) -> str:
    """Prints a size over the dimension registers. A data-dependent size is printed as its upper bound."""
    return f"≤{vmax(size)}" if unbacked(size) else show(size, {x: name for name, x in by_register(dims).items()})


def write_port(port: Port, dims: Sequence[Dim]) -> tuple[str, str, tuple[str, ...]]:
    """Returns the name, the dtype and the shape, with which a `Buffer` or a `TiledBuffer` begins."""
    return port.name, port.dtype.name, tuple(size_text(size, dims) for size in port.shape)


def read_port(buffer: Buffer | TiledBuffer, dims: Sequence[Dim]) -> Port:
    port = Port(buffer.name, as_dtype(buffer.dtype), tuple(parse(size, by_register(dims)) for size in buffer.shape))
    if isinstance(buffer, TiledBuffer):
        return port
    if not 0 <= buffer.scale <= _LARGEST_FLOAT32 or not -(2**31) < buffer.zero_point < 2**31:
        raise ValueError(f"{buffer.name!r} cannot have the scale {buffer.scale} and the zero point {buffer.zero_point}")
    return replace(port, scale=buffer.scale, zero_point=buffer.zero_point)


def check_dims_are_given(dims: Sequence[Dim], inputs: Sequence[Port]) -> None:
    if unset := [dim.name for dim in dims if all(dim not in port.shape for port in inputs)]:
        raise ValueError(f"dimension {unset[0]!r} is not an axis of any input")


def describe(
    program: Program,
    offsets: Sequence[Size],
    workspace: Size,
    requests: Mapping[HostTransfer | Fail, Sequence[Size]],
    *,
    rounds_float64: bool,
) -> dict[str, Any]:
    """Returns the fields of a `Binary` that `Interface.of` reads.

    `offsets` are those of the inputs, the outputs and the mailbox. With `rounds_float64`, the host is to round whatever
    an infeed gives as float64.
    """
    signature, costs = program.signature, program.costs
    text = partial(size_text, dims=signature.dims)

    def buffers_at(ports: Sequence[Port], starts: Sequence[Size]) -> tuple[Buffer, ...]:
        pairs = zip(ports, starts, strict=False)
        return tuple(Buffer(*write_port(x, signature.dims), text(start), x.scale, x.zero_point) for x, start in pairs)

    def request(step: HostTransfer | Fail) -> Request:
        if isinstance(step, Fail):
            return Request("fail", step.message)
        ports = [as_float32(port) if step.feeds and rounds_float64 else port for port in step.ports]
        return Request("feed" if step.feeds else "receive", str(step.channel), buffers_at(ports, requests[step]))

    buffers = buffers_at((*signature.inputs, *signature.outputs), offsets)
    return {
        "dims": tuple(Dimension(dim.name, dim.min, dim.max) for dim in signature.dims),
        "inputs": buffers[: len(signature.inputs)],
        "outputs": buffers[len(signature.inputs) :],
        "workspace": text(workspace),
        "arena": text(costs.arena),
        "peaks": tuple(map(text, costs.peaks)),
        "macs": text(costs.macs),
        "mailbox": text(offsets[len(buffers)] if requests else 0),
        "requests": tuple(map(request, requests)),
    }


@dataclass(frozen=True)
class Interface:
    """A binary's header, parsed: what the host must know to lay out a run."""

    signature: Signature
    costs: Costs
    input_offsets: tuple[Size, ...]
    output_offsets: tuple[Size, ...]
    workspace: Size
    mailbox: Size
    requests: tuple[tuple[tuple[Port, Size], ...], ...]
    """Each host request has these buffers, at these offsets."""

    def shown(self, text: str, sizes: Sizes) -> str:
        """Evaluates a size of a section for this run.

        Text that is no size, such as an upper bound, is returned as it is.
        """
        try:
            return str(evaluate(parse(text, by_register(self.signature.dims)), sizes))
        except ValueError:
            return printable(text)

    @staticmethod
    def of(binary: Binary, *, part: bool = False) -> "Interface":
        try:
            dims = tuple(Dim(dim.name, min=dim.least, max=dim.greatest) for dim in binary.dims)
            size = partial(parse, names=by_register(dims))

            port_of = partial(read_port, dims=dims)
            inputs, outputs = (tuple(map(port_of, side)) for side in (binary.inputs, binary.outputs))
            if any(request.kind != "fail" and not request.subject.isdecimal() for request in binary.requests):
                raise ValueError("a request's channel is not a number")
            if not part:
                check_dims_are_given(dims, inputs)
            if FIRST_DIM_REGISTER + len(dims) > REGISTERS:
                raise ValueError("it has more dimensions than the chip has registers")
            return Interface(
                Signature(dims, inputs, outputs),
                Costs(size(binary.arena), tuple(map(size, binary.peaks or ("0",))), size(binary.macs)),
                tuple(size(buffer.offset) for buffer in binary.inputs),
                tuple(size(buffer.offset) for buffer in binary.outputs),
                size(binary.workspace),
                size(binary.mailbox),
                tuple(tuple((port_of(x), size(x.offset)) for x in request.buffers) for request in binary.requests),
            )
        except (ValueError, ProgramError) as error:
            raise FileError(f"the binary's signature is not valid: {error}") from error
