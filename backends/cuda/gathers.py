"""A convolution's windows on their way to the tensor cores. Threads copy them, and write zeros for the padding."""

from tandem.backends.gpu.implicit_gemm import GatheringKernel
from tandem.backends.gpu.tile import Tile, unrolled
from tandem.compiler.ir.symbolic import is_multiple, substitute

_CHUNK_BYTES = 16


def can_gather(kernel: GatheringKernel) -> bool:
    """Whether its runs are whole chunks that start on a boundary."""
    sizes = kernel.run, kernel.lhs.offset - kernel.depth
    return all(is_multiple(size * kernel.operand_type.itemsize, _CHUNK_BYTES) for size in sizes)


def write_gather(tile: Tile, kernel: GatheringKernel, rows: int, depth: int, threads: int) -> None:
    """Defines `gather(to, done)`, which starts to copy the rows from `row0` on, and their depth from `done` on.

    What depends on the row is worked out here, once for all steps.
    """
    assert can_gather(kernel)
    lhs, size, index = kernel.lhs, kernel.operand_type.itemsize, tile.index
    chunks = depth * size // _CHUNK_BYTES
    each, own = rows * chunks // threads, f"i * {threads // chunks} + thread / {chunks}"
    starts = [substitute(form, {kernel.depth: 0}) for form in lhs.forms]
    tile.line(f"{index} starts[{each}][{len(starts)}];")
    with tile.block(unrolled("i", each)):
        tile.define("row", f"min_{index}(row0 + {own}, {tile.size(kernel.rows.extent - 1)})")
        for j, start in enumerate(starts):
            tile.line(f"starts[i][{j}] = {tile.size(start)};")
    offset, *positions = (f"(starts[i][{j}] + {tile.size(x - starts[j])})" for j, x in enumerate(lhs.forms))
    ends = [("depth", kernel.depth.extent), *zip(positions, (end for _, end in lhs.bounds), strict=True)]
    place = f"Operand<{rows}, {8 * chunks}, true, {threads}>::place({own}, thread % {chunks})"
    with tile.block(f"const auto gather = [&](u32 to, {index} done)"):
        tile.define("depth", f"done + thread % {chunks} * {_CHUNK_BYTES // size}")
        with tile.block(unrolled("i", each)):
            tile.line(f"const bool inside = {' & '.join(tile.below(*pair) for pair in ends)};")
            tile.line(f"copy_chunk(to + {place}, p{lhs.slot} + {offset}, inside);")
    tile.line(";")
