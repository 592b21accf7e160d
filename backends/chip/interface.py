"""A program's signature and costs, to and from the text that a binary holds them as."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tandem.compiler import dtypes
from tandem.compiler.dtypes import DType, as_dtype
from tandem.compiler.program import Program
from tandem.compiler.signature import Costs, Port, Signature
from tandem.compiler.symbolic import Dim, Size, Symbol, parse, show
from tandem.errors import FileError, ProgramError
from tandem.isa.binary import FIRST_DIM_REGISTER, Binary, Buffer, Dimension
from tandem.isa.encoding import REGISTERS

STAND_INS: dict[DType, DType] = {dtypes.int64: dtypes.int32, dtypes.float64: dtypes.float32}


def held_type(port: Port) -> DType:
    return STAND_INS.get(port.dtype, port.dtype)


def held_bytes(port: Port) -> Size:
    return port.elements * held_type(port).itemsize


def describe(program: Program, offsets: Sequence[Size], workspace: Size) -> dict[str, Any]:
    """The fields of a `Binary` that `Interface.of` reads. `offsets` are those of the inputs, then of the outputs."""
    signature, costs = program.signature, program.costs
    names: dict[Symbol, str] = {dim: f"r{i}" for i, dim in enumerate(signature.dims, FIRST_DIM_REGISTER)}
    text = partial(show, names=names)
    buffers = tuple(
        Buffer(port.name, port.dtype.name, tuple(map(text, port.shape)), text(offset))
        for port, offset in zip((*signature.inputs, *signature.outputs), offsets, strict=False)
    )
    return {
        "dims": tuple(Dimension(dim.name, dim.min, dim.max) for dim in signature.dims),
        "inputs": buffers[: len(signature.inputs)],
        "outputs": buffers[len(signature.inputs) :],
        "workspace": text(workspace),
        "arena": text(costs.arena),
        "peaks": tuple(map(text, costs.peaks)),
        "macs": text(costs.macs),
    }


@dataclass(frozen=True)
class Interface:
    signature: Signature
    costs: Costs
    input_offsets: tuple[Size, ...]
    output_offsets: tuple[Size, ...]
    workspace: Size

    @staticmethod
    def of(binary: Binary) -> "Interface":
        try:
            dims = tuple(Dim(dim.name, min=dim.least, max=dim.greatest) for dim in binary.dims)
            size = partial(parse, names={f"r{i}": dim for i, dim in enumerate(dims, FIRST_DIM_REGISTER)})
            inputs, outputs = (
                tuple(Port(buffer.name, as_dtype(buffer.dtype), tuple(map(size, buffer.shape))) for buffer in side)
                for side in (binary.inputs, binary.outputs)
            )
            if unset := [dim.name for dim in dims if all(dim not in port.shape for port in inputs)]:
                raise ValueError(f"dimension {unset[0]!r} is not an axis of any input")
            if FIRST_DIM_REGISTER + len(dims) > REGISTERS:
                raise ValueError("it has more dimensions than the chip has registers")
            return Interface(
                Signature(dims, inputs, outputs),
                Costs(size(binary.arena), tuple(map(size, binary.peaks or ("0",))), size(binary.macs)),
                tuple(size(buffer.offset) for buffer in binary.inputs),
                tuple(size(buffer.offset) for buffer in binary.outputs),
                size(binary.workspace),
            )
        except (ValueError, ProgramError) as error:
            raise FileError(f"the binary's signature is not valid: {error}") from error
