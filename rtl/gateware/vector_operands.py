"""The stage of the vector unit that chooses each ALU's operands, and the paths that lead to it."""

from collections.abc import Sequence

from amaranth.hdl import Cat, Const, Module, Mux, Signal

from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Lane, Mode
from tandem.rtl.gateware import special_functions
from tandem.rtl.gateware.datapath import one_hot_mux
from tandem.rtl.gateware.logic import Value, among, log2, pick, record, wire
from tandem.rtl.gateware.lookup_table import LookupTable
from tandem.rtl.gateware.memories import distributed_ram
from tandem.rtl.gateware.pipeline import Pipeline, delay
from tandem.rtl.gateware.reduction_tree import ReductionTree, Sources
from tandem.rtl.gateware.special_functions import SpecialFunctionUnit
from tandem.rtl.gateware.transposer import Transposer

FORWARDED = 16
"""A lane that forwards accumulators remembers this many results."""


class OperandNetwork:
    """An AND-OR multiplexer for each operand of each ALU. Each path adds its inputs to them.

    `p` must be a stage ahead of the words that were read, and ends at the registers `a`, `b` and `c`.
    """

    def __init__(self, m: Module, p: Pipeline, config: ChipConfig, tree: ReductionTree) -> None:
        self._m, self._p, self._config, self._tree = m, p, config, tree
        self._sources = {name: [Sources() for _ in range(config.lanes)] for name in "abc"}
        self.a, self.b, self.c = (
            [Signal(32, name=f"alu_{name}_{lane}", reset_less=True) for lane in range(config.lanes)] for name in "abc"
        )

    def build(self, words: Sequence[list[Value]], scalars: Sequence[Value], results: list[Value]) -> None:
        """Takes the words and the scalar of a, b and c. A scalar must be 0 unless it is wanted."""
        m, p, config = self._m, self._p, self._config
        self._select()
        a = self._broadcast(words, scalars)
        self._add("a", [p.transposes], Transposer(config.lanes).drive(m, en=1, row=p.row, words=words[0]).transposed)
        for lane, (x, y) in enumerate(self._tree.sources(m, p.by_rows, p.turns, a, results)):
            self._sources["a"][lane] += x
            self._sources["b"][lane] += y
        if config.forwards_accumulators:
            self._add("b", self._all_but_last(*p.b_forwarded), self._forwarded(results))
        held = delay(m, a, name="held_a")
        if config.convolution:
            self._add("a", [p.looks_up], self._looked_up(held))
        if config.floats:
            self._add_special_functions(held)
        for name, registers in zip("abc", (self.a, self.b, self.c), strict=True):
            m.d.sync += [x.eq(one_hot_mux(*y)) for x, y in zip(registers, self._sources[name], strict=True)]

    def _add(self, name: str, selects: Sequence[Value], words: Sequence[Value]) -> None:
        """Gives each lane's operand another input. The selects repeat if there are fewer of them than lanes."""
        for lane, word in enumerate(words):
            self._sources[name][lane].append((selects[lane % len(selects)], word))

    def _all_but_last(self, others: Value, last: Value) -> list[Value]:
        return [others] * (self._config.lanes - 1) + [last]

    def _select(self) -> None:
        """Works out the selects. To reduce rows, only even lanes take a, and only the last takes the accumulator."""
        m, p = self._m, self._p
        iota, turns = wire(m, p.function == Lane.IOTA), self._tree.turns(m, p.by_rows & p.read_a, p.group)
        a_spread, b_spread, c_spread = (wire(m, among(x, Mode.SCALAR, Mode.COLUMN)) for x in p.modes)
        direct, ordinary = wire(m, ~p.transposes & ~p.looks_up & ~p.special), wire(m, ~p.by_rows & ~p.special)
        p.step(
            iota=iota,
            turns=turns,
            first_column=Mux(iota, p.group.shift_left(log2(self._config.lanes)), 0),
            columns=[
                (p.modes[0] == Mode.COLUMN) & ~iota,
                (p.modes[1] == Mode.COLUMN) | p.by_rows,
                p.modes[2] == Mode.COLUMN,
            ],
            a_spread=(a_spread | iota).replicate(self._config.lanes) | ~p.present,
            a_direct=[direct, direct & ~p.by_rows],
            b_own=ordinary & ~b_spread & ~p.forwards,
            b_spread=[ordinary & b_spread, ordinary & b_spread | p.by_rows & ~p.forwards & ~Cat(turns).any()],
            b_forwarded=[p.forwards & ~p.by_rows, p.forwards],
            c_own=ordinary & ~c_spread,
            c_spread=ordinary & c_spread,
        )

    def _broadcast(self, words: Sequence[list[Value]], scalars: Sequence[Value]) -> list[Value]:
        """Applies the operands' modes. Returns a, which has its scalar in the lanes that lack an element."""
        m, p, lanes = self._m, self._p, self._config.lanes
        one_a, one_b, one_c = (
            wire(m, Mux(is_column, pick(m, lane, x), 0) | scalar)
            for is_column, lane, x, scalar in zip(p.columns, (p.lane, p.b_lane, p.lane), words, scalars, strict=True)
        )
        one_a = wire(m, one_a | p.first_column)
        a = [wire(m, Mux(p.a_spread[i], one_a | Mux(p.iota, i, 0), word)) for i, word in enumerate(words[0])]
        self._add("a", p.a_direct, a)
        self._add("b", [p.b_own], words[1])
        self._add("b", self._all_but_last(*p.b_spread), [one_b] * lanes)
        self._add("c", [p.c_own], words[2])
        self._add("c", [p.c_spread], [one_c] * lanes)
        return a

    def _forwarded(self, results: list[Value]) -> list[Value]:
        """Returns the results of `age` + 1 cycles ago."""
        m = self._m
        slot = Signal(range(FORWARDED))
        m.d.sync += slot.eq(slot + 1)
        wanted = wire(m, slot + ~self._p.age)
        return [
            distributed_ram(m, f"results_{lane}", FORWARDED, wanted, en=1, addr=slot, data=result)
            for lane, result in enumerate(results)
        ]

    def _looked_up(self, indices: list[Value]) -> list[Value]:
        """Copies the ALUs' b to the lanes' tables, and returns their entries. A shared table is the first of each."""
        m, p, tables = self._m, self._p, self._config.columns_per_lane
        shared = p.columns[1]
        address, table = Mux(shared, p.table_word * tables, p.table_word), Mux(shared, 0, p.group[: log2(tables)])
        write, address, table = delay(m, [p.copying, address, table], name="table")
        return [
            LookupTable(tables).drive(m, write=write, address=address, word=word, table=table, index=index).entry
            for index, word in zip(indices, self.b, strict=True)
        ]

    def _add_special_functions(self, words: list[Value]) -> None:
        """Adds a special function unit to each lane. Its outputs are 0 but for an element, so they need no select."""
        m, p = self._m, self._p
        wanted = {x.name.lower(): p.issued & (p.function == x) for x in special_functions.FUNCTIONS}
        function = delay(m, record(m, special_functions.ONE_HOT, **wanted), name="special_function")
        units = [SpecialFunctionUnit().drive(m, function=function, word=word) for word in words]
        for name in "abc":
            self._add(name, [Const(1)], [getattr(unit, name) for unit in units])
