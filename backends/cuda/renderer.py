"""What CUDA adds to the C renderer: warp shuffles, asynchronous copies, tensor cores and warp specialisation."""

from collections.abc import Sequence

from tandem.backends.cuda import warp_specialization as hopper
from tandem.backends.cuda.matrix_instructions import ACCUMULATOR_NAMES, OPERAND_NAMES
from tandem.backends.gpu.expressions import TYPE_NAMES, applied, literal
from tandem.backends.gpu.renderer import LOOPED, Argument, Indices, Renderer, zeros
from tandem.backends.gpu.tensor_maps import BOX_BYTES, BOX_ROWS
from tandem.compiler.ir import dtypes
from tandem.compiler.ir.elementwise import Fn, identity
from tandem.compiler.ir.symbolic import Quotient, symbols, terms
from tandem.compiler.tile import ir
from tandem.compiler.tile.builder import Schedule
from tandem.compiler.tile.dots import WARPGROUP
from tandem.compiler.tile.ir import (
    Address,
    Layout,
    MatrixInstruction,
    Op,
    Tile,
    capacity,
    dimensions_of,
    in_registers,
    split,
    without,
)

_SWIZZLE_ALIGNMENT = 1024
"""The bytes after which TMA's swizzle repeats."""
_TMA_REGISTERS, _COPYING_REGISTERS = 40, 72
"""What a producer's thread keeps if it only issues TMA copies, and if it moves data itself."""


