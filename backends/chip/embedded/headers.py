"""Generates the C runtime's headers: one from the register map, and one from a binary's signature."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from tandem.backends.chip.embedded.image import Image
from tandem.backends.chip.link.interface import Interface, storage_bytes, storage_type
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.signature import Port
from tandem.compiler.ir.symbolic import (
    Atom,
    Dim,
    Factor,
    PositivePart,
    Quotient,
    Size,
    bounds,
    show_with,
    terms,
    vmax,
)
from tandem.errors import FileError
from tandem.isa import binary as abi
from tandem.isa import registers
from tandem.isa.binary import Binary
from tandem.isa.config import MICROARCHITECTURE
from tandem.isa.encoding import REGISTERS, WORD_BYTES, Fault

_REQUEST_KINDS = ("feed", "receive")
"""A request of any other kind ends the run."""


def chip_header() -> str:
    """Returns tandem_chip.h, which is the same for every model and every configuration."""
    status = {name.upper(): field for name, field in registers.STATUS}
    counters = {f"COUNTER_{name.upper()}": address for name, address in registers.COUNTER_ADDRESSES.items()}
    groups = {
        "The byte address of each register.": {f"REGISTER_{x.name}": x.value for x in registers.Register},
        "The address of each counter's low half.": counters,
        "The bits of the control register.": {f"CONTROL_{x.name}": x.value for x in registers.Control},
        "The fields of the status register.": {
            **{f"STATUS_{name}_MASK": _mask(field.offset, field.width) for name, field in status.items()},
            **{f"STATUS_{name}_SHIFT": field.offset for name, field in status.items()},
        },
        "The ID, and the bits of the two configuration registers that a binary depends on.": {
            "IDENTITY": registers.IDENTITY,
            **{
                f"{register}_MASK": sum(_mask(x.offset, x.width) for name, x in layout if name not in MICROARCHITECTURE)
                for register, layout in (("CONFIG", registers.CONFIG), ("FEATURES", registers.OPTIONS))
            },
        },
        "The calling convention.": {
            "SCALARS": REGISTERS,
            "SCALAR_PROGRAM": abi.PROGRAM_REGISTER,
            "SCALAR_WEIGHTS": abi.WEIGHTS_REGISTER,
            "SCALAR_WORKSPACE": abi.WORKSPACE_REGISTER,
            "SCALAR_FIRST_DIM": abi.FIRST_DIM_REGISTER,
            "INSTRUCTION_BYTES": WORD_BYTES,
            "ALIGNMENT": abi.ALIGNMENT,
        },
        "The codes of the status register's fault field.": {f"FAULT_{x.name}": x.value for x in Fault},
    }
    parts = [
        f"/* {title} */\n" + _defines({f"TANDEM_{name}": f"{value:#x}u" for name, value in group.items()})
        for title, group in groups.items()
    ]
    names = ", ".join(_string(name) for name in ("none", *(fault.name.lower() for fault in Fault)))
    parts.append(f"#define TANDEM_FAULT_NAMES {{{names}}}")
    parts.append("typedef enum {\n" + ",\n".join(f"  {_enumerator(x.name)}" for x in dtypes.ALL) + "\n} tandem_dtype;")
    return _header("TANDEM_CHIP", "The chip's registers and conventions", parts)


def model_header(binary: Binary, image: Image, name: str) -> str:
    """Returns a model's header. What the model names appears only in string literals."""
    interface, macro = Interface.of(binary), name.upper()
    signature = interface.signature
    writer = _ModelWriter(name, signature.dims)
    workspace = min(max(vmax(interface.workspace), 0), abi.ADDRESS_SPACE)
    sizes = {
        f"{macro}_DIMS": len(signature.dims),
        f"{macro}_INPUTS": len(signature.inputs),
        f"{macro}_OUTPUTS": len(signature.outputs),
        f"{macro}_REQUESTS": len(binary.requests),
        f"{macro}_IMAGE_BYTES": f"{len(image.data)}u",
        f"{macro}_MEMORY_BYTES": f"{len(image.data) + workspace + 2 * abi.ALIGNMENT}u",
    }
    dims = (
        _fields(name=_string(dim.name), min=min(dim.min, 2**31 - 1), max=min(dim.max, 2**31 - 1))
        for dim in signature.dims
    )
    requests = (
        _fields(
            kind=_enumerator(request.kind if request.kind in _REQUEST_KINDS else "fail"),
            channel=int(request.subject) % 2**32 if request.kind in _REQUEST_KINDS else 0,
            message="NULL" if request.kind in _REQUEST_KINDS else _string(request.subject),
            tensor_count=len(buffers),
            tensors=writer.tensors(f"request{i}_tensor", buffers),
        )
        for i, (request, buffers) in enumerate(zip(binary.requests, interface.requests, strict=True))
    )
    model = _fields(
        config=f"{registers.config_word(binary.config):#010x}u",
        features=f"{registers.features_word(binary.config):#010x}u",
        digest=f"{image.digest:#010x}u",
        image_bytes=f"{macro}_IMAGE_BYTES",
        program_words=len(binary.words),
        weights_offset=image.weights_offset,
        workspace_bytes=writer.function("workspace_bytes", interface.workspace),
        mailbox_offset=writer.function("mailbox_offset", interface.mailbox),
        dim_count=f"{macro}_DIMS",
        dims=writer.table("dim", "dim", dims),
        input_count=f"{macro}_INPUTS",
        inputs=writer.tensors("input", zip(signature.inputs, interface.input_offsets, strict=True)),
        output_count=f"{macro}_OUTPUTS",
        outputs=writer.tensors("output", zip(signature.outputs, interface.output_offsets, strict=True)),
        request_count=f"{macro}_REQUESTS",
        requests=writer.table("request", "request", requests),
    )
    parts = [
        '#include "tandem.h"',
        f"/* {macro}_MEMORY_BYTES is enough for the largest sizes, at any address. */\n{_defines(sizes)}",
        *writer.definitions,
        f"static const tandem_model {name}_info = {model};",
    ]
    chip = str(binary.config).replace("×", "x")
    return _header(f"TANDEM_MODEL_{macro}", f"The model in {name}.bin, for chip {chip}", parts)


