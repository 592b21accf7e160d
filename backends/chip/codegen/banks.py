"""Scratchpad bank allocation: gives each tile a bank and an offset in it.

Any placement without overlap is correct, since the scoreboard orders whatever shares a bank. Sharing only costs time,
in two ways, and the allocator weighs both: operands of one instruction conflict at the bank's read port, and tiles that
belong to different units make those units wait for each other.
"""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from itertools import count, permutations

from tandem.backends.chip.codegen.ir import Coroutine, ForLoop, Op, SramTile, Statement, TooLarge, When, walk
from tandem.isa.config import ChipConfig
from tandem.isa.encoding import Mode, Opcode

_UNITS = {Opcode.LOAD: "load", Opcode.STORE: "store", Opcode.MATMUL: "matrix"}
_MIXED_UNITS_COST = 4.0
_NEW_BANK_COST = 0.02
"""Both costs are multiples of the time that one instruction takes on the largest tile."""


@dataclass(frozen=True)
class BankAddress:
    bank: int
    offset: int


@dataclass
class _LiveRange:
    """A tile's first and last use, with the units and the blocks of code that use it."""

    first: float
    last: float
    units: set[str] = field(default_factory=set)
    blocks: set[int] = field(default_factory=set)

    def overlaps(self, other: "_LiveRange") -> bool:
        return self.first <= other.last and other.first <= self.last


def allocate(body: Sequence[Statement], config: ChipConfig, banks: int | None = None) -> dict[SramTile, BankAddress]:
    """Places the tiles greedily, each in the bank where it causes the fewest conflicts. It may be given fewer `banks`.

    A matmul kernel fills the banks from the first, and any other kernel from the last, so that a matmul's weights can
    arrive while the kernel before it finishes.
    """
    ranges, conflicts = _live_ranges(body), _bank_conflicts(body)
    residents: list[list[SramTile]] = [[] for _ in range(banks or config.banks)]
    addresses: dict[SramTile, BankAddress] = {}
    direction = 1 if any("matrix" in live.units for live in ranges.values()) else -1

    def candidate(tile: SramTile, bank: int) -> tuple[float, int, int] | None:
        """Returns the cost, the tie-break and the first free offset in this bank, or None if the tile does not fit."""
        banks = residents[bank : bank + tile.copies]
        neighbours, own = {other for tiles in banks for other in tiles}, ranges[tile]
        if "matrix" not in own.units:
            neighbours = {other for other in neighbours if not other.reusable}
        offset = 0
        for start, size in sorted((addresses[o].offset, o.bytes) for o in neighbours if ranges[o].overlaps(own)):
            if start - offset >= tile.bytes:
                break
            offset = max(offset, start + size + -size % config.line_bytes)
        if offset + tile.bytes > config.bank_bytes:
            return None
        unlike = [o for o in neighbours if (ranges[o].units, o.copies) != (own.units, tile.copies)]
        unlike += (o for o in neighbours if addresses[o].bank != bank)
        mixing = max(
            (_MIXED_UNITS_COST * (1 + 3 * ("matrix" in ranges[o].units | own.units)) for o in unlike), default=0
        )
        cost = sum(conflicts[tile, other] for other in neighbours) + mixing
        return cost + _NEW_BANK_COST * sum(not tiles for tiles in banks), direction * bank, offset

    def priority(tile: SramTile) -> tuple[bool, bool, bool, float]:
        return "matrix" not in ranges[tile].units, 4 * tile.bytes < largest, tile.copies == 1, ranges[tile].first

    largest = max((tile.bytes for tile in ranges), default=0)
    for tile in sorted(ranges, key=priority):
        candidates = [found for bank in range(len(residents) - tile.copies + 1) if (found := candidate(tile, bank))]
        if not candidates:
            raise TooLarge("scratchpad")
        _, bank, offset = min(candidates)
        addresses[tile] = BankAddress(abs(bank), offset)
        for tiles in residents[abs(bank) : abs(bank) + tile.copies]:
            tiles.append(tile)
    return addresses


def in_place(
    ops: Sequence[Op], live_out: Set[SramTile] = frozenset(), live_in: Set[SramTile] = frozenset()
) -> list[Op]:
    """Has each vector instruction overwrite an operand that it is the last to read, which saves a tile.

    Tiles that other units touch are left alone, and so are the `live_out` tiles, which later code reads. The `live_in`
    tiles are whole tiles of 32-bit words that earlier code wrote, and may be overwritten.
    """
    last_use = {use.tile: i for i, op in enumerate(ops) for use in op.uses.values()}
    pinned = {use.tile for op in ops if op.opcode in _UNITS for use in op.uses.values()} | live_out
    elements = max((tile.bytes // tile.format.size for tile in last_use if tile not in live_in), default=0)
    defined = set(live_in)
    storage: dict[SramTile, SramTile] = {}
    for i, op in enumerate(ops):
        if op.opcode is not Opcode.VECTOR or (to := op.uses["to"].tile) in pinned or to in defined:
            continue
        for use in op.uses.values():
            dies = use.mode is Mode.TILE and use.tile in defined and last_use[use.tile] == i
            size = 4 * elements if use.tile in live_in else use.tile.bytes
            if dies and (use.tile.format, size) == (to.format, to.bytes):
                storage[to] = storage.get(use.tile, use.tile)
                break
        defined.add(to)

    def renamed(op: Op) -> Op:
        uses = {name: replace(use, tile=storage.get(use.tile, use.tile)) for name, use in op.uses.items()}
        return replace(op, fields={**op.fields, **uses})

    return list(map(renamed, ops))


def peak_live_bytes(ops: Sequence[Op]) -> int:
    """Returns the most scratchpad bytes that are live at once in straight-line code."""
    ranges = _live_ranges(ops)
    alive = ([tile.bytes for tile, x in ranges.items() if x.first <= at.first <= x.last] for at in ranges.values())
    return max(map(sum, alive), default=0)


def _live_ranges(body: Sequence[Statement]) -> dict[SramTile, _LiveRange]:
    """A single-buffered tile that one block uses is live from its first use to its last, and any other always."""
    ranges: dict[SramTile, _LiveRange] = {}
    clock = count()

    def visit(block: Sequence[Statement]) -> None:
        number = next(clock)
        for statement in block:
            if isinstance(statement, ForLoop | When | Coroutine):
                visit(statement.body)
            elif isinstance(statement, Op):
                time = next(clock)
                for use in statement.uses.values():
                    live = ranges.setdefault(use.tile, _LiveRange(time, time))
                    live.last = time
                    live.units.add(_UNITS.get(statement.opcode, "vector"))
                    live.blocks.add(number)

    visit(body)
    for tile, live in ranges.items():
        if len(live.blocks) > 1 or tile.copies > 1:
            live.first, live.last = -1, float("inf")
    return ranges


def _bank_conflicts(body: Sequence[Statement]) -> dict[tuple[SramTile, SramTile], float]:
    """Estimates, for each pair of tiles, the time that is lost if they share a bank."""
    ops = list(walk(body))
    work = [max((use.tile.bytes / use.tile.format.size for use in op.uses.values()), default=0) for op in ops]
    conflicts: dict[tuple[SramTile, SramTile], float] = defaultdict(float)
    for op, elements in zip(ops, work, strict=True):
        for pair in permutations(op.reads, 2):
            conflicts[pair] += elements / max(work) * (16 if op.opcode is Opcode.MATMUL else 1)
    return conflicts
