"""The command line. Each command parses its options, calls the library and prints."""

import json
import re
import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from tandem import progress
from tandem.arrays import index_limits, read_arrays, seeded_inputs, write_arrays
from tandem.backends import CHIPS, get_backend, parse_device, survey
from tandem.backends.chip.interface import Interface
from tandem.backends.chip.runtime import ChipBackend
from tandem.backends.chip.verilated import Waveform
from tandem.backends.export import dialect_for, export_sources
from tandem.compiler.dtypes import Array
from tandem.compiler.signature import Signature
from tandem.errors import AssemblyError, ConfigError, DeviceError, TandemError
from tandem.files import check_destinations, read_text, write_atomically
from tandem.isa.assembler import assemble, disassemble
from tandem.isa.binary import Binary
from tandem.isa.config import PRESETS
from tandem.model import Ranges, check_binary_name, import_graph, is_binary, load, locate
from tandem.runner import device_for, make_options
from tandem.verify import ChipComparison, Comparison, default_tolerance, differs_in_bits

app = typer.Typer(
    help="One tensor compiler for GPUs and for an open accelerator.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Source = Annotated[str, typer.Argument(metavar="MODEL", help="An ONNX file, hf:OWNER/REPO/FILE, or a .tdm binary.")]
Device = Annotated[str | None, typer.Option(help="numpy, opencl, cuda, sim or rtl. By default the best GPU.")]
Chip = Annotated[str | None, typer.Option(help=f"{', '.join(PRESETS)}, or a TOML file. By default base.")]
Precision = Annotated[str | None, typer.Option(help="Of weights and activations: fp32 (the default), bf16 or fp16.")]
Dims = Annotated[list[str] | None, typer.Option(metavar="NAME=MIN:MAX", help="The range of a dynamic dimension.")]
Inputs = Annotated[
    Path | None, typer.Option(help="An .npz file with an array for each input. By default, seeded ones.")
]
Sizes = Annotated[list[str] | None, typer.Option(metavar="NAME=SIZE", help="A dimension's size in seeded inputs.")]


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with progress.shown():
            app(prog_name="tandem")
    except (TandemError, MemoryError) as error:
        message = str(error) or "out of memory"  # It may quote a model's names, which must not drive the terminal.
        sys.exit("tandem: " + "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in message))


@app.command()
def demo() -> None:
    """Rank sentences with a pretrained encoder, on the simulated chip and on the best GPU backend."""
    from tandem.demo import run_demo

    run_demo()


@app.command()
def devices() -> None:
    """List the devices and the chip presets."""
    found = survey()
    for name, backend in found.items():
        text = str(backend).removeprefix(f"{name} is ") if isinstance(backend, DeviceError) else backend.description
        print(f"{name:<9}{text}")
    print(f"\nThe default is {get_backend().name}. Chips for sim and rtl:", *PRESETS.values(), sep="\n  ")


@app.command("compile")
def compile_model(
    model: Source,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .tdm file, or a folder for sources.")],
    device: Annotated[str, typer.Option(help="sim for a chip binary; cuda or opencl for sources.")] = "sim",
    chip: Chip = None,
    dtype: Precision = None,
    dim: Dims = None,
) -> None:
    """Compile a model to a chip binary, or to CUDA or OpenCL sources. It needs no GPU."""
    options, ranges, path = make_options(dtype, chip), _ranges(dim), _uncompiled(model, "compile")
    if parse_device(device)[0] in CHIPS:
        check_binary_name(output)
        check_destinations([output], [path])
        compiled = load(path, device="sim", chip=chip, dtype=dtype, dims=ranges)
        _print_ranges(compiled.signature, ranges)
        _print_binary(compiled.save(output), output)
    else:
        dialect, description = dialect_for(device)
        graph = import_graph(path, ranges)
        _print_ranges(Signature.of(graph), ranges)
        with progress.task("Generating sources"):
            written = export_sources(graph, dialect, options.precision, output)
        print(f"Wrote sources for {description}:", *written, sep="\n  ")


@app.command()
def run(
    model: Source,
    device: Device = None,
    input: Inputs = None,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="An .npz file for the outputs.")] = None,
    report: Annotated[Path | None, typer.Option(help="A JSON file for the statistics.")] = None,
    chip: Chip = None,
    dtype: Precision = None,
    dim: Dims = None,
    size: Sizes = None,
    cycle_limit: Annotated[int | None, typer.Option(min=1, help="Stop the chip after this many cycles.")] = None,
    waveform: Annotated[Path | None, typer.Option(help="A VCD file for the signals of rtl.")] = None,
    waveform_cycles: Annotated[str | None, typer.Option(metavar="FIRST:LAST", help="By default 0:1000.")] = None,
) -> None:
    """Run a model, and print its statistics."""
    ranges, path = _ranges(dim), locate(model)
    check_destinations([output, report, waveform], [path, input])
    given = _given_inputs(input, size)
    waves = _waveform(waveform, waveform_cycles)
    compiled = load(path, device=device, chip=chip, dtype=dtype, dims=ranges, cycle_limit=cycle_limit, waveform=waves)
    if not is_binary(path):
        _print_ranges(compiled.signature, ranges)
    inputs = _seeded(compiled.signature, size) if given is None else given
    outputs = {name: tensor.numpy() for name, tensor in compiled(**inputs).items()}
    stats = {name: value for name, value in asdict(compiled.stats).items() if value is not None}
    if output:
        write_arrays(output, outputs)
    if report:
        write_atomically(report, f"{json.dumps(stats, indent=2)}\n".encode())
    _print_arrays(f"Outputs on {compiled.device}", outputs)
    for name, value in stats.items():
        text = ", ".join(f"{unit} {count:,}" for unit, count in value.items()) if isinstance(value, dict) else None
        print(f"{name:<18}{text or format(value, '.1%' if isinstance(value, float) else ',')}")


