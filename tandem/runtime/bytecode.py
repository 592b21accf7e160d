"""Finds, in a function's bytecode, the access paths that it may read, such as `self.config["rate"]`.

An instruction that is not understood ends a path early. Guards then cover more than they need to, and never less.
"""

import dis
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import takewhile
from types import CodeType
from typing import Literal, NamedTuple, TypeAlias

from tandem.runtime.statements import (
    CALLS,
    ITEM_STORES,
    impure_calls,
    instructions_of,
    is_operand,
    names_of,
    straight_statements,
)

PASSED = "<passed>"
"""The last step in the path of a value that is passed straight to a receiver or a feeder."""
LOGGERS = frozenset(("print", "append", "appendleft", "extend", "add", "write", "debug", "info", "warning", "warn"))
SINKS = LOGGERS | {"__iadd__", "__setitem__"}
"""The functions that can take a value without its reaching the graph, unless the user defines one of that name."""


@dataclass(frozen=True)
class Slice:
    """A slice with constant bounds. Python's own can be hashed only from 3.12 on."""

    bounds: tuple[int | None, ...]


class Item(NamedTuple):
    """A subscript by a constant."""

    key: Hashable


AccessPath: TypeAlias = tuple[str | Item, ...]
"""Attribute names and subscripts. `len(x)` and the stores to x appear as the special methods that they call."""


class Access(NamedTuple):
    """A path and its root. The root of an "expression" is a value that the function computes, and has no name."""

    kind: Literal["global", "variable", "module", "expression"]
    root: str
    path: AccessPath
    sink: str | None = None
    """One of `SINKS` if the value is read only to be logged or updated, as in `print(n)` and `n += 1`."""


@dataclass(frozen=True)
class Summary:
    """What a code object reads and writes."""

    accesses: tuple[Access, ...]
    stores: frozenset[str]
    """The variables, globals and attributes that the code, or code nested in it, assigns to."""
    strings: frozenset[str]
    """The code's string constants that could be names."""
    reflects: bool
    """Whether it may read attributes that it does not name."""
    nested: tuple[CodeType, ...]
    passed: tuple[CodeType, ...]
    """The nested functions that are passed straight to a receiver, and have no other use."""


_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_NAMED_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", *_ATTRIBUTE_LOADS)
_VARIABLE_LOADS = ("LOAD_FAST", "DEREF")
_SLICINGS = (
    ("LOAD_CONST", "LOAD_CONST", "BINARY_SLICE"),
    ("LOAD_CONST", "LOAD_CONST", "BUILD_SLICE", "BINARY_SUBSCR"),
    ("LOAD_CONST", "LOAD_CONST", "LOAD_CONST", "BUILD_SLICE", "BINARY_SUBSCR"),
)
_REFLECTION = ("getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter")


