"""Stage placement: which thread blocks run each stage, and so which dependencies cross between blocks."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from tandem.backends.gpu.megakernel.basic_blocks import BasicBlock, Buffer, ControlFlowGraph, Stage
from tandem.backends.gpu.megakernel.costs import StageCosts
from tandem.backends.gpu.megakernel.machine import SyncScope
from tandem.backends.gpu.megakernel.partition import Assignment, WorkPartition

REPLICATED = Assignment(replicated=True)
_SCALAR_BYTES, _REPLICATED_BYTES = 16, 16 << 10


class StagePlacement:
    """The assignment of each stage to blocks.

    A buffer that every block computes is *replicated*: each has its own copy, and reads it without a wide barrier.
    """

    def __init__(self, cfg: ControlFlowGraph, scope: SyncScope, costs: StageCosts) -> None:
        self.cfg, self.scope, self.costs = cfg, scope, costs
        self.assignments: dict[Stage, Assignment] = {}
        if scope.blocks == 1:
            self.assignments = dict.fromkeys(cfg.stages, Assignment())
            return
        self.assignments = {stage: REPLICATED for stage in cfg.stages if not stage.work}
        for buffer in cfg.buffers:
            is_scalar = all(x.most_bytes <= _SCALAR_BYTES for stage in buffer.writers for x in stage.slots)
            if buffer.is_condition or (is_scalar and not buffer.is_transferred):
                self.assignments |= dict.fromkeys(buffer.writers, REPLICATED)

    def is_replicated(self, buffer: Buffer) -> bool:
        return bool(buffer.writers) and self.assignments.get(buffer.writers[0]) is REPLICATED

    def blocks(self, assignment: Assignment) -> range:
        if assignment.replicated:
            return range(self.scope.blocks)
        return range(assignment.first, assignment.first + assignment.partition.blocks)

    def crosses(self, earlier: Stage, later: Stage, buffer: Buffer | None) -> bool:
        """Tells whether one block may touch bytes of the buffer that another block touched."""
        if buffer is None or self.is_replicated(buffer):
            return False
        one, other = (self.owners(stage, buffer) for stage in (earlier, later))
        return one is None or one != other

    def owners(self, stage: Stage, buffer: Buffer) -> Hashable:
        """Returns a key that is equal for stages that give each byte to the same block, or None if bytes are shared."""
        assignment = self.assignments[stage]
        if assignment.replicated or not stage.work:
            return None if assignment.replicated else assignment.first
        if assignment.partition.blocks == 1:
            return assignment.first
        ownership = stage.work.ownership(assignment.partition, stage.slots[buffer])
        return ownership and (assignment.first, assignment.partition.blocks, ownership.nbytes)


def resident_bytes(cfg: ControlFlowGraph) -> dict[Buffer, int]:
    """Returns the size of each buffer that is live into the busiest basic block, such as a weight, in order of use."""
    busiest = max(cfg, key=lambda basic_block: basic_block.frequency * len(basic_block.stages))
    own, stages = set(busiest.stages), [stage for stage in busiest.stages if stage.work]
    return {x: x.most_bytes for stage in stages for x in stage.slots if x.is_given or not own.issuperset(x.writers)}


def pipelined(cfg: ControlFlowGraph, scope: SyncScope, costs: StageCosts) -> StagePlacement:
    """Places stages as a pipeline: each block holds some weights, and runs the stages that use or follow them."""
    placement, resident = StagePlacement(cfg, scope, costs), resident_bytes(cfg)
    bytes_per_block, held = sum(resident.values()) / scope.blocks, 0
    block_of: dict[Buffer, int] = {}
    for buffer, size in resident.items():
        block_of[buffer] = min(int((held + size / 2) / bytes_per_block), scope.blocks - 1)
        held += size
    assignments, numbers = placement.assignments, {stage: i for i, stage in enumerate(cfg.stages)}

    def follow(stage: Stage, neighbours: list[tuple[Stage, Buffer | None]]) -> None:
        placed = [x for x, _ in neighbours if not assignments.get(x, REPLICATED).replicated]
        if placed:
            assignments[stage] = assignments[min(placed, key=lambda x: abs(numbers[x] - numbers[stage]))]

    for stage in (stage for stage in numbers if stage not in assignments):
        if weights := [x for x in stage.slots if x in block_of and not placement.is_replicated(x)]:
            assignments[stage] = Assignment(block_of[max(weights, key=lambda x: (bool(x.writers), x.most_bytes))])
        else:
            follow(stage, stage.needs)
    for stage in (stage for stage in reversed(numbers) if stage not in assignments):
        follow(stage, stage.needed_by)
        assignments.setdefault(stage, Assignment())
    return placement


def partitioned(cfg: ControlFlowGraph, scope: SyncScope, costs: StageCosts, *, replicating: bool) -> StagePlacement:
    """Partitions each stage in turn so that it finishes soonest. A second pass knows what the later stages chose."""
    placement = StagePlacement(cfg, scope, costs)
    fixed = set(placement.assignments)
    for basic_block in cfg:
        for _ in range(2):
            _ListScheduler(placement, replicating).run(basic_block, fixed)
    return placement


class _ListScheduler:
    """One greedy pass over a basic block. An *epoch* is the time between two barriers of the whole scope."""

    def __init__(self, placement: StagePlacement, replicating: bool) -> None:
        self.placement, self.replicating, self.scope = placement, replicating, placement.scope
        self.ends: dict[Stage, tuple[int, float]] = {}
        """This gives each stage's epoch, and the time within it at which the stage ends."""
        self.loads: dict[int, list[float]] = defaultdict(lambda: [0.0] * self.scope.blocks)
        self.lengths: dict[int, float] = defaultdict(float)

    def run(self, basic_block: BasicBlock, fixed: set[Stage]) -> None:
        assignments = self.placement.assignments
        for stage in basic_block.stages:
            ready = max((self.ends[earlier][0] for earlier, _ in stage.needs), default=0)
            options = [assignments[stage]] if stage in fixed else list(dict.fromkeys(self._options(stage, ready)))
            trials = [(self._trial(stage, assignment, ready), assignment) for assignment in options]
            (_, epoch, end), assignment = min(trials, key=lambda trial: trial[0][0])
            assignments[stage], self.ends[stage] = assignment, (epoch, end)
            self.lengths[epoch] = max(self.lengths[epoch], end)
            working = self.placement.costs.of(stage.work, assignment.partition).working
            for block in self.placement.blocks(assignment):
                self.loads[epoch][block] += working

    def _options(self, stage: Stage, ready: int) -> Iterator[Assignment]:
        """Yields the candidate assignments of a stage, in order of preference."""
        work, output, assignments = stage.work, stage.buffers[0], self.placement.assignments
        assert work
        if (
            self.replicating
            and len(output.writers) == 1
            and output.most_bytes <= _REPLICATED_BYTES
            and not output.is_transferred
        ):
            yield REPLICATED
        for other, buffer in (*stage.needs, *stage.needed_by):
            if buffer and other.work and (assignment := assignments.get(other)) and not assignment.replicated:
                if assignment.partition.blocks == 1:
                    yield assignment
                elif ownership := other.work.ownership(assignment.partition, other.slots[buffer]):
                    partitions = work.matching_partitions(
                        stage.slots[buffer][0], assignment.partition.blocks, ownership
                    )
                    yield from (Assignment(assignment.first, partition) for partition in partitions)
        partitions = [*work.widest_partitions(self.scope.blocks), WorkPartition()]
        for partition in partitions:
            firsts = range(0, self.scope.blocks - partition.blocks + 1, partition.blocks)
            yield Assignment(min(firsts, key=self.loads[ready].__getitem__), partition)
        costs = self.placement.costs
        round_robin = costs.of(work, WorkPartition(self.scope.blocks)).working
        if min(costs.of(work, partition).working for partition in partitions) > 1.5 * round_robin + self.scope.barrier:
            yield Assignment(0, WorkPartition(self.scope.blocks))

    def _trial(self, stage: Stage, assignment: Assignment, ready: int) -> tuple[float, int, float]:
        """Returns an assignment's score, lower being better, with the epoch and the time at which it would end."""
        placement, barrier = self.placement, self.scope.barrier
        placement.assignments[stage] = assignment
        epoch = max((self.ends[x][0] + placement.crosses(x, stage, cause) for x, cause in stage.needs), default=0)
        blocks = placement.blocks(assignment)
        waits = [self.ends[x][1] for x, _ in stage.needs if self.ends[x][0] == epoch]
        start = max([*waits, *self.loads[epoch][blocks.start : blocks.stop]])
        end = start + placement.costs.of(stage.work, assignment.partition).total
        splits_from_user = any(
            placement.crosses(stage, later, cause) if later in placement.assignments else not assignment.replicated
            for later, cause in stage.needed_by
        )
        # One remote producer forces the barrier, but each counts, since the others may yet be moved.
        remote_producers = {
            x for x, cause in stage.needs if self.ends[x][0] == ready and placement.crosses(x, stage, cause)
        }
        delay = self.lengths[ready] + barrier / 2 if epoch > ready else 0
        return delay + end + barrier / 2 * (splits_from_user + len(remote_producers)), epoch, end