@app.command()
def verify(
    model: Source,
    device: Device = None,
    against: Annotated[str, typer.Option(help="The device to compare with.")] = "numpy",
    input: Inputs = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Relative L2. By default 1e-4; with sim 1e-3; in 16 bits 2e-2.")
    ] = None,
    chip: Chip = None,
    dtype: Precision = None,
    dim: Dims = None,
    size: Sizes = None,
) -> None:
    """Run a model on two devices. If they disagree, name the first layer or instruction that does."""
    options, ranges, given = make_options(dtype, chip), _ranges(dim), _given_inputs(input, size)
    tested = get_backend(device or ("sim" if against == "rtl" else device_for(None, chip)))
    reference = get_backend(against)
    if tested is reference:
        raise ConfigError(f"--device and --against are both {tested.name}")
    if isinstance(tested, ChipBackend) and isinstance(reference, ChipBackend):
        if tolerance is not None:
            raise ConfigError("sim and rtl are compared bit for bit, with no --tolerance")
        return _verify_chips(locate(model), (tested, reference), chip, dtype, ranges, given, size)
    graph = import_graph(_uncompiled(model, f"verify on {tested.name} and {reference.name}"), ranges)
    _print_ranges(Signature.of(graph), ranges)
    inputs = _seeded(Signature.of(graph), size, index_limits(graph)) if given is None else given
    limit = default_tolerance(options, tested.name, reference.name) if tolerance is None else tolerance
    comparison = Comparison(graph, inputs, tested, reference, options)
    errors = comparison.errors()
    for name, error in errors.items():
        print(f"Output {name!r} has a relative error of {error:.1e}")
    if max(errors.values()) > limit:
        layer = comparison.first_differing_layer(limit)
        sys.exit(f"{tested.name} and {reference.name} differ by more than {limit:g}, first at layer {layer!r}")
    print(f"{tested.name} and {reference.name} agree within {limit:g}")
    return None


def _verify_chips(
    path: Path,
    backends: tuple[ChipBackend, ChipBackend],
    chip: str | None,
    dtype: str | None,
    ranges: Ranges,
    given: dict[str, Array] | None,
    size: list[str] | None,
) -> None:
    compiled = load(path, device="sim", chip=chip, dtype=dtype, dims=ranges)
    graph = None if is_binary(path) else import_graph(path, ranges)
    if graph:
        _print_ranges(compiled.signature, ranges)
    inputs = _seeded(compiled.signature, size, index_limits(graph) if graph else None) if given is None else given
    comparison = ChipComparison(compiled.binary, inputs, *backends)
    names, differences = " and ".join(comparison.names), []
    if timing := comparison.timing_difference():
        differences.append(f"{names} differ in time, first at {timing}")
    if outputs := comparison.differing_outputs():
        layers = graph and Comparison(graph, inputs, *backends, make_options(dtype, chip), differs_in_bits)
        where = f", first at layer {layers.first_differing_layer(0)!r}" if layers else ""
        differences.append(f"{names} differ in the bits of {', '.join(map(repr, outputs))}{where}")
    if differences:
        sys.exit("\n".join(differences))
    print(f"{names} agree on every output bit, on {comparison.stats[0]['cycles']:,} cycles,")
    print(f"and on when each of {comparison.instructions:,} instructions starts and retires")


@app.command()
def verilog(
    output: Annotated[Path, typer.Option("--output", "-o", help="A folder.")],
    chip: Chip = None,
) -> None:
    """Write the chip as Verilog."""
    from tandem.rtl.export import export_core

    config = make_options(None, chip).chip
    with progress.task("Generating Verilog"):
        written = export_core(config, output)
    print(f"Wrote chip {config}", *written, sep="\n  ")


