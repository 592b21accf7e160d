"""The dispatcher, which turns instructions into the units' commands and finds every fault that operands can show."""

from itertools import combinations
from typing import Any

from amaranth.hdl import Cat, Const, Module, Mux, Signal
from amaranth.lib.wiring import In, Out

from tandem.isa.arithmetic import INTEGERS
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import (
    BLOCK_BYTES,
    FLOAT_FUNCTIONS,
    FUSED_STEPS,
    LINK_OPCODES,
    MESSAGES,
    OPCODE_BITS,
    UNITS,
    WORD_BYTES,
    Fault,
    Format,
    Lane,
    Mode,
    Opcode,
    Sticky,
)
from tandem.rtl.gateware.block import Block, assign
from tandem.rtl.gateware.bounds_check import (
    REDUCTIONS,
    TRANSFERS,
    Counts,
    OperandExtent,
    check_operands,
    first_fault,
    last_table_word,
    operand_extents,
)
from tandem.rtl.gateware.commands import MATMUL_FLAGS, Layouts, VectorKind, dispatch_port
from tandem.rtl.gateware.convolution_command import convolution_command, convolution_settings
from tandem.rtl.gateware.datapath import one_hot_mux
from tandem.rtl.gateware.decoder import SCALAR_OPCODES, Fields, number_operand
from tandem.rtl.gateware.logic import Value, among, choose, least, log2, record, wire
from tandem.rtl.gateware.pipeline import Pipeline, delay
from tandem.rtl.gateware.sequencer import ISSUE

_WINDOW = {
    "first_plane": Sticky.FIRST_PLANE,
    "end_plane": Sticky.END_PLANE,
    "first_row": Sticky.FIRST_ROW,
    "end_row": Sticky.END_ROW,
    "first_column": Sticky.FIRST_COLUMN,
    "end_column": Sticky.END_COLUMN,
}
_COUNTS = (*_WINDOW.values(), Sticky.WIDTH)
"""These sticky registers are clamped to what a count can hold."""
_PITCHES = (*(x for x in Sticky if x <= Sticky.TILE_PLANE), Sticky.INDEX_PLANE)
"""Of the bits of these that reach beyond a bank, only the OR is kept."""
_STRIDES = ("dram_row", "dram_plane", "index_stride", "index_limit")
_VECTOR_KINDS = {
    Opcode.REDUCE_ROWS: VectorKind.REDUCE_ROWS,
    Opcode.REDUCE_COLUMNS: VectorKind.REDUCE_COLUMNS,
    Opcode.TRANSPOSE: VectorKind.TRANSPOSE,
    Opcode.PEEK: VectorKind.PEEK,
    Opcode.LOOKUP: VectorKind.LOOKUP,
}


class _Held(Pipeline):
    """A pipeline whose inputs stay until it is done, so that no value needs more than its own register."""

    def __getattr__(self, name: str) -> Any:
        return self._values[name][0]

    def step(self, **values: Any) -> None:
        super().step(**{name: delay(self._m, value, name=name) for name, value in values.items()})


