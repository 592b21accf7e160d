"""The exported C runtime, driving the Verilated core from behind a write-back cache."""

import ctypes
import re
import subprocess
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_uint, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tandem as td
from tandem.backends.chip.embedded import export_binary
from tandem.backends.chip.link.interface import Interface
from tandem.backends.chip.runtime import build_binary
from tandem.backends.chip.runtime.verilated import simulation
from tandem.backends.protocol import Options
from tandem.compiler.ir import dtypes
from tandem.errors import ConfigError, FileError
from tandem.isa.assembler import assemble
from tandem.isa.binary import Buffer, Dimension, Request
from tandem.isa.config import PRESETS
from tandem.isa.encoding import Opcode, decode
from tandem.isa.registers import COUNTER_ADDRESSES
from tandem.rtl.tools.verilator import VerilatedPort
from tests.support import ENCODER_INPUTS

ROOT, TINY, LINE = Path(__file__).parents[4], PRESETS["tiny"], 32
STRICT = ["gcc", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-O1"]
SCALE = assemble((ROOT / "examples/scale.s").read_text(), ROOT)
SIZE = CFUNCTYPE(c_int64, c_void_p)


def structure(**fields):
    return type("Structure", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = structure(
    name=c_char_p,
    dtype=c_int,
    rank=c_uint,
    shape=CFUNCTYPE(c_int64, c_void_p, c_uint),
    offset=SIZE,
    bytes=SIZE,
    scale=ctypes.c_float,
    zero_point=c_int32,
)
CRequest = structure(kind=c_int, channel=c_uint32, message=c_char_p, count=c_uint, tensors=POINTER(Tensor))
Fault = structure(code=c_uint32, pc=c_uint32, instruction=c_uint32 * 4, index=c_int32, limit=c_int32)
HOOKS = {
    "read_register": CFUNCTYPE(c_uint32, c_void_p, c_uint32),
    "write_register": CFUNCTYPE(None, c_void_p, c_uint32, c_uint32),
    "clean_cache": CFUNCTYPE(None, c_void_p, c_size_t, c_size_t),
    "invalidate_cache": CFUNCTYPE(None, c_void_p, c_size_t, c_size_t),
    "wait": CFUNCTYPE(None, c_void_p),
    "serve": CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(CRequest)),
}
Host = structure(registers=c_void_p, memory=c_void_p, bus=c_uint32, memory_bytes=c_size_t, context=c_void_p, **HOOKS)
RESULTS = {
    **dict.fromkeys(("model", "tandem_data"), c_void_p),
    **dict.fromkeys(("input", "output"), POINTER(Tensor)),
    **dict.fromkeys(("dim_name", "message", "tandem_fault_name"), c_char_p),
    "fault": POINTER(Fault),
    "tandem_counter": c_uint64,
}


class System:
    """A core, and a CPU whose cache holds all of memory: bytes cross only when the runtime cleans or invalidates."""

    def __init__(self, binary, folder, base=0x1003, on_request=None):
        export_binary(binary, folder)
        sources = [folder / "tandem.c", Path(__file__).with_name("probe.c")]
        options = ["-ffreestanding", "-nostdlib", "-shared", "-fPIC", "-Wl,-z,defs", f"-I{folder}"]
        subprocess.run([*STRICT, *options, *sources, "-o", folder / "model.so"], check=True)
        self.c, self.image = ctypes.CDLL(str(folder / "model.so")), (folder / "model.bin").read_bytes()
        for name, result in RESULTS.items():
            getattr(self.c, name).restype = result
        self.statuses = re.findall(r"TANDEM_(\w+)", (folder / "tandem.h").read_text().split("enum {")[1].split("}")[0])

        size, first = self.c.memory_bytes(), base - base % LINE
        self.port, self.on_request = VerilatedPort(simulation(TINY)), on_request
        self.port.resize((base + size) // 128 * 128 + 128)
        self.dram = self.port.memory[first:]
        self.dram[:] = 0xA5
        self.cache, self.clean = self.dram.copy(), self.dram.copy()
        hooks = {name: kind(getattr(self, name)) for name, kind in HOOKS.items()}
        self.host = Host(None, self.cache.ctypes.data + base - first, base, size, None, **hooks)
        self.runtime = (c_uint64 * 128)()

    def read_register(self, _, address):
        return self.port.read_register(address)

    def write_register(self, _, address, word):
        self.port.write_register(address, word)

    def wait(self, _):
        self.port.wait(200)

    def lines(self, start, size):
        offset = start - self.cache.ctypes.data
        span = slice(offset // LINE, -(-(offset + size) // LINE))
        return (x.reshape(-1, LINE)[span] for x in (self.dram, self.cache, self.clean))

    def clean_cache(self, _, start, size):
        dram, cache, clean = self.lines(start, size)
        dirty = (cache != clean).any(axis=1)
        dram[dirty] = clean[dirty] = cache[dirty]

    def invalidate_cache(self, _, start, size):
        dram, cache, clean = self.lines(start, size)
        cache[:] = clean[:] = dram

    def serve(self, _, runtime, request):
        request = request.contents
        return self.on_request(request.kind, [self.array(request.tensors[i]) for i in range(request.count)])

    def call(self, function, *arguments):
        return self.statuses[getattr(self.c, f"tandem_{function}")(self.runtime, *arguments)]

    def open(self):
        return self.call(
            "open", ctypes.byref(self.host), c_void_p(self.c.model()), self.image, c_size_t(len(self.image))
        )

    def set_dims(self, *sizes):
        self.dims = (c_int32 * len(sizes))(*sizes)
        return self.call("set_dims", self.dims, len(sizes))

    def array(self, tensor):
        start = self.c.tandem_data(self.runtime, ctypes.byref(tensor)) - self.cache.ctypes.data
        shape = [tensor.shape(self.dims, axis) for axis in range(tensor.rank)]
        return self.cache[start : start + tensor.bytes(self.dims)].view(dtypes.ALL[tensor.dtype]).reshape(shape)

    def run(self, inputs, limit=0):
        for name, array in inputs.items():
            self.array(self.c.input(name.encode()).contents)[...] = array
        return self.call("run", c_uint64(limit))

    def output(self, name):
        return self.array(self.c.output(name.encode()).contents)


@pytest.fixture
def model(encoder):
    return td.load(encoder, chip="tiny", dims={"batch": (1, 4), "length": (1, 9)})


@pytest.mark.parametrize("base", [0x1003, 0x7FFF_FA01, 0xC000_0000], ids=hex)
def test_a_model_gives_the_simulator_s_bits_at_each_size_and_any_address(model, base, tmp_path, rng):
    system = System(model.binary, tmp_path, base)
    assert system.open() == "OK"
    for shape in (2, 3), (1, 7):
        inputs = {"ids": rng.integers(50, size=shape), "mask": rng.integers(2, size=shape)}
        assert (system.set_dims(*shape), system.run(inputs)) == ("OK", "OK")
        np.testing.assert_array_equal(system.output("y"), model(**inputs)["y"].numpy(), strict=True)
        assert system.c.tandem_counter(system.runtime, COUNTER_ADDRESSES["cycles"]) == model.stats.cycles


def test_a_fault_is_reported_and_the_chip_runs_again(model, tmp_path):
    system = System(model.binary, tmp_path)
    assert (system.open(), system.set_dims(2, 3)) == ("OK", "OK")
    assert system.run(ENCODER_INPUTS | {"ids": 77}) == "FAULTED"
    fault = system.c.fault(system.runtime).contents
    assert (system.c.tandem_fault_name(fault.code), fault.index, fault.limit) == (b"index", 77, 50)
    assert decode(int.from_bytes(bytes(fault.instruction), "little")).opcode is Opcode.LOAD
    assert system.run(ENCODER_INPUTS, limit=300) == "CYCLE_LIMIT"
    assert [system.call(x) for x in ("start", "start", "poll")] == ["OK", "BUSY", "RUNNING"]
    assert [system.set_dims(2, 3), system.call("stop"), system.call("poll")] == ["BUSY", "OK", "STOPPED"]
    assert system.run(ENCODER_INPUTS) == "OK"
    np.testing.assert_array_equal(system.output("y"), model(**ENCODER_INPUTS)["y"].numpy())


def test_a_run_that_another_runtime_stops_is_no_success(model, tmp_path):
    system = System(model.binary, tmp_path)
    assert (system.open(), system.set_dims(2, 3), system.run(ENCODER_INPUTS)) == ("OK", "OK", "OK")
    assert system.call("start") == "OK"
    first, system.runtime = system.runtime, type(system.runtime)()
    assert system.open() == "OK"
    system.runtime = first
    assert system.call("poll") == "STOPPED"


def test_requests_are_served(tmp_path):
    feeder, receiver = td.Feeder([np.zeros(5, np.int32)]), td.Receiver(print)

    def program():
        for _ in range(2):
            receiver(feeder() * 3)

    binary = build_binary(td.jit(program).graph(), Options(chip=TINY))
    items, received = [], []

    def on_request(kind, arrays):
        if kind == 1:
            received.append(arrays[0].tolist())
        elif items:
            has_item, item = sorted(arrays, key=np.size)
            has_item[...], item[...] = items.pop(0)
        else:
            return 1
        return 0

    system = System(binary, tmp_path, on_request=on_request)
    assert (system.open(), system.set_dims(), system.run({})) == ("OK", "OK", "NOT_SERVED")
    items[:] = (1, range(5)), (0, 0)
    assert system.run({}) == "CHECK_FAILED"
    assert Request("fail", system.c.message(system.runtime).decode()) in binary.requests
    items[:] = (1, -1), (1, 7)
    assert system.run({}) == "OK"
    assert received == [[0, 3, 6, 9, 12], [-3] * 5, [21] * 5]


@pytest.mark.parametrize(
    ("change", "status"),
    [({"queue_depth": 8}, "WRONG_CHIP"), ({"float8": False}, "WRONG_CHIP"), ({"columns_per_lane": 1}, "OK")],
)
def test_the_chip_s_identity_is_checked(change, status, tmp_path):
    system = System(replace(SCALE, config=replace(TINY, **change)), tmp_path)
    assert (system.open(), system.set_dims(3), system.call("run", c_uint64(0))) == (status,) * 3


def test_what_does_not_fit_is_refused(tmp_path):
    system = System(SCALE, tmp_path)
    system.host.memory_bytes = 125 + len(system.image) + 1024
    assert (system.open(), system.call("start")) == ("OK", "BAD_DIMS")
    assert [system.set_dims(*x) for x in ([-1], [1000001], [], [128])] == ["BAD_DIMS"] * 3 + ["OK"]
    assert (system.set_dims(129), system.call("start")) == ("OUT_OF_MEMORY",) * 2
    assert system.c.tandem_data(system.runtime, system.c.input(b"x")) is None
    system.host.memory_bytes -= 1025
    assert system.open() == "OUT_OF_MEMORY"
    system.host.bus = 2**32 - 1
    assert system.open() == "BAD_MEMORY"
    export_binary(replace(SCALE, words=SCALE.words[::-1]), tmp_path / "other")
    system.image = (tmp_path / "other/model.bin").read_bytes()
    assert system.open() == "WRONG_IMAGE"
    system.port.read_register = lambda _: 0
    assert system.open() == "NO_CHIP"


def test_names_stay_text_and_sizes_round_down(tmp_path):
    names = ['*/ "); int x; /*\n#error', "trigraph??/", "é\x017%s\\"]
    binary = replace(
        SCALE,
        dims=(Dimension(names[0], 0, 99),),
        inputs=(Buffer(names[1], "int64", ("r4",), "0", 2**-20, -3),),
        outputs=(Buffer(names[2], "bool", ("9 + (3 - 2*r4) // (r4 - 1)", "max(r4 - 4, 0)"), "400"),),
        workspace="600",
        requests=(Request("fail", names[0] + "\0\ud800"),),
    )
    system, signature = System(binary, tmp_path), Interface.of(binary).signature
    assert (system.open(), system.c.dim_name(0).decode()) == ("OK", names[0])
    assert dtypes.ALL[system.c.input(names[1].encode()).contents.dtype] == np.int32
    assert [getattr(system.c.input(names[1].encode()).contents, x) for x in ("scale", "zero_point")] == [2**-20, -3]
    assert not system.c.input(b"trigraph")
    for size in range(8):
        assert system.set_dims(size) == "OK"
        assert system.output(names[2]).shape == signature.outputs[0].shape_at({signature.dims[0]: size})
    assert system.set_dims(99) == "BAD_MODEL"


def test_the_examples_compile(tmp_path):
    SCALE.save(tmp_path / "m.tdm")
    model = td.load(tmp_path / "m.tdm")
    model.export(tmp_path)
    bare = ["-ffreestanding", "-DCHIP_ADDRESS=0x80000000", "-c", ROOT / "examples/c/bare_metal.c"]
    subprocess.run([*STRICT, "-I.", *bare], cwd=tmp_path, check=True)
    subprocess.run([*STRICT, "-I.", ROOT / "examples/c/linux.c", "tandem.c"], cwd=tmp_path, check=True)
    assert [path.name for path in model.export(tmp_path, name="second")][:2] == ["second.bin", "second.h"]
    subprocess.run([*STRICT, "-include", "model.h", "-include", "second.h", "-c", "tandem.c"], cwd=tmp_path, check=True)


def test_what_cannot_be_exported_is_refused(encoder, tmp_path):
    for name in ("a-b", "../a", "tandem", "é", ""):
        with pytest.raises(ConfigError, match="must be a C identifier"):
            export_binary(SCALE, tmp_path / "out", name)
    with pytest.raises(FileError, match="64-bit integers cannot compute"):
        export_binary(replace(SCALE, workspace="r4*r4*r4*r4"), tmp_path / "out")
    with pytest.raises(ConfigError, match="only a model on sim or rtl"):
        td.load(encoder, device="numpy").export(tmp_path / "out")
    assert not (tmp_path / "out").exists()
