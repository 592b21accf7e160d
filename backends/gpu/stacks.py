"""The generator for row kernels whose rows are neighbours in memory, as those of a bias's gradient are."""

from dataclasses import dataclass

from tandem.backends.gpu.expressions import literal
from tandem.backends.gpu.tile import Tile, unrolled
from tandem.compiler.ir.elementwise import identity
from tandem.compiler.ir.kernel import Kernel, PointwiseKernel, Reduction, ReductionKernel, new_axis
from tandem.compiler.ir.symbolic import Size, ceil_div, product, substitute

_BATCH = 4
"""Strips whose loads overlap."""


@dataclass(frozen=True)
class Stacks:
    """A thread adds up strips of neighbouring rows. Those that share the rows then meet in shared memory."""

    width: int
    """Rows in a strip."""
    across: int
    """Threads with different rows."""
    along: int
    """Threads that share them."""

    @property
    def threads(self) -> int:
        return self.across * self.along

    def shared_bytes(self, kernel: Kernel) -> int:
        return self.threads * self.width * kernel.body[only_fold(kernel) or 0].dtype.itemsize

    def tiles(self, kernel: Kernel) -> Size:
        return product(x.extent for x in kernel.axes[:-2]) * ceil_div(kernel.rows.extent, self.across * self.width)

    def write(self, tile: Tile) -> None:
        kernel, width, span = tile.kernel, self.width, self.across * self.width
        fold = kernel.body[number := only_fold(kernel) or 0]
        assert isinstance(fold, Reduction)
        kind, rows, length = tile.type_of(number), tile.size(kernel.rows.extent), tile.size(kernel.columns.extent)
        combine, groups = f"{fold.fn.name.lower()}_{kind}", tile.size(ceil_div(kernel.rows.extent, span))
        tile.unravel(f"tile / {groups}", kernel.axes[:-2])
        tile.define("first", f"tile % {groups} * {span}")
        tile.line(f"{kind} own[{width}];")
        tile.line(f"{unrolled('e', width)} own[e] = {literal(identity(fold.fn, fold.dtype))};")
        steps = f"{tile.index} done = thread / {self.across}; done < {length}; done += {_BATCH * self.along}"
        if compensated := fold.drifts(ceil_div(kernel.columns.extent, self.along)):
            tile.line(f"{kind} totals[{width}] = {{0}};")
        with tile.block(f"UNROLL_NONE for ({steps})"):
            with tile.block(unrolled("s", _BATCH)):
                turned = tile.nested(_turned(kernel, fold))
                turned.define("row", f"min_{tile.index}(done + s * {self.along}, {length} - 1)")
                turned.define("column", f"first + thread % {self.across} * {width}")

                def add(inside: str | None) -> None:
                    turned.line(f"if ({inside}) own[e] = {combine}(own[e], {turned.known[fold.operand]});")

                live = f"done + s * {self.along} < {length} && column < {rows}"
                turned.strip(width, [fold.operand], add, live=live)
            if compensated:
                tile.line(f"{unrolled('e', width)} FLUSH_SUM({kind}, totals[e], own[e])")
        if compensated:
            tile.line(f"{unrolled('e', width)} own[e] += totals[e];")
        tile.line(f"SHARED {kind}* parts = (SHARED {kind}*)shared;")
        tile.line(f"STORE({width}, true, parts + thread * {width}, own, {width});")
        tile.line("BARRIER();")
        with tile.block(f"for (int r = thread; r < {span} && first + r < {rows}; r += {self.threads})"):
            tile.define("row", "first + r")
            tile.line(f"{kind} total = parts[r];")
            tile.line(f"UNROLL for (int i = 1; i < {self.along}; ++i) total = {combine}(total, parts[i * {span} + r]);")
            tile.known[number] = "total"
            tile.compute([kernel.result])
            tile.line(f"*({tile.address(kernel.store)}) = {tile.known[kernel.result]};")


def only_fold(kernel: Kernel) -> int | None:
    """Of a kernel that has one, and one result for each row."""
    folds = [i for i, value in enumerate(kernel.body) if isinstance(value, Reduction)]
    return folds[0] if isinstance(kernel, ReductionKernel) and len(folds) == 1 and not kernel.stores_columns else None


def _turned(kernel: Kernel, fold: Reduction) -> Kernel:
    """What leads to the fold, with rows and columns exchanged."""
    row, column = new_axis("row", kernel.columns.extent), new_axis("column", kernel.rows.extent)
    leading = PointwiseKernel(
        kernel.slots, (*kernel.axes[:-2], row, column), kernel.body[: fold.operand + 1], kernel.store
    )
    return leading.map_linear_forms(lambda form: substitute(form, {kernel.columns: row, kernel.rows: column}))