class CudaRenderer(Renderer):
    _cluster = 1

    @property
    def _is_specialized(self) -> bool:
        return hopper.MBARRIERS in self.program.buffers

    @property
    def shared_bytes(self) -> int:
        return self.program.shared_bytes + (_SWIZZLE_ALIGNMENT if self._is_specialized else 0)

    def tensor_arguments(self, pointers: Sequence[str], calls: int) -> list[Argument]:
        """Puts the TMA descriptors first. A horizontally fused launch has a table of pointers, a row for each call."""
        maps = [(f"const __grid_constant__ TensorMap {name}", name) for name in self.maps.values()]
        if calls == 1:
            return maps + super().tensor_arguments(pointers, calls)
        own = ", ".join(f"({pointer})all.buffers[blockIdx.y][{slot}]" for slot, pointer in enumerate(pointers))
        return [*maps, (f"const __grid_constant__ Calls<{calls}, {len(pointers)}> all", own)]

    def buffer_argument(self, pointer: str, name: str) -> Argument:
        # The pointer is not restricted, or a load through the read-only cache could precede the last kernel's end.
        return f"{pointer} {name}", name

    def kernel_definition(self, name: str, schedule: Schedule, parameters: str, arguments: str) -> str:
        bounds = f"__launch_bounds__({schedule.threads}, {getattr(schedule, 'resident', 0)})"
        cluster = f" __cluster_dims__({size})" if (size := getattr(schedule, "cluster", 1)) > 1 else ""
        wait = "" if self._is_specialized else "  wait_for_previous_kernel();\n"
        return (
            f'extern "C" __global__ void {bounds}{cluster}\n'
            f"{name}({parameters}) {{\n"
            "  extern __shared__ __align__(128) char shared[];\n"
            f"{wait}  {name}_tile(blockIdx.x, threadIdx.x, shared, {arguments});\n}}\n"
        )

    def prologue(self) -> None:
        if self._is_specialized:
            self.line(f"shared += -shared_address(shared) % {_SWIZZLE_ALIGNMENT};")
        if self.program.approximate:
            self.line("APPROXIMATE_FUNCTIONS;")
        if self.program.approximate_division:
            self.line("APPROXIMATE_DIVISION;")
        super().prologue()

    def thread_digit(self, x: ir.Dimension) -> str:
        """The compiler knows that a warp has one `consumer`, and keeps what follows from it in uniform registers."""
        return ir.CONSUMER if self._is_specialized and x.stride == WARPGROUP else super().thread_digit(x)

    def offset(self, address: Address, at: Indices = LOOPED) -> str:
        buffer = self.program.buffers[address.buffer]
        if not buffer.swizzled:
            return super().offset(address, at)
        (rows, columns), size = buffer.shape, buffer.dtype.itemsize
        index = ", ".join(self.size(x, at) for x in address.index)
        return f"(swizzled<{rows}, {min(columns, BOX_BYTES // size)}, {16 // size}>({index}))"

    def _shared_address(self, address: Address, at: Indices) -> str:
        size = self.program.buffers[address.buffer].dtype.itemsize
        return f"shared_address({address.buffer}) + {size} * {self.offset(address, at)}"

    def statement(self, op: Op) -> str:
        if not isinstance(op, ir.Prefetch):
            return super().statement(op)
        call = f"prefetch_l{op.level}({op.address.buffer} + {self.offset(op.address)});"
        return f"if ({self.condition(op.mask)}) {call}" if op.mask else call

    def render_op(self, op: Op) -> None:
        match op:
            case ir.Scan() if op.along.stride:
                self._scan_lanes(op)
            case ir.Shuffle():
                self._shuffle(op)
            case ir.ReduceScatter():
                self._reduce_scatter(op)
            case ir.AsyncCopy():
                self._async_copy(op)
            case ir.CommitCopies():
                self.line("commit_copies();")
            case ir.WaitCopies(pending):
                self.line(f"wait_copies<{pending}>();")
            case ir.Dot(instruction=MatrixInstruction() as instruction):
                if not op.accumulates:
                    self.declare(op.result)
                with self.scope():
                    (self._wgmma if instruction.kind == "wgmma" else self._mma)(op, instruction)
            case hopper.Specialize():
                self._specialize(op)
            case hopper.TmaCopy():
                self._tma_copy(op)
            case hopper.RingOp(ring, action, operands):
                self.line(f"{ring}.{action.name.lower()}({', '.join(map(self.size, operands))});")
            case hopper.CurrentStage(result, ring):
                self.line(f"const u32 {result.name} = {ring}.stage;")
            case hopper.FenceRegisters(tiles):
                self.line(" ".join(f"fence_registers({tile.name});" for tile in tiles))
            case hopper.WaitWgmma(pending):
                self.line(f"wgmma_wait<{pending}>();")
            case hopper.PingPong(waits):
                self.line(f"{'await' if waits else 'pass'}_turn({ir.CONSUMER});")
            case _:
                super().render_op(op)

    # Shuffles.

    def reduce(self, op: ir.Reduce) -> None:
        super().reduce(op)
        lanes = without(op.over, in_registers(op.over))
        if gaps := sorted((x.stride << i for x in lanes for i in range(x.max.bit_length())), reverse=True):
            with self.each(op.result.dimensions):
                for gap in gaps:
                    self.combine(op.fn, op.result, f"__shfl_xor_sync(~0u, {self.element(op.result)}, {gap})")

    def _scan_lanes(self, op: ir.Scan) -> None:
        """Shifts by one lane, and then takes the steps of Hillis and Steele."""
        lane, dtype = self.size(op.along), op.result.dtype
        self.declare(op.result)
        with self.scope(), self.each(op.result.dimensions):
            result = self.element(op.result)
            self.line(
                f"{TYPE_NAMES[dtype]} below = __shfl_up_sync(~0u, {self.element(op.operand)}, {op.along.stride});"
            )
            self.line(f"{result} = {lane} ? below : {literal(identity(op.fn, dtype))};")
            for gap in (1 << i for i in range(op.along.max.bit_length())):
                self.line(f"below = __shfl_up_sync(~0u, {result}, {gap * op.along.stride});")
                self.line(f"if ({lane} >= {gap}) {result} = {applied(op.fn, dtype, ['below', result])};")

    def _shuffle(self, op: ir.Shuffle) -> None:
        (lane, register), (new, _) = op.old, op.new
        self.declare(op.result)
        with self.each(without(op.result.dimensions, (new,))):
            results = ", ".join(self.element(op.result, {new.name: i}) for i in "01")
            operands = ", ".join(self.element(op.operand, {register.name: i}) for i in "01")
            self.line(f"transpose_pair({results}, {operands}, {lane.stride}, thread);")

    def _reduce_scatter(self, op: ir.ReduceScatter) -> None:
        self.declare(op.result)
        with self.each(op.result.dimensions):
            low, high = (self.element(op.operand, {x.name: i for x in op.moved}) for i in "01")
            upper = f"thread & {op.lane.stride}"
            kept, sent = (f"({upper} ? {high} : {low})", f"{upper} ? {low} : {high}") if op.moved else (low, low)
            total = applied(Fn.ADD, op.result.dtype, [kept, f"__shfl_xor_sync(~0u, {sent}, {op.lane.stride})"])
            self.line(f"{self.element(op.result)} = {total};")

    # Copies.

    def _async_copy(self, op: ir.AsyncCopy) -> None:
        """The windows of an im2col operand overlap, so only such a copy passes through L1."""
        first, size = zeros(op.vector.layout), self.program.buffers[op.source.buffer].dtype.itemsize
        overlaps = any(isinstance(x, Quotient) for monomial, _ in terms(op.source.index[0]) for x in monomial)
        with self.each(without(dimensions_of(tuple(op.parts)), op.vector.layout)):
            count = self.count(op.mask, op.vector, first)
            count = f"max_i32({count}, 0)" if op.vector.partial else count
            ends = f"{self._shared_address(op.address, first)}, {op.source.buffer} + {self.offset(op.source, first)}"
            self.line(f"copy_async<{str(overlaps).lower()}>({ends}, {size} * ({count}));")

    def _tma_copy(self, op: hopper.TmaCopy) -> None:
        buffer, name = self.program.buffers[op.buffer], self.maps[op.map]
        (rows, columns), width = buffer.shape, BOX_BYTES // buffer.dtype.itemsize
        shape = f"{rows // BOX_ROWS}, {columns // width}, {width}, {self._cluster if op.multicast else 1}"
        coordinates = ", ".join(f"(int){self.size(x)}" for x in op.coordinates)
        self.line(f"tma_copy<{shape}>(shared_address({op.buffer}), {name}, {op.ring}.full(), {{{coordinates}}}, tile);")

    def _specialize(self, op: hopper.Specialize) -> None:
        """Fetches the descriptors and sets the mbarriers up while the previous kernel may still be running."""
        self._cluster, start = op.cluster, 0
        for copy in (x for x in ir.walk(op.producer) if isinstance(x, hopper.TmaCopy)):
            self.line(
                f"if (thread == 0) prefetch_tensor_map({self.maps.setdefault(copy.map, f'map{len(self.maps)}')});"
            )
        for ring in op.rings:
            arguments = f"shared_address({hopper.MBARRIERS} + {start}), {ring.arrivals}, {op.consumers}, thread"
            self.line(f"StageRing<{ring.stages}, {op.cluster}> {ring.name}({arguments});")
            start += 2 * ring.stages
        registers = _TMA_REGISTERS if op.only_tma else _COPYING_REGISTERS
        self.line(f"const int {ir.CONSUMER} = __shfl_sync(~0u, thread / {WARPGROUP}, 0) - 1;")
        self.line(f"sync_cluster<{op.cluster}>();")
        self.line("wait_for_previous_kernel();")
        with self.scope(f"if ({ir.CONSUMER} < 0)"):
            self.line(f"become_producer<{registers}>();")
            with self.scope("if (thread == 0)" if op.only_tma else ""), self.thread_scope():
                self.render(op.producer)
            if not op.only_tma:
                self.line("wait_all_copies();")
        with self.scope("else"):
            self.line(f"become_consumer<{registers}>();")
            own = f"threadIdx.x % {WARPGROUP}"
            self.line(f"thread = {f'{own} + {ir.CONSUMER} * {WARPGROUP}' if op.consumers > 1 else own};")
            with self.thread_scope():
                self.render(op.consumer)
        if op.cluster > 1:
            self.line(f"sync_cluster<{op.cluster}>();  // A block must outlive the others' signals to it.")

    # Tensor cores.

    def _mma(self, op: ir.Dot, instruction: MatrixInstruction) -> None:
        """Renders a dot as `mma.sync` instructions.

        `ldmatrix` brings 16 rows or 16 columns at a time, which is one instruction's lhs or two's rhs.
        """
        (m, more_m), (n, more_n), (k, more_k) = split(op.m, 16), split(op.n, 16), split(op.k, instruction.k)
        more_m, more_n = in_registers(more_m), in_registers(more_n)
        a, b = Tile("a", dtypes.uint32, more_m), Tile("b", dtypes.uint32, more_n)
        if not op.accumulates:
            with self.each(op.result.dimensions):
                self.line(f"{self.element(op.result)} = 0;")
        with self.each(more_k[::-1]):
            for tile in (a, b):
                self.line(_fragments(tile))
            with self.each(more_m):
                if isinstance(op.lhs, Tile):
                    self._pack(self.element(a), op.lhs, m, k, instruction)
                else:
                    self._load_matrix(self.element(a), op.lhs, m, k, wide_first=True)
            with self.each(more_n):
                assert isinstance(op.rhs, Address)
                self._load_matrix(self.element(b), op.rhs, n, k, wide_first=False)
            with self.each((*more_m, *more_n, n[-1])):
                sums = (self.element(op.result, {in_registers(m)[0].name: i, n[0].name: j}) for i in "01" for j in "01")
                fragments = f"{self.element(a)}, {self.element(b)} + 2 * {self.size(n[-1])}"
                self.line(f"{self._mma_function(instruction)}({', '.join(sums)}, {fragments});")

    def _load_matrix(self, target: str, address: Address, wide: Layout, k: Layout, *, wide_first: bool) -> None:
        """Renders one `ldmatrix`.

        Each lane gives the address of one row of one of four matrices of 8 rows by 16 bytes.
        """
        k_major, row = k[0] in symbols(address.index[-1]), "(u32)thread % 8"
        across, deep = ("(u32)thread / 8 % 2", "(u32)thread / 16 % 2")[:: 1 if wide_first else -1]
        across, deep = f"{across} * 8", f"{deep} * {capacity(k) // 2}"
        across, deep = (f"{across} + {row}", deep) if k_major else (across, f"{deep} + {row}")
        at = {**zeros((*wide, *k)), wide[0].name: f"({across})", k[0].name: f"({deep})"}
        self.line(f"load_matrices<{str(not k_major).lower()}>({target}, {self._shared_address(address, at)});")

    def _pack(self, target: str, tile: Tile, m: Layout, k: Layout, instruction: MatrixInstruction) -> None:
        """Rounds 16 × 16 accumulators to a fragment of the lhs, which has the same layout."""
        for word in range(4):
            at = {in_registers(m)[0].name: str(word % 2), k[-1].name: str(word // 2)}
            pair = ", ".join(self.element(tile, {**at, k[0].name: i}) for i in "01")
            self.line(f"{target}[{word}] = pack_{TYPE_NAMES[instruction.operands]}({pair});")

    def _mma_function(self, instruction: MatrixInstruction) -> str:
        operands, sums = OPERAND_NAMES[instruction.operands], ACCUMULATOR_NAMES[instruction.accumulator]
        name, kind, constraint = f"mma_{operands}", TYPE_NAMES[instruction.accumulator], _constraint(instruction)
        shape = f"m{instruction.m}n{instruction.n}k{instruction.k}.row.col.{sums}.{operands}.{operands}.{sums}"
        self.helpers[name] = (
            f"INLINE void {name}({kind}& d0, {kind}& d1, {kind}& d2, {kind}& d3, const u32* a, const u32* b) {{\n"
            f'  asm volatile("mma.sync.aligned.{shape} "\n'
            '    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"\n'
            f"    : {', '.join(f'{constraint}(d{i})' for i in range(4))}\n"
            '    : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));\n}'
        )
        return name

    def _wgmma(self, op: ir.Dot, instruction: MatrixInstruction) -> None:
        """One instruction takes 64 rows and all the columns. A thread's accumulators are two rows of them."""
        (m, more_m), (k, more_k) = split(op.m, instruction.m), split(op.k, instruction.k)
        packed = Tile("a", dtypes.uint32, in_registers((*more_k[::-1], *more_m)))
        if isinstance(op.lhs, Tile):
            self.line(_fragments(packed))
            with self.each(packed.dimensions):
                self._pack(self.element(packed), op.lhs, m, k, instruction)
            self.line("fence_registers(a);")
        assert isinstance(op.rhs, Address)
        self.line("wgmma_fence();")
        with self.each((*more_k[::-1], *more_m)):
            lhs = self.element(packed) if isinstance(op.lhs, Tile) else self._descriptor(op.lhs, (*m, *k), k)
            rows = ", ".join(f"&{self.element(op.result, {**zeros(op.n), in_registers(m)[0].name: i})}" for i in "01")
            adds = "true" if op.accumulates else f"{self.size(ir.coordinate(more_k))} > 0"
            rhs = self._descriptor(op.rhs, (*op.n, *k), k)
            self.line(f"{self._wgmma_function(op, instruction)}({rows}, {lhs}, {rhs}, {adds});")
        self.line("wgmma_commit();")

    def _descriptor(self, address: Address, fragment: Layout, k: Layout) -> str:
        buffer = self.program.buffers[address.buffer]
        leading = 16 if k[0] in symbols(address.index[-1]) else buffer.shape[0] * BOX_BYTES
        offset = f"{buffer.dtype.itemsize} * {self.offset(address, zeros(fragment))}"
        return f"matrix_descriptor<{leading}>(shared_address({address.buffer}), {offset})"

    def _wgmma_function(self, op: ir.Dot, instruction: MatrixInstruction) -> str:
        operands, columns, held = OPERAND_NAMES[instruction.operands], capacity(op.n), isinstance(op.lhs, Tile)
        flags = ["1", "1"] if instruction.operands in dtypes.FLOATS else []  # The signs of the operands.
        if instruction.operands.itemsize == 2:
            sides = (x for x in (op.lhs, op.rhs) if isinstance(x, Address))
            flags += ["0" if op.k[0] in symbols(x.index[-1]) else "1" for x in sides]  # Whether each is transposed.
        name, count = "_".join([f"wgmma_n{columns}", operands, *flags[2:]]), columns // 2
        sums = [
            f"{_constraint(instruction)}({row}[{2 * g + e}])"
            for g in range(columns // 8)
            for row in ("upper", "lower")
            for e in (0, 1)
        ]
        inputs = [*([f'"r"(lhs[{i}])' for i in range(4)] if held else ['"l"(lhs)']), '"l"(rhs)', '"r"((u32)adds)']
        *lhs, rhs, adds = (f"%{count + i}" for i in range(len(inputs)))
        shape = f"m64n{columns}k{instruction.k}.{ACCUMULATOR_NAMES[instruction.accumulator]}.{operands}.{operands}"
        kind, first = TYPE_NAMES[instruction.accumulator], "const u32 (&lhs)[4]" if held else "u64 lhs"
        lines = [
            f"INLINE void {name}({kind}* upper, {kind}* lower, {first}, u64 rhs, bool adds) {{",
            f'  asm volatile("{{ .reg .pred adds; setp.ne.u32 adds, {adds}, 0; wgmma.mma_async.sync.aligned.{shape} "',
            '    "{' + ",".join(f"%{i}" for i in range(count)) + '}, "',
            '    "' + ", ".join([f"{{{', '.join(lhs)}}}" if held else lhs[0], rhs, "adds", *flags]) + '; }"',
            f"    : {','.join(sums)}",
            f"    : {', '.join(inputs)});",
            "}",
        ]
        self.helpers[name] = "\n".join(lines)
        return name


def _fragments(tile: Tile) -> str:
    """Declares four registers for each element of a tile."""
    return f"u32 {tile.name}[{capacity(tile.dimensions)}][4];" if tile.dimensions else f"u32 {tile.name}[4];"


def _constraint(instruction: MatrixInstruction) -> str:
    return '"+f"' if instruction.accumulator == dtypes.float32 else '"+r"'
