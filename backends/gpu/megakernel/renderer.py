"""Renders a megakernel's schedule as C: a function for each distinct stage, and a loop over the basic blocks.

A stage is a tile program, which the tile renderer writes. All the kernel's state is in memory, apart from the number of
its next basic block. So it can pause between any two, and be launched again there.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tandem.backends.gpu.dialect import Dialect
from tandem.backends.gpu.expressions import label, sized
from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer, Stage
from tandem.backends.gpu.megakernel.memory import ALIGNMENT, SharedAllocation
from tandem.backends.gpu.megakernel.order import Phase
from tandem.backends.gpu.megakernel.partition import PART, Work, WorkPartition
from tandem.backends.gpu.megakernel.prefetch import l2_prefetches
from tandem.backends.gpu.megakernel.ring_buffers import channel_of, item_offsets, make_rings
from tandem.backends.gpu.megakernel.scheduler import MegakernelSchedule
from tandem.backends.gpu.renderer import size_names
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Signature
from tandem.compiler.ir.steps import BufferSlice, Fail, KernelCall, MemorySpace
from tandem.compiler.ir.symbolic import Size, Symbol, round_up, vmax
from tandem.compiler.ir.unbacked import upper_bound
from tandem.compiler.tile.ir import argument

_Key: TypeAlias = tuple[Work, WorkPartition, frozenset[int]]

_SLICE = 1 << 25
"""The estimated cycles after which a loop checks whether the host wants it to stop."""


@dataclass(frozen=True)
class _Function:
    name: str
    kernel: Kernel
    parameters: dict[str, str]
    workers: int
    """The groups of threads in a block, each of which takes whole tiles."""
    busy: int
    """The number of workers that ever have a tile."""
    scratch: int
    source: str


@dataclass(frozen=True)
class Timer:
    call: KernelCall | None
    """The stage that is timed, or None for a barrier."""
    blocks: range
    warps: int
    """The warps of its first block, which count its runs."""
    phase: int
    """Stages that run side by side have the same phase."""


class MegakernelRenderer:
    name = "megakernel"

    def __init__(self, schedule: MegakernelSchedule, signature: Signature, dialect: Dialect, *, timed: bool) -> None:
        """If `timed`, each stage and each barrier between blocks is clocked."""
        self._schedule, self._signature, self._dialect, self._timed = schedule, signature, dialect, timed
        self._placement, self._memory = schedule.placement, schedule.memory
        self.machine, self._basic_blocks = schedule.placement.costs.machine, list(schedule.cfg)
        self._dims: dict[Symbol, str] = {dim: f"n{i}" for i, dim in enumerate(signature.dims)}
        uses = Counter(self._key(stage) for stage in schedule.cfg.stages if stage.work)
        names = {self._key(x): x.step.layers for x in schedule.cfg.stages[::-1] if isinstance(x.step, KernelCall)}
        self._functions = {
            key: self._function(f"s{i}{label(names[key])}", key, reused=count > 1)
            for i, (key, count) in enumerate(uses.items())
        }
        self._scratch = int(round_up(max((x.scratch for x in self._functions.values()), default=0), 128))
        self.shared_bytes = self._scratch + self._memory.shared_bytes
        self._offsets, packing = self._memory.arena
        self.transfers = [
            replace(x.transfer, places=tuple(map(self._place, x.transferred))) for x in self._basic_blocks if x.transfer
        ]
        self.rings = make_rings(self.transfers) if self.machine.host_can_reach else ()
        self.scope, self.loops = schedule.scope, bool(schedule.cfg.loops)
        self.may_fault = any(not x.work or x.work.kernel.indirect_indices for x in schedule.cfg.stages)
        self._resumes = bool(self.transfers) or (
            self.loops and (self.machine.watchdog or not self.machine.host_can_reach)
        )
        self._saved_at, self.peaks = packing.size, packing.peaks
        saved = round_up(self.shared_bytes, ALIGNMENT) * schedule.scope.blocks if self._resumes else 0
        self.arena_bytes = packing.size + saved
        self.messages: dict[str, int] = {}
        self.timers: list[Timer] = []
        self._phases = 0
        self._lines = list(self._kernel())

    def text(self, prelude: str) -> str:
        scope, machine = self._schedule.scope, self.machine
        settings = {"THREADS": machine.threads, "WARP": machine.warp, "BLOCKS": scope.blocks}
        settings["WATCHDOG"] = int(machine.watchdog)
        defines = [f"#define {key} {value}" for key, value in settings.items()]
        functions = [function.source for function in self._functions.values()]
        return "\n".join([*defines, f"#define SCOPE_{scope.name.upper()}\n", prelude, *functions, *self._lines, ""])

    def _key(self, stage: Stage) -> _Key:
        assert stage.work
        slots = range(len(stage.work.kernel.slots))
        return (
            stage.work,
            self._placement.assignments[stage].partition,
            self._memory.shared_slots(stage).intersection(slots),
        )

    def _function(self, name: str, key: _Key, *, reused: bool) -> _Function:
        work, partition, in_shared = key
        kernel, round_robin_blocks = work.narrowed(partition), partition.blocks if partition.axis is None else 1
        schedule = self._dialect.stage_schedule(kernel, round_robin_blocks, in_shared)
        tile = self._dialect.renderer(kernel, self._dialect.tile_program(kernel, schedule, in_shared)).function(name)
        workers, tiles = self.machine.threads // schedule.threads, schedule.tiles(kernel)
        scratch, most = tile.shared_bytes, vmax(upper_bound(tiles))
        # A buffer in shared memory is passed as its offset. A pointer costs each call a special-register read.
        offsets = {argument(slot) for slot in in_shared}
        parameters = ", ".join(f"{'i32' if x in offsets else kind} {x}" for x, kind in tile.parameters.items())
        arguments = (_cast(kind, f"shared + {x}") if x in offsets else x for x, kind in tile.parameters.items())
        call = f"{name}_tile(tile, THREAD % {schedule.threads}, shared, {', '.join(arguments)});"
        count = sized(tiles, size_names(kernel), tile.index_type)
        once = isinstance(tiles, int) and 0 < tiles <= workers and round_robin_blocks == 1
        opening = (
            f"ONE_TILE({tiles})" if once else f"EACH_TILE({tile.index_type}, {count}, {workers * round_robin_blocks})"
        )
        body = [call, "BARRIER();"] if scratch else [call]
        lines = [
            f"// {schedule}\n{tile.source}",
            f"{'STAGE' if reused else 'LONE_STAGE'} void {name}(u32 worker, SHARED char* shared,\n    {parameters}) {{",
            *_indented(_braced(opening, body)),
            "}\n",
        ]
        return _Function(
            name,
            kernel,
            tile.parameters,
            workers,
            workers if round_robin_blocks > 1 else min(most, workers),
            scratch,
            "\n".join(lines),
        )

    def _kernel(self) -> Iterator[str]:
        signature, shared_allocations = self._signature, self._memory.shared_allocations
        parameters = ["GLOBAL char* weights", "GLOBAL char* arena", "GLOBAL i64* state"]
        parameters += [f"GLOBAL char* input{i}" for i in range(len(signature.inputs))]
        parameters += [f"GLOBAL char* output{i}" for i in range(len(signature.outputs))]
        if self.machine.host_can_reach:
            parameters.append("char* rings")
        parameters += [f"i64 {x}" for x in ("start", *self._dims.values())]
        yield f"MEGAKERNEL {self.name}({', '.join(parameters)}) {{"
        saved = f"arena + {self._size(self._saved_at)} + block * {round_up(self.shared_bytes, ALIGNMENT)}"
        resumes = self._resumes and self.shared_bytes > 0
        body = [
            f"BEGIN({max(self.shared_bytes, 16)});",
            "int basic_block = start, transfer = -1;",
            "bool failed = false;",
        ]
        body += _when(
            "basic_block == 0",
            [self._move(x, allocation) for x, allocation in shared_allocations.items() if x.is_given],
        )
        if resumes:
            body += _when("basic_block > 0", [f"COPY(shared, {saved}, {self.shared_bytes});"])
        body += ["END_PHASE();", *self._loop()]
        outputs = [
            self._move(x, allocation)
            for x, allocation in shared_allocations.items()
            if x.place.space is MemorySpace.OUTPUT
        ]
        body += _when("basic_block < 0", outputs)
        if resumes:
            body += _when("basic_block > 0", [f"COPY({saved}, shared, {self.shared_bytes});"])
        body += _when("block == 0 && THREAD == 0", ["state[3] = basic_block;", "state[4] = transfer;"])
        yield from (*_indented(body), "}")

    def _loop(self) -> list[str]:
        if len(self._basic_blocks) == 1:
            return [*self._basic_block(self._basic_blocks[0]), "END_PHASE();"]
        cases = [
            line
            for x in self._basic_blocks
            for line in (f"case {x.number}:", *_indented([*self._basic_block(x), "break;"]))
        ]
        body = [
            *_braced("switch (basic_block)", cases),
            "END_PHASE();",
            "if (basic_block < 0 || transfer >= 0 || failed) break;",
        ]
        body += _when(f"spent >= {_SLICE}", ["spent = 0;", "if (SHOULD_PAUSE()) break;"])
        return _braced("for (int spent = 0;;)", body)

    def _basic_block(self, basic_block: BasicBlock) -> Iterator[str]:
        epochs, prefetches = self._schedule.order[basic_block], l2_prefetches(self._schedule, basic_block)
        for number, epoch in enumerate(epochs):
            if number:
                early = [
                    f"PREFETCH({self._global_address(x)}, {self._size(upper_bound(nbytes))});"
                    for x, nbytes in prefetches[number]
                ]
                self._phases += 1
                yield from self._clocked(None, ["ARRIVE();", *early, "AWAIT();"])
            for i, phase in enumerate(epoch):
                if i > 0:
                    yield "END_PHASE();"
                yield from self._phase(phase)
        if epochs[-1] and (basic_block.condition or basic_block.transfer):
            yield "END_PHASE();"
        if basic_block.transfer:
            yield from self._transfer(basic_block)
        if basic_block.loops:
            cycles = sum(
                self._schedule.cycles_of(x)
                for x in self._basic_blocks[basic_block.targets[0].number : basic_block.number + 1]
            )
            if cycles > 0:
                yield f"spent += {min(round(cycles), _SLICE)};"
        yield f"basic_block = {self._successor(basic_block)};"

    def _successor(self, basic_block: BasicBlock) -> str:
        *others, last = [str(target.number) for target in basic_block.targets] or ["-1"]
        condition = basic_block.condition and self._scalar(basic_block.condition)
        tests = [f"{condition} > 0"] if basic_block.loops else [f"{condition} == {i}" for i in range(len(others))]
        return "".join(f"{test} ? {target} : " for test, target in zip(tests, others, strict=True)) + last

    def _phase(self, phase: Phase) -> Iterator[str]:
        """Yields the calls of a phase's stages.

        Each stage starts at the warp after those that the one before it keeps busy.
        """
        free: dict[int, int] = defaultdict(int)
        self._phases += 1
        for stage in phase:
            if isinstance(stage.step, Fail):
                number = self.messages.setdefault(stage.step.message, len(self.messages))
                yield f"if ({self._scalar(stage.buffers[0])}) failed = fail(state, {number});"
                continue
            assignment, function = self._placement.assignments[stage], self._functions[self._key(stage)]
            blocks, start = self._placement.blocks(assignment), free[assignment.first]
            worker = "0" if function.workers == 1 else f"WORKER({start})"
            if function.workers > 1:
                free[assignment.first] = (start + function.busy) % (self.machine.threads // self.machine.warp)
            conditions = self._among(blocks)
            if function.busy < function.workers:
                conditions.append(f"{worker} < {function.busy}")
            if assignment.partition.axis is None and assignment.partition.blocks > 1:
                worker = f"{_part(blocks)} + {worker} * {assignment.partition.blocks}"
            call = f"{function.name}({worker}, shared, {', '.join(self._arguments(stage, function, blocks))});"
            (call,) = self._clocked(stage, [call])
            if function.busy > 0:
                yield f"if ({' && '.join(conditions)}) {call}" if conditions else call

    def _arguments(self, stage: Stage, function: _Function, blocks: range) -> Iterator[str]:
        names, kernel = self._names(stage), function.kernel
        for slot, buffer in enumerate(stage.buffers[: len(kernel.slots)]):
            if allocation := self._memory.shared_allocations.get(buffer):
                yield self._shared_offset(allocation)
            else:
                yield _cast(function.parameters[argument(slot)], self._global_address(buffer))
        yield from (names[size] for size in kernel.unbacked)
        if kernel.indirect_indices:
            yield "state"
        yield from (_part(blocks) if dim.name == PART else names[dim] for dim in kernel.dims)

    def _names(self, stage: Stage) -> dict[Symbol, str]:
        assert stage.work
        kernel = stage.work.kernel
        return self._dims | dict(
            zip(kernel.unbacked, map(self._scalar, stage.buffers[len(kernel.slots) :]), strict=True)
        )

    def _clocked(self, stage: Stage | None, statements: list[str]) -> list[str]:
        if not self._timed:
            return statements
        counts, blocks, warps = ["0", "0"], range(self.scope.blocks), self.machine.threads // self.machine.warp
        call = stage.step if stage and isinstance(stage.step, KernelCall) else None
        if stage and call:
            function = self._functions[self._key(stage)]
            blocks = self._placement.blocks(self._placement.assignments[stage])
            counts = [sized(size, self._names(stage), "i64") for size in call.kernel.bytes_and_operations]
            warps = max(warps * function.busy // function.workers, 1)
        self.timers.append(Timer(call, blocks, warps, self._phases))
        arguments = [len(self.timers) - 1, blocks.start, *(f"(i64)1 * {x}" for x in counts), " ".join(statements)]
        return [f"CLOCKED({', '.join(map(str, arguments))})"]

    def _transfer(self, basic_block: BasicBlock) -> Iterator[str]:
        transfer, number = basic_block.transfer, sum(bool(x.transfer) for x in self._basic_blocks[: basic_block.number])
        assert transfer
        if not (ring := next((ring for ring in self.rings if ring.channel == channel_of(transfer)), None)):
            yield f"transfer = {number};"
            return
        moves, address = [], f"rings + {self._size(ring.offset)}"
        for buffer, offset in zip(basic_block.transferred, item_offsets(transfer), strict=False):
            on_device, in_ring = self._global_address(buffer), f"slot + {self._size(offset)}"
            target, source = (on_device, in_ring) if transfer.feeds else (in_ring, on_device)
            moves.append(f"move({target}, {source}, {self._size(buffer.place.nbytes)});")
        slot = f"block == 0 && !failed ? await_slot({address}, {ring.slots}, {self._size(ring.slot_bytes)}, state) : 0"
        body = [f"char* const slot = {slot};", *_when("slot", [*moves, f"pass_slot({address}, slot, {number});"])]
        yield from _braced("", [*body, f"if (AS_BLOCK_ZERO(!slot)) transfer = {number};"])

    def _move(self, buffer: Buffer, allocation: SharedAllocation) -> str:
        """Returns a copy between a buffer's place in shared memory and the host's buffer."""
        in_shared, in_global = f"shared + {self._scratch + allocation.offset}", self._global_address(buffer)
        nbytes, blocks = self._size(buffer.place.nbytes), allocation.blocks
        if allocation.slab is not None:
            before = f"{_part(blocks)} * (i64){self._size(allocation.slab)}"
            in_global = f"{in_global} + {before}"
            nbytes = f"min_i64({nbytes} - {before}, {self._size(allocation.slab)})"
        elif not buffer.is_given:
            blocks = blocks[:1]
        target, source = (in_shared, in_global) if buffer.is_given else (in_global, in_shared)
        call = f"COPY({target}, {source}, {nbytes});"
        return "".join(f"if ({condition}) " for condition in self._among(blocks)) + call

    def _among(self, blocks: range) -> list[str]:
        if len(blocks) == self._schedule.scope.blocks:
            return []
        return [f"block == {blocks.start}" if len(blocks) == 1 else f"{_part(blocks)} < {len(blocks)}"]

    def _shared_offset(self, allocation: SharedAllocation) -> str:
        """Returns where the whole buffer would start, of which a block may hold only its own slab."""
        start, slab = self._scratch + allocation.offset, allocation.slab
        return str(start) if slab is None else f"{start} - (i32){_part(allocation.blocks)} * {self._size(slab)}"

    def _place(self, buffer: Buffer) -> BufferSlice:
        return replace(buffer.place, offset=self._offsets.get(buffer, buffer.place.offset))

    def _global_address(self, buffer: Buffer) -> str:
        place = self._place(buffer)
        if place.space in (MemorySpace.INPUT, MemorySpace.OUTPUT):
            return f"{place.space.name.lower()}{place.index}"
        return f"{place.space.name.lower()} + {self._size(place.offset)}"

    def _scalar(self, buffer: Buffer) -> str:
        if allocation := self._memory.shared_allocations.get(buffer):
            return f"(*(SHARED i32*)(shared + {self._shared_offset(allocation)}))"
        return f"(*(GLOBAL i32*)({self._global_address(buffer)}))"

    def _size(self, size: Size) -> str:
        return sized(size, self._dims, "i64")


def _cast(parameter_type: str, address: str) -> str:
    return f"({parameter_type.removesuffix(' RESTRICT')})({address})"


def _part(blocks: range) -> str:
    return f"(block - {blocks.start})" if blocks.start else "block"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _braced(opening: str, lines: Sequence[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *_indented(lines), "}"]


def _when(condition: str, lines: Sequence[str]) -> list[str]:
    return _braced(f"if ({condition})", lines) if lines else []
