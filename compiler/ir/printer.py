"""The textual form of a graph, which parser.py reads back.

    dim n 1:300
    %0: float32[n, 8] = Input('x')
    %1: float32[n] = Reduce(Fn.ADD, axis=1) %0  # 'a layer'
    output 'y' %1

An operator prints as the call that constructs it, so any frozen dataclass has a text without code of its own. A `dim`
is one of the graph's dynamic dimensions, and a `size` any other symbol. One that ends in `<= limit` is unbacked.
"""

import keyword
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field, fields, is_dataclass
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.graph import Graph, Node
from tandem.compiler.ir.primitives import Constant, MultiResult, TensorType
from tandem.compiler.ir.symbolic import Expr, Size, Symbol, show, symbols
from tandem.compiler.ir.unbacked import Unbacked

DTYPES = {str(dtype): dtype for dtype in dtypes.ALL}
_RESERVED = {*DTYPES, "max", "inf", "nan"}
_MOST_ELEMENTS = 16
"""A larger constant prints as a digest of its bytes."""


def format_graph(graph: Graph, *, expand_regions: bool = True) -> str:
    """Returns a graph as text.

    Without `expand_regions` a region prints as its fingerprint, and the text does not parse.
    """
    printer = _Printer(expand_regions)
    printer.declare(graph.dims, "dim")
    body = list(printer.lines(graph))
    return "\n".join([*printer.declarations, *printer.definitions, *body])


def node_names(graph: Graph) -> dict[Node, str]:
    return {node: f"%{i}" for i, node in enumerate(dict.fromkeys([*graph.inputs, *graph.nodes]))}


def format_record(record: Any, format_value: Callable[[Any], str], **implied: object) -> str:
    """A dataclass as a call of its constructor, without the fields that have their default or implied values."""
    arguments = []
    for position, field in enumerate(_printed_fields(record.__class__)):
        value, default = getattr(record, field.name), implied.get(field.name, field.default)
        if callable(value) or (type(value) is type(default) and repr(value) == repr(default)):
            continue
        speaks_for_itself = position == 0 and not field.kw_only and not isinstance(value, int | float | Expr)
        arguments.append(format_value(value) if speaks_for_itself else f"{field.name}={format_value(value)}")
    return f"{type(record).__name__}({', '.join(arguments)})"


@cache
def _printed_fields(kind: Any) -> list[Field[Any]]:
    return [field for field in fields(kind) if field.compare and field.init]


class _Printer:
    def __init__(self, expand_regions: bool) -> None:
        self.declarations: list[str] = []
        self.definitions: list[str] = []
        self._expand_regions = expand_regions
        self._symbols: dict[Symbol, str] = {}
        self._regions: dict[str, str] = {}
        self._types: dict[TensorType, str] = {}

    def declare(self, new: Sequence[Symbol], kind: str) -> None:
        """Gives a symbol its name in the text.

        A symbol whose name cannot stand in an expression is given an alias.
        """
        for symbol in new:
            name = symbol.name
            if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name) or name in _RESERVED:
                name = f"s{len(self._symbols)}"
            while name in self._symbols.values():
                name += "_"
            self._symbols[symbol] = name
        for symbol in new:
            line = f"{kind} {self._symbols[symbol]} {symbol.min}:{symbol.max}"
            if isinstance(symbol, Unbacked):
                line += f" <= {self._size(symbol.limit)}"
            self.declarations.append(line if self._symbols[symbol] == symbol.name else f"{line} as {symbol.name!r}")

    def lines(self, graph: Graph) -> Iterator[str]:
        names = node_names(graph)
        for node, name in names.items():
            result = name if isinstance(node.op, MultiResult) else f"{name}: {self._type(node.type)}"
            line = " ".join([result, "=", self._op(node), *(names[source] for source in node.inputs)])
            yield f"{line}  # {node.layer!r}" if node.layer else line
        for name, node in zip(graph.output_names, graph.outputs, strict=True):
            yield f"output {name!r} {names[node]}"

    def _op(self, node: Node) -> str:
        if isinstance(node.op, Constant):
            elements = _elements(node.op.array)
            return f"Constant({elements})" if elements else f"Constant(digest={node.op.digest!r})"
        if hasattr(node.op, "type"):
            return format_record(node.op, self._value, type=node.type)
        return self._value(node.op)

    def _value(self, value: Any) -> str:
        match value:
            case Enum():
                return f"{type(value).__name__}.{value.name}"
            case int() | str() | None:
                return repr(value)
            case Expr():
                return self._size(value)
            case tuple() if hasattr(value, "_fields"):
                return f"{type(value).__name__}({', '.join(map(self._value, value))})"
            case tuple():
                return f"({self._value(value[0])},)" if len(value) == 1 else f"({', '.join(map(self._value, value))})"
            case np.dtype():
                return str(value)
            case np.generic():
                return repr(value.item())
            case TensorType():
                return self._type(value) if value.shape else f"{value.dtype}[()]"
            case Constant():
                return f"Constant(digest={value.digest!r})"
            case Graph():
                return self._region(value) if self._expand_regions else value.fingerprint
        return format_record(value, self._value) if is_dataclass(value) else repr(value)

    def _type(self, kind: TensorType) -> str:
        if kind not in self._types:
            self._types[kind] = f"{kind.dtype}[{', '.join(map(self._size, kind.shape))}]"
        return self._types[kind]

    def _size(self, size: Size) -> str:
        if not isinstance(size, Expr):
            return str(size)
        for symbol in sorted(symbols(size), key=lambda symbol: (symbol.name, symbol.min, symbol.max)):
            if symbol not in self._symbols:
                self.declare([symbol], "size")
        return show(size, self._symbols)

    def _region(self, region: Graph) -> str:
        if region.fingerprint not in self._regions:
            dims, body = ", ".join(map(self._size, region.dims)), [f"  {line}" for line in self.lines(region)]
            number = len(self._regions)
            self._regions[region.fingerprint] = f"region[{number}]"
            self.definitions += [f"region {number} ({dims}) {{", *body, "}"]
        return self._regions[region.fingerprint]


def _elements(array: Array) -> str | None:
    """A small array as a flat list, or a scalar as itself, if reading that back gives the same bits."""
    if array.size > _MOST_ELEMENTS:
        return None
    texts = [str(x) for x in array.flat]
    if array.dtype in dtypes.FLOATS and np.array(list(map(float, texts)), array.dtype).tobytes() != array.tobytes():
        return None
    return f"[{', '.join(texts)}]" if array.ndim else texts[0]
