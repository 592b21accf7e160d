"""Finds, in a function's bytecode, the statements that only count or log, and where augmented assignments go."""

import dis
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Literal

_JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_PURE_CALLS = ("len", "str", "repr", "int", "float", "round", "format", "get", "getLogger")
CALLS = ("CALL", "CALL_KW", "CALL_FUNCTION_EX")
ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE")


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    return [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG" or x.is_jump_target]


def names_of(instruction: dis.Instruction) -> tuple[str, ...]:
    """Returns an instruction's operands. Python 3.13 fuses pairs of instructions."""
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def straight_statements(instructions: Sequence[dis.Instruction]) -> Iterator[dict[int, int]]:
    """Yields each statement that has no branch, as the depth of the stack before each of its positions."""
    depths, depth = dict[int, int](), 0
    for at, x in enumerate(instructions):
        if x.is_jump_target:
            depths, depth = {}, 0
        depths[at] = depth
        depth += dis.stack_effect(x.opcode, x.arg)
        if depth == 0 and (x.opname == "POP_TOP" or x.opname.startswith("STORE_")):
            yield depths
        if depth <= 0 or x.opcode in _JUMPS:
            depths, depth = {}, 0


def impure_calls(statement: Sequence[dis.Instruction]) -> int:
    """Counts the calls that may do something with their arguments besides giving a result."""
    calls = sum(x.opname in CALLS for x in statement)
    named = (x for x in statement if x.opname in ("LOAD_GLOBAL", "LOAD_METHOD", "LOAD_ATTR"))
    return calls - sum(x.argval in _PURE_CALLS for x in named)


def is_operand(load: int, call: int, depths: Mapping[int, int]) -> bool:
    """Whether the load at one position of a statement is part of the callee or the arguments of a later call."""
    return load < call and all(depths[at + 1] >= depths[call + 1] for at in range(load, call))


@lru_cache(maxsize=4096)
def destination(code: CodeType, offset: int) -> Literal["item", "discarded", "other"]:
    """Says where the result of the augmented assignment at an offset goes.

    It is discarded if it goes to the variable of a `for` loop, and nothing reads that variable again.
    """
    instructions = instructions_of(code)
    after = [x for x in instructions if x.offset > offset and x.opname != "SWAP"]
    if after[0].opname in ITEM_STORES:
        return "item"
    if after[0].opname != "STORE_FAST" or after[0].argval not in _loop_variables(instructions):
        return "other"
    return "other" if _is_live(code, after[0].argval, after[1].offset) else "discarded"


def _loop_variables(instructions: Sequence[dis.Instruction]) -> Iterator[str]:
    in_target = False
    for x in instructions:
        in_target = x.opname == "FOR_ITER" or (in_target and x.opname.startswith(("UNPACK_", "STORE_FAST")))
        if in_target and x.opname.startswith("STORE_FAST"):
            yield from names_of(x)


def _is_live(code: CodeType, name: str, offset: int) -> bool:
    """Whether a local variable may be read, from an offset on, before it is assigned."""
    if {"locals", "vars", "eval", "exec"} & set(code.co_names):
        return True
    instructions = list(dis.get_instructions(code))
    position = {x.offset: at for at, x in enumerate(instructions)}
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    todo, seen = [position[offset]], set[int]()
    while todo:
        if (at := todo.pop()) in seen:
            continue
        seen.add(at)
        x = instructions[at]
        if "FAST" in x.opname and name in names_of(x):
            if "LOAD" in x.opname:
                return True
            continue
        todo += [position[entry.target] for entry in handlers if entry.start <= x.offset < entry.end]
        if x.opcode in _JUMPS:
            todo.append(position[x.argval])
        if x.opname not in _ENDS and at + 1 < len(instructions):
            todo.append(at + 1)
    return False
