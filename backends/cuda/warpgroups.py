"""What Hopper's schedules share: the operands that its copy engine can read, and its warpgroup products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tandem.backends.gpu.tile import TensorMap, Tile, unrolled
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.dtypes import DType
from tandem.compiler.ir.kernel import Access, Axis
from tandem.compiler.ir.symbolic import Size, is_multiple, substitute, vmax, vmin
from tandem.compiler.ir.unbacked import unbacked

THREADS, BOX_ROWS, BOX_BYTES = 384, 64, 128
SPARE_BYTES = 1024 + 256
"""Of shared memory, to align the boxes and for their barriers."""
_PTX_TYPES = {
    dtypes.float32: "tf32",
    dtypes.bfloat16: "bf16",
    dtypes.float16: "f16",
    dtypes.float8_e4m3fn: "e4m3",
    dtypes.float8_e5m2: "e5m2",
}
_BATCH_AXES = 3


@dataclass(frozen=True)
class Boxed:
    """An operand as the copy engine reads it: matrices whose rows run along `inner`."""

    map: TensorMap
    inner: Axis
    batches: tuple[Axis, ...]

    def arguments(self, tile: Tile) -> tuple[str, str]:
        """Its map, and the batch that the tile's axes now say."""
        return tile.handed(self.map), "{" + ", ".join(f"(int){axis.name}" for axis in self.batches) + "}"


def boxed(access: Access, dtype: DType, first: Axis, second: Axis, outer: Sequence[Axis]) -> Boxed | None:
    """None if the copy engine cannot read it. If it can run along either axis, it takes the first."""
    batches, size = tuple(axis for axis in outer if access.stride(axis) != 0), dtype.itemsize
    start = substitute(access.offset, dict.fromkeys((first, second, *outer), 0)) * size
    for inner, rows in ((first, second), (second, first)):
        extents = tuple(axis.extent for axis in (inner, rows, *batches))
        strides: tuple[Size, ...] = tuple(access.stride(axis) * size for axis in (rows, *batches))
        if (
            access.is_contiguous(inner)
            and len(batches) <= _BATCH_AXES
            and all(is_multiple(x, 16) and vmin(x) >= 0 and vmax(x) < 2**40 for x in (start, *strides))
            and (strides[0] != 0 or rows.extent == 1)
            and max(map(vmax, extents)) < 2**30
            and not unbacked(start, *strides, *extents)
        ):
            return Boxed(TensorMap(access.slot, size, start, extents, strides), inner, batches)
    return None


def product_function(tile: Tile, columns: int, types: Sequence[DType], transposed: Sequence[bool | None]) -> str:
    """Defines `name(sums, lhs, rhs, adds)`, for 64 rows and 32 bytes of depth, and gives the name.

    An operand is a descriptor, transposed or not. With None, the lhs is four registers.
    """
    count, names, held = columns // 2, [_PTX_TYPES[dtype] for dtype in types], transposed[0] is None
    flags = [str(int(flag)) for flag in transposed if flag is not None] * (types[0].itemsize == 2)
    name = "_".join([f"product{columns}", *names, *flags, *["held"] * held])
    inputs = [*([f'"r"(lhs[{i}])' for i in range(4)] if held else ['"l"(lhs)']), '"l"(rhs)', '"r"((u32)adds)']
    *lhs, rhs, adds = (f"%{count + i}" for i in range(len(inputs)))
    operands = [f"{{{', '.join(lhs)}}}" if held else lhs[0], rhs, "adds", "1", "1", *flags]
    shape = f"m64n{columns}k{32 // types[0].itemsize}.f32.{'.'.join(names)}"
    first = "const u32 (&lhs)[4]" if held else "u64 lhs"
    lines = [
        f"INLINE void {name}(float (&d)[{count}], {first}, u64 rhs, bool adds) {{",
        f'  asm volatile("{{ .reg .pred adds; setp.ne.u32 adds, {adds}, 0; wgmma.mma_async.sync.aligned.{shape} "',
        '    "{' + ",".join(f"%{i}" for i in range(count)) + '}, "',
        '    "' + ", ".join(operands) + '; }"',
        "    : " + ",".join(f'"+f"(d[{i}])' for i in range(count)),
        f"    : {', '.join(inputs)});",
        "}",
    ]
    tile.helpers[name] = "\n".join(lines)
    return name


def write_roles(
    tile: Tile, cluster: int, fetch: Callable[[], None], multiply: Callable[[], None], *, gathers: bool = False
) -> None:
    """One thread fetches, or if it `gathers` its whole warpgroup. The other two multiply, and `group` says which."""
    registers = 72 if gathers else 40
    tile.line("const u32 group = __shfl_sync(~0u, thread / 128, 0) - 1;")
    tile.line(f"meet_cluster<{cluster}>();")
    with tile.block("if (group == ~0u)"):
        tile.line(f"become_fetcher<{registers}>();")
        with tile.block(None if gathers else "if (thread == 0)"):
            fetch()
    with tile.block("else"):
        tile.line(f"become_multiplier<{registers}>();")
        tile.line("QUICK_FUNCTIONS;")
        multiply()
    if cluster > 1:
        tile.line(f"meet_cluster<{cluster}>();  // A block must outlive the others' signals to it.")


def write_stores(tile: Tile, value: int, sums: str, row: str, column: str, block: tuple[int, int]) -> None:
    """The rest of the kernel's body, from 64 rows of sums. `row` is the upper of a thread's two."""

    def gather() -> None:
        tile.line("float product[8];")
        tile.line(f"gather_strip(product, {sums} + (2 * j + s / 2) * 16 + s % 2 * 2, thread);")
        tile.known[value] = "product[e]"

    kernel = tile.kernel
    places = {kernel.rows: f"{row} + s % 2 * 8", kernel.columns: f"{column} + 64 * j + s / 2 * 32 + thread % 4 * 8"}
    with tile.block(unrolled("j", block[1] // 64)):
        tile.store_strips(4, 8, places, block, gather)
