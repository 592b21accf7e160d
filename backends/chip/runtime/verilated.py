"""The device `rtl`: the chip's Verilog under Verilator, built once for each configuration."""

import os
import platform
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tandem.backends.cache import cached
from tandem.errors import ConfigError
from tandem.isa.config import ChipConfig
from tandem.isa.host import Chip, Counters, Launch, Trace, Wiring
from tandem.rtl.driver import Driver, supervise
from tandem.rtl.tools import verilator
from tandem.rtl.tools.verilator import Simulation, VerilatedPort
from tandem.support import progress


def simulation(config: ChipConfig, *, waveforms: bool = False) -> Simulation:
    def build() -> Simulation:
        from tandem.rtl.tools.export import core_verilog

        with progress.task("Building the RTL with Verilator, once for this chip"):
            return Simulation.build(core_verilog(config), config, waveforms=waveforms)

    return cached(Simulation, (config, waveforms, verilator.version(), platform.machine()), build, ("isa", "rtl"))


def open_chip(config: ChipConfig) -> Chip:
    return Driver(VerilatedPort(simulation(config)))


class LinkedCores:
    """Verilated cores that are joined by their links. This implements `host.Linked`."""

    def __init__(self, config: ChipConfig, wiring: Wiring) -> None:
        built = simulation(config)
        self._ports = [VerilatedPort(built) for _ in wiring]
        self.chips = list(map(Driver, self._ports))
        for port, neighbours in zip(self._ports, wiring, strict=True):
            for link, number in enumerate(neighbours):
                port.connect(link, self._ports[number])

    def run(
        self, launches: Sequence[Launch], report: Callable[[int], None], traces: Sequence[Trace | None]
    ) -> list[Counters]:
        """Runs all cores. Each has its own clock until it has been started, so that all start in the same cycle."""
        for chip, port, launch, trace in zip(self.chips, self._ports, launches, traces, strict=True):
            port.share_clock([port])
            chip.start(launch, trace)
        for port in self._ports:
            port.share_clock(self._ports)
        return supervise(self.chips, launches, report)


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
