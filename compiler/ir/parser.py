"""Reads the textual form of a graph that printer.py writes. It evaluates no code.

Handwritten text may name its values freely (`%scores`), and leave out every type but those of inputs and constants.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from tandem.compiler.ir import symbolic
from tandem.compiler.ir.graph import Graph, Node, apply, layer, post_order
from tandem.compiler.ir.primitives import Constant, Input, Primitive, TensorType
from tandem.compiler.ir.printer import DTYPES
from tandem.compiler.ir.symbolic import Dim, Symbol
from tandem.compiler.ir.unbacked import Unbacked
from tandem.errors import ProgramError

_STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_SYMBOL = re.compile(rf"(dim|size) (\w+) (-?\d+):(-?\d+)(?: <= (.+?))?(?: as ({_STRING}))?")
_REGION = re.compile(r"region (\d+) \((.*)\) \{")
_NODE = re.compile(rf"(%\w+)(?:: (\w+\[.*?\]))? = (\w+\((?:{_STRING}|[^'\"%#])*\))((?: %\w+)*)(?: +# ({_STRING}))?")
_OUTPUT = re.compile(rf"output ({_STRING}) (%\w+)")


def parse_graph(text: str, constants: Iterable[Constant] = ()) -> Graph:
    """Parses a graph, and raises ProgramError for a wrong line.

    `constants` supplies the constants that the text gives only by their digests.
    """
    return _Parser(text, {constant.digest: constant for constant in constants}).graph()


class _Parser:
    def __init__(self, text: str, constants: Mapping[str, Constant]) -> None:
        self._lines = enumerate(map(str.strip, text.split("\n")), 1)
        self._constants, self._classes = constants, _classes()
        self._symbols: dict[str, Symbol] = {}
        self._declared: dict[str, re.Match[str]] = {}
        self._dims: list[str] = []
        self._regions: dict[int, Graph] = {}

    def graph(self, dims: tuple[Symbol, ...] | None = None) -> Graph:
        """Reads the rest of the text, or with `dims` the rest of a region."""
        nodes: dict[str, Node] = {}
        outputs: list[tuple[str, Node]] = []
        for number, line in self._lines:
            if line == "}" and dims is not None:
                break
            if found := _REGION.fullmatch(line):
                own = tuple(self._symbol(name.strip()) for name in found[2].split(",") if name.strip())
                self._regions[int(found[1])] = self.graph(own)
                continue
            try:
                self._line(line, nodes, outputs)
            except (ProgramError, ValueError, TypeError, SyntaxError, LookupError) as error:
                reason = f"{error} is not defined" if isinstance(error, KeyError) else error
                raise ProgramError(f"line {number} of the graph, {line!r}: {reason}") from error
        if dims is None:
            dims = tuple(map(self._symbol, self._dims))
        return Graph(
            dims,
            inputs=tuple(node for node in nodes.values() if isinstance(node.op, Input)),
            outputs=tuple(node for _, node in outputs),
            output_names=tuple(name for name, _ in outputs),
            effects=tuple(node for node in nodes.values() if node.op.has_effect),
        )

    def _line(self, line: str, nodes: dict[str, Node], outputs: list[tuple[str, Node]]) -> None:
        if found := _SYMBOL.fullmatch(line):
            self._declared[found[2]] = found
            if found[1] == "dim":
                self._dims.append(found[2])
        elif found := _OUTPUT.fullmatch(line):
            outputs.append((ast.literal_eval(found[1]), nodes[found[2]]))
        elif found := _NODE.fullmatch(line):
            name, declared, op, operands, layer_name = found.groups()
            if name in nodes:
                raise ValueError(f"{name} is defined twice")
            kind = self._value(_expression(declared.replace("[]", "[()]"))) if declared else None
            with layer(ast.literal_eval(layer_name) if layer_name else ""):
                nodes[name] = apply(self._op(_expression(op), kind), *(nodes[x] for x in operands.split()))
            if kind is not None and kind != nodes[name].type:
                raise ValueError(f"its type is {nodes[name].type}")
        elif line and not line.startswith("#"):
            raise ValueError("it is no symbol, region, node or output")

    def _symbol(self, alias: str) -> Symbol:
        """Symbols are made on first use, because a limit may name one that is declared later."""
        if alias not in self._symbols:
            if alias not in self._declared:
                raise ProgramError(f"the size {alias} is not declared")
            _, _, least, most, limit, quoted = self._declared.pop(alias).groups()
            name = ast.literal_eval(quoted) if quoted else alias
            if limit is None:
                self._symbols[alias] = Dim(name, min=int(least), max=int(most))
            else:
                self._symbols[alias] = Unbacked(name, self._value(_expression(limit)), min=int(least), max=int(most))
        return self._symbols[alias]

    def _op(self, call: ast.expr, kind: TensorType | None) -> Primitive:
        assert isinstance(call, ast.Call) and isinstance(call.func, ast.Name)
        arguments, keywords = self._arguments(call)
        if call.func.id == "Constant":
            if "digest" in keywords:
                return self._constants[keywords["digest"]]
            if kind is None:
                raise ValueError("a constant needs a type")
            return Constant(np.array(arguments[0], kind.dtype).reshape([int(size) for size in kind.shape]))
        op_class = self._classes[call.func.id]
        if not issubclass(op_class, Primitive):
            raise ValueError(f"{call.func.id} is no operator")
        if kind is not None and "type" in getattr(op_class, "__match_args__", ())[len(arguments) :]:
            keywords.setdefault("type", kind)
        op: Primitive = op_class(*arguments, **keywords)
        return op

    def _arguments(self, call: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        return list(map(self._value, call.args)), {str(x.arg): self._value(x.value) for x in call.keywords}

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self._value, items))
            case ast.Name("inf" | "nan" as name):
                return float(name)
            case ast.Name(name) if name in DTYPES:
                return DTYPES[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand)
            case ast.Attribute(ast.Name(enum), member):
                return self._classes[enum][member]
            case ast.Subscript(ast.Name("region"), ast.Constant(int(number))):
                return self._regions[number]
            case ast.Subscript(ast.Name(dtype), index):
                shape = self._value(index)
                return TensorType(DTYPES[dtype], shape if isinstance(shape, tuple) else (shape,))
            case ast.Call(ast.Name("Constant")):
                return self._op(node, None)
            case ast.Call(ast.Name(name)) if name != "max":
                arguments, keywords = self._arguments(node)
                return self._classes[name](*arguments, **keywords)
        names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)} - {"max"}
        return symbolic.parse(ast.unparse(node), {name: self._symbol(name) for name in names})


def _expression(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _classes() -> dict[str, Any]:
    """Every operator by name, and the records and enums that their parameters may be made of."""
    ops: list[type] = post_order([Primitive], type.__subclasses__)
    return {kind.__name__: kind for kind in (*_parameter_classes(ops), *ops)}


def _parameter_classes(ops: Iterable[type]) -> Iterator[type]:
    ours = [name for name in list(sys.modules) if name.startswith("tandem.compiler.")]
    for module in dict.fromkeys([*ours, *(op.__module__ for op in ops)]):
        for value in vars(sys.modules[module]).values():
            if isinstance(value, type) and (is_dataclass(value) or issubclass(value, Enum | tuple)):
                yield value
