"""The commands that put a chip binary in an embedded system."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tandem.errors import ConfigError
from tandem.model import Model, is_binary, load, locate
from tandem.rtl.tools.parts import LARGEST, PARTS, Part
from tandem.support.files import check_destinations
from tandem.tools.arrays import check_output_name
from tandem.tools.cli.options import CycleLimit, GivenInputs, Inputs, Sizes
from tandem.tools.cli.printing import print_arrays, print_figure, print_resources, print_statistics, write_results

if TYPE_CHECKING:
    from tandem.soc.bitstream import Report

ChipBinary = Annotated[str, typer.Argument(metavar="BINARY", help="A .tdm file.")]


def _open(binary: str, command: str, cycle_limit: int | None = None) -> Model:
    if not is_binary(path := locate(binary)):
        raise ConfigError(
            f"{command} takes a chip binary, whose name ends in .tdm; `tandem compile {binary}` makes one"
        )
    return load(path, cycle_limit=cycle_limit)


def export(
    binary: ChipBinary,
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder.")],
    name: Annotated[str, typer.Option(help="It begins the model's file names and C names.")] = "model",
) -> None:
    """Write a chip binary as a memory image and a C header, with the C runtime."""
    print("Wrote", *_open(binary, "export").export(output, name=name), sep="\n  ")


def soc(
    binary: ChipBinary,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A folder for the design, or an .npz file for the outputs."),
    ] = None,
    board: Annotated[str, typer.Option(help="The only one is ulx3s.")] = "ulx3s",
    part: Annotated[str | None, typer.Option(help=f"Its FPGA: {', '.join(PARTS)}. By default {LARGEST.name}.")] = None,
    mhz: Annotated[float, typer.Option(help="The core's clock, from 25 to 66. A slower design is an error.")] = 50,
    route: Annotated[bool, typer.Option(help="Go on from the design's size to its bitstream.")] = True,
    seed: Annotated[int | None, typer.Option(min=1, max=2**31 - 1, help="Picks the placement.")] = None,
    simulate: Annotated[bool, typer.Option("--simulate", help="Run the model in the SoC under Verilator.")] = False,
    port: Annotated[Path | None, typer.Option(help="Run the model on a board, through this serial port.")] = None,
    input: Inputs = None,
    size: Sizes = None,
    report: Annotated[Path | None, typer.Option(help="A JSON file for the statistics.")] = None,
    cycle_limit: CycleLimit = None,
) -> None:
    """Build a board's SoC around the chip, or run a chip binary in that SoC."""
    from tandem import soc

    soc.check_board(board)
    if simulate and port:
        raise ConfigError("give --simulate or --port, not both")
    if not (simulate or port):
        if input or size or report or cycle_limit:
            raise ConfigError("--input, --size, --report and --cycle-limit need --simulate or --port")
        if not output:
            raise ConfigError("give -o and a folder to build the SoC, or --simulate or --port to run the model in it")
        fpga, model = Part.of(part or LARGEST.name), _open(binary, "soc")
        built = soc.build(model, output, board=board, part=fpga.name, mhz=mhz, route=route, seed=seed)
        return _print_design(built, fpga, output)
    if part or seed or not route:
        raise ConfigError("--part, --seed and --no-route are for building the SoC, without --simulate or --port")
    given, model = GivenInputs(input, size), _open(binary, "soc", cycle_limit)
    check_destinations([output, report], [locate(binary), *given.paths])
    if output:
        check_output_name(output)
    inputs = given.in_order(model.signature)
    model.signature.bind([x.shape for x in inputs])  # A wrong shape fails now, and not after a long build.
    model = soc.connect(model, port, mhz=mhz) if port else soc.simulate(model, mhz=mhz)
    outputs = {name: tensor.numpy() for name, tensor in model(*inputs).items()}
    write_results(outputs, model.stats, output, report)
    print_arrays("Outputs on the board" if port else "Outputs in the simulated SoC", outputs)
    return print_statistics(model.stats)


def _print_design(built: "Report", part: Part, folder: Path) -> None:
    print(f"The SoC on an {part}")
    print_resources(built.used, built.soft_multipliers, part)
    for clock in sorted(built.clocks, key=lambda clock: clock.wanted):
        print_figure("clock", f"{clock.achieved:.1f}", f"MHz, and it needs {clock.wanted:.1f}")
    print(f"Wrote {folder}, " + (f"with the bitstream {built.bitstream}" if built.bitstream else "without a bitstream"))
