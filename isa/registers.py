"""The registers through which a host drives the chip, over AXI4-Lite."""

from enum import IntEnum, IntFlag

from amaranth.lib import data

from tandem.isa.config import FEATURES, ChipConfig
from tandem.isa.encoding import Unit

ADDRESS_BITS = 9
IDENTITY = int.from_bytes(b"TDM1", "big")


class Register(IntEnum):
    """Byte addresses. Those at the end are the first of several."""

    ID = 0x00
    CONFIG = 0x04
    CONTROL = 0x08
    STATUS = 0x0C
    PROGRAM = 0x10
    LENGTH = 0x14
    PC = 0x18
    FAULT_PC = 0x1C
    FAULT_INDEX = 0x20
    FAULT_LIMIT = 0x24
    INSPECT = 0x28
    FEATURES = 0x2C
    INSTRUCTION = 0x30
    UNIT_PC = 0x40
    CAUSES = 0x50
    COUNTERS = 0x80
    SCALARS = 0x100


MEANINGS = {
    Register.ID: f"`0x{IDENTITY:08x}`",
    Register.CONFIG: "the configuration",
    Register.CONTROL: "write only: start, stop, or acknowledge the interrupt",
    Register.STATUS: "how the chip stands",
    Register.PROGRAM: "writable: the program's address in memory",
    Register.LENGTH: "writable: its length in words",
    Register.PC: "the word that the sequencer last reached",
    Register.FAULT_PC: "the word that faulted",
    Register.FAULT_INDEX: "after an index fault, the index",
    Register.FAULT_LIMIT: "and its limit",
    Register.INSPECT: "writable: a word of instruction RAM",
    Register.FEATURES: f"a bit for each of {', '.join(FEATURES)}, from the lowest: 1 if the chip lacks it",
    Register.INSTRUCTION: "four registers: that word, while the chip is idle",
    Register.UNIT_PC: "for each of load, store, matrix and vector: its oldest instruction in progress, or all ones",
    Register.CAUSES: "the cycles of each cause, laid out as the counters are",
    Register.COUNTERS: "the counters, each as a low and a high register",
    Register.SCALARS: "r0 to r63, writable while the chip is idle",
}


class Control(IntFlag):
    START = 1
    STOP = 2
    ACKNOWLEDGE = 4


STATUS = data.StructLayout({"running": 1, "interrupt": 1, "fault": 3})
CONFIG = data.StructLayout(
    {
        "array": 3,
        "scratchpad_kib": 4,
        "banks": 3,
        "bus_bytes": 3,
        "queue_depth": 3,
        "instruction_words": 5,
        "memory_latency": 11,
    }
)
"""Each field but the latency holds a base-2 logarithm."""

ACTIVITIES = ("busy", "blocked", "idle")
"""In each cycle a unit is working, or has an instruction that may not start, or has none."""
COUNTERS = ("cycles", "read_bytes", "write_bytes", *(f"{u.name.lower()}_{what}" for what in ACTIVITIES for u in Unit))
WORKERS = (Unit.MATRIX, Unit.VECTOR, Unit.LOAD, Unit.STORE)
CAUSES = (*(unit.name.lower() for unit in WORKERS), "latency", "sequencer")
"""A cycle goes to the first of these units that is busy; else to latency, if an instruction is in progress."""
CAUSE_COUNTERS = tuple(f"{cause}_cause" for cause in CAUSES)
COUNTER_ADDRESSES = {
    name: first + 8 * i
    for first, names in ((Register.COUNTERS, COUNTERS), (Register.CAUSES, CAUSE_COUNTERS))
    for i, name in enumerate(names)
}
COUNTER_BITS = 48


def config_word(config: ChipConfig) -> int:
    settings = {name: getattr(config, name) for name, _ in CONFIG}
    fields = {name: n if name == "memory_latency" else n.bit_length() - 1 for name, n in settings.items()}
    return int(CONFIG.const(fields).as_bits())


def features_word(config: ChipConfig) -> int:
    return sum((not getattr(config, name)) << bit for bit, name in enumerate(FEATURES))


def config_of(word: int, features: int = 0) -> ChipConfig:
    fields = CONFIG.from_bits(word)
    settings = {name: fields[name] if name == "memory_latency" else 1 << fields[name] for name, _ in CONFIG}
    return ChipConfig(**settings, **{name: not features >> bit & 1 for bit, name in enumerate(FEATURES)})
