"""Extends the tile interpreter to Hopper's warp-specialised programs.

The producer runs first, and fills a queue for each ring. Each consumer then takes its stages from those queues, and
must release every stage once, and before the ring would have had to reuse it.
"""

from collections import Counter, defaultdict

import numpy as np

from tandem.backends.cuda import warp_specialization as hopper
from tandem.backends.cuda.warp_specialization import Action
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.tile import ir
from tandem.compiler.tile.interpreter import Interpreter, poison
from tandem.compiler.tile.ir import Op, dimensions_of


class HopperInterpreter(Interpreter):
    def execute(self, op: Op) -> None:
        match op:
            case hopper.Specialize():
                self._specialize(op)
            case ir.When(condition, body) if dimensions_of(condition):  # One of the producer's threads issues TMA.
                self.block(body)
            case hopper.TmaCopy():
                self._tma_copy(op)
            case hopper.RingOp(ring, action, operands):
                self._ring_op(ring, action, *map(self.scalar, operands))
            case hopper.CurrentStage(result, ring):
                self.define(result, np.array(self._positions[ring]))
            case hopper.FenceRegisters() | hopper.WaitWgmma() | hopper.PingPong():
                pass
            case _:
                super().execute(op)

    def stage(self, buffer: str, number: int) -> Array:
        if hopper.MBARRIERS not in self.program.buffers:
            return super().stage(buffer, number)
        if (buffer, number) not in self._stages:
            kind = self.program.buffers[buffer]
            self._stages[buffer, number] = np.full(kind.shape, poison(kind.dtype))
        return self._stages[buffer, number]

    def _specialize(self, op: hopper.Specialize) -> None:
        self._stages: dict[tuple[str, int], Array] = {}
        self._depths = {ring.name: ring.stages for ring in op.rings}
        self._positions: Counter[str] = Counter()
        self._held: dict[str, list[int]] = defaultdict(list)
        self._released: dict[str, list[int]] = defaultdict(list)
        self.block((*op.producer, ir.CommitCopies(), ir.WaitCopies(0)))
        filled = self._positions
        for consumer in range(2 // op.consumers):
            self._positions = Counter()
            self.block(op.consumer, {ir.CONSUMER: consumer})
        for ring, count in filled.items():
            assert sorted(self._released[ring]) == list(range(count)), f"not every stage of {ring} is released once"

    def _ring_op(self, ring: str, action: Action, count: int = 1) -> None:
        position, held = self._positions[ring], self._held[ring]
        match action:
            case Action.ADVANCE | Action.SKIP:
                self._positions[ring] += count
            case Action.WAIT:
                held.append(position)
                assert position - held[0] < self._depths[ring], f"{ring} waits for a stage that it has not released"
            case Action.RELEASE | Action.RELEASE_PREVIOUS:
                held.remove(released := position if action is Action.RELEASE else position - 1)
                self._released[ring].append(released)

    def _tma_copy(self, op: hopper.TmaCopy) -> None:
        view, target = op.map.at(self.scalar), self.array(op.buffer)
        column, row, *batch = map(self.scalar, op.coordinates)
        rows, columns = np.arange(target.shape[0])[:, None], np.arange(target.shape[1])
        inside = (column + columns < int(view.extents[0])) & (row + rows < int(view.extents[1]))
        start = view.start + sum(index * stride for index, stride in zip(batch, view.strides[1:], strict=True))
        offsets: Array = (int(start) + (row + rows) * int(view.strides[0])) // view.itemsize + column + columns
        target[:] = 0
        target[inside] = self.memory[ir.argument(view.slot)][offsets[inside]]
