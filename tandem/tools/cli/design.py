"""The commands for designing a chip around a model."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from tandem.backends import get_backend
from tandem.backends.chip.runtime.replay import find_layer, snapshot_of
from tandem.backends.chip.runtime.verilated import open_chip
from tandem.compiler.ir.signature import Signature
from tandem.errors import ConfigError, printable
from tandem.model import import_graph, is_binary, load, locate
from tandem.profiles import pareto
from tandem.profiles.table import aligned
from tandem.quantization import float_precision
from tandem.rtl.tools.parts import LARGEST, PARTS, Part
from tandem.runtime import runner
from tandem.support.files import check_destinations, write_atomically
from tandem.tools import sweeps
from tandem.tools.cli.options import (
    Calibration,
    Chip,
    Dims,
    Energies,
    GivenInputs,
    Inputs,
    Memory,
    MeshLengths,
    Mhz,
    MicroBatches,
    Plans,
    Precision,
    Sizes,
    Source,
    WaveformCycles,
    WaveformFile,
    memory_file,
    one_chip,
    parse_ranges,
    parse_settings,
    parse_waveform,
    read_samples,
    uncompiled,
)
from tandem.tools.cli.printing import print_ranges


def sweep(
    model: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="A CSV file. The plot goes beside it.")],
    vary: Annotated[list[str], typer.Option(metavar="SETTING=A,B,...", help="The values to try. Repeat it.")],
    chip: Chip = None,
    memory: Memory = None,
    input: Inputs = None,
    dtype: Precision = None,
    calibration: Calibration = None,
    dim: Dims = None,
    size: Sizes = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Chips at a time. By default one for each core.")] = None,
    mesh: MeshLengths = None,
    shard: Plans = None,
    micro_batches: MicroBatches = None,
    part: Annotated[
        str, typer.Option(help=f"The ECP5 that a chip must fit to be on the Pareto front: {', '.join(PARTS)}, or none.")
    ] = LARGEST.name,
    mhz: Mhz = None,
    energies: Energies = None,
) -> None:
    """Time a model on every combination of some chip settings, and plot cycles against area. It resumes."""
    samples = read_samples(calibration)
    options, ranges, given = (
        runner.make_options(float_precision(dtype, samples), chip, memory=memory, mhz=mhz, energies=energies),
        parse_ranges(dim),
        GivenInputs(input, size),
    )
    fpga = None if part == "none" else Part.of(part)
    fixed = {"mesh": mesh, "shard": shard, "micro_batches": micro_batches}
    if "preset" in (choices := parse_settings(vary)) and chip is not None:
        raise ConfigError("--vary preset chooses the chips to start from, so leave out --chip")
    chips = sweeps.grid(options.chip, {name: [x] for name, x in fixed.items() if x} | choices)
    path, plot = uncompiled(model, "sweep"), output.with_suffix(".pareto.html")
    if output.suffix.lower() != ".csv":
        raise ConfigError(f"a sweep is written as CSV, so its name must end in .csv, unlike {output}")
    check_destinations([output, plot], [path, calibration, energies, memory_file(memory), *given.paths])
    signature = Signature.of(graph := import_graph(path, ranges, samples, replace(options.chip, floats=True)))
    integer_graph = None
    if samples is not None and not all(x["floats"] for x in chips):
        integer_graph = import_graph(path, ranges, samples, replace(options.chip, floats=False))
    print_ranges(signature, ranges)
    job = sweeps.Job(
        graph,
        given.in_order(signature),
        float_precision(dtype, samples),
        options.operating_point,
        integer_graph,
        options.memory,
    )
    varied = [x for x in sweeps.CHOICES if len({str(chip.get(x)) for chip in chips}) > 1]

    def report(row: sweeps.Row) -> None:
        result = printable(row["problem"]) or f"{int(row['cycles']):,} cycles"
        print(*(f"{name}={row[name]}" for name in varied), f" {result}", flush=True)

    rows = sweeps.sweep(job, chips, output, jobs or len(os.sched_getaffinity(0)), report, fpga)
    if not any(row["cycles"] for row in rows):
        raise ConfigError(f"none of these chips can run the model; {output} says why")
    write_atomically(plot, pareto.page(printable(model), rows, sweeps.CHOICES).encode())
    print("", *aligned(pareto.cells(rows, sweeps.CHOICES), 0), sep="\n")
    if not any(row["pareto"] == "true" for row in rows):
        print(f"\nNo chip fits an {fpga}, so there is no Pareto front; --part none ranks them all.")
    print(f"\nWrote {output} and {plot}")


def replay(
    model: Source,
    layer: Annotated[str, typer.Option(help="Its number or its name, as `tandem profile` shows them.")],
    chip: Chip = None,
    memory: Memory = None,
    input: Inputs = None,
    dtype: Precision = None,
    calibration: Calibration = None,
    dim: Dims = None,
    size: Sizes = None,
    waveform: WaveformFile = None,
    waveform_cycles: WaveformCycles = None,
) -> None:
    """Simulate a model up to one layer, then run that layer on the RTL and compare every bit and cycle."""
    samples = read_samples(calibration)
    ranges, path, given = parse_ranges(dim), locate(model), GivenInputs(input, size)
    check_destinations([waveform], [path, calibration, memory_file(memory), *given.paths])
    waves = parse_waveform(waveform, waveform_cycles)
    get_backend("rtl")  # Without Verilator this fails now, and not after a long simulation.
    program = one_chip(
        load(path, device="sim", chip=chip, memory=memory, dtype=dtype, calibration=samples, dims=ranges), "replay"
    )
    number, name, section = find_layer(program.binary, layer)
    if not is_binary(path):
        print_ranges(program.signature, ranges)
    snapshot = snapshot_of(program, *runner.fitted(program.signature, given.in_order(program.signature)), section)
    run, differences = snapshot.compare((waves.open_chip if waves else open_chip)(snapshot.config))
    print(f"Layer {number}, {printable(name)}: {section.kind}")
    if differences:
        sys.exit("\n".join(f"sim and rtl differ {difference}" for difference in differences))
    others = " and every other counter" if snapshot.config.counters else ""
    print(f"sim and rtl agree on all of memory, on {run.counters['cycles']:,} cycles{others},")
    print(f"and on when each of {sum(map(len, run.trace.values())):,} instructions starts and retires")