@app.command()
def synth(
    chip: Annotated[str, typer.Option(help=f"{', '.join(PRESETS)}, or a TOML file.")] = "tiny",
    route: Annotated[bool, typer.Option(help="Also place and route, which gives the clock.")] = True,
    mhz: Annotated[float, typer.Option(min=1, help="The clock to aim for. Missing it is an error.")] = 50,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="A folder for the netlist and logs.")] = None,
) -> None:
    """Synthesise the chip for an ECP5-85F, and print its size and its clock."""
    from tandem.rtl.synthesis import PART, synthesize

    config = make_options(None, chip).chip
    report = synthesize(config, megahertz=mhz if route else None, logs=output)
    print(f"Chip {config}, on an {PART}")
    for name, used in report.used.items():
        print(f"  {name:<12}{used:>8,} of {report.available[name]:,}")
    if report.megahertz is not None:
        print(f"  {'clock':<12}{report.megahertz:>8.1f} MHz")
        if report.megahertz < mhz:
            sys.exit(f"tandem: the clock misses {mhz:g} MHz; with --output, nextpnr's log shows the critical path")


@app.command()
def asm(
    source: Annotated[Path, typer.Argument(help="Assembly text.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="A .tdm file.")],
) -> None:
    """Assemble a program into a chip binary."""
    check_binary_name(output)
    check_destinations([output], [source])
    try:
        binary = assemble(read_text(source), source.parent)
    except AssemblyError as error:
        raise AssemblyError(f"{source}: {error}") from error
    Interface.of(binary)  # Refuses a signature that no host could serve.
    binary.save(output)
    _print_binary(binary, output)


@app.command()
def disasm(binary: Annotated[str, typer.Argument(help="A .tdm file.")]) -> None:
    """Print a chip binary as text that `asm` reads back."""
    if not is_binary(path := locate(binary)):
        raise ConfigError(f"disasm takes a chip binary, whose name ends in .tdm; `tandem compile {binary}` makes one")
    print(disassemble(Binary.load(path), path), end="")


def _uncompiled(source: str, command: str) -> Path:
    if is_binary(path := locate(source)):
        raise ConfigError(f"{path} is a chip binary; {command} needs the model that it was compiled from")
    return path


def _waveform(path: Path | None, cycles: str | None) -> Waveform | None:
    if cycles is None:
        return Waveform(path) if path else None
    if not path or not (match := re.fullmatch(r"(\d{1,18}):(\d{1,18})", cycles)):
        raise ConfigError("--waveform-cycles takes FIRST:LAST, such as 5000:6000, and needs --waveform")
    return Waveform(path, int(match[1]), int(match[2]))


def _ranges(options: list[str] | None) -> dict[str, tuple[int, int] | str]:
    pattern = r"(?:(\d{1,19})(?::(\d{1,19}))?|([^\W\d][^=:]*))"
    matches = _named(options, pattern, "--dim takes NAME=MIN:MAX, such as sequence_length=1:512, or NAME=OTHER")
    return {name: match[4] or (int(match[2]), int(match[3] or match[2])) for name, match in matches.items()}


def _named(options: list[str] | None, pattern: str, usage: str) -> dict[str, re.Match[str]]:
    matches: dict[str, re.Match[str]] = {}
    for option in options or []:
        if not (match := re.fullmatch(f"(.+)={pattern}", option)):
            raise ConfigError(f"{usage}, not {option!r}")
        if matches.setdefault(match[1], match) is not match:
            raise ConfigError(f"dimension {match[1]!r} is given twice")
    return matches


def _given_inputs(path: Path | None, sizes: list[str] | None) -> dict[str, Array] | None:
    if path and sizes:
        raise ConfigError("--size is for seeded inputs; with --input the sizes come from the arrays")
    return read_arrays(path) if path else None


def _seeded(signature: Signature, sizes: list[str] | None, limits: Mapping[str, int] | None = None) -> dict[str, Array]:
    matches = _named(sizes, r"(\d{1,19})", "--size takes NAME=SIZE, such as sequence_length=128")
    inputs = seeded_inputs(signature, {name: int(match[2]) for name, match in matches.items()}, limits)
    _print_arrays("Seeded inputs", inputs)
    return inputs


def _print_ranges(signature: Signature, given: Mapping[str, object]) -> None:
    for dim in signature.dims:
        if dim.name not in given:
            print(f"Dimension {dim.name!r} has the default range {dim.min}:{dim.max}; --dim sets another")


def _print_arrays(title: str, arrays: Mapping[str, Array]) -> None:
    print(f"{title}:", *(f"{name!r} {array.dtype}{list(array.shape)}" for name, array in arrays.items()), sep="\n  ")


def _print_binary(binary: Binary, path: Path) -> None:
    print(f"Wrote {path} for chip {binary.config}")
    print(f"  {len(binary.program):,} bytes of program and {len(binary.weights):,} of weights")
