"""Lays out a block's buffers in shared memory: swizzles or padding against bank conflicts, and offsets by liveness."""

import sys
from collections import Counter
from dataclasses import replace

from tandem.compiler.ir.symbolic import round_up
from tandem.compiler.tile import ir
from tandem.compiler.tile.ir import Block, Memory, Program, accesses, walk

_PADDING_BYTES = 16


def swizzle(program: Program) -> Program:
    """Swizzles the matrices that tensor cores read, and pads the rows of other matrices, against bank conflicts."""
    buffers = dict(program.buffers)
    for op in walk(program.body):
        if isinstance(op, ir.Dot) and op.instruction:
            for address in accesses(op)[0]:
                buffer = buffers[address.buffer]
                buffers[address.buffer] = replace(buffer, swizzled=buffer.memory is Memory.SHARED)
    for name, buffer in buffers.items():
        if len(buffer.shape) == 2 and buffer.memory is Memory.SHARED and not buffer.swizzled:
            buffers[name] = replace(buffer, padding=max(_PADDING_BYTES // buffer.dtype.itemsize, 4))
    return replace(program, buffers=buffers)


def allocate(program: Program) -> Program:
    """Gives each buffer the lowest offset that is free while it lives. A pipeline's buffers gain an axis of stages."""
    buffers = dict(program.buffers)
    for op in walk(program.body):
        if isinstance(op, ir.Pipeline):
            buffers |= {name: replace(buffers[name], stages=op.stages) for name in op.buffers}
    lives, placed = dict.fromkeys(buffers, (0, sys.maxsize)) | _lifetimes(program.body), list[str]()
    for name, buffer in buffers.items():
        if buffer.shape and buffer.memory is Memory.SHARED:
            start, (first, last) = 0, lives[name]
            rivals = (buffers[x] for x in placed if lives[x][0] <= last and first <= lives[x][1])
            for other in sorted(rivals, key=lambda x: x.start):
                if start + buffer.nbytes > other.start:
                    start = max(start, int(round_up(other.start + other.nbytes, _PADDING_BYTES)))
            buffers[name] = replace(buffer, start=start)
            placed.append(name)
    return replace(program, buffers=buffers)


def _lifetimes(body: Block) -> dict[str, tuple[int, int]]:
    """Returns the first and the last operation at which each buffer is live.

    A buffer lives through any loop that it is also used outside of, and a pipeline's through the pipeline.
    """
    uses = Counter(name for op in walk(body) for name in _buffers(op))
    lives: dict[str, tuple[int, int]] = {}
    for time, op in enumerate(walk(body)):
        inside = list(walk([op]))
        names = _buffers(op)
        if isinstance(op, ir.Loop | ir.Pipeline):
            names = [x for x, count in Counter(x for y in inside for x in _buffers(y)).items() if count < uses[x]]
            names += op.buffers if isinstance(op, ir.Pipeline) else []
        for name in names:
            first, last = lives.get(name, (time, time))
            lives[name] = first, max(last, time + len(inside) - 1)
    return lives


def _buffers(op: ir.Op) -> list[str]:
    return [address.buffer for side in accesses(op) for address in side]
