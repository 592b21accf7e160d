"""The commands of the kernel workbench."""

from typing import Annotated

import typer

from tandem.backends.gpu.autotuning import Tuned
from tandem.compiler.ir.signature import Signature
from tandem.errors import ConfigError
from tandem.model import import_graph
from tandem.quantization import float_precision
from tandem.runtime.runner import make_options
from tandem.runtime.workbench import Workbench
from tandem.tools.cli.options import (
    Calibration,
    Dims,
    GivenInputs,
    Inputs,
    Precision,
    Sizes,
    Source,
    parse_ranges,
    read_samples,
    uncompiled,
)
from tandem.tools.cli.printing import print_ranges

Gpu = Annotated[str | None, typer.Option(help="cuda or opencl. By default the best GPU.")]


def inspect(
    model: Source,
    device: Gpu = None,
    dtype: Precision = None,
    calibration: Calibration = None,
    dim: Dims = None,
    after: Annotated[str | None, typer.Option(metavar="PASS", help="Print the program after this pass.")] = None,
    kernel: Annotated[int | None, typer.Option(min=0, metavar="N", help="Print the source of kernel kN.")] = None,
    ptx: Annotated[bool, typer.Option("--ptx", help="With --kernel, its PTX instead.")] = False,
    tiles: Annotated[bool, typer.Option("--tiles", help="With --kernel, its tile program instead.")] = False,
) -> None:
    """List a model's kernels and their schedules, or print it after a pass, or one kernel. It needs no GPU."""
    samples = read_samples(calibration)
    if (after and kernel is not None) or ((ptx or tiles) and kernel is None) or (ptx and tiles):
        raise ConfigError("give --after, or --kernel with at most one of --ptx and --tiles")
    options = make_options(float_precision(dtype, samples), None)
    bench = Workbench(import_graph(uncompiled(model, "inspect"), parse_ranges(dim), samples), device, options)
    if after is not None:
        if after not in bench.stages:
            raise ConfigError(f"there is no pass {after!r}; choose from {', '.join(bench.stages)}")
        print(bench.stages[after])
    elif kernel is None:
        print(f"For {bench.description}:", *bench.kernels, sep="\n")
    elif kernel < len(kernels := bench.kernels):
        chosen = kernels[kernel]
        print(chosen.ptx if ptx else chosen.tiles if tiles else chosen.source)
    else:
        raise ConfigError(f"there is no kernel {kernel}; the model has {len(kernels)}, from 0")


def tune(
    model: Source,
    device: Gpu = None,
    input: Inputs = None,
    dtype: Precision = None,
    calibration: Calibration = None,
    dim: Dims = None,
    size: Sizes = None,
    seconds: Annotated[float, typer.Option(help="The time to spend.")] = 60,
) -> None:
    """Try other schedules for a model's kernels, and remember those that are right and quicker."""
    samples = read_samples(calibration)
    options, ranges, given = (
        make_options(float_precision(dtype, samples), None),
        parse_ranges(dim),
        GivenInputs(input, size),
    )
    signature = Signature.of(graph := import_graph(uncompiled(model, "tune"), ranges, samples))
    print_ranges(signature, ranges)
    _print_table(Workbench(graph, device, options, given.in_order(signature)).tune(seconds))


def _print_table(results: list[Tuned]) -> None:
    width = max((len(x.name) for x in results), default=0) + 2
    print(f"\n{'kernel':<{width}}{'runs':>6}{'default µs':>12}{'best µs':>10}{'tried':>7}{'wrong':>7}  winner")
    for x in results:
        figures = f"{x.runs:>6}{x.default * 1e6:>12.1f}{x.best * 1e6:>10.1f}{x.tried:>7}{x.wrong:>7}"
        print(f"{x.name:<{width}}{figures}  {x.winner or 'the default'}")
    before, after = (sum(x.runs * getattr(x, name) for x in results) * 1e6 for name in ("default", "best"))
    print(
        f"\nThese kernels took {before:,.0f} µs, and now take {after:,.0f}. Any others had no alternative, or no time."
    )
