"""The devices, by name. A backend's libraries are imported only when it is asked for."""

import os
import re
import warnings
from collections.abc import Callable, Iterator
from functools import cache

from tandem.backends.protocol import Backend
from tandem.errors import DeviceError, UnsupportedDeviceError


def _numpy(index: int) -> Backend:
    from tandem.backends.reference import NumpyBackend

    return NumpyBackend()


def _opencl(index: int) -> Backend:
    from tandem.backends.opencl.runtime import open_device

    return open_device(index)


def _cuda(index: int) -> Backend:
    try:
        from tandem.backends.cuda.runtime import open_device
    except ImportError as error:
        raise DeviceError(f"cuda is absent: it needs an NVIDIA driver and Tandem's `cuda` extra ({error})") from error
    return open_device(index)


def _sim(index: int) -> Backend:
    from tandem.backends.chip.runtime import ChipBackend
    from tandem.sim.machine import Machine

    return ChipBackend("sim", "the chip, simulated bit for bit and cycle for cycle", Machine, can_profile=True)


def _rtl(index: int) -> Backend:
    from tandem.backends.chip.runtime import ChipBackend
    from tandem.backends.chip.runtime.verilated import LinkedCores, open_chip
    from tandem.rtl.tools.verilator import version

    try:
        return ChipBackend("rtl", f"the chip's Verilog, under {version()}", open_chip, LinkedCores)
    except DeviceError as error:
        raise DeviceError(f"rtl is absent: it needs Verilator 5, make and g++ ({error})") from error


_FAMILIES: dict[str, Callable[[int], Backend]] = {
    "numpy": _numpy,
    "opencl": _opencl,
    "cuda": _cuda,
    "sim": _sim,
    "rtl": _rtl,
}
CHIPS = ("sim", "rtl")
NUMBERED = ("opencl", "cuda")
"""The families that can have several devices, such as `cuda:1`."""


def parse_device(name: str) -> tuple[str, int]:
    """Splits a name such as `cuda:1` into its family and its number."""
    match = re.fullmatch(r"([a-z]+)(?::(\d+))?", str(name))
    if not match or match[1] not in _FAMILIES or (int(match[2] or 0) and match[1] not in NUMBERED):
        raise DeviceError(f"there is no device {name!r}; choose from {', '.join(_FAMILIES)} (see `tandem devices`)")
    return match[1], int(match[2] or 0)


@cache
def _open(family: str, index: int) -> Backend:
    return _FAMILIES[family](index)


def get_backend(name: str | None = None) -> Backend:
    """Opens a device by name. The default is TANDEM_DEVICE, or else the best supported GPU, or else OpenCL."""
    if name := name or os.environ.get("TANDEM_DEVICE"):
        return _open(*parse_device(name))
    return _best()


def _open_family(family: str) -> Iterator[tuple[str, Backend | DeviceError]]:
    """Yields each device of a family. An unsupported device yields its error, and so does an empty family."""
    for index in range(64 if family in NUMBERED else 1):
        name = f"{family}:{index}" if index else family
        try:
            yield name, _open(family, index)
        except UnsupportedDeviceError as error:
            yield name, error
        except DeviceError as error:
            if index == 0:
                yield name, error
            return


@cache
def _best() -> Backend:
    errors = []
    for _, found in _open_family("cuda"):
        if not isinstance(found, DeviceError):
            return found
        errors.append(found)
    return _opencl_instead(errors[0])


def backend_for_gpu(name: str) -> Backend:
    """Opens the CUDA device that holds another library's tensors, or OpenCL if that GPU is unsupported."""
    try:
        return get_backend(name)
    except UnsupportedDeviceError as error:
        return _opencl_instead(error)


def _opencl_instead(reason: DeviceError) -> Backend:
    try:
        fallback = _open("opencl", 0)
    except DeviceError as error:
        raise DeviceError(f"there is no default device: {reason}; and {error}") from error
    if isinstance(reason, UnsupportedDeviceError) or "NVIDIA" in fallback.description:
        warnings.warn(f"using OpenCL on {fallback.description}, which is slower, because {reason}", stacklevel=2)
    return fallback


def survey() -> dict[str, Backend | DeviceError]:
    """Returns every device that is present, and for each family that has none, the error that says why."""
    return {name: found for family in _FAMILIES for name, found in _open_family(family)}