@lru_cache(maxsize=4096)
def summarize(code: CodeType) -> Summary:
    instructions = instructions_of(code)
    accesses, stores, understood, at = list[Access](), set[str](), set[int](), 0
    found = dict[int, Access]()
    while at < len(instructions):
        opname, argument, start = instructions[at].opname, instructions[at].argval, at
        names = names_of(instructions[at])
        at += 1
        if opname.startswith("STORE_"):
            stores.update(name for name in names if isinstance(name, str))
        if opname == "IMPORT_NAME":
            accesses.append(Access("module", argument, ()))
        is_variable = "LOAD" in opname and any(word in opname for word in _VARIABLE_LOADS)
        if (not is_variable and opname not in _NAMED_LOADS) or _builds_closure(instructions, start):
            continue
        path, at = _path(instructions, at)
        if len(names) == 1 and (step := _builtin_step(instructions[start - 1], instructions[at : at + 3])):
            path += (step,)
            understood.add(start - 1)
        if _follows_stream(instructions[max(start - 2, 0) : start]):
            path += (PASSED,)
        if is_variable:
            accesses += [Access("variable", name, ()) for name in names[:-1]]
            found[start] = Access("variable", names[-1], path)
        elif opname in _ATTRIBUTE_LOADS:
            found[start] = Access("expression", "", (argument, *path))
        else:
            found[start] = Access("global", argument, path)
    sinks = dict(pair for x in straight_statements(instructions) for pair in _sinks(instructions, x, found))
    accesses += [access._replace(sink=sinks.get(at)) for at, access in found.items()]
    nested = tuple(x for x in code.co_consts if isinstance(x, CodeType))
    constants = (x for group in code.co_consts for x in (group if isinstance(group, tuple) else [group]))
    strings = frozenset(x for x in constants if isinstance(x, str) and x.isidentifier())
    stores.update(*(summarize(inner).stores for inner in nested))
    reflects = any(
        x.opname == "MATCH_CLASS" or (x.opname in _NAMED_LOADS and x.argval in _REFLECTION and i not in understood)
        for i, x in enumerate(instructions)
    )
    passed = tuple(x for x in nested if _is_only_passed(x, instructions, [*accesses, *_nested_accesses(nested)]))
    return Summary(tuple(dict.fromkeys(accesses)), frozenset(stores), strings, reflects, nested, passed)


def _builds_closure(instructions: Sequence[dis.Instruction], at: int) -> bool:
    """Whether a load only puts a cell into a closure, for which Python 3.13 has no instruction of its own."""
    end = next(i for i in range(at, len(instructions)) if instructions[i].opname != "LOAD_FAST")
    if [x.opname for x in instructions[end : end + 3]] != ["BUILD_TUPLE", "LOAD_CONST", "MAKE_FUNCTION"]:
        return False
    return bool(end - at <= len(instructions[end + 1].argval.co_freevars))


def _nested_accesses(nested: Sequence[CodeType]) -> Iterator[Access]:
    for summary in map(summarize, nested):
        yield from (*summary.accesses, *_nested_accesses(summary.nested))


def _follows_stream(before: Sequence[dis.Instruction], skipped: Sequence[str] = ()) -> bool:
    """Whether the value that is loaded after these instructions is the first argument of a receiver or a feeder."""
    last = next((x for x in reversed(before) if x.opname not in ("PUSH_NULL", *skipped)), None)
    return last is not None and last.opname in _NAMED_LOADS and last.argval in ("Receiver", "Feeder")


def _is_only_passed(inner: CodeType, instructions: Sequence[dis.Instruction], accesses: Sequence[Access]) -> bool:
    at = next((i for i, x in enumerate(instructions) if x.argval is inner), len(instructions))
    after = next((x for x in instructions[at + 1 :] if "FUNCTION" not in x.opname), None)
    if after and after.opname.startswith(("STORE_FAST", "STORE_DEREF")):
        return all(x.path == (PASSED,) for x in accesses if x.root == names_of(after)[0])
    return _follows_stream(instructions[:at], ("LOAD_CLOSURE", "LOAD_FAST", "LOAD_CONST", "BUILD_TUPLE"))


def _sinks(
    instructions: Sequence[dis.Instruction], depths: Mapping[int, int], found: Mapping[int, Access]
) -> Iterator[tuple[int, str]]:
    """Yields the position and the sink of each access that a statement makes only to log or to update the value."""
    statement, starts = [instructions[at] for at in depths], [at for at in depths if at in found]
    if not starts or any(x.opname.startswith("STORE_FAST") for x in statement):
        return
    if statement[-1].opname == "POP_TOP":
        names = {at: str((found[at].root, *found[at].path)[-1]) for at in starts}
        if (callee := next((at for at in starts if names[at] in LOGGERS and depths[at] <= 1), None)) is None:
            return
        # An argument of an inner call may reach the graph by that call's assignments.
        inner = [at for at in depths if instructions[at].opname in CALLS][:-1] if impure_calls(statement) > 1 else []
        for at in starts:
            if at > callee and not any(is_operand(at, call, depths) for call in inner):
                yield at, names[callee]
    elif not impure_calls(statement):
        for store in (at for at in depths if instructions[at].opname.startswith("STORE_")):
            sink = "__setitem__" if instructions[store].opname in ITEM_STORES else "__iadd__"
            yield from ((at, sink) for at in _updates(instructions, store, depths, {at: found[at] for at in starts}))


