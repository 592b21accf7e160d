# amaranth: UnusedElaboratable=no
"""The command that synthesises the chip, for an FPGA or for a library of standard cells."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tandem.errors import ConfigError
from tandem.isa.config import PRESETS, ChipConfig
from tandem.rtl.tools.parts import LARGEST, PARTS, Part
from tandem.tools.cli.printing import print_figure, print_resources

if TYPE_CHECKING:
    from tandem.rtl.core import Core

_FAMILIES = ("ecp5", "xilinx")
_ECP5_MHZ, _SEED = 50, 2


def synth(
    chip: Annotated[str, typer.Option(help=f"{', '.join(PRESETS)}, or a TOML file.")] = "tiny",
    family: Annotated[str | None, typer.Option(help="ecp5 (the default), or xilinx for the 7 series.")] = None,
    part: Annotated[str | None, typer.Option(help=f"An ECP5: {', '.join(PARTS)}. By default {LARGEST.name}.")] = None,
    liberty: Annotated[Path | None, typer.Option(help="A liberty file, for an ASIC's area and timing.")] = None,
    route: Annotated[bool, typer.Option(help="On an ECP5, also place and route, which gives the clock.")] = True,
    mhz: Annotated[
        float | None,
        typer.Option(min=1, help=f"A slower design is an error. On an ECP5 by default {_ECP5_MHZ}."),
    ] = None,
    seed: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Picks an ECP5's placement.")] = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder for the netlist and logs.")] = None,
) -> None:
    """Synthesise the chip for an ECP5, a Xilinx 7-series or an ASIC, and print its size and its clock."""
    from tandem.rtl.core import Core

    if family not in (None, *_FAMILIES):
        raise ConfigError(f"there is no family {family!r}; choose {' or '.join(_FAMILIES)}, or give --liberty")
    if liberty and family:
        raise ConfigError("--liberty is for an ASIC and --family for an FPGA; give one of them")
    if (liberty or family == "xilinx") and (part or seed or not route):
        raise ConfigError("--no-route, --part and --seed are for an ECP5")
    if not route and (mhz or seed):
        raise ConfigError("--no-route gives a size and no clock, so it takes no --mhz or --seed")
    if family == "xilinx" and mhz:
        raise ConfigError("--family xilinx gives a size and no clock, so it takes no --mhz")
    config, device = ChipConfig.of(chip), Part.of(part) if part else LARGEST
    if liberty:
        _for_asic(Core(config), liberty, mhz, output)
    elif family == "xilinx":
        _for_xilinx(Core(config), output)
    else:
        _for_ecp5(Core(config), device, (mhz or _ECP5_MHZ) if route else None, seed or _SEED, output)


def _for_ecp5(core: "Core", part: Part, mhz: float | None, seed: int, logs: Path | None) -> None:
    from tandem.rtl.tools import ecp5

    report = ecp5.synthesize(core, part, mhz=mhz, seed=seed, logs=logs)
    print(f"Chip {core.config}, on an LFE5U-{part.name}, speed grade {ecp5.SPEED_GRADE}")
    print_resources(report.used, report.soft_multipliers, part)
    if report.mhz is not None:
        _print_clock(report.mhz, mhz, "try a --seed, or see the critical path with --output")


def _for_xilinx(core: "Core", logs: Path | None) -> None:
    from tandem.rtl.tools import xilinx

    used = xilinx.synthesize(core, logs=logs)
    as_memory = used.pop("LUTs as memory")
    notes = {"LUTs": f"of which {as_memory:,} are memory", "block RAMs": "of 36 Kib"}
    print(f"Chip {core.config}, on a Xilinx 7-series, as Yosys maps it")
    for name, count in used.items():
        print_figure(name, f"{count:,}", notes.get(name, ""))


def _for_asic(core: "Core", liberty: Path, mhz: float | None, logs: Path | None) -> None:
    from tandem.rtl.tools import asic

    report = asic.synthesize(core, liberty, logs=logs)
    print(f"Chip {core.config}, in the cells of {liberty}, without wires")
    print_figure("cells", f"{report.cells:,}", "")
    print_figure("area", f"{report.area:,.0f}", "in the library's unit, without the SRAMs")
    print_figure("SRAM bits", f"{report.ram_bits:,}", ", ".join(f"{n} × {name}" for name, n in report.rams.items()))
    _print_clock(report.mhz, mhz, "see the critical path with --output")


def _print_clock(achieved: float, wanted: float | None, advice: str) -> None:
    print_figure("clock", f"{achieved:.1f}", "MHz")
    if wanted and achieved < wanted:
        sys.exit(f"tandem: the clock misses {wanted:g} MHz; {advice}")
