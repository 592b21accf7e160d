"""Reads the textual form of a tile program that printer.py writes. It evaluates no code.

It knows every operation whose module has been imported. Handwritten text may have blank lines and `#` comments.
"""

import ast
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from types import UnionType
from typing import Any, get_args

import numpy as np

from tandem.compiler.ir import dtypes, symbolic
from tandem.compiler.ir.graph import post_order
from tandem.compiler.ir.kernel import Axis, Literal, last_index
from tandem.compiler.ir.printer import DTYPES
from tandem.compiler.ir.symbolic import Dim, Expr, Size
from tandem.compiler.ir.unbacked import Unbacked
from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Address, Block, Buffer, Dimension, Less, Op, Program, Tile, Variable
from tandem.compiler.tile.printer import argument_fields, body_fields, defaults, field_types
from tandem.errors import ProgramError

_DECLARED = {kind.__name__: kind for kind in (Dim, Unbacked, Dimension, Variable, ir.MatrixInstruction)}
"""The records that a line names, for later lines to use."""


def parse_program(text: str) -> Program:
    """Parses a tile program, and raises ProgramError for a wrong line. It does not run the verifier."""
    return _Parser(text).program()


@dataclass(frozen=True)
class _Line:
    number: int
    indent: int
    text: str


class _Parser:
    def __init__(self, text: str) -> None:
        lines = (_Line(i, len(x) - len(x.lstrip()), x.strip()) for i, x in enumerate(text.split("\n"), 1))
        self._lines = deque(line for line in lines if line.text and not line.text.startswith("#"))
        self._ops: dict[str, Any] = {kind.__name__: kind for kind in post_order([Op], type.__subclasses__)}
        self._buffers: dict[str, Buffer] = {}
        self._tiles: dict[str, Tile] = {}
        self._declarations: dict[str, tuple[int, ast.Call]] = {}
        self._named: dict[str, Any] = {}

    def program(self) -> Program:
        first = self._lines.popleft() if self._lines else _Line(1, 0, "")
        with _reading(first):
            match ast.parse(first.text).body:
                case [ast.Expr(ast.Call(ast.Name("Program")) as call)]:
                    arguments = self._arguments(Program, call)
                case _:
                    raise ValueError("a program starts with Program(threads=...)")
        body = self._block(first.indent - 1)
        with _reading(self._lines[0] if self._lines else first):
            if self._lines:
                raise ValueError("it is indented less than the first line")
            return Program(**arguments, buffers=self._buffers, body=body)

    def _block(self, outer: int) -> Block:
        """Reads the lines that are indented by more than `outer`."""
        ops: list[Op] = []
        indent = self._lines[0].indent if self._lines else 0
        while self._lines and self._lines[0].indent > outer:
            with _reading(line := self._lines.popleft()):
                if line.indent != indent:
                    raise ValueError("it is not indented like the line before")
                if op := self._statement(line):
                    ops.append(op)
        return tuple(ops)

    def _statement(self, line: _Line) -> Op | None:
        match ast.parse(line.text.removesuffix(":")).body:
            case [ast.Assign([ast.Name(name)], ast.Call(ast.Name("Buffer")) as call)]:
                self._buffers[name] = Buffer(**self._arguments(Buffer, call))
            case [ast.Assign([ast.Name(name)], ast.Call(ast.Name(kind)) as call)] if kind in _DECLARED:
                self._declare(name, line, call)
            case [ast.AnnAssign(ast.Name(name), annotation, None)]:
                self._tile(name, annotation, line)
            case [ast.AnnAssign(ast.Name(name), annotation, ast.Call() as call)]:
                return self._op(call, line, result=self._tile(name, annotation, line))
            case [ast.Assign([ast.Name(name)], ast.Call() as call)]:
                if name not in self._tiles:
                    raise ValueError(f"{name} needs a type")
                return self._op(call, line, result=self._tiles[name])
            case [ast.Expr(ast.Call() as call)]:
                return self._op(call, line)
            case _:
                raise ValueError("it is no declaration or operation")
        return None

    def _declare(self, name: str, line: _Line, call: ast.Call) -> None:
        if name in self._declarations:
            raise ValueError(f"{name} is declared twice")
        self._declarations[name] = line.number, call

    def _tile(self, name: str, annotation: ast.expr, line: _Line) -> Tile:
        match annotation:
            case ast.Compare(kind, [ast.Lt()], [extent]):
                self._declare(name, line, ast.Call(ast.Name("Variable"), [], [ast.keyword("extent", extent)]))
                return self._tile(name, kind, line)
            case ast.Name(dtype):
                self._tiles[name] = Tile(name, DTYPES[dtype])
            case ast.Subscript(ast.Name(dtype), index):
                dimensions = tuple(self._value(x, Dimension) for x in _items(index))
                self._tiles[name] = Tile(name, DTYPES[dtype], dimensions)
            case _:
                raise ValueError(f"{ast.unparse(annotation)} is no type")
        return self._tiles[name]

    def _op(self, call: ast.Call, line: _Line, **given: Tile) -> Op:
        kind = self._ops[ast.unparse(call.func)]
        arguments = self._arguments(kind, call, **given)
        for name in body_fields(kind):
            is_labelled = bool(self._lines) and (self._lines[0].indent, self._lines[0].text) == (
                line.indent,
                f"{name}:",
            )
            if is_labelled:
                self._lines.popleft()
            arguments[name] = self._block(line.indent) if is_labelled or name == "body" else ()
        op: Op = kind(**arguments)
        return op

    def _arguments(self, kind: Any, call: ast.Call, **given: Any) -> dict[str, Any]:
        names, hints = [field.name for field in argument_fields(kind)], field_types(kind)
        nodes = dict(zip(names, call.args, strict=False)) | {str(x.arg): x.value for x in call.keywords}
        if len(nodes) != len(call.args) + len(call.keywords) or not nodes.keys() <= set(names):
            raise ValueError(f"{kind.__name__} takes ({', '.join(names)})")
        arguments = defaults(kind) | given
        for name, node in nodes.items():
            is_literal = hints[name] is Literal
            arguments[name] = _literal(node, given["result"]) if is_literal else self._value(node, hints[name])
        return arguments

    def _declared(self, alias: str) -> Any:
        """A record is made on first use, because an extent may name a tile that a later line defines."""
        if alias not in self._named:
            if alias in self._tiles and alias not in self._declarations:
                raise ValueError(f"{alias} stands in a size, so its type needs an extent, as in `int32 < 8`")
            number, call = self._declarations.pop(alias)
            kind = _DECLARED[ast.unparse(call.func)]
            arguments = self._arguments(kind, call)
            if kind is not ir.MatrixInstruction:
                arguments.setdefault("name", alias)
            if issubclass(kind, Axis):
                arguments.setdefault("max", last_index(arguments["extent"], arguments["min"]))
            if kind is Dimension:
                arguments["number"] = number
            if kind is Variable and "tile" not in arguments:
                arguments["tile"] = self._tiles[arguments["name"]]
            self._named[alias], self._declarations[alias] = kind(**arguments), (number, call)
        return self._named[alias]

    def _size(self, node: ast.expr) -> Size:
        names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)} - {"max"}
        return symbolic.parse(ast.unparse(node), {name: self._declared(name) for name in names})

    def _value(self, node: ast.expr, hint: Any) -> Any:
        """The type of a field says what a name or a call means in it."""
        kinds = get_args(hint) if isinstance(hint, UnionType) else (hint,)
        match node:
            case ast.List(items) if getattr(hint, "__origin__", None) is tuple:
                return tuple(self._value(x, get_args(hint)[0]) for x in items)
            case ast.Constant(value) if type(value) in kinds:
                return value
            case ast.Subscript(ast.Name(buffer), index) if Address in kinds:
                return Address(buffer, tuple(map(self._size, _items(index))))
            case ast.Compare(position, [ast.Lt()], [limit]) if hint is Less:
                return Less(self._size(position), self._size(limit))
            case _ if Expr in kinds or hint is int:
                return self._size(node)
            case ast.Name(name) if Tile in kinds:
                return self._tiles[name]
            case ast.Name(name) if isinstance(hint, type) and issubclass(hint, Enum):
                return hint[name]
            case ast.Name(name) if getattr(hint, "__origin__", None) is np.dtype:
                return DTYPES[name]
            case ast.Name(name) if type(self._declared(name)) in kinds:
                return self._declared(name)
            case ast.Call(ast.Name("range"), bounds) if hint is range:
                return range(*map(ast.literal_eval, bounds))
            case ast.Call(ast.Name(name)) if hasattr(kinds[0], "__dataclass_fields__") and name == kinds[0].__name__:
                return kinds[0](**self._arguments(kinds[0], node))
        raise ValueError(f"{ast.unparse(node)} is no {getattr(kinds[0], '__name__', hint)}")


@contextmanager
def _reading(line: _Line) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, SyntaxError, LookupError, OverflowError) as error:
        reason = f"{error} is not defined" if isinstance(error, KeyError) else error
        raise ProgramError(f"line {line.number} of the tile program, {line.text!r}: {reason}") from error


def _items(index: ast.expr) -> list[ast.expr]:
    return index.elts if isinstance(index, ast.Tuple) else [index]


def _literal(node: ast.expr, result: Tile) -> Literal:
    if isinstance(node, ast.Constant) and isinstance(node.value, bytes):
        return Literal(result.dtype, node.value)
    value = float(ast.unparse(node)) if result.dtype in dtypes.FLOATS else ast.literal_eval(node)
    return Literal(result.dtype, np.array(value, result.dtype).tobytes())
