"""Removes the predicates that always hold, as those of tiles that divide their axis do."""

from dataclasses import replace
from functools import cache

from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Less, Mask, Op, Program


def simplify_masks(program: Program) -> Program:
    holds = cache(Less.always_holds)

    def needed(mask: Mask) -> Mask:
        return tuple(less for less in mask if not holds(less))

    def simplified(op: Op) -> tuple[Op, ...]:
        match op:
            case ir.When() if not needed(op.condition):
                return op.body
            case ir.When() | ir.Pipeline():
                return (replace(op, condition=needed(op.condition)),)
            case ir.Load() if op.mask or op.valid:
                return (replace(op, mask=needed(op.mask), valid=needed(op.valid)),)
            case ir.Store() | ir.Atomic() | ir.Where() | ir.Prefetch() if op.mask:
                return (replace(op, mask=needed(op.mask)),)
            case ir.CheckIndex():
                return (replace(op, valid=needed(op.valid)),)
        return (op,)

    return program.rewrite(simplified)
