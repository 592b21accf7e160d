"""What several commands print."""

from collections.abc import Mapping
from pathlib import Path

from tandem.compiler.dtypes import Array
from tandem.compiler.signature import Signature
from tandem.isa.binary import Binary


def print_ranges(signature: Signature, given: Mapping[str, object]) -> None:
    for dim in signature.dims:
        if dim.name not in given:
            print(f"Dimension {dim.name!r} has the default range {dim.min}:{dim.max}; --dim sets another")


def print_arrays(title: str, arrays: Mapping[str, Array]) -> None:
    print(f"{title}:", *(f"{name!r} {array.dtype}{list(array.shape)}" for name, array in arrays.items()), sep="\n  ")


def print_binary(binary: Binary, path: Path) -> None:
    print(f"Wrote {path} for chip {binary.config}")
    print(f"  {len(binary.program):,} bytes of program and {len(binary.weights):,} of weights")
