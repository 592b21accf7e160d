"""The passes over tile programs. A dialect may add its own to the portable ones."""

from collections.abc import Callable
from typing import TypeAlias

from tandem.compiler.tile.ir import Program
from tandem.compiler.tile.passes.barriers import insert_barriers
from tandem.compiler.tile.passes.dead_code import eliminate_dead_code
from tandem.compiler.tile.passes.masks import simplify_masks
from tandem.compiler.tile.passes.pipelining import software_pipeline
from tandem.compiler.tile.passes.shared_memory import allocate, swizzle
from tandem.compiler.tile.passes.vectorize import vectorize

TilePass: TypeAlias = Callable[[Program], Program]

PORTABLE_PASSES: tuple[TilePass, ...] = (
    swizzle,
    allocate,
    simplify_masks,
    eliminate_dead_code,
    vectorize,
    insert_barriers,
    software_pipeline,
)
