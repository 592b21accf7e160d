"""Bank allocation: gives each tile a bank and an offset in it.

Any placement without overlap is correct, since the scoreboard orders whatever shares a bank. Sharing only costs time,
in two ways, and the allocator weighs both: operands of one instruction take turns at the bank's port, and tiles that
belong to different units make those units wait for each other.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, permutations

from tandem.backends.chip.ir import Loop, Op, Routine, Statement, Tile, TooLarge, When, walk
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Opcode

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
    demands, clashes = _demands(body), _clashes(body)
    residents: list[list[Tile]] = [[] for _ in range(config.banks)]
    spots: dict[Tile, Spot] = {}

    def option(tile: Tile, bank: int) -> tuple[float, int, int] | None:
        banks = residents[bank : bank + 1 + tile.doubled]
        neighbours = [other for tiles in banks for other in tiles]
        offset = 0
        for start, size in sorted((spots[o].offset, o.bytes) for o in neighbours if demands[o].meets(demands[tile])):
            if start - offset >= tile.bytes:
                break
            offset = max(offset, start + size + -size % config.line_bytes)
        if offset + tile.bytes > config.bank_bytes:
            return None
        mixed = any(demands[o].units != demands[tile].units or o.doubled != tile.doubled for o in neighbours)
        cost = sum(clashes[tile, other] for other in set(neighbours)) + _MIXED_UNITS * mixed
        return cost + _NEW_BANK * sum(not tiles for tiles in banks), bank, offset

    largest = max((tile.bytes for tile in demands), default=0)
    for tile in sorted(demands, key=lambda tile: (4 * tile.bytes < largest, not tile.doubled, demands[tile].first)):
        options = [found for bank in range(0, config.banks, 1 + tile.doubled) if (found := option(tile, bank))]
        if not options:
            raise TooLarge("scratchpad")
        _, bank, offset = min(options)
        spots[tile] = Spot(bank, offset)
        for tiles in residents[bank : bank + 1 + tile.doubled]:
            tiles.append(tile)
    return spots


def _demands(body: Sequence[Statement]) -> dict[Tile, _Demand]:
    """A tile that one unit uses within one block lives from its first use to its last. Any other lives throughout."""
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
    for demand in demands.values():
        if len(demand.blocks) > 1 or len(demand.units) > 1:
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
