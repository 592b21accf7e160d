"""What an exported program assumes of its inputs' sizes, as checks at each call.

Its file has the export's assumptions as Python, which is parsed and never run. Tracing it again may add more.
"""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tandem.compiler.ir.symbolic import Size, maximum, minimum, positive_part, vmax, vmin
from tandem.errors import ModelError
from tandem.functions import asarray
from tandem.functions.shape_guards import guard_equal
from tandem.functions.sizes import check
from tandem.torch.values import Symbols, as_size

_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.USub: operator.neg,
    ast.Not: torch.sym_not,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    "max": lambda *sizes: reduce(torch.sym_max, sizes),
    "min": lambda *sizes: reduce(torch.sym_min, sizes),
    "torch.sym_float": torch.sym_float,
}


def conditions(codes: Iterable[str], inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """The guards that the ranges do not settle, as symbolic truths. A guard on an input's layout is left out."""
    on_sizes = (code for code in codes if not re.search(r"\.(stride|storage_offset)\(", code))
    truths = {code: _value(ast.parse(code, mode="eval").body, inputs) for code in on_sizes}
    return {code: truth for code, truth in truths.items() if not statically_known_true(truth)}


def _value(form: ast.expr, inputs: Mapping[str, torch.Tensor]) -> Any:
    def applied(function: Callable[..., Any], *operands: ast.expr) -> Any:
        return function(*(_value(operand, inputs) for operand in operands))

    match form:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.BinOp(a, op, b) | ast.Compare(a, [op], [b]) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], a, b)
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return applied(_OPERATORS[type(op)], operand)
        case ast.BoolOp(op, operands):
            return applied(lambda *values: reduce(_OPERATORS[type(op)], values), *operands)
        case ast.Call(function, operands) if ast.unparse(function) in _FUNCTIONS:
            return applied(_FUNCTIONS[ast.unparse(function)], *operands)
        case ast.Subscript(ast.Call(ast.Attribute(path, "size")), ast.Constant(int(axis))):
            words = re.findall(r"[a-z0-9]+", ast.unparse(path).lower())  # An input is named by the end of its path.
            named = {tuple(re.findall(r"[a-z0-9]+", name.lower())): x for name, x in inputs.items()}
            for ending in (tuple(words[i:]) for i in range(1, len(words))):
                if ending in named:
                    return named[ending].shape[axis]
    cure = "; export it with example inputs that are not views" if "._base" in ast.unparse(form) else ""
    raise ModelError(f"the program assumes something of {ast.unparse(form)[:200]}, which Tandem cannot check{cure}")


def check_traced(guard: Any, symbols: Symbols) -> None:
    """Adds a check for one of the guards of PyTorch's tracing, which SymPy writes, unless the ranges prove it.

    PyTorch traces with sizes from 2, takes what it finds to hold for 0 and 1 too, and assumes of every size that it
    is not 1. None of that is checked, but an equality is checked at every size.
    """
    relation = getattr(guard, "rel_op", "")
    if relation == "!=" and guard.rhs == 1:
        return
    message = f"the exported program needs {guard.xreplace({x: type(x)(str(symbols[x])) for x in guard.free_symbols})}"
    if relation == "==":
        guard_equal(as_size(guard.lhs, symbols), as_size(guard.rhs, symbols), message)
        return
    margin = _margin(guard, {x: maximum(symbols[x], 2) for x in guard.free_symbols})
    if vmax(margin) < 0:
        raise ModelError(f"{message}, which no size in the ranges meets")
    if vmin(margin) < 0:
        check(asarray(margin) < 0, message)


def _margin(truth: Any, symbols: Symbols) -> Size:
    """A size that is at least 0 exactly where a condition on sizes is true."""
    match type(truth).__name__:
        case "And":
            return minimum(*(_margin(part, symbols) for part in truth.args))
        case "Or":
            return maximum(*(_margin(part, symbols) for part in truth.args))
        case "Not":
            return -1 - _margin(truth.args[0], symbols)
    if not (truth.is_Relational and truth.lhs.is_integer and truth.rhs.is_integer):
        raise ModelError(f"the exported program needs {truth}, which Tandem cannot check; fix its dimensions")
    lead = as_size(truth.lhs, symbols) - as_size(truth.rhs, symbols)
    distance = positive_part(lead) + positive_part(-lead)
    margins = {">=": lead, ">": lead - 1, "<=": -lead, "<": -lead - 1, "==": -distance, "!=": distance - 1}
    return margins[truth.rel_op]