class Dispatcher(Block):
    """Holds the sticky registers, and builds and checks commands. Its output stays during a `stall`.

    If the sequencer is pipelined, so is the dispatcher: it has four stages, and needs its clock disabled in a stall.
    """

    def __init__(self, config: ChipConfig) -> None:
        self.config, self.layouts, self._latency = config, Layouts(config), int(not config.pipelined)
        ports = {"issue": In(ISSUE), "stall": In(1), "dispatch": Out(dispatch_port(self.layouts))}
        super().__init__(ports | ({"message": Out(self.layouts.message)} if config.links else {}))

    def build(self, m: Module) -> None:
        p, layouts, issue = self._resolve(m), self.layouts, self.issue
        is_scalar = delay(m, among(issue.word[:OPCODE_BITS], *SCALAR_OPCODES), self._latency, name="is_scalar")
        valid = delay(m, issue.valid & ~(issue.legal & is_scalar), name="resolved")
        slots = [x._replace(used=x.used & ~p.empty) for x in p.slots]
        operand_fault, cycles = check_operands(
            m, self.config, slots, p.lasts, start=valid, is_transfer=p.is_transfer, plane_pitch=p.tile_plane
        )
        banks = [x.address[layouts.byte :][: layouts.bank] for x in slots]
        bank_conflicts = Cat(~p.empty & (i == j) for i, j in combinations(banks[:3], 2))  # A matmul reads all three.
        claims, no_such_bank = [(x.used, bank) for x, bank in zip(slots, banks, strict=True)], 0
        if self.config.convolution:
            # The operands that a conv reads at once may share no bank.
            bank_conflicts = Mux(p.convolution.enabled, 0, bank_conflicts)
            convolves = wire(m, p.convolution.enabled & ~p.empty)
            claims += [(convolves, p.convolution.sums), (convolves, p.convolution.rest)]
            no_such_bank = convolves & Cat(bank >= self.config.banks for bank in p.whole_banks).any()
        claim = record(m, layouts.claim, pc=p.pc, wait=p.wait, banks=one_hot_mux(*((x, 1 << i) for x, i in claims)))
        p.step(claim=claim, bank_conflicts=bank_conflicts, bank_fault=Mux(no_such_bank, Fault.BANK, 0))
        p.put(slots=[x._replace(used=x.used & ~p.empty) for x in p.slots])
        step_cycles = wire(
            m, Mux(p.bank_conflicts.any(), Mux((p.bank_conflicts & (p.bank_conflicts - 1)).any(), 3, 2), 1)
        )
        p.put(
            transfer=self._transfer(m, p),
            matrix=self._matrix(m, p, step_cycles),
            vector=self._vector(m, p),
        )
        p.step()

        checked, offered = delay(m, valid, cycles, name="checked"), Signal(name="offered")
        own_fault = Mux(p.illegal, Fault.ILLEGAL, Mux(p.misaligned, Fault.ALIGNMENT, 0))
        fault = first_fault(m, [own_fault, operand_fault, p.bank_fault])
        passes, ends = wire(m, checked & ~fault.any()), checked & (fault.any() | p.halts)
        with m.If(~self.stall):
            m.d.sync += [offered.eq(passes), self.dispatch.ends.eq(ends)]
            m.d.sync += self.dispatch.units.eq(Mux(passes, p.units, 0))
        p.step(fault=fault)
        passed = ("transfer", "matrix", "vector", "claim", "fault", "pc", "word")
        assign(m, self.dispatch, **{name: getattr(p, name) for name in passed})
        assign(m, issue, dispatched=offered & ~self.stall)
        if self.config.links:
            kinds = dict(zip(("sends", "receives", "syncs"), LINK_OPCODES, strict=True))
            m.d.comb += [self.message.eq(p.message), self.message.word.eq(p.word)]
            assign(m, self.message, **{name: offered & (p.opcode == x) for name, x in kinds.items()})

    def _sticky(self, m: Module, fields: Fields) -> dict[Sticky, Value]:
        """Builds the sticky registers. Those that count within a bank hold no more than that takes."""
        byte, number = self.layouts.byte, self.issue.operands[number_operand("a")]
        pitch = delay(m, Cat(number[:byte], number[byte:].any()), self._latency, name="new_pitch")
        count = Mux(number[-1], 0, Mux(number[byte + 1 :].any(), 2 ** (byte + 1) - 1, number[: byte + 1]))
        count = delay(m, count, self._latency, name="new_count")
        written = dict.fromkeys(Sticky, number) | dict.fromkeys(_PITCHES, pitch) | dict.fromkeys(_COUNTS, count)
        sets = delay(m, self.issue.valid & fields.is_(Opcode.SET), self._latency, name="sets")
        sticky = {name: Signal(value.shape(), name=name.name.lower()) for name, value in written.items()}
        for name, register in sticky.items():
            with m.If(sets & (fields["function"][:5] == name)):
                m.d.sync += register.eq(written[name])
        return sticky

    def _resolve(self, m: Module) -> Pipeline:
        """Builds the first stage, which runs beside the sequencer's last and does all that depends on the opcode."""
        issue, layouts, fields = self.issue, self.layouts, Fields(m, self.issue.word, self._latency)
        counts = ("planes", "rows", "columns", "depth")
        numbers = {name: issue.operands[number_operand(name)] for name in (*counts, "address", "length")}
        function, is_transfer, is_matmul = fields["function"], fields.is_(*TRANSFERS), fields.is_(Opcode.MATMUL)
        sticky, byte = self._sticky(m, fields), layouts.byte

        counted = fields.is_(*(opcode for opcode in UNITS if opcode not in (Opcode.PEEK, Opcode.FETCH)))
        is_conv = fields.is_(Opcode.CONV) if self.config.convolution else Const(0)
        has = (is_transfer, counted, counted, is_matmul | is_conv)
        given = [(present, numbers[name]) for name, present in zip(counts, has, strict=True)]
        lasts = [wire(m, Mux(present, (number[:byte] - 1)[:byte], 0)) for present, number in given]
        too_large = [x & ~n[-1] & (n[byte + 1 :].any() | n[byte] & n[:byte].any()) for x, n in given]
        nothing = [x & (n[-1] | ~n[: byte + 1].any()) for x, n in given]
        integers = {name: among(fields[name, "format"], *INTEGERS) for name in ("to", "a", "b")}
        fetches, first, length = fields.is_(Opcode.FETCH), fields["first"], numbers["length"]
        code_end = first + length[: layouts.pc + 1]
        lacking = [x for x in Format if x not in self.config.formats]
        features = {
            "floats": (is_matmul | is_conv) & ~integers["a"]
            | fields.is_(Opcode.VECTOR, *REDUCTIONS) & among(function, *FLOAT_FUNCTIONS),
            "windows": fields["window"],
            "transposed_a": fields["a_transposed"],
            "fused_steps": fields.is_(Opcode.VECTOR) & among(function, *FUSED_STEPS),
            "convolution": fields.is_(Opcode.CONV, Opcode.LOOKUP),
            "links": fields.is_(*LINK_OPCODES),
        }
        illegal = (
            ~issue.legal
            | Cat(too_large).any()
            | is_matmul & (integers["a"] ^ integers["b"]) & (fields["b", "format"] != Format.I8)
            | Cat(among(fields[name, "format"], *lacking) for name in integers).any()
            | is_conv & integers["to"] & ~integers["a"]
            | Cat(used for name, used in features.items() if not getattr(self.config, name)).any()
            | fetches & (length[layouts.pc + 1 :].any() | (code_end > self.config.instruction_words))
        )
        misaligned = fetches & numbers["address"][: log2(WORD_BYTES)].any()
        p = Pipeline(m) if self.config.pipelined else _Held(m)
        if self.config.links:
            illegal |= fields["port"] >= self.config.links
            misaligned |= fields.is_(*MESSAGES) & numbers["address"][: log2(BLOCK_BYTES)].any()
            p.put(message=self._message(m, fields, numbers["address"], length))
        if self.config.convolution:
            p.put(convolution=convolution_settings(m, layouts, fields, sticky))
            p.put(whole_banks=[fields[name, "bank"] for name in ("sums", "rest")])
        flags = {name: fields[name] for name in MATMUL_FLAGS}
        flags["infinities"] |= is_conv
        modes = {name: fields[name, "mode"] for name in "abc"}
        if self.config.convolution:  # Each word of a shared table goes to all lanes, as an element of a column does.
            modes["b"] = Mux(fields.is_(Opcode.LOOKUP) & ~fields["per_lane"], Mode.COLUMN, modes["b"])
        window, most = fields["window"] if self.config.windows else 0, 2**layouts.count - 1
        p.put(
            pc=issue.pc,
            word=issue.word,
            opcode=fields.opcode,
            halts=fields.is_(Opcode.HALT),
            is_transfer=is_transfer,
            function=function,
            wait=fields["wait"],
            dram=numbers["address"],
            columns=numbers["columns"][: layouts.count],
            code=[first[: layouts.pc], length[: layouts.pc + 1]],
            tile_plane=sticky[Sticky.TILE_PLANE],
            strides=[sticky[Sticky[name.upper()]] for name in _STRIDES],
        )
        p.step(
            units=choose(m, fields.opcode, {opcode: 1 << unit for opcode, unit in UNITS.items()}),
            illegal=illegal,
            misaligned=misaligned,
            empty=Cat(nothing).any() | is_conv & (sticky[Sticky.WIDTH] == 0),
            lasts=Counts._make([*lasts, last_table_word(self.config, fields)]),
            slots=operand_extents(m, fields, issue.operands, sticky, self.config.array),
            modes=[modes[name] for name in "abc"],
            flags=[issue.operands[number_operand("accumulate")].any() | fields["continues"], *flags.values()],
            window=[Mux(window, sticky[x], most * i) for x, i in zip(_WINDOW.values(), (0, 1) * 3, strict=True)],
        )
        return p

    def _message(self, m: Module, fields: Fields, address: Value, length: Value) -> Value:
        blocks = Mux(length < 0, 0, length + BLOCK_BYTES - 1)[log2(BLOCK_BYTES) :]
        place = {"pc": self.issue.pc, "port": fields["port"], "block": address[log2(BLOCK_BYTES) :], "blocks": blocks}
        return record(m, self.layouts.message, **place, sends_left=fields["sends"], receives_left=fields["receives"])

    def _transfer(self, m: Module, p: Pipeline) -> Value:
        """Builds a DMA command. A fetch is a load of one row, into instruction RAM."""
        (tile, indices, *_), byte, fetch = p.slots, self.layouts.byte, wire(m, p.opcode == Opcode.FETCH)
        window = dict(zip(_WINDOW, p.window, strict=True))
        first, end = window.pop("first_column"), least(m, window.pop("end_column"), p.columns)
        end = delay(m, end, self._latency, name="end_column")
        first = delay(m, least(m, first, end), self._latency, name="first_column")
        code_start, code_length = (x.shift_left(log2(WORD_BYTES)) for x in p.code)
        return record(
            m,
            self.layouts.transfer,
            empty=p.empty,
            fetch=fetch,
            indexed=indices.used,
            bank=tile.address[byte:],
            tile=Mux(fetch, code_start, tile.address[:byte]),
            tile_row=tile.pitch[:byte] << tile.scale,
            tile_plane=p.tile_plane[:byte] << tile.scale,
            index_bank=indices.address[byte:],
            index=indices.address,
            index_plane=indices.pitch.shift_left(2),
            dram=p.dram,
            last_plane=p.lasts.planes,
            last_row=p.lasts.rows,
            length=Mux(fetch, code_length, Mux(p.empty, 0, p.columns << tile.scale)),
            first_byte=first << tile.scale,
            end_byte=Mux(fetch, code_length, Mux(p.empty, 0, end << tile.scale)),
            **window,
            **dict(zip(_STRIDES, p.strides, strict=True)),
        )

    def _matrix(self, m: Module, p: Pipeline, step_cycles: Value) -> Value:
        operands = {name: self._operand(m, x) for name, x in zip(("to", "a", "b"), p.slots, strict=False)}
        flags = dict(zip(("accumulate", *MATMUL_FLAGS), p.flags, strict=True))
        extent = {"last_row": p.lasts.rows, "last_column": p.lasts.columns, "last_depth": p.lasts.depth}
        command = operands | flags | extent
        if self.config.convolution:
            command |= convolution_command(m, self.layouts, p.convolution, command)
        return record(m, self.layouts.matrix, empty=p.empty, step_cycles=step_cycles, **command)

    def _vector(self, m: Module, p: Pipeline) -> Value:
        (to, *slots), sources = p.slots, {}
        for name, x, mode in zip("abc", slots, p.modes, strict=True):
            operand = self._operand(m, x)
            sources[name] = record(m, self.layouts.source, operand=operand, mode=mode, used=x.used, scalar=x.address)
        return record(
            m,
            self.layouts.vector,
            empty=p.empty,
            last_row=p.lasts.rows,
            last_column=p.lasts.columns,
            kind=choose(m, p.opcode, _VECTOR_KINDS, VectorKind.ELEMENTWISE),
            function=Mux(among(p.opcode, Opcode.TRANSPOSE, Opcode.PEEK, Opcode.LOOKUP), Lane.MOVE, p.function),
            to=self._operand(m, to),
            **sources,
        )

    def _operand(self, m: Module, x: OperandExtent) -> Value:
        layouts, address = self.layouts, x.address
        place = {"bank": address[layouts.byte :], "address": address[layouts.lane :]}
        first = record(m, layouts.location, **place, format=x.format, scale=x.scale)
        return record(m, layouts.operand, first=first, pitch=x.pitch[layouts.lane : layouts.byte] << x.scale)