class _ModelWriter:
    """Collects C definitions. Each method adds some, and returns the expression that refers to them."""

    def __init__(self, prefix: str, dims: Sequence[Dim]) -> None:
        self.prefix, self.dims, self.definitions = prefix, list(dims), list[str]()

    def table(self, name: str, kind: str, rows: Iterable[str]) -> str:
        if not (text := ", ".join(rows)):
            return "NULL"  # C has no empty arrays.
        self.definitions.append(f"static const tandem_{kind} {self.prefix}_{name}s[] = {{{text}}};")
        return f"{self.prefix}_{name}s"

    def tensors(self, name: str, buffers: Iterable[tuple[Port, Size]]) -> str:
        rows = (
            _fields(
                name=_string(port.name),
                dtype=_enumerator(storage_type(port).name),
                rank=len(port.shape),
                shape=self._shape(f"{name}{i}_shape", port),
                offset=self.function(f"{name}{i}_offset", offset),
                bytes=self.function(f"{name}{i}_bytes", storage_bytes(port)),
                scale=f"{port.scale:.9e}f",
                zero_point=port.zero_point,
            )
            for i, (port, offset) in enumerate(buffers)
        )
        return self.table(name, "tensor", rows)

    def function(self, name: str, size: Size) -> str:
        return self._define(name, "", [f"return {self._expression(size)};"])

    def _shape(self, name: str, port: Port) -> str:
        cases = (f"if (axis == {axis}) return {self._expression(size)};" for axis, size in enumerate(port.shape))
        return self._define(name, ", unsigned axis", [*(cases if port.shape else ["(void)axis;"]), "return 1;"])

    def _define(self, name: str, parameters: str, lines: Sequence[str]) -> str:
        if not any("dims[" in line for line in lines):
            lines = ["(void)dims;", *lines]
        body = "".join(f"  {line}\n" for line in lines)
        self.definitions.append(
            f"static inline int64_t {self.prefix}_{name}(const int32_t *dims{parameters}) {{\n{body}}}"
        )
        return f"{self.prefix}_{name}"

    def _expression(self, size: Size) -> str:
        if sum(abs(factor) * math.prod(_magnitudes(monomial)) for monomial, factor in terms(size)) >= 2**63:
            raise FileError(f"the binary has a size that 64-bit integers cannot compute: {size}")
        return show_with(size, self._atom)

    def _atom(self, atom: Atom) -> str:
        match atom:
            case Factor(value):
                return f"({self._expression(value)})"
            case Quotient(numerator, denominator):
                return f"tandem_floor_div({self._expression(numerator)}, {self._expression(denominator)})"
            case PositivePart(value):
                return f"tandem_positive_part({self._expression(value)})"
        assert isinstance(atom, Dim)
        return f"(int64_t)dims[{self.dims.index(atom)}]"


def _magnitudes(atoms: Iterable[Atom]) -> Iterator[int]:
    return (max(1, *map(abs, bounds(atom))) for atom in atoms)


def _mask(offset: int, width: int) -> int:
    return (1 << width) - 1 << offset


def _enumerator(name: str) -> str:
    return f"TANDEM_{name.upper()}"


def _string(text: str) -> str:
    """Returns a literal of the text in UTF-8. A question mark is escaped too, since two may begin a trigraph."""
    data = text.encode(errors="backslashreplace").replace(b"\0", b"\\0")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'


def _fields(**values: object) -> str:
    return "{\n" + "".join(f"  .{name} = {value},\n" for name, value in values.items()) + "}"


def _defines(values: Mapping[str, object]) -> str:
    return "\n".join(f"#define {name} {value}" for name, value in values.items())


def _header(guard: str, title: str, parts: Sequence[str]) -> str:
    opening = f"/* {title}. Generated by `tandem export`. */"
    return "\n\n".join([opening, f"#ifndef {guard}_H\n#define {guard}_H", *parts, "#endif\n"])