def _updates(
    instructions: Sequence[dis.Instruction], store: int, depths: Mapping[int, int], found: Mapping[int, Access]
) -> list[int]:
    """Returns the positions at which a statement reads the target of one of its stores."""
    opname, name = instructions[store].opname, instructions[store].argval
    if opname not in ("STORE_ATTR", *ITEM_STORES):
        return [at for at, x in found.items() if x.root == name]
    if instructions[store - 1].opname == "SWAP":  # An augmented assignment loads its target first, and copies it.
        return [min(found), *(at for at in found if instructions[at - 1].opname == "COPY")]
    slot = depths[store] - {"STORE_ATTR": 1, "STORE_SUBSCR": 2, "STORE_SLICE": 3}[opname]
    if (start := max((at for at in found if at < store and depths[at] == slot), default=None)) is None:
        return []
    root, path = found[start].root, found[start].path
    owner = path[:-1] if path[-1:] in (("__setattr__",), ("__setitem__",)) else path
    paths = [(*owner, name)] if name else [owner, (*owner, "get"), (*owner, Item(instructions[store - 1].argval))]
    return [start, *(at for at, x in found.items() if x.root == root and x.path in paths)]


def _path(instructions: Sequence[dis.Instruction], at: int) -> tuple[AccessPath, int]:
    """Returns the path that starts at an instruction, and the position after it."""

    def opname(at: int) -> str:
        """Returns an instruction's name, or "" where branches join, since the stack may then hold another root."""
        return instructions[at].opname if at < len(instructions) and not instructions[at].is_jump_target else ""

    def is_slicing(at: int, steps: Sequence[str]) -> bool:
        """Whether these steps slice the path's value. The `1:2` of `x[i:1:2]` is no slice of `i`."""
        if not all(opname(at + i) == step for i, step in enumerate(steps)):
            return False
        return "BUILD_SLICE" not in steps or instructions[at + len(steps) - 2].arg == len(steps) - 2

    path = list[str | Item]()
    while True:
        if opname(at) in ("LOAD_ATTR", "LOAD_METHOD"):
            path.append(instructions[at].argval)
            at += 1
        elif (opname(at), opname(at + 1)) == ("LOAD_CONST", "BINARY_SUBSCR"):
            path.append(Item(instructions[at].argval))
            at += 2
        elif steps := next(filter(partial(is_slicing, at), _SLICINGS), None):
            path.append(Item(Slice(tuple(x.argval for x in instructions[at : at + steps.count("LOAD_CONST")]))))
            at += len(steps)
        else:
            break
    if opname(at) == "STORE_ATTR":
        path.append("__setattr__")
    elif (opname(at), opname(at + 1)) == ("LOAD_CONST", "STORE_SUBSCR"):
        path.append("__setitem__")
    return tuple(path), at


def _builtin_step(before: dis.Instruction, after: Sequence[dis.Instruction]) -> str | None:
    """Returns the attribute that is read if a path is the x of `len(x)`, `getattr(x, "name")` or the like."""
    if before.opname != "LOAD_GLOBAL" or not (before.arg or 0) & 1:  # That bit marks a global that is called.
        return None
    constants = list(takewhile(lambda x: x.opname == "LOAD_CONST", after))
    call = after[min(len(constants), len(after) - 1)]
    if call.opname not in ("PRECALL", "CALL") or call.arg != 1 + len(constants):
        return None
    if before.argval == "len":
        return "__len__"
    return str(constants[0].argval) if before.argval in ("getattr", "hasattr") and constants else None
