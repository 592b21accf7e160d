"""A stand-in for any GPU, which runs each kernel's tile program in the interpreter."""

import pickle
from dataclasses import dataclass

import numpy as np

from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.interpreter import HopperInterpreter
from tandem.backends.opencl.dialect import OpenCL
from tandem.compiler.tile.ir import argument
from tandem.errors import IndexRangeError
from tests.emulator import Emulator

_built = {}


class Recording:
    def kernel_source(self, name, kernel, schedule, calls):
        source, function = super().kernel_source(name, kernel, schedule, calls)
        _built[source] = kernel, schedule.tiles(kernel), self.tile_program(kernel, schedule)
        assert function.shared_bytes <= schedule.shared_bytes(kernel)
        return source, function


@dataclass(frozen=True)
class RecordingCuda(Recording, Cuda):
    pass


@dataclass(frozen=True)
class RecordingOpenCL(Recording, OpenCL):
    pass


DIALECTS = {
    "sm90": RecordingCuda(processors=3),
    "sm89": RecordingCuda(89, 5, 99 << 10),
    "sm80": RecordingCuda(80, 5, 163 << 10),
    "portable": RecordingOpenCL(processors=5),
}
"""With few processors, a persistent block takes several tiles."""


class Interpreted(Emulator):
    def build(self, manifest):
        return (pickle.dumps({x.name: _built[x.source] for x in manifest.variants}),)

    def load(self, module):
        programs = pickle.loads(module.binaries[0])

        def run(batch, buffers):
            for step in batch.steps:
                memory = [np.asarray(buffers[i])[at:] for i, at in step.buffers]
                try:
                    for call in range(step.variant.calls):
                        _launch(*programs[step.variant.name], memory[call * len(memory) // step.variant.calls :], step)
                except IndexRangeError as error:
                    memory[-1][:24].view(np.int64)[:] = 1, error.index, error.limit

        return run


def _launch(kernel, tiles, program, memory, step):
    arguments = {
        argument(i): x[: len(x) // 8 * 8].view(dtype)
        for i, (dtype, x) in enumerate(zip(kernel.slots, memory, strict=False))
    }
    scalars = zip(kernel.unbacked, memory[len(kernel.slots) :], strict=False)
    sizes = dict(zip(kernel.dims, step.dims, strict=True)) | {size: int(x[:4].view(np.int32)[0]) for size, x in scalars}
    interpreter = HopperInterpreter(program, arguments, sizes)
    for tile in range(interpreter.scalar(tiles)):
        interpreter.run(tile)
