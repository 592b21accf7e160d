"""A stand-in for any GPU, which stores each kernel's tile program as text, and runs it in the interpreter."""

import json
from dataclasses import dataclass
from functools import cache

import numpy as np

from tandem.backends.cuda.dialect import Cuda
from tandem.backends.cuda.interpreter import HopperInterpreter
from tandem.backends.gpu.renderer import size_names
from tandem.backends.opencl.dialect import OpenCL
from tandem.compiler.ir import symbolic
from tandem.compiler.tile.parser import parse_program
from tandem.compiler.tile.verifier import verify
from tandem.errors import IndexRangeError
from tests.emulator import Emulator

_built = {}


class Recording:
    def kernel_source(self, name, kernel, schedule, calls):
        source, function = super().kernel_source(name, kernel, schedule, calls)
        _built[source] = {
            "program": str(self.tile_program(kernel, schedule)),
            "tiles": symbolic.show(schedule.tiles(kernel), size_names(kernel)),
            "dims": [dim.name for dim in kernel.dims],
            "unbacked": [size.name for size in kernel.unbacked],
        }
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
        return (json.dumps({x.name: _built[x.source] for x in manifest.variants}).encode(),)

    def load(self, module):
        kernels = json.loads(module.binaries[0])

        @cache
        def parsed(name):
            return kernels[name] | {"program": parse_program(kernels[name]["program"])}

        def run(batch, buffers):
            for step in batch.steps:
                memory = [np.asarray(buffers[i])[at:] for i, at in step.buffers]
                try:
                    for call in range(step.variant.calls):
                        own = memory[call * len(memory) // step.variant.calls :]
                        _launch(own, step, **parsed(step.variant.name))
                except IndexRangeError as error:
                    memory[-1][:24].view(np.int64)[:] = 1, error.index, error.limit

        return run


class _ByName(dict):
    def __missing__(self, symbol):
        return self[symbol.name]


def _launch(memory, step, program, tiles, dims, unbacked):
    slots = {name: buffer.dtype for name, buffer in program.buffers.items() if not buffer.shape}
    arguments = {
        name: memory[i][: len(memory[i]) // 8 * 8].view(dtype) for i, (name, dtype) in enumerate(slots.items())
    }
    measured = [int(x[:4].view(np.int32)[0]) for x in memory[len(slots) :][: len(unbacked)]]
    sizes = _ByName(zip([*dims, *unbacked], [*step.dims, *measured], strict=True))
    numbered = {f"n{i}": x for i, x in enumerate(step.dims)} | {f"m{i}": x for i, x in enumerate(measured)}
    interpreter = HopperInterpreter(program, arguments, sizes)
    for tile in range(symbolic.parse(tiles, numbered)):
        interpreter.run(tile)


def interpret(program, *arguments, tiles=1, **sizes):
    """Runs a program, or its text, on copies of its arguments, and returns those."""
    program = parse_program(program) if isinstance(program, str) else program
    memory = {f"p{slot}": np.array(x) for slot, x in enumerate(arguments)}
    interpreter = HopperInterpreter(program, memory, _ByName(sizes))
    for tile in range(tiles):
        interpreter.run(tile)
    return list(memory.values())


def transformed(text, *passes, **sizes):
    """Returns a program after some passes, each of which must keep it valid and keep its results on random data."""
    verify(program := parse_program(text))
    rng = np.random.default_rng(0)
    arguments = [rng.integers(-3, 4, 1 << 15).astype(x.dtype) for x in program.buffers.values() if not x.shape]
    expected = interpret(program, *arguments, **sizes)
    assert not np.array_equal(expected[0], arguments[0]) and not np.isnan(expected[0]).any()
    for tile_pass in passes:
        verify(program := tile_pass(program))
        for found, wanted in zip(interpret(parse_program(str(program)), *arguments, **sizes), expected, strict=True):
            np.testing.assert_array_equal(found, wanted)
    return program


def operations(program):
    """Returns a program's text without its declarations."""
    return str(program).rpartition("Buffer(")[2].partition("\n")[2]


def buffers(program):
    """Returns the lines that declare a program's own arrays."""
    return "\n".join(line for line in str(program).split("\n") if "Buffer(" in line and "shape=" in line)
