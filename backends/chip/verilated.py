"""The device `rtl`: the chip's Verilog under Verilator, built once for each configuration."""

import os
import platform
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tandem import progress
from tandem.backends.cache import cached
from tandem.errors import ConfigError
from tandem.isa.config import ChipConfig
from tandem.isa.host import Chip, Counters, Launch, Trace
from tandem.rtl import verilator
from tandem.rtl.driver import Driver
from tandem.rtl.verilator import Simulation, VerilatedPort


def simulation(config: ChipConfig, *, waveforms: bool = False) -> Simulation:
    def build() -> Simulation:
        from tandem.rtl.export import core_verilog

        with progress.task("Building the RTL with Verilator, once for this chip"):
            return Simulation.build(core_verilog(config), config, waveforms=waveforms)

    return cached(Simulation, (config, waveforms, verilator.version(), platform.machine()), build, ("isa", "rtl"))


def open_chip(config: ChipConfig) -> Chip:
    return Driver(VerilatedPort(simulation(config)))


@dataclass(frozen=True)
class Waveform:
    """A VCD file that each run on `rtl` writes, of the cycles from `first` to `last`."""

    path: str | os.PathLike[str]
    first: int = 0
    last: int = 1000

    def __post_init__(self) -> None:
        if not 0 <= self.first <= self.last < 2**63:
            raise ConfigError(f"a waveform needs cycles 0 <= first <= last, not {self.first}:{self.last}")
        if Path(self.path).suffix != ".vcd":
            raise ConfigError(f"a waveform is written as VCD, so its name must end in .vcd, unlike {self.path}")

    def open_chip(self, config: ChipConfig) -> Chip:
        return _RecordingDriver(VerilatedPort(simulation(config, waveforms=True)), self)


class _RecordingDriver(Driver):
    def __init__(self, port: VerilatedPort, waveform: Waveform) -> None:
        super().__init__(port)
        self._recording = partial(port.recording, Path(waveform.path), waveform.first, waveform.last)

    def run(
        self, launch: Launch, report: Callable[[int], None] = lambda _: None, trace: Trace | None = None
    ) -> Counters:
        with self._recording():
            return super().run(launch, report, trace)
