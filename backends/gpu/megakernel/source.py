"""Writes a timetable as one kernel: a function for each distinct stage, and a loop that goes from segment to segment.

All of the kernel's state is in memory but for the number of its next segment. So it can pause between any two, and be
started again there.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from tandem.backends.gpu.dialect import Dialect
from tandem.backends.gpu.expressions import label, sized
from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer, Stage
from tandem.backends.gpu.megakernel.memory import ALIGNMENT, Home
from tandem.backends.gpu.megakernel.order import Phase
from tandem.backends.gpu.megakernel.partition import PART, Cut, Work
from tandem.backends.gpu.megakernel.prefetch import early_fetches
from tandem.backends.gpu.megakernel.ring_buffers import channel_of, item_offsets, make_rings
from tandem.backends.gpu.megakernel.scheduler import Timetable
from tandem.backends.gpu.renderer import size_names
from tandem.compiler.ir.kernel import Kernel
from tandem.compiler.ir.signature import Signature
from tandem.compiler.ir.steps import BufferSlice, Fail, KernelCall, MemorySpace
from tandem.compiler.ir.symbolic import Size, Symbol, round_up, vmax
from tandem.compiler.ir.unbacked import upper_bound
from tandem.compiler.tile.ir import argument

_Key: TypeAlias = tuple[Work, Cut, frozenset[int]]

_SLICE = 1 << 25
"""Cycles, by estimate, after which a loop looks whether the host wants it to stop."""


@dataclass(frozen=True)
class _Function:
    name: str
    kernel: Kernel
    parameters: dict[str, str]
    workers: int
    """Groups of threads in a block, each of which takes whole tiles."""
    busy: int
    """How many of them ever have one."""
    scratch: int
    source: str


@dataclass(frozen=True)
class Timer:
    call: KernelCall | None
    """None for a barrier."""
    blocks: range
    warps: int
    """Of its first block, that count its runs."""
    phase: int
    """Equal for stages that run side by side."""


class Source:
    name = "whole"

    def __init__(self, timetable: Timetable, signature: Signature, dialect: Dialect, *, timed: bool) -> None:
        """If `timed`, each stage and each wide barrier is clocked."""
        self._timetable, self._signature, self._dialect, self._timed = timetable, signature, dialect, timed
        self._placement, self._memory = timetable.placement, timetable.memory
        self.machine, self._segments = timetable.placement.costs.machine, list(timetable.segments)
        self._dims: dict[Symbol, str] = {dim: f"n{i}" for i, dim in enumerate(signature.dims)}
        uses = Counter(self._key(stage) for stage in timetable.segments.stages if stage.work)
        names = {self._key(x): x.step.layers for x in timetable.segments.stages[::-1] if isinstance(x.step, KernelCall)}
        self._functions = {
            key: self._function(f"s{i}{label(names[key])}", key, shared=count > 1)
            for i, (key, count) in enumerate(uses.items())
        }
        self._scratch = int(round_up(max((x.scratch for x in self._functions.values()), default=0), 128))
        self.shared_bytes = self._scratch + self._memory.shared_bytes
        self._offsets, packing = self._memory.arena
        self.exchanges = [
            replace(x.exchange, places=tuple(map(self._place, x.items))) for x in self._segments if x.exchange
        ]
        self.rings = make_rings(self.exchanges) if self.machine.attended else ()
        self.scope, self.loops = timetable.scope, bool(timetable.segments.loops)
        self.may_fault = any(not x.work or x.work.kernel.indirect_indices for x in timetable.segments.stages)
        self._resumes = bool(self.exchanges) or (self.loops and (self.machine.watchdog or not self.machine.attended))
        self._saved_at, self.peaks = packing.size, packing.peaks
        saved = round_up(self.shared_bytes, ALIGNMENT) * timetable.scope.blocks * self._resumes
        self.arena_bytes = packing.size + saved
        self.messages: dict[str, int] = {}
        self.timers: list[Timer] = []
        self._phases = 0
        self._lines = list(self._kernel())

    def text(self, prelude: str) -> str:
        scope, machine = self._timetable.scope, self.machine
        settings = {"THREADS": machine.threads, "WARP": machine.warp, "BLOCKS": scope.blocks}
        settings["WATCHDOG"] = int(machine.watchdog)
        defines = [f"#define {key} {value}" for key, value in settings.items()]
        functions = [function.source for function in self._functions.values()]
        return "\n".join([*defines, f"#define SCOPE_{scope.name.upper()}\n", prelude, *functions, *self._lines, ""])

    def _key(self, stage: Stage) -> _Key:
        assert stage.work
        slots = range(len(stage.work.kernel.slots))
        return stage.work, self._placement.shares[stage].cut, self._memory.near(stage).intersection(slots)

    def _function(self, name: str, key: _Key, *, shared: bool) -> _Function:
        work, cut, near = key
        kernel, dealt = work.narrowed(cut), cut.blocks if cut.axis is None else 1
        schedule = self._dialect.stage_schedule(kernel, dealt, near)
        tile = self._dialect.tile_function(name, kernel, schedule, near, guarded=False)
        workers, tiles = self.machine.threads // schedule.threads, schedule.tiles(kernel)
        scratch, most = tile.shared_bytes, vmax(upper_bound(tiles))
        parameters = ", ".join(f"{kind} {name}" for name, kind in tile.parameters.items())
        call = f"{name}_tile(tile, THREAD % {schedule.threads}, shared, {', '.join(tile.parameters)});"
        count = sized(tiles, size_names(kernel), tile.index_type)
        once = isinstance(tiles, int) and 0 < tiles <= workers and dealt == 1
        opening = f"ONE_TILE({tiles})" if once else f"EACH_TILE({tile.index_type}, {count}, {workers * dealt})"
        lines = [
            f"// {schedule}\n{tile.source}",
            f"{'STAGE' if shared else 'LONE_STAGE'} void {name}(u32 worker, SHARED char* shared,\n    {parameters}) {{",
            *_indented(_braced(opening, [call, *["BARRIER();"] * bool(scratch)])),
            "}\n",
        ]
        return _Function(
            name,
            kernel,
            tile.parameters,
            workers,
            workers if dealt > 1 else min(most, workers),
            scratch,
            "\n".join(lines),
        )

    def _kernel(self) -> Iterator[str]:
        signature, homes = self._signature, self._memory.homes
        parameters = ["GLOBAL char* weights", "GLOBAL char* arena", "GLOBAL i64* state"]
        parameters += [f"GLOBAL char* input{i}" for i in range(len(signature.inputs))]
        parameters += [f"GLOBAL char* output{i}" for i in range(len(signature.outputs))]
        parameters += ["char* rings"] * self.machine.attended + [f"i64 {x}" for x in ("start", *self._dims.values())]
        yield f"SINGLE_KERNEL {self.name}({', '.join(parameters)}) {{"
        saved = f"arena + {self._size(self._saved_at)} + block * {round_up(self.shared_bytes, ALIGNMENT)}"
        resumes = self._resumes and self.shared_bytes > 0
        body = [f"BEGIN({max(self.shared_bytes, 16)});", "int segment = start, exchange = -1;", "bool failed = false;"]
        body += _when("segment == 0", [self._move(x, home) for x, home in homes.items() if x.is_given])
        body += _when("segment > 0", [f"BRING(shared, {saved}, {self.shared_bytes});"] * resumes)
        body += ["END_PHASE();", *self._loop()]
        outputs = [self._move(x, home) for x, home in homes.items() if x.place.space is MemorySpace.OUTPUT]
        body += _when("segment < 0", outputs)
        body += _when("segment > 0", [f"TAKE({saved}, shared, {self.shared_bytes});"] * resumes)
        body += _when("block == 0 && THREAD == 0", ["state[3] = segment;", "state[4] = exchange;"])
        yield from (*_indented(body), "}")

    def _loop(self) -> list[str]:
        if len(self._segments) == 1:
            return [*self._segment(self._segments[0]), "END_PHASE();"]
        cases = [
            line for x in self._segments for line in (f"case {x.number}:", *_indented([*self._segment(x), "break;"]))
        ]
        body = [
            *_braced("switch (segment)", cases),
            "END_PHASE();",
            "if (segment < 0 || exchange >= 0 || failed) break;",
        ]
        body += _when(f"spent >= {_SLICE}", ["spent = 0;", "if (SHOULD_PAUSE()) break;"])
        return _braced("for (int spent = 0;;)", body)

    def _segment(self, segment: BasicBlock) -> Iterator[str]:
        epochs, fetches = self._timetable.order[segment], early_fetches(self._timetable, segment)
        for number, epoch in enumerate(epochs):
            if number:
                early = [f"FETCH({self._far(x)}, {self._size(upper_bound(nbytes))});" for x, nbytes in fetches[number]]
                self._phases += 1
                yield from self._clocked(None, ["ARRIVE();", *early, "AWAIT();"])
            for i, phase in enumerate(epoch):
                yield from ["END_PHASE();"] * (i > 0)
                yield from self._phase(phase)
        if epochs[-1] and (segment.word or segment.exchange):
            yield "END_PHASE();"
        if segment.exchange:
            yield from self._exchange(segment)
        if segment.loops:
            turn = sum(
                self._timetable.cycles_of(x) for x in self._segments[segment.targets[0].number : segment.number + 1]
            )
            yield from [f"spent += {min(round(turn), _SLICE)};"] * (turn > 0)
        yield f"segment = {self._successor(segment)};"

    def _successor(self, segment: BasicBlock) -> str:
        *others, last = [str(target.number) for target in segment.targets] or ["-1"]
        word = segment.word and self._word(segment.word)
        tests = [f"{word} > 0"] if segment.loops else [f"{word} == {i}" for i in range(len(others))]
        return "".join(f"{test} ? {target} : " for test, target in zip(tests, others, strict=True)) + last

    def _phase(self, phase: Phase) -> Iterator[str]:
        """Each stage starts at the warp after those that the one before it keeps busy."""
        free: dict[int, int] = defaultdict(int)
        self._phases += 1
        for stage in phase:
            if isinstance(stage.step, Fail):
                number = self.messages.setdefault(stage.step.message, len(self.messages))
                yield f"if ({self._word(stage.buffers[0])}) failed = fail(state, {number});"
                continue
            share, function = self._placement.shares[stage], self._functions[self._key(stage)]
            blocks, start = self._placement.blocks(share), free[share.first]
            worker = "0" if function.workers == 1 else f"WORKER({start})"
            free[share.first] = (start + function.busy * (function.workers > 1)) % (
                self.machine.threads // self.machine.warp
            )
            conditions = [*self._among(blocks), *[f"{worker} < {function.busy}"] * (function.busy < function.workers)]
            if share.cut.axis is None and share.cut.blocks > 1:
                worker = f"{_part(blocks)} + {worker} * {share.cut.blocks}"
            call = f"{function.name}({worker}, shared, {', '.join(self._arguments(stage, function, blocks))});"
            (call,) = self._clocked(stage, [call])
            yield from [f"if ({' && '.join(conditions)}) {call}" if conditions else call] * (function.busy > 0)

    def _arguments(self, stage: Stage, function: _Function, blocks: range) -> Iterator[str]:
        names, kernel = self._names(stage), function.kernel
        for slot in range(len(kernel.slots)):
            pointer = function.parameters[argument(slot)].removesuffix(" RESTRICT")
            yield f"({pointer})({self._address(stage.buffers[slot])})"
        yield from (names[size] for size in kernel.unbacked)
        if kernel.indirect_indices:
            yield "state"
        yield from (_part(blocks) if dim.name == PART else names[dim] for dim in kernel.dims)

    def _names(self, stage: Stage) -> dict[Symbol, str]:
        assert stage.work
        kernel = stage.work.kernel
        return self._dims | dict(zip(kernel.unbacked, map(self._word, stage.buffers[len(kernel.slots) :]), strict=True))

    def _clocked(self, stage: Stage | None, statements: list[str]) -> list[str]:
        if not self._timed:
            return statements
        counts, blocks, warps = ["0", "0"], range(self.scope.blocks), self.machine.threads // self.machine.warp
        call = stage.step if stage and isinstance(stage.step, KernelCall) else None
        if stage and call:
            function, blocks = self._functions[self._key(stage)], self._placement.blocks(self._placement.shares[stage])
            counts = [sized(size, self._names(stage), "i64") for size in call.kernel.effort]
            warps = max(warps * function.busy // function.workers, 1)
        self.timers.append(Timer(call, blocks, warps, self._phases))
        arguments = [len(self.timers) - 1, blocks.start, *(f"(i64)1 * {x}" for x in counts), " ".join(statements)]
        return [f"CLOCKED({', '.join(map(str, arguments))})"]

    def _exchange(self, segment: BasicBlock) -> Iterator[str]:
        exchange, number = segment.exchange, sum(bool(x.exchange) for x in self._segments[: segment.number])
        assert exchange
        if not (ring := next((ring for ring in self.rings if ring.channel == channel_of(exchange)), None)):
            yield f"exchange = {number};"
            return
        moves, address = [], f"rings + {self._size(ring.offset)}"
        for buffer, offset in zip(segment.items, item_offsets(exchange), strict=False):
            ends = [self._far(buffer), f"slot + {self._size(offset)}"][:: 1 if exchange.feeds else -1]
            moves.append(f"move({', '.join(ends)}, {self._size(buffer.place.nbytes)});")
        slot = f"block == 0 && !failed ? await_slot({address}, {ring.slots}, {self._size(ring.slot_bytes)}, state) : 0"
        body = [f"char* const slot = {slot};", *_when("slot", [*moves, f"pass_slot({address}, slot, {number});"])]
        yield from _braced("", [*body, f"if (AS_BLOCK_ZERO(!slot)) exchange = {number};"])

    def _move(self, buffer: Buffer, home: Home) -> str:
        """Between its home and the buffer that the host has."""
        near, far, nbytes, blocks = self._near(home), self._far(buffer), self._size(buffer.place.nbytes), home.blocks
        if home.slab is not None:
            before = f"{_part(blocks)} * (i64){self._size(home.slab)}"
            far, nbytes = f"{far} + {before}", f"min_i64({nbytes} - {before}, {self._size(home.slab)})"
        elif not buffer.is_given:
            blocks = blocks[:1]
        call = f"BRING({near}, {far}, {nbytes});" if buffer.is_given else f"TAKE({far}, {near}, {nbytes});"
        return "".join(f"if ({condition}) " for condition in self._among(blocks)) + call

    def _among(self, blocks: range) -> list[str]:
        if len(blocks) == self._timetable.scope.blocks:
            return []
        return [f"block == {blocks.start}" if len(blocks) == 1 else f"{_part(blocks)} < {len(blocks)}"]

    def _address(self, buffer: Buffer) -> str:
        if not (home := self._memory.homes.get(buffer)):
            return self._far(buffer)
        before = "" if home.slab is None else f" - (i32){_part(home.blocks)} * {self._size(home.slab)}"
        return self._near(home) + before

    def _near(self, home: Home) -> str:
        return f"shared + {self._scratch + home.offset}"

    def _place(self, buffer: Buffer) -> BufferSlice:
        return replace(buffer.place, offset=self._offsets.get(buffer, buffer.place.offset))

    def _far(self, buffer: Buffer) -> str:
        place = self._place(buffer)
        if place.space in (MemorySpace.INPUT, MemorySpace.OUTPUT):
            return f"{place.space.name.lower()}{place.index}"
        return f"{place.space.name.lower()} + {self._size(place.offset)}"

    def _word(self, buffer: Buffer) -> str:
        return f"(*({'SHARED' if buffer in self._memory.homes else 'GLOBAL'} i32*)({self._address(buffer)}))"

    def _size(self, size: Size) -> str:
        return sized(size, self._dims, "i64")


def _part(blocks: range) -> str:
    return f"(block - {blocks.start})" if blocks.start else "block"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _braced(opening: str, lines: Sequence[str]) -> list[str]:
    return [f"{opening} {{".lstrip(), *_indented(lines), "}"]


def _when(condition: str, lines: Sequence[str]) -> list[str]:
    return _braced(f"if ({condition})", lines) if lines else []
