"""Compiles CUDA source to machine code. NVRTC needs neither a GPU nor a driver."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cuda.bindings import nvrtc

from tandem.backends.gpu.module import Manifest
from tandem.errors import CompileError, DeviceError, OutOfMemoryError

_OLDEST_DRIVER = 12030
"""CUDA 12.3 added cuStreamBeginCaptureToGraph."""
_USE_CUDA_12 = "use CUDA 12: `pip uninstall nvidia-cuda-nvrtc; pip install 'cuda-toolkit[nvrtc]<13' 'cuda-bindings<13'`"


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a cuda-bindings call, which returns its status first."""
    status, *values = result
    if status != 0:
        if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
            raise OutOfMemoryError("cuda", status.name)
        raise DeviceError(f"cuda failed: {status.name}")
    return values[0] if values else None


def version() -> str:
    return ".".join(map(str, nvrtc.nvrtcVersion()[1:]))


def why_unsupported(architecture: int, driver_version: int) -> str | None:
    """Says why this NVRTC's cubins cannot run on a GPU, and what to do. CUDA 12.4's driver has the version 12040."""
    try:
        major, architectures = nvrtc.nvrtcVersion()[1], checked(nvrtc.nvrtcGetSupportedArchs())
    except RuntimeError as error:  # The bindings load the library at its first use.
        return f"NVRTC cannot be loaded; install Tandem's `cuda` extra ({str(error).splitlines()[0]})"
    driver = f"the driver supports CUDA {driver_version // 1000}.{driver_version % 1000 // 10}"
    if architecture < min(architectures):
        cure = _USE_CUDA_12 if major > 12 and architecture >= 70 else "use opencl"
        return f"NVRTC {version()} compiles for sm_{min(architectures)} and later, not sm_{architecture}; {cure}"
    if architecture not in architectures:
        return f"NVRTC {version()} does not know sm_{architecture}; run `pip install -U 'cuda-toolkit[nvrtc]'`"
    if driver_version < _OLDEST_DRIVER:
        return f"{driver}, and Tandem needs 12.3; update the driver to 580 or later"
    if driver_version < 1000 * major:
        return f"{driver}, and NVRTC {version()} needs {major}.0; update the driver to 580 or later, or {_USE_CUDA_12}"
    return None


def compile_manifest(manifest: Manifest, architecture: int) -> tuple[bytes, ...]:
    """A cubin for each variant, compiled side by side."""
    sources = [f"{manifest.prelude}\n{variant.source}" for variant in manifest.variants]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return tuple(pool.map(lambda source: compile_source(source, architecture), sources))


def compile_source(source: str, architecture: int, *, ptx: bool = False) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"tandem.cu", 0, [], []))
    try:
        name = "sm_90a" if architecture == 90 else f"sm_{architecture}"  # Only sm_90a has wgmma.
        options = [f"--gpu-architecture={name}".encode(), b"--std=c++17", b"--disable-warnings"]
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0] != 0:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise CompileError(f"NVRTC {version()} cannot compile for sm_{architecture}:\n{log[:-1].decode()}")
        if ptx:
            text = bytes(checked(nvrtc.nvrtcGetPTXSize(program)))
            checked(nvrtc.nvrtcGetPTX(program, text))
            return text[:-1]
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
