"""Bank allocation: gives each tile a bank and an offset in it.

Any placement without overlap is correct, since the scoreboard orders whatever shares a bank. Sharing only costs time,
in two ways, and the allocator weighs both: operands of one instruction take turns at the bank's port, and tiles that
belong to different units make those units wait for each other.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import count, permutations

from tandem.backends.chip.codegen.ir import Loop, Op, Routine, Statement, Tile, TooLarge, When, walk
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Mode, Opcode

_UNITS = {Opcode.LOAD: "load", Opcode.STORE: "store", Opcode.MATMUL: "matrix"}
_MIXED_UNITS = 4.0
_NEW_BANK = 0.02
"""Costs, as multiples of the time of one instruction on the largest tile."""


@dataclass(frozen=True)
class Spot:
    bank: int
    offset: int


@dataclass
class _Demand:
    first: float
    last: float
    units: set[str] = field(default_factory=set)
    blocks: set[int] = field(default_factory=set)

    def meets(self, other: "_Demand") -> bool:
        return self.first <= other.last and other.first <= self.last


def allocate(body: Sequence[Statement], config: ChipConfig) -> dict[Tile, Spot]:
    """The first tile to be loaded lies in the first bank, and a kernel without products keeps to the last ones.

    So a product's weights can arrive while the kernel before it finishes.
    """
    demands, clashes = _demands(body), _clashes(body)
    residents: list[list[Tile]] = [[] for _ in range(config.banks)]
    spots: dict[Tile, Spot] = {}
    direction = 1 if any("matrix" in demand.units for demand in demands.values()) else -1

    def option(tile: Tile, bank: int) -> tuple[float, int, int] | None:
        banks = residents[bank : bank + tile.copies]
        neighbours, own = {other for tiles in banks for other in tiles}, demands[tile]
        if "matrix" not in own.units:
            neighbours = {other for other in neighbours if not other.lent}
        offset = 0
        for start, size in sorted((spots[o].offset, o.bytes) for o in neighbours if demands[o].meets(own)):
            if start - offset >= tile.bytes:
                break
            offset = max(offset, start + size + -size % config.line_bytes)
        if offset + tile.bytes > config.bank_bytes:
            return None
        unlike = [o for o in neighbours if (demands[o].units, o.copies) != (own.units, tile.copies)]
        unlike += (o for o in neighbours if spots[o].bank != bank)
        mixing = max((_MIXED_UNITS * (1 + 3 * ("matrix" in demands[o].units | own.units)) for o in unlike), default=0)
        cost = sum(clashes[tile, other] for other in neighbours) + mixing
        return cost + _NEW_BANK * sum(not tiles for tiles in banks), direction * bank, offset

    def turn(tile: Tile) -> tuple[bool, bool, bool, float]:
        return "matrix" not in demands[tile].units, 4 * tile.bytes < largest, tile.copies == 1, demands[tile].first

    largest = max((tile.bytes for tile in demands), default=0)
    for tile in sorted(demands, key=turn):
        options = [found for bank in range(config.banks - tile.copies + 1) if (found := option(tile, bank))]
        if not options:
            raise TooLarge("scratchpad")
        _, bank, offset = min(options)
        spots[tile] = Spot(abs(bank), offset)
        for tiles in residents[abs(bank) : abs(bank) + tile.copies]:
            tiles.append(tile)
    return spots


def in_place(ops: Sequence[Op], lasting: Set[Tile] = frozenset(), spent: Set[Tile] = frozenset()) -> list[Op]:
    """Has a vector instruction write over an operand that it is the last to read. Other units' tiles stay apart.

    `lasting` tiles are read later. `spent` ones are whole tiles of words that come from elsewhere, and are not.
    """
    lasts = {use.tile: i for i, op in enumerate(ops) for use in op.uses.values()}
    apart = {use.tile for op in ops if op.opcode in _UNITS for use in op.uses.values()} | lasting
    made, largest = (
        set(spent),
        max(
            (use.tile.bytes // use.tile.format.size for op in ops for use in op.uses.values() if use.tile not in spent),
            default=0,
        ),
    )
    homes: dict[Tile, Tile] = {}
    for i, op in enumerate(ops):
        if op.opcode is Opcode.VECTOR and (to := op.uses["to"].tile) not in apart | made:
            ending = (x.tile for x in op.uses.values() if x.mode is Mode.TILE and x.tile in made and lasts[x.tile] == i)
            if source := next(
                (x for x in ending if (x.format, 4 * largest if x in spent else x.bytes) == (to.format, to.bytes)), None
            ):
                homes[to] = homes.get(source, source)
            made.add(to)
    return [
        replace(op, fields={**op.fields, **{k: replace(x, tile=homes.get(x.tile, x.tile)) for k, x in op.uses.items()}})
        for op in ops
    ]


def most_alive(ops: Sequence[Op]) -> int:
    """In bytes."""
    demands = _demands(ops)
    alive = ([tile.bytes for tile, x in demands.items() if x.first <= at.first <= x.last] for at in demands.values())
    return max(map(sum, alive), default=0)


def _demands(body: Sequence[Statement]) -> dict[Tile, _Demand]:
    """A single tile that is used within one block lives from its first use to its last. Any other lives throughout."""
    demands: dict[Tile, _Demand] = {}
    clock = count()

    def visit(block: Sequence[Statement]) -> None:
        number = next(clock)
        for statement in block:
            if isinstance(statement, Loop | When | Routine):
                visit(statement.body)
            elif isinstance(statement, Op):
                time = next(clock)
                for use in statement.uses.values():
                    demand = demands.setdefault(use.tile, _Demand(time, time))
                    demand.last = time
                    demand.units.add(_UNITS.get(statement.opcode, "vector"))
                    demand.blocks.add(number)

    visit(body)
    for tile, demand in demands.items():
        if len(demand.blocks) > 1 or tile.copies > 1:
            demand.first, demand.last = -1, float("inf")
    return demands


def _clashes(body: Sequence[Statement]) -> dict[tuple[Tile, Tile], float]:
    """For each pair of tiles, the time lost if they share a bank."""
    ops = list(walk(body))
    work = [max((use.tile.bytes / use.tile.format.size for use in op.uses.values()), default=0) for op in ops]
    clashes: dict[tuple[Tile, Tile], float] = defaultdict(float)
    for op, elements in zip(ops, work, strict=True):
        for pair in permutations(op.reads, 2):
            clashes[pair] += elements / max(work) * (16 if op.opcode is Opcode.MATMUL else 1)
    return clashes
