"""The command that compares two devices."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from tandem.backends import get_backend
from tandem.backends.chip.runtime import ChipBackend
from tandem.backends.mesh.compiling import OnMesh
from tandem.compiler.ir.dtypes import Array
from tandem.compiler.ir.signature import Signature
from tandem.errors import ConfigError
from tandem.model import Ranges, import_graph, is_binary, load, locate
from tandem.runtime.runner import device_for, make_options
from tandem.tools.arrays import index_limits
from tandem.tools.cli.options import (
    Chip,
    CycleLimit,
    Dims,
    GivenInputs,
    Inputs,
    MeshLengths,
    MicroBatches,
    Mode,
    Plans,
    Precision,
    Sizes,
    Source,
    one_chip,
    parse_mesh,
    parse_ranges,
    uncompiled,
)
from tandem.tools.cli.printing import print_ranges
from tandem.tools.verify import ChipComparison, Comparison, default_tolerance, differs_in_bits, shared_nans


def verify(
    model: Source,
    device: Annotated[str | None, typer.Option(help="By default the best GPU, or sim if against rtl.")] = None,
    against: Annotated[str, typer.Option(help="The device to compare with.")] = "numpy",
    input: Inputs = None,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Relative L2. By default 1e-4; in tf32 5e-3; in 16 bits 2e-2.")
    ] = None,
    chip: Chip = None,
    dtype: Precision = None,
    dim: Dims = None,
    size: Sizes = None,
    cycle_limit: CycleLimit = None,
    mode: Mode = None,
    mesh: MeshLengths = None,
    shard: Plans = None,
    micro_batches: MicroBatches = None,
) -> None:
    """Run a model on two devices. If they disagree, name the first layer or instruction that does."""
    options, ranges, given = make_options(dtype, chip, mode), parse_ranges(dim), GivenInputs(input, size)
    tested = get_backend(device or ("sim" if against == "rtl" else device_for(None, chip)))
    reference = get_backend(against)
    if devices := parse_mesh(mesh, shard, micro_batches):
        tested = OnMesh(devices, device or tested.name)
    if tested is reference:
        raise ConfigError(f"--device and --against are both {tested.name}")
    if isinstance(tested, ChipBackend) and isinstance(reference, ChipBackend):
        if tolerance is not None:
            raise ConfigError("sim and rtl are compared bit for bit, with no --tolerance")
        chips = (tested, reference) if tested.name == "sim" else (reference, tested)
        return _verify_chips(locate(model), chips, chip, dtype, ranges, given, cycle_limit)
    if cycle_limit is not None:
        raise ConfigError("--cycle-limit is for comparing sim with rtl")
    graph = import_graph(uncompiled(model, f"verify on {tested.name} and {reference.name}"), ranges)
    print_ranges(Signature.of(graph), ranges)
    inputs = given.of(Signature.of(graph), index_limits(graph))
    limit = default_tolerance(options) if tolerance is None else tolerance
    comparison = Comparison(graph, inputs, tested, reference, options)
    errors = comparison.errors()
    for name, error in errors.items():
        print(f"Output {name!r} has a relative error of {error:.1e}")
    if max(errors.values()) > limit:
        where = "" if devices else f", first at layer {comparison.first_differing_layer(limit)!r}"
        sys.exit(f"{tested.name} and {reference.name} differ by more than {limit:g}{where}")
    _report_nans(*comparison.outputs)
    print(f"{tested.name} and {reference.name} agree within {limit:g}")
    return None


def _report_nans(actual: Mapping[str, Array], expected: Mapping[str, Array]) -> None:
    """Prints the NaN that both sides share. An output that is all NaN shows no agreement, and is a failure."""
    counts = shared_nans(actual, expected)
    for name, (count, size) in counts.items():
        print(f"Output {name!r} is NaN on both in {count:,} of its {size:,} elements")
    if spoilt := [name for name, (count, size) in counts.items() if count == size]:
        sys.exit(f"Output {spoilt[0]!r} has no number to compare; give inputs that the model can take, with --input")


def _verify_chips(
    path: Path,
    backends: tuple[ChipBackend, ChipBackend],
    chip: str | None,
    dtype: str | None,
    ranges: Ranges,
    given: GivenInputs,
    cycle_limit: int | None,
) -> None:
    compiled = load(path, device="sim", chip=chip, dtype=dtype, dims=ranges)
    graph = None if is_binary(path) else import_graph(path, ranges)
    if graph:
        print_ranges(compiled.signature, ranges)
    inputs = given.of(compiled.signature, index_limits(graph) if graph else None)
    comparison = ChipComparison(one_chip(compiled, "verify").binary, inputs, *backends, cycle_limit)
    names, differences = " and ".join(comparison.names), comparison.differing_failures()
    if comparison.failures[0]:  # The reference has no times or outputs to compare with.
        sys.exit("\n".join([f"{names} do not stop alike", *differences]))
    if timing := comparison.timing_difference():
        differences.append(f"{names} differ in time, first at {timing}")
    if outputs := comparison.differing_outputs():
        layers = graph and Comparison(graph, inputs, *backends, make_options(dtype, chip), differs_in_bits)
        where = f", first at layer {layers.first_differing_layer(0)!r}" if layers else ""
        differences.append(f"{names} differ in the bits of {', '.join(map(repr, outputs))}{where}")
        differences += [f"  {comparison.bit_difference(name)}" for name in outputs]
    if differences:
        sys.exit("\n".join(differences))
    _report_nans(*comparison.outputs)
    print(f"{names} agree on every output bit, on {comparison.stats[0]['cycles']:,} cycles,")
    print(f"and on when each of {comparison.instructions:,} instructions starts and retires")
