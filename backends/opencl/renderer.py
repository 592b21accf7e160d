"""What OpenCL adds to the C renderer: its entry points, and a CPU's matmul microkernel, on OpenCL's vector types."""

from tandem.backends.gpu.expressions import TYPE_NAMES, converted
from tandem.backends.gpu.renderer import Argument, Renderer
from tandem.compiler.ir.symbolic import coefficient
from tandem.compiler.tile import ir
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.ir import Address, MatrixInstruction, Memory, Op

_SCALAR_NAMES = {"i32": "int", "i64": "long", "u32": "uint", "u64": "ulong"}


class OpenCLRenderer(Renderer):
    def buffer_argument(self, pointer: str, name: str) -> Argument:
        return f"GLOBAL char* {name}, i64 {name}_offset", f"({pointer})({name} + {name}_offset)"

    def kernel_definition(self, name: str, schedule: Schedule, parameters: str, arguments: str) -> str:
        scratch = f"  __local ulong2 shared[{-(-self.shared_bytes // 16)}];\n" if self.shared_bytes else ""
        thread = "get_local_id(0)" if schedule.threads > 1 else "0"
        return (
            f"__kernel __attribute__((reqd_work_group_size({schedule.threads}, 1, 1)))\n"
            f"void {name}({parameters}) {{\n{scratch}"
            f"  {name}_tile(get_group_id(0), {thread}, (SHARED char*){'shared' if scratch else 0}, {arguments});\n}}\n"
        )

    def render_op(self, op: Op) -> None:
        match op:
            case ir.Dot(_, Address() as lhs, Address() as rhs, instruction=MatrixInstruction() as instruction):
                self._microkernel(op, lhs, rhs, instruction)
            case _:
                super().render_op(op)

    def _microkernel(self, op: ir.Dot, lhs: Address, rhs: Address, instruction: MatrixInstruction) -> None:
        """Sums each block of the result from zero, in registers. A block that juts out repeats the last row."""
        (m,), (n,), (k,), source = op.m, op.n, op.k, self.program.buffers[lhs.buffer]
        scalar, rows, vectors = TYPE_NAMES[op.result.dtype], self.size(m.extent), instruction.n // instruction.lanes
        vector = f"{_SCALAR_NAMES.get(scalar, scalar)}{instruction.lanes}"
        down, across = (
            f"UNROLL for (int {x} = 0; {x} < {count}; ++{x})" for x, count in (("i", instruction.m), ("j", vectors))
        )
        if not op.accumulates:
            self.declare(op.result)
        blocks = f"for (int row = 0; row < {rows}; row += {instruction.m})"
        with self.scope(f"for (int column = 0; column < {n.capacity}; column += {instruction.n}) {blocks}"):
            self.line(f"{vector} block[{instruction.m}][{vectors}];")
            self.line(f"{down} {across} block[i][j] = 0;")
            space = "" if source.memory is Memory.PRIVATE else f"{source.memory.name} "
            self.line(f"{space}const {TYPE_NAMES[source.dtype]}* runs[{instruction.m}];")
            first = self.offset(lhs, {m.name: f"min_i32(row + i, {rows} - 1)", k.name: "0"})
            self.line(f"{down} runs[i] = {lhs.buffer} + {first};")
            with self.scope(f"for (i64 k = 0; k < {self.size(k.extent)}; ++k) {down}"):
                element = f"runs[i][k * {self.size(coefficient(self.flat(lhs), k))}]"
                self.line(f"const {scalar} a = {converted(element, source.dtype, op.result.dtype)};")
                panel = f"({vector}*)({rhs.buffer} + {self.offset(rhs, {n.name: 'column', k.name: 'k'})})"
                self.line(f"{across} block[i][j] += a * ({panel})[j];")
            kept = f"(({vector}*)&{self.element(op.result, {m.name: 'row + i', n.name: 'column'})})[j]"
            self.line(f"{down} if (row + i < {rows}) {across} {kept} {'+=' if op.accumulates else '='} block[i][j];")
